"""A near tie excuses what rounding can do at a decision, and nothing else."""

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from graphs import Graph


def check(model, inputs, candidate=None, precision="fp16"):
    return isobit.check(model, inputs, candidate, precision=precision, target="cpu", tune="none", threads=1)


def run(model, inputs, precision="fp16", **options):
    return isobit.build(model, target="cpu", precision=precision, threads=1, **options).run(inputs)


def test_the_stated_limits_are_true_with_near_ties():
    g = Graph()
    step = np.float32(0.05), np.int8(0)
    model = g.model(y=g.DequantizeLinear(g.QuantizeLinear(g.linear(g.input("x", [500, 64]), 64, 64), *step), *step))
    inputs = {"x": seeded.normal("x", (500, 64))}
    y = isobit._core.reference(model.SerializeToString(), inputs)["y"]
    report = check(model, inputs, {"y": y}, "model")
    limits, size = report.to_dict()["results"][0]["outputs"][0]["judgement"], np.sqrt(np.mean(y**2))
    assert 0 < limits["possible_near_ties"] < y.size / 100
    assert "That allows for near ties" in " ".join(str(report).split())

    steps = run(model, inputs, "model", outputs="all")["add1_out"] / step[0]
    distances = np.abs(steps % 1 - 0.5)

    def verdict(position, error):
        return check(
            model, inputs, {"y": y + (np.arange(y.size) == position).reshape(y.shape) * error}, "model"
        ).verdict

    assert verdict(distances.argmin(), step[0]) == "rounding"
    assert verdict(distances.argmin(), 1.05 * limits["detectable_once"] * size) == "wrong"
    assert verdict(distances.argmax(), 1.05 * limits["detectable_beside_near_ties"] * size) == "wrong"
    assert check(model, inputs, {"y": y + 1.05 * limits["detectable_everywhere"] * size}, "model").verdict == "wrong"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("axis", "largest"), [(0, 1), (1, 0)])
def test_a_changed_top_k_index_is_wrong(precision, axis, largest):
    g = Graph()
    scores = g.linear(g.input("x", [200, 16]), 16, 200)
    g.TopK(scores, [20], axis=axis, largest=largest)
    g.nodes[-1].output.append("indices")
    model, inputs = g.model(indices="indices"), {"x": seeded.normal("x", (200, 16))}
    tensors = run(model, inputs, precision, outputs="all")
    honest = tensors["indices"]
    ties = np.argwhere(honest != run(model, inputs, "model")["indices"])
    tie = next(tuple(place) for place in ties if place[axis] > 0)
    assert check(model, inputs, {"indices": honest}, precision).passed
    assert check(model, inputs, tensors, precision).passed

    row = tuple(slice(None) if i == axis else size for i, size in enumerate(tie))
    middling, repeated = np.argsort(tensors[scores][row])[100], honest[row][tie[axis] - 1]
    for index in (middling, repeated):
        faulty = honest.copy()
        faulty[tie] = index
        assert check(model, inputs, {"indices": faulty}, precision).verdict == "wrong"
        assert check(model, inputs, tensors | {"indices": faulty}, precision).node == "topk2"


@pytest.mark.parametrize("axis", [0, 1])
def test_a_near_tie_in_an_argmax_is_between_the_largest(axis):
    g = Graph()
    scores = g.Add(g.linear(g.input("x", [200, 16]), 16, 200), 30.0)
    model, inputs = g.model(y=g.ArgMax(scores, axis=axis, keepdims=0)), {"x": seeded.normal("x", (200, 16))}
    y, exact = run(model, inputs)["y"].copy(), run(model, inputs, "model", outputs="all")
    assert check(model, inputs, {"y": y}).passed
    tie = np.flatnonzero(y != exact["y"])[0]
    y[tie] = np.argsort(exact[scores].take(tie, 1 - axis))[100]
    assert check(model, inputs, {"y": y}).verdict == "wrong"


def detector(seed):
    """Its scores lie close together, so that many detections change places, and a few are near the threshold."""
    g = Graph()
    boxes = g.input("boxes", [1, 150, 4])
    scores = g.Sigmoid(g.MatMul(g.weights(1, 1, 16, fan_in=1000), g.input("x", [1, 16, 150])))
    kept = g.NonMaxSuppression(boxes, scores, [150], np.float32([0.3]), np.float32([0.5]), center_point_box=1)
    model = g.model(kept=kept, found=g.Gather(boxes, g.Gather(kept, 2, axis=1), axis=1))
    places = seeded.uniform(f"boxes{seed}", (1, 150, 4), 1, 2) * np.float32([12, 12, 1, 1])
    return model, {"boxes": places, "x": seeded.normal(f"x{seed}", (1, 16, 150))}


@pytest.mark.parametrize(("output", "axis"), [("kept", 0), ("found", 1)])
@pytest.mark.parametrize("seed", range(2))
def test_a_dropped_detection_is_wrong(seed, output, axis):
    model, inputs = detector(seed)
    honest = run(model, inputs)[output]
    assert check(model, inputs, {output: honest}).verdict == "rounding"
    report = check(model, inputs, {output: np.delete(honest, honest.shape[axis] // 2, axis)})
    assert report.verdict == "wrong"
    assert f"'{output}' lacks 1 entry" in str(report)


def test_a_detection_that_should_have_been_suppressed_is_wrong():
    model, inputs = detector(0)
    tensors = run(model, inputs, outputs="all")
    kept, scores = tensors["kept"], tensors["sigmoid1_out"][0, 0]
    suppressed = next(box for box in np.argsort(-scores) if box not in kept[:, 2])
    place = np.count_nonzero(scores[kept[:, 2]] > scores[suppressed])
    report = check(model, inputs, {"kept": np.insert(kept, place, [0, 0, suppressed], 0)})
    assert "'kept' adds 1 entry" in str(report)


def test_tensors_after_a_changed_count_are_still_judged():
    g = Graph()
    x = g.Mul(g.input("x", [64]), 1.7)
    model = g.model(y=g.Neg(g.Compress(x, g.Greater(x, 1.0))))
    inputs = {"x": np.float32([1.0001 / 1.7, *np.linspace(2, 3, 63)])}
    tensors = {"compress2_out": inputs["x"][1:] * np.float32(1.7)}
    assert check(model, inputs, tensors | {"y": -tensors["compress2_out"]}).verdict == "rounding"
    assert check(model, inputs, tensors | {"y": tensors["compress2_out"]}).node == "neg3"


def test_an_overlap_that_rounds_to_the_threshold_is_a_near_tie():
    """7 / 10 is above float32's 0.7, but is not once it is rounded."""
    g = Graph()
    boxes, scores = g.input("boxes", [1, 3, 4]), g.input("scores", [1, 1, 3])
    model = g.model(kept=g.NonMaxSuppression(boxes, scores, [3], np.float32([0.7])))
    inputs = {"boxes": np.float32([[[0, 0, 1, 10], [0, 0, 1, 7], [0, 1, 1, 10]]]), "scores": np.float32([[[3, 2, 1]]])}
    assert run(model, inputs, "model")["kept"][:, 2].tolist() == [0, 1]
    assert check(model, inputs, precision="model").verdict == "rounding"
    assert check(model, inputs, {"kept": np.int64([[0, 0, 0], [0, 0, 2]])}, "model").verdict == "wrong"
