"""The verdicts of isobit.check, and where it says that they come from."""

import json
import math

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
import isobit
from benchmarks import seeded
from graphs import Graph
from isobit.testing import assert_matches
from operator_cases import CASES, SIZES, make

IMAGE = {"x": seeded.normal("image", (1, 3, 33, 31))}


def check(model, inputs=None, candidate=None, **options):
    return isobit.check(model, inputs, candidate, **{"target": "cpu", "tune": "none", "threads": 1} | options)


def result_of(report):
    return report.to_dict()["results"][0]


def all_tensors(model, inputs, **options):
    return isobit.build(model, target="cpu", outputs="all", threads=1, **options).run(inputs)


def exact_gelu(x):
    return x * (1 + np.vectorize(math.erf)(x.astype(np.float64) / math.sqrt(2))) / 2


def gelu_residual(dtype):
    g = Graph(opset=20, dtype=dtype)
    x = g.input("x", [512])
    return g.model(y=g.Add(x, g.Neg(g.Gelu(x)))), np.linspace(3, 7, 512).astype(dtype)


@pytest.mark.parametrize("rounds_the_gelu", [True, False])
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "model"), (np.float32, "fp16")])
def test_cancellation_is_rounding_and_is_named(rounds_the_gelu, dtype, precision):
    model, x = gelu_residual(dtype)
    half = x.astype(np.float16)
    gelu = exact_gelu(half).astype(np.float16 if rounds_the_gelu else np.float64)
    report = check(model, {"x": x}, {"y": (half - gelu).astype(np.float16)}, precision=precision)
    assert (report.verdict, report.node) == ("rounding", "add2")
    assert "Cancellation at 'add2' (Add)" in str(report)


def test_a_remedy_for_cancellation_has_been_tried(target):
    g = Graph(opset=20)
    hidden = g.Add(
        g.MatMul(g.input("x", [64, 32]), g.weights(32, 32, fan_in=32 * 16)), g.weights(32, fan_in=100, mean=3)
    )
    model, inputs = g.model(y=g.Sub(hidden, g.Gelu(hidden))), {"x": seeded.normal("x", (64, 32))}
    report = check(model, inputs, precision="fp16", target=target)
    assert (report.verdict, report.keep_fp32) == ("rounding", ["add1", "gelu2", "sub3"])
    kept = check(model, inputs, precision="fp16", keep_fp32=report.keep_fp32, target=target)
    before, after = (result_of(r)["outputs"][0]["judgement"]["error"] for r in (report, kept))
    assert after < before / 10
    assert result_of(report)["remedy"]["after"] == after


@pytest.mark.parametrize("channels", [1, 3, 64])
def test_a_transposed_convolution_that_is_off_by_a_millionth_is_rounding(channels):
    g = Graph()
    model = g.model(y=g.ConvTranspose(g.input("x", [1, channels, 5, 5]), g.weights(channels, 2, 3, 3), strides=[2, 2]))
    inputs = {"x": seeded.normal("x", (1, channels, 5, 5))}
    y = all_tensors(model, inputs)["y"].copy()
    largest = np.argsort(np.abs(y), axis=None)[-2:]
    y.flat[largest] *= np.float32(1 + 1.2e-6)
    assert check(model, inputs, {"y": y}).verdict == "rounding"
    assert not check(model, inputs, {"y": y}, atol=0, rtol=1e-6).passed
    y.flat[largest] *= np.float32(1 + 1e-4)
    assert check(model, inputs, {"y": y}).verdict == "wrong"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_a_wrong_multiplication_is_wrong(dtype):
    g = Graph(dtype=dtype)
    model = g.model(y=g.Mul(g.input("a", [4, 4]), g.input("b", [4, 4])))
    a, b = (seeded.normal(name, (4, 4)).astype(dtype) for name in "ab")
    report = check(model, {"a": a, "b": b}, {"y": 2 * a * b + 0.2})
    assert (report.verdict, report.passed, bool(report)) == ("wrong", False, False)
    assert str(report).startswith("WRONG: the candidate goes wrong at 'mul0' (Mul).")
    assert check(model, {"a": a, "b": b}, {"y": a * b}).verdict == "rounding"


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("inner", [True, False])
def test_a_layer_norm_whose_squares_overflow(inner):
    g = Graph(opset=14, dtype=np.float16)
    model = g.model(y=g.spelt_layer_norm(g.input("x", [6, 64]), 64, epsilon=1e-5))
    inputs = {"x": (seeded.normal("x", (6, 64)) * [[1], [1], [200], [3], [300], [1]]).astype(np.float16)}
    tensors = {name: x for name, x in ReferenceEvaluator(model).run(None, inputs, intermediate=True).items() if name}
    assert np.isfinite(tensors["y"]).all()
    report = check(model, inputs, tensors, inner=inner)
    assert (report.verdict, report.node, report.passed) == ("overflow", "pow2", False)
    # Overflow in some rows is no excuse for the others.
    tensors["y"][0] *= 1.1
    assert check(model, inputs, tensors, inner=inner).verdict == "wrong"
    assert check(model, inputs).verdict == "rounding"


@pytest.mark.parametrize("inner", [True, False])
def test_a_remedy_for_overflow_has_been_tried(target, inner):
    g = Graph()
    large = g.Relu(g.MatMul(g.input("x", [8, 32]), g.weights(32, 32, fan_in=1e-4)))
    model = g.model(y=g.MatMul(large, g.weights(32, 8, fan_in=1e4)))
    inputs = {"x": 100 * seeded.normal("x", (8, 32))}
    report = check(model, inputs, precision="fp16", target=target, inner=inner)
    assert (report.verdict, report.node, report.keep_fp32) == ("overflow", "matmul0", ["matmul0", "relu1", "matmul2"])
    assert check(model, inputs, precision="fp16", keep_fp32=report.keep_fp32, target=target).verdict == "rounding"
    assert check(model, inputs, precision="fp16", calibrate=iter([inputs]), inner=inner).verdict == "rounding"


def test_a_remedy_covers_an_overflow_that_an_earlier_one_hides():
    g = Graph()
    x = g.input("x", [8, 32])
    for _ in range(2):
        x = g.spelt_layer_norm(g.MatMul(x, g.weights(32, 32, fan_in=1e-8)), 32)
    report = check(g.model(y=x), precision="fp16")
    assert (report.verdict, report.node, report.keep_fp32) == ("overflow", "matmul0", ["matmul0", "matmul10"])
    picture = result_of(report)["picture"]
    assert (picture["tensor"], picture["histogram"][-1] > 0) == ("matmul0_out", True)


@pytest.mark.parametrize("precision", ["model", "fp16", "bf16"])
@pytest.mark.parametrize("network", ["convnet", "encoder"])
def test_isobit_is_honest(network, precision, target):
    inputs = IMAGE if network == "convnet" else graphs.encoder_inputs([9, 5])
    report = assert_matches(getattr(graphs, network)(), inputs, precision=precision, target=target, tune="none")
    assert not result_of(report)["showing_changes_result"]
    assert all(tensor["judgement"] for tensor in result_of(report)["tensors"])


@pytest.mark.parametrize("name", CASES)
def test_no_operator_raises_a_false_alarm(name):
    model, inputs = make(name, SIZES[0], dynamic=True)
    assert_matches(model, inputs, "onnxruntime", against="isobit", precision="fp16", target="cpu", threads=1)


def with_fault(name, change, inputs=IMAGE):
    """The convolutional network's tensors, of which `name` is changed and those after it follow from that."""
    model = graphs.convnet()
    tensors = all_tensors(model, inputs)
    tensors[name] = change(tensors[name].copy())
    (position,) = (i for i, node in enumerate(model.graph.node) if name in node.output)
    model.graph.node[position].CopyFrom(
        onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(tensors[name]))
    )
    return all_tensors(model, inputs)


def poke(value):
    def change(x):
        x[0, 5, 2, 3] += value
        return x

    return change


@pytest.mark.parametrize("change", [poke(1e-3), poke(np.nan), poke(np.inf), lambda x: x * np.float32(1.0001)])
def test_the_first_unexplained_node_is_named(change):
    report = check(graphs.convnet(), IMAGE, with_fault("conv7_out", change))
    assert (report.verdict, report.node) == ("wrong", "conv7")
    assert [x["name"] for x in result_of(report)["tensors"] if x["judgement"]["verdict"] != "rounding"] == ["conv7_out"]


def test_a_fault_that_hides_at_the_output_is_found_inside():
    tensors = with_fault("conv7_out", poke(0.2))
    assert check(graphs.convnet(), IMAGE, {"y": tensors["y"]}, precision="fp16").verdict == "rounding"
    report = check(graphs.convnet(), IMAGE, tensors, precision="fp16")
    assert (report.verdict, report.node, result_of(report)["picture"]["worst_index"]) == (
        "wrong",
        "conv7",
        [0, 5, 2, 3],
    )
    assert "does not show in the outputs" in str(report)


def test_a_fault_between_shown_tensors_is_placed_between_them():
    tensors = with_fault("conv7_out", poke(1))
    report = check(graphs.convnet(), IMAGE, {name: tensors[name] for name in ("maxpool3_out", "add9_out", "y")})
    assert report.node == "add9"
    assert "one of the 6 nodes before it" in " ".join(str(report).split())


@pytest.mark.parametrize("precision", ["model", "fp16", "bf16"])
def test_small_columns_do_not_hide_beside_large_ones(precision):
    g = Graph()
    model = g.model(y=g.Add(g.input("x", [100, 6]), np.float32([-6e4] * 4 + [0, 0])))
    x = seeded.normal("x", (100, 6))
    y = all_tensors(model, {"x": x})["y"]
    assert check(model, {"x": x}, {"y": y}, precision=precision).passed
    assert check(model, {"x": x}, {"y": y * [1, 1, 1, 1, 0.5, 0.5]}, precision=precision).verdict == "wrong"


def test_flushing_to_zero_is_rounding():
    g = Graph()
    x = np.linspace(-110, 0, 400, dtype=np.float32)
    y = np.exp(x) * (np.exp(x) >= np.finfo(np.float32).tiny)
    assert check(g.model(y=g.Exp(g.input("x", [400]))), {"x": x}, {"y": y}).passed


def test_a_near_tie_excuses_only_a_near_value():
    g = Graph()
    scores = g.linear(g.input("x", [16, 64]), 64, 64)
    pixels = g.Cast(g.Mul(g.Sigmoid(scores), 255.0), to=onnx.TensorProto.UINT8)
    model = g.model(image=pixels, best=g.ArgMax(g.Add(scores, 200.0), axis=1))
    inputs = {"x": seeded.normal("x", (16, 64))}
    honest = isobit.build(model, target="cpu", precision="bf16").run(inputs)
    for change in ({}, {"image": 255 - honest["image"]}, {"best": honest["best"] * 0 - 1}):
        assert check(model, inputs, honest | change, precision="bf16").passed == (not change)


def test_nan_infinity_and_overflow_excuse_nothing_else():
    g = Graph()
    x, mask = g.input("x", [4, 8]), g.input("mask", [8])
    model = g.model(y=g.Add(x, mask), best=g.ArgMax(x, axis=1), capped=g.Tanh(g.Mul(g.Exp(mask), 1e6)))
    inputs = {"x": seeded.normal("x", (4, 8)), "mask": np.float32([0] * 7 + [-np.inf])}
    inputs["x"][0, 0] = np.nan
    honest = isobit.build(model, target="cpu").run(inputs)
    flipped = np.where(np.isinf(honest["y"]), np.inf, honest["y"])
    for change in ({}, {"y": flipped}, {"best": honest["best"] + 777}, {"best": honest["best"] + 0.9}):
        assert check(model, inputs, honest | change).passed == (not change)
    overflowed = {"mul3_out": np.float32([np.inf] * 7 + [0])}
    assert check(model, inputs, honest | overflowed, precision="fp16").verdict == "rounding"

    def runner(marked, inputs):
        tensors = isobit.build(marked, target="cpu").run(inputs)
        return tensors | (overflowed if len(tensors) > 3 else {"y": tensors["y"] + 7})

    assert check(model, inputs, runner, precision="fp16").verdict == "wrong"
    assert "a result lacks best, capped" in str(check(model, inputs, {"y": honest["y"]}, atol=1))
    assert "tests nothing" in str(check(graphs.dense(), {"x": np.full((1, 8), np.nan)}))


def test_a_wrong_shape_is_wrong():
    tensors = all_tensors(graphs.convnet(), IMAGE)
    for cut in (lambda x: x[..., 1:], lambda x: x[0]):
        report = check(graphs.convnet(), IMAGE, tensors | {"conv7_out": cut(tensors["conv7_out"])})
        assert (report.verdict, report.node) == ("wrong", "conv7")
        assert check(graphs.convnet(), IMAGE, {"y": cut(tensors["y"])}).verdict == "wrong"


def test_a_fault_that_showing_hides_is_still_wrong():
    def fusing_runner(model, inputs):
        outputs = isobit.build(model, target="cpu").run(inputs)
        return outputs if len(outputs) > 1 else {"y": outputs["y"] + 0.01}

    report = check(graphs.convnet(), IMAGE, fusing_runner)
    assert (report.verdict, report.node) == ("wrong", None)
    assert "Showing inner tensors changes the outputs of fusing_runner" in str(report)


def test_a_runner_that_cannot_show_is_judged_by_its_outputs():
    def runner(model, inputs):
        if len(onnx.load_from_string(model).graph.output) > 1:
            raise isobit.Error("there are too many outputs")
        return isobit.build(model, target="cpu").run(inputs)

    with pytest.warns(UserWarning, match="only the outputs of runner are checked"):
        assert check(graphs.dense(), None, runner).verdict == "rounding"


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_the_stated_limits_are_true(precision):
    model = graphs.convnet()
    exact = isobit._core.reference(model.SerializeToString(), IMAGE)["y"]
    limits = result_of(check(model, IMAGE, {"y": exact + 1e-4 * exact}, precision=precision))["outputs"][0]["judgement"]
    size = np.sqrt(np.mean(exact**2))
    once = np.where(np.arange(50) == 7, limits["detectable_once"] * size, 0)
    for error, margin in ((limits["detectable_everywhere"] * size, 1.05), (once, 2.5)):
        assert check(model, IMAGE, {"y": exact + error * margin}, precision=precision).verdict == "wrong"
        assert check(model, IMAGE, {"y": exact + error / margin}, precision=precision).verdict == "rounding"


@pytest.mark.parametrize("channels", [8, 64])
def test_winograds_algorithm_is_rounding(channels):
    """F(4x4, 3x3) in float32, from the points 0, 1, -1, 2, -2 and infinity."""
    points = np.array([0.0, 1, -1, 2, -2])
    scales = np.array([np.prod([p - q for q in points if q != p]) for p in points] + [1])[:, None]

    def powers(count):
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    back, of_filter, of_tile = (
        m.round(9).astype(np.float32) for m in (powers(4).T, powers(3) / scales, np.linalg.inv(powers(6)).T * scales)
    )
    x, filters = seeded.normal("x", (1, channels, 18, 18)), seeded.normal("w", (32, channels, 3, 3))
    tiles = of_tile @ np.lib.stride_tricks.sliding_window_view(x[0], (6, 6), (1, 2))[:, ::4, ::4] @ of_tile.T
    sums = sum((of_filter @ filters[:, c] @ of_filter.T)[:, None, None] * tiles[c] for c in range(channels))
    y = (back @ sums @ back.T).transpose(0, 1, 3, 2, 4).reshape(1, 32, 16, 16)
    g = Graph()
    assert_matches(g.model(y=g.Conv(g.input("x", x.shape), filters)), {"x": x}, {"y": y})


@pytest.mark.parametrize("signal", ["noise", "tone"])
@pytest.mark.parametrize("length", [30, 64, 100])
@pytest.mark.parametrize("operator", ["DFT", "inverse DFT", "STFT"])
def test_a_fast_fourier_transform_is_rounding(operator, length, signal):
    g = Graph()
    x = g.input("x", [1, length, 1])
    y = (
        g.STFT(x, 10, np.hanning(length).astype(np.float32))
        if operator == "STFT"
        else g.DFT(x, inverse=operator != "DFT")
    )
    tone = np.cos(2 * np.pi * (length * 2 // 5) * np.arange(length) / length).astype(np.float32)
    model, inputs = g.model(y=y), {"x": (tone if signal == "tone" else seeded.normal("x", (length,)))[None, :, None]}
    assert_matches(model, inputs, "onnxruntime", threads=1)
    error = 1e-4 if length == 64 else 5e-6 * length
    assert check(model, inputs, {"y": all_tensors(model, inputs)["y"] * (1 + 10 * error)}).verdict == "wrong"


@pytest.mark.parametrize(("samples", "mode"), [(0, "avg"), (1, "avg"), (2, "max")])
def test_another_roi_align_is_rounding(samples, mode):
    g = Graph()
    operands = g.input("x", [1, 4, 50, 60]), g.input("boxes", [30, 4]), np.zeros(30, np.int64)
    model = g.model(y=g.RoiAlign(*operands, output_height=5, output_width=3, sampling_ratio=samples, mode=mode))
    boxes = seeded.uniform("boxes", (30, 4), 0, 24) + np.float32([0, 0, 25, 25])
    inputs = {"x": seeded.normal("x", (1, 4, 50, 60)), "boxes": boxes}
    assert_matches(model, inputs, "onnxruntime", threads=1)
    assert check(model, inputs, {"y": all_tensors(model, inputs)["y"] * 1.001}).verdict == "wrong"


@pytest.mark.parametrize("scale", [0.01, 0.1, 3])
def test_an_erf_that_is_accurate_only_beside_one_is_rounding(scale):
    """Abramowitz and Stegun's 7.1.26 in float32, as in OpenVINO."""
    g = Graph()
    model, x = g.model(y=g.Erf(g.input("x", [4096]))), seeded.normal("x", (4096,), scale)
    factors = np.float32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0])
    y = np.sign(x) * (1 - np.polyval(factors, 1 / (1 + np.float32(0.3275911) * abs(x))) * np.exp(-x * x))
    assert check(model, {"x": x}, {"y": y}).verdict == "rounding"
    assert check(model, {"x": x}, {"y": y + np.float32(1e-6)}).verdict == "wrong"


def test_a_softplus_that_cancels_is_rounding():
    g = Graph()
    model, x = g.model(y=g.Softplus(g.input("x", [4096]))), seeded.uniform("x", (4096,), -80, 20)
    y = x + np.log1p(np.exp(-x))
    assert check(model, {"x": x}, {"y": y}).verdict == "rounding"
    assert check(model, {"x": x}, {"y": np.where(x > 5, x, y)}).verdict == "wrong"


def test_int64_clamped_to_32_bits_is_wrong_only_where_it_matters():
    g = Graph()
    x, end = g.input("x", [8], np.int64), g.Identity([2**63 - 1])
    model, inputs = g.model(y=g.Slice(x, [1], end), z=g.Div(end, 2**40)), {"x": np.arange(8)}
    tensors = all_tensors(model, inputs) | {end: np.array([2**31 - 1])}
    assert check(model, inputs, tensors).passed
    assert check(model, inputs, tensors | {end: np.array([2**31 - 2])}).verdict == "wrong"
    assert check(model, inputs, tensors | {"z": np.array([0])}).verdict == "wrong"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("stored", [True, False])
def test_the_lowest_number_in_a_mask_is_no_overflow(dtype, stored):
    g, lowest = Graph(dtype=dtype), np.finfo(dtype).min
    inputs = {
        "x": seeded.normal("x", (4, 8)).astype(dtype),
        "mask": np.eye(4, 8, dtype=dtype) * (1 if stored else lowest),
    }
    mask = g.input("mask", [4, 8])
    model = g.model(y=g.Add(g.input("x", [4, 8]), g.Mul(mask, float(lowest)) if stored else mask))
    y = all_tensors(model, inputs)["y"]
    assert check(model, inputs, {"y": y}).verdict == "rounding"
    assert check(model, inputs, {"y": np.where(y == lowest, -np.inf, y)}).verdict == "wrong"


def test_a_mask_that_a_score_carries_over_the_edge_is_overflow():
    g = Graph(dtype=np.float16)
    model = g.model(y=g.Add(g.input("x", [2]), -65504.0))
    assert check(model, {"x": np.float16([-1, -20])}, {"y": np.float16([-65504, -np.inf])}).verdict == "overflow"


def product(depth, dtype):
    g = Graph(dtype=dtype)
    a, b = (
        np.abs(seeded.normal(name, shape)).astype(dtype) for name, shape in (("a", (32, depth)), ("b", (depth, 32)))
    )
    return g.model(y=g.MatMul(g.input("a", a.shape), g.input("b", b.shape))), a, b


@pytest.mark.parametrize("half_unit", [0, 0x1000], ids=["truncated", "rounded"])
def test_tf32_is_wrong_until_it_is_declared(half_unit):
    model, a, b = product(256, np.float32)
    a10, b10 = (((x.view(np.uint32) + half_unit) & 0xFFFFE000).view(np.float32) for x in (a, b))
    report = check(model, {"a": a, "b": b}, {"y": a10 @ b10})
    assert (report.verdict, result_of(report)["explanation"]) == (
        "wrong",
        {"precision": "model", "accumulation": "tf32"},
    )
    assert "TF32 would explain it" in str(report)
    assert check(model, {"a": a, "b": b}, {"y": a10 @ b10}, accumulation="tf32").verdict == "rounding"
    assert result_of(check(model, {"a": a, "b": b}, {"y": a @ b * 1.05}))["explanation"] is None


def test_float16_accumulation_is_wrong_until_it_is_declared():
    model, a, b = product(4096, np.float16)
    y = np.zeros((32, 32), np.float16)
    for k in range(0, 4096, 16):
        y = (y + a[:, k : k + 16].astype(np.float32) @ b[k : k + 16].astype(np.float32)).astype(np.float16)
    report = check(model, {"a": a, "b": b}, {"y": y})
    assert (report.verdict, result_of(report)["explanation"]["accumulation"]) == ("wrong", "fp16")
    assert check(model, {"a": a, "b": b}, {"y": y}, accumulation="fp16").verdict == "rounding"


def test_undeclared_float16_is_named():
    report = check(graphs.convnet(), IMAGE, all_tensors(graphs.convnet(), IMAGE, precision="fp16"))
    assert (report.verdict, result_of(report)["explanation"]["precision"]) == ("wrong", "fp16")


def test_the_bias_of_truncating_tensor_cores_is_allowed():
    g = Graph()
    model = g.model(y=g.MatMul(g.input("a", [8, 2**17]), g.input("b", [2**17, 8])))
    inputs = {"a": seeded.uniform("a", (8, 2**17), 0, 1), "b": seeded.uniform("b", (2**17, 8), 0, 1)}
    report = check(model, inputs, precision="fp16", emulate="sm_90", inner=False)
    output = result_of(report)["outputs"][0]
    assert output["difference"]["actual"]["mean"] < output["difference"]["expected"]["mean"] * (1 - 2e-4)
    assert report.verdict == "rounding"


DECISIONS = {
    "argmax": lambda g, scores: g.ArgMax(g.Add(scores, 20.0), axis=1),
    "comparison": lambda g, scores: g.Greater(scores, 0.7),
    "floor": lambda g, scores: g.Floor(g.Mul(scores, 4.0)),
    "selection": lambda g, scores: g.Where(g.Less(scores, 0.7), scores, -5.0),
}


@pytest.mark.parametrize("inner", [True, False])
@pytest.mark.parametrize("decision", DECISIONS)
def test_near_ties_may_fall_either_way(decision, inner):
    g = Graph()
    model = g.model(y=DECISIONS[decision](g, g.linear(g.input("x", [2000, 16]), 16, 40)))
    inputs = {"x": seeded.normal("x", (2000, 16))}
    report = check(model, inputs, precision="fp16", inner=inner)
    assert report.verdict == "rounding"
    assert 0 < result_of(report)["outputs"][0]["judgement"]["near_ties"] < 400
    y = all_tensors(model, inputs, precision="fp16")["y"]
    y[[0, 1]] = y[[1, 0]]
    assert check(model, inputs, {"y": y}, precision="fp16").verdict == "wrong"


@pytest.mark.parametrize("inner", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_detections_may_change_their_order_and_number(seed, inner):
    g = Graph()
    boxes, scores = (
        g.input("boxes", [1, 250, 4]),
        g.Sigmoid(g.MatMul(g.weights(1, 1, 16, fan_in=40000), g.input("x", [1, 16, 250]))),
    )
    limits = np.array([250]), np.float32([0.5]), np.float32([0.5])
    kept = g.NonMaxSuppression(boxes, scores, *limits, center_point_box=1)
    model = g.model(y=g.Gather(boxes, g.Gather(kept, 2, axis=1), axis=1))
    places = seeded.uniform(f"boxes{seed}", (1, 250, 4), 1, 2) * np.float32([20, 20, 1, 1])
    inputs = {"boxes": places, "x": seeded.normal(f"x{seed}", (1, 16, 250))}
    report = check(model, inputs, precision="fp16", inner=inner)
    assert (report.verdict, result_of(report)["outputs"][0]["judgement"]["near_ties"] > 0) == ("rounding", True)
    y = all_tensors(model, inputs, precision="fp16")["y"]
    for faulty in (y[:, :10], y + 500):
        assert check(model, inputs, {"y": faulty}, precision="fp16").verdict == "wrong"


def test_a_loop_that_noise_keeps_from_settling():
    """Newton's square roots, until a step moves none of them by more than 1e-6."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17]> roots (float[64] x) => (float[64] y) <bool yes = {1}> {
            y = Loop("", yes, x) <body = step (int64 i, bool going, float[64] old) => (bool moved, float[64] new) {
                half = Constant <value = float {0.5}> ()
                small = Constant <value = float {1e-6}> ()
                quotient = Div(x, old)
                sum = Add(old, quotient)
                new = Mul(sum, half)
                change = Sub(new, old)
                size = Abs(change)
                most = ReduceMax <keepdims = 0> (size)
                moved = Greater(most, small)
            }>
        }""")
    x = seeded.uniform("x", (64,), 1, 9)
    assert check(model, {"x": x}, {"y": np.sqrt(x).astype(np.float16)}, precision="fp16").verdict == "rounding"
    assert check(model, {"x": x}, {"y": np.sqrt(x) * 1.1}, precision="fp16").verdict == "wrong"


def test_equal_terms_in_one_chain_are_rounding():
    g = Graph()
    model, x = g.model(y=g.ReduceSum(g.input("x", [4, 5000]), [1])), np.full((4, 5000), 0.1, np.float32)
    assert check(model, {"x": x}, {"y": np.cumsum(x, 1)[:, -1:]}).verdict == "rounding"


def test_two_results_are_compared_and_tolerances_decide():
    model, x = gelu_residual(np.float32)
    y = all_tensors(model, {"x": x})["y"]
    other = y.copy()
    other[5] += 0.25
    report = check(model, {"x": x}, {"y": other}, against={"y": y}, atol=0.3)
    assert (report.verdict, report.passed) == ("wrong", True)
    (comparison,) = report.to_dict()["comparisons"]
    found = comparison["outputs"][0]["difference"]
    assert (found["unequal"], found["absolute"]["largest_at"], found["relative"]["largest_at"]) == (1, [5], [5])
    assert found["smallest_tolerance"] == found["absolute"]["largest"] == pytest.approx(0.25)
    assert found["cosine"] == pytest.approx(other @ y / np.linalg.norm(other) / np.linalg.norm(y), abs=1e-6)
    assert (found["actual"]["mean"], found["actual"]["deviation"]) == pytest.approx(
        (other.mean(), other.std()), rel=1e-5
    )
    assert not check(model, {"x": x}, {"y": other}, against={"y": y}, atol={"y": 0.2}).passed
    assert not check(model, {"x": x}, atol=0, rtol=0).passed


def test_the_report_does_not_depend_on_the_threads():
    one, three = (check(graphs.convnet(), precision="fp16", threads=n, seed=5).to_dict() for n in (1, 3))
    assert json.dumps(one, allow_nan=False) == json.dumps(three)
    assert one["seed"] == 5


def test_generated_inputs_suit_the_model():
    g = Graph()
    ids, mask = g.input("ids", ["batch", "length"], np.int64), g.input("attention_mask", ["batch", "length"], np.int64)
    words = g.Gather(g.weights(50, 8), g.Reshape(g.Cast(ids, to=onnx.TensorProto.INT32), [-1]))
    seen = {}

    def runner(model, inputs):
        seen.update(inputs)
        session = onnxruntime.InferenceSession(model)
        return dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs), strict=True))

    assert check(g.model(y=words, z=g.ReduceSum(mask)), candidate=runner).passed
    assert seen["ids"].shape == (1, 16)
    assert 0 <= seen["ids"].min() < 25 < seen["ids"].max() < 50
    assert seen["attention_mask"].tolist() == [[1] * 12 + [0] * 4]


def test_the_self_check(target):
    def drifted(candidate, model=None, **options):
        report = check(model or graphs.dense(), None, candidate, self_check=True, **options)
        trials = report.to_dict()["self_check"]
        assert report.passed == (not any(trial["drifted"] for trial in trials))
        return [trial["change"] for trial in trials if trial["drifted"] or trial["skipped"]]

    def nudged(when):
        def runner(model, inputs):
            outputs = isobit.build(model, target="cpu").run(inputs)
            return outputs | {"y": np.nextafter(outputs["y"], np.float32(9))} if when(inputs, outputs) else outputs

        return runner

    calls = iter(range(99))
    assert drifted("isobit", target=target, precision="fp16") == []
    assert drifted(nudged(lambda inputs, _: len(inputs["x"]) > 1)) == ["a larger batch"]
    assert drifted(nudged(lambda _, outputs: len(outputs) > 1)) == ["marked outputs"]
    assert drifted(nudged(lambda *_: next(calls) == 5)) == ["build 3"]
    g = Graph()
    mixing = g.model(y=g.Softmax(g.input("x", ["batch", 8]), axis=0))
    assert "the model mixes its samples" in str(check(mixing, self_check=True))


def test_an_engine_is_judged_at_its_own_precision():
    engine = isobit.build(graphs.convnet(), target="cpu", precision="fp16")
    assert result_of(assert_matches(graphs.convnet(), IMAGE, engine))["precision"] == "fp16"


def test_assert_matches_fails_with_the_report():
    with pytest.raises(AssertionError, match=r"WRONG: the candidate goes wrong at 'conv7' \(Conv\)"):
        assert_matches(graphs.convnet(), IMAGE, with_fault("conv7_out", poke(1)))


def test_progress_is_reported_and_can_end_a_check():
    stages = set()
    check(graphs.dense(), progress=lambda stage, *_: stages.add(stage))
    assert {"simulating rounding", "checking node by node"} <= stages

    def interrupt(stage, done, _):
        if stage == "simulating rounding" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(graphs.dense(), progress=interrupt)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {}}, "input 'x' is missing"),
        ({"inputs": {"x": np.ones((1, 8)), "z": np.ones(1)}}, "input 'z' is not one of the model's"),
        ({"inputs": {"x": np.ones((1, 7))}}, r"input 'x' is float32 \[1, 7\]"),
        ({"inputs": [np.ones((1, 8))]}, "pass a dict"),
        ({"candidate": {"z": np.ones(1)}}, "none of the model's outputs; use its names: y"),
        ({"candidate": {"y": "text"}}, "tensor 'y'"),
        ({"candidate": "tensorrt"}, "the candidate is 'tensorrt'"),
        ({"candidate": lambda *_: [1]}, "return a dict"),
        ({"precision": "fp8"}, "precision='fp8' is not known"),
        ({"atol": -1}, "atol has the value -1"),
        ({"rtol": {"z": 1}}, "a tolerance names 'z'"),
        ({"tolerance": 1}, "no argument 'tolerance'"),
        ({"candidate": {"y": np.ones((1, 5))}, "self_check": True}, "saved outputs cannot"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(isobit.Error, match=message):
        check(graphs.dense(), **arguments)
