"""`calibrate` and `keep_fp32` leave in float32 what float16 cannot hold, and nothing else."""

import logging
import re

import numpy as np
import onnx
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import EPSILON, assert_same_bits, cpu_twin, reference, relative_error

X = {"x": seeded.normal("x", (2, 12, 16))}


def product(g, x, gain=1.0):
    return g.MatMul(x, g.weights(16, 16, fan_in=16 / gain**2))


def large(g, x):
    """About 1e6, from weights and an operand that fit."""
    return product(g, product(g, x, 1e3), 1e3)


def attention(g, q, k, v):
    return g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.25)), v)


def body(g, inputs, outputs):
    """A subgraph of the nodes that `outputs` adds to `g`."""
    first = len(g.nodes)
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs()]
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in g.nodes[first:]]
    for node in nodes:
        node.name = f"inner_{node.name}"
    # The placeholders keep the names of later nodes apart from these.
    g.nodes[first:] = [
        onnx.helper.make_node("Constant", [], [f"unused{first + i}"], value_int=0) for i in range(len(nodes))
    ]
    return onnx.helper.make_graph(nodes, "body", [onnx.helper.make_empty_tensor_value_info(x) for x in inputs], results)


def in_a_branch(g, x):
    never, always = body(g, [], lambda: [product(g, x)]), body(g, [], lambda: [large(g, x)])
    return g.If(g.Less(g.ReduceMax(x, keepdims=0), 0.0), then_branch=never, else_branch=always)


def in_one_iteration(g, x):
    def step():
        gain = g.Gather(np.float32([1, 1e3, 1]), "i")
        return [g.Identity("go"), g.Add("sum", product(g, g.Mul(x, gain), 1e3))]

    return g.Loop(np.int64(3), np.True_, x, body=body(g, ["i", "go", "sum"], step))


# Each model, and the nodes that calibration must keep.
OVERFLOWS = {
    "a product's result": (large, {"matmul1"}),
    "a product's operand": (lambda g, x: product(g, g.Mul(x, g.Mul(g.Abs(x), 6e4)), 1e-3), {"matmul3"}),
    "a residual before a norm": (
        lambda g, x: product(g, g.LayerNormalization(g.Add(x, large(g, x)), g.weights(16))),
        {"matmul1"},
    ),
    "a map": (lambda g, x: g.Mul(product(g, x, 1e3), product(g, x, 1e3)), {"mul2"}),
    "a concatenation": (lambda g, x: g.Concat(product(g, x), g.Mul(g.Mul(x, 1e3), 1e3), axis=1), {"concat3"}),
    "a convolution": (lambda g, x: g.Conv(product(g, x, 1e3), g.weights(8, 12, 3, fan_in=1e-4)), {"conv1"}),
    "attention's values": (lambda g, x: attention(g, x, x, large(g, x)), {"matmul1", "matmul6"}),
    "a branch": (in_a_branch, {"inner_matmul2"}),
    "one iteration of a loop": (in_one_iteration, {"inner_matmul3"}),
}


def model_of(function):
    g = graphs.Graph()
    return g.model(y=function(g, g.input("x", ["batch", 12, 16])))


def half(model, target="cpu", **options):
    return isobit.build(model, target=target, precision="fp16", tune="none", **options)


@pytest.fixture
def kept(caplog):
    """Gives the nodes that the latest calibration says it kept."""
    caplog.set_level(logging.INFO, "isobit")
    return lambda: set(re.findall(r"'(\w+)' \(", [text for text in caplog.messages if "Calibration" in text][-1]))


@pytest.mark.parametrize("case", OVERFLOWS)
def test_what_overflows_is_kept(target, case, kept):
    function, nodes = OVERFLOWS[case]
    model = model_of(function)
    assert not np.isfinite(half(model).run(X)["y"]).all()
    y = half(model, target, calibrate=X).run(X)["y"]
    assert kept() == nodes
    assert relative_error(y, reference(model, X)["y"]) < 4 * EPSILON["fp16"]


def large_scores(g, x):
    return attention(g, product(g, x, 1e3), product(g, x, 1e3), x)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("model", "sample"),
    [
        (graphs.encoder(), graphs.encoder_inputs([9, 4])),
        (graphs.encoder(-np.inf), graphs.encoder_inputs([9, 4])),
        (model_of(large_scores), X),
        (model_of(product), {"x": np.full((1, 12, 16), np.inf, np.float32)}),
        (model_of(product), {"x": X["x"][:0]}),
    ],
    ids=["a mask", "a mask with NaN", "attention's scores", "infinities", "an empty sample"],
)
def test_what_is_safe_is_not_kept(model, sample, precision, kept):
    calibrated = isobit.build(model, target="cpu", precision=precision, calibrate=sample)
    assert kept() == set()
    assert calibrated.fingerprint == cpu_twin(model, precision, "ieee").fingerprint


def test_a_large_result_keeps_its_16_bit_operands():
    """So it stays on tensor cores, whose bits the fingerprint then has to tell from the others."""
    model, sample = model_of(lambda g, x: product(g, x, 1e3)), {"x": X["x"] * 1e3}
    assert half(model, calibrate=sample).fingerprint != half(model).fingerprint
    assert half(model, calibrate=sample).fingerprint != half(model, calibrate=sample, emulate="sm_90").fingerprint


@pytest.mark.parametrize(("peak", "nodes"), [(16376, set()), (-16377, {"matmul0"})])
def test_the_margin_is_a_factor_of_four(peak, nodes, kept):
    model = model_of(lambda g, x: g.MatMul(x, np.eye(16, dtype=np.float32)))
    x = X["x"].copy()
    x[1, 5, 7], x[0, 0, 0] = peak, np.nan
    half(model, calibrate={"x": x})
    assert kept() == nodes


def test_every_sample_counts_even_from_one_buffer(kept):
    def samples():
        x = np.empty((1, 12, 16), np.float32)
        for scale in (1e-4, 1, 1e-4):
            x[:] = X["x"][0] * scale
            yield {"x": x}

    half(model_of(large), calibrate=next(samples()))
    assert kept() == set()
    half(model_of(large), calibrate=samples())
    assert kept() == {"matmul1"}


def test_the_choice_depends_on_the_samples_alone(target, tmp_path):
    def network(order):
        g = graphs.Graph()
        x = g.input("x", ["batch", 12, 16])
        weights = [g.weights(16, 16, fan_in=16e-6) for _ in range(3)]
        parts = {i: g.MatMul(x, weights[i]) for i in order}
        return g.model(y=g.Mul(attention(g, parts[0], parts[1], parts[2]), parts[2]))

    model = network([0, 1, 2])
    engine = half(model, target, calibrate=X)
    expected = engine.run(X)
    assert np.isfinite(expected["y"]).all()
    assert engine.fingerprint != half(model, target).fingerprint
    engine.save(tmp_path / "engine")
    for other in (
        isobit.load(tmp_path / "engine", target=target),
        half(model, target, calibrate=X, outputs="all"),
        half(model, target, calibrate=X, shapes={"x": (2, 12, 16)}, schedule_seed=1),
        half(model, target, calibrate=[{"x": X["x"][1:]}, {"x": X["x"][:1]}], threads=1),
        half(network([2, 1, 0]), target, calibrate=X),
    ):
        assert other.fingerprint == engine.fingerprint
        assert_same_bits(other.run(X), expected)
    assert_same_bits(half(model, target, calibrate=X, arithmetic="ieee").run(X), half(model, calibrate=X).run(X))


@pytest.mark.parametrize(
    ("calibrate", "cause"),
    [
        ([], "no sample"),
        (X["x"], "sample 0.*dict"),
        ([X, {}], "sample 1.*'x' is missing"),
        (X | {"z": X["x"]}, "'z' is not an input"),
        ({"x": [1.0]}, "'x'.*list"),
        ({"x": X["x"].astype(np.float64)}, "'x'.*float64"),
        ({"x": X["x"][:, :5]}, r"'x'.*\[2, 5, 16\]"),
    ],
)
def test_bad_samples(calibrate, cause):
    with pytest.raises(isobit.Error, match=f"calibrate.*{cause}"):
        half(model_of(large), calibrate=calibrate)


def test_calibration_needs_a_16_bit_precision():
    with pytest.raises(isobit.Error, match="fp16"):
        isobit.build(model_of(large), target="cpu", calibrate=X)


@pytest.mark.parametrize(
    ("case", "keep"),
    [
        ("a map", "mul3"),
        ("a map", "Mul"),
        ("a convolution", "conv2"),
        ("a convolution", "Conv"),
        ("a residual before a norm", "matmul2"),
        ("attention's values", ["matmul2", "matmul7"]),
        ("a branch", "If"),
        ("one iteration of a loop", "inner_matmul4"),
    ],
)
def test_keep_fp32_keeps_what_it_names_and_no_more(target, case, keep):
    model = model_of(lambda g, x: OVERFLOWS[case][0](g, product(g, x)))
    error = relative_error(half(model, target, keep_fp32=keep).run(X)["y"], reference(model, X)["y"])
    # The first product, at least, is still in 16 bits.
    assert EPSILON["fp16"] / 16 < error < 4 * EPSILON["fp16"]
