"""Suppression and RoiAlign beside ONNX Runtime, and TensorRT's EfficientNMS beside a plain loop."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import isobit
import matrix
from benchmarks import seeded
from bits import assert_same_bits, reference
from custom_nodes import Graph


def peer(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


def boxes_in(field, *shape):
    corners = seeded.uniform("corners", (*shape, 2), 0, field)
    return np.concatenate([corners, corners + seeded.uniform("sizes", (*shape, 2), 4, 20)], -1)


def test_suppression_among_thousands(target):
    g = Graph()
    limits = g.input("most", [1], np.int64), g.input("overlap", [1]), g.input("least", [1])
    model = g.model(y=g.NonMaxSuppression(g.input("boxes", ["n", "k", 4]), g.input("scores", ["n", "c", "k"]), *limits))
    engine = isobit.build(model, target=target, tune="none")
    for count, field, most, overlap, least in [
        (5000, 400, 2**62, 0.3, 0.1),
        (5000, 400, 1500, 0.5, -1),
        (9000, 30, 200, 0.2, 0.5),
        (1024, 900, 1024, 0, -1),
        (40, 20, 0, 0.5, 0),
        (40, 20, 9, 0.5, 1),
    ]:
        scores = np.round(seeded.uniform("scores", (2, 2, count), 0, 1), 3)
        inputs = {"boxes": boxes_in(field, 2, count), "scores": scores, "most": np.int64([most])}
        inputs |= {"overlap": np.float32([overlap]), "least": np.float32([least])}
        assert_same_bits(engine.run(inputs)["y"], peer(model, inputs), f"{count} boxes")


def test_suppression_passes_over_nan_and_takes_any_other_score_without_a_threshold(target):
    g = Graph()
    model = g.model(y=g.NonMaxSuppression(g.input("boxes", [1, 4, 4]), g.input("scores", [1, 1, 4]), [9]))
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [0, 0, 1, np.nan], [3, 3, 2, 2]]])
    inputs = {"boxes": boxes, "scores": np.float32([[[-np.inf, np.nan, 2, 1]]])}
    for outputs in isobit.build(model, target=target).run(inputs), reference(model, inputs):
        assert outputs["y"][:, 2].tolist() == [2, 3, 0]


@pytest.mark.parametrize(("channels", "samples", "mode"), [(8, 0, "avg"), (3, 2, "avg"), (5, 0, "max")])
def test_regions_of_very_different_sizes(channels, samples, mode, target):
    g = Graph()
    operands = g.input("x", [2, channels, 30, 41]), g.input("boxes", ["n", 4]), g.input("images", ["n"], np.int64)
    model = g.model(y=g.RoiAlign(*operands, output_height=3, output_width=4, sampling_ratio=samples, mode=mode))
    boxes = boxes_in(45, 20) - 5
    boxes[:3] = [[-50, -70, 200, 100], [0, 0, 41, 30], [90, 90, 95, 95]]
    inputs = {"x": seeded.normal("x", (2, channels, 30, 41)), "boxes": boxes, "images": np.arange(20) % 2}
    engine = isobit.build(model, target=target, tune="none")
    y = engine.run(inputs)["y"]
    np.testing.assert_allclose(y, peer(model, inputs), atol=2e-5)
    np.testing.assert_allclose(y, reference(model, inputs)["y"], atol=2e-5)
    assert_same_bits(y, isobit.build(model, target="cpu").run(inputs)["y"])
    boxes[0] = -1e30, np.nan, 1e30, np.inf
    assert_same_bits(engine.run(inputs)["y"][1:], y[1:])


def overlap_of(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def detections(corners, scores, most, options):
    """Of one sample, from corners[count, classes, 4] and scores[count, classes]."""
    kept, any_class = [], options.get("class_agnostic")
    for box, label in sorted(np.argwhere(scores >= 0.6).tolist(), key=lambda at: -scores[tuple(at)]):
        rivals = [corners[other] for other in kept if any_class or other[1] == label]
        if label != options.get("background_class") and all(overlap_of(corners[box, label], b) < 0.3 for b in rivals):
            kept.append((box, label))
    rows = [[*corners[at], scores[at], at[1]] for at in kept[:most]]
    return len(rows), np.array(rows + [[0] * 6] * (most - len(rows)))


def efficient_nms(inputs, most, options):
    g = Graph()
    operands = [g.input(name, ["batch" if len(x) == 2 else 1, "count", *x.shape[2:]]) for name, x in inputs.items()]
    limits = {"max_output_boxes": most, "iou_threshold": 0.3, "score_threshold": 0.6, "plugin_version": "1"}
    results = g.custom("TRT::EfficientNMS_TRT", *operands, results=4, **limits, **options)
    model = g.model(**dict(zip(("count", "boxes_out", "scores_out", "classes"), results, strict=True)))
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    return model


@pytest.mark.parametrize("setting", matrix.FLOAT32_SETTINGS, ids=str)
def test_efficient_nms_keeps_the_contract(setting, target):
    samples = [
        matrix.Sample(str(n), {"boxes": boxes_in(25, 2, n), "scores": seeded.normal("scores", (2, n, 3))})
        for n in (40, 1, 0)
    ]
    subject = matrix.Subject(
        "efficient_nms", efficient_nms(samples[0].inputs, 12, {"score_activation": 1}), samples, []
    )
    matrix.check(subject, setting, target, matrix.deal(f"efficient_nms/{setting}", target))


@pytest.mark.parametrize(
    ("box_shape", "most", "has_anchors", "options"),
    [
        ((), 10, False, {}),
        ((1,), 200, False, {"background_class": 1, "score_activation": 1}),
        ((3,), 30, False, {"box_coding": 1}),
        ((), 30, True, {"class_agnostic": 1}),
        ((3,), 30, True, {"box_coding": 1, "class_agnostic": 1}),
    ],
)
def test_efficient_nms(box_shape, most, has_anchors, options, target):
    inputs = {"boxes": boxes_in(25, 2, 40, *box_shape), "scores": seeded.normal("scores", (2, 40, 3))}
    if has_anchors:
        inputs |= {"boxes": inputs["boxes"] / 50, "anchors": boxes_in(25, 1, 40)}
    outputs = isobit.build(efficient_nms(inputs, most, options), target=target, tune="none").run(inputs)

    boxes = np.broadcast_to(inputs["boxes"].reshape(2, 40, -1, 4), (2, 40, 3, 4))
    first, second = boxes[..., :2], boxes[..., 2:]
    if has_anchors:
        a, b = inputs["anchors"][:, :, None, :2], inputs["anchors"][:, :, None, 2:]
        first, second = (first * b + a, np.exp(second) * b) if options.get("box_coding") else (first + a, second + b)
    corners = np.concatenate(
        (first - second / 2, first + second / 2) if options.get("box_coding") else (first, second), -1
    )
    scores = 1 / (1 + np.exp(-inputs["scores"])) if options.get("score_activation") else inputs["scores"]
    assert outputs["count"].dtype == outputs["classes"].dtype == np.int32
    for sample in range(2):
        count, rows = detections(corners[sample], scores[sample], most, options)
        assert outputs["count"][sample].tolist() == [count]
        found = np.column_stack([outputs[name][sample] for name in ("boxes_out", "scores_out", "classes")])
        np.testing.assert_allclose(found, rows, rtol=1e-5, atol=1e-5)
