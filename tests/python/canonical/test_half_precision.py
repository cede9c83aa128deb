"""precision="fp16" and "bf16" keep normalisations, softmax and constants out of range safe."""

import numpy as np
import onnx
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import EPSILON, assert_same_bits, reference, relative_error

LOWEST = float(np.finfo(np.float32).min)
both_precisions = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def assert_accurate(model, inputs, target, precision):
    """Each model here is a few roundings deep, and an overflow or underflow inside it costs all of its digits."""
    exact = reference(model, inputs)
    for name, y in isobit.build(model, target=target, precision=precision, tune="none").run(inputs).items():
        assert y.dtype == np.float32
        assert relative_error(y, exact[name]) < 4 * EPSILON[precision], name


def spelt_rms_norm(g, x):
    return g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), axes=[-1]), 1e-12))))


def spelt_variance_by_product(g, x):
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), axes=[-1]), 1e-12)))


NORMALISATIONS = {
    "layer norm": lambda g, x: g.LayerNormalization(x, g.weights(768), g.weights(768), epsilon=1e-12),
    "spelt layer norm": lambda g, x: g.spelt_layer_norm(x, 768),
    "spelt layer norm with a product": spelt_variance_by_product,
    "spelt rms norm": spelt_rms_norm,
    "instance norm": lambda g, x: g.InstanceNormalization(x, g.weights(3), g.weights(3), epsilon=1e-12),
    "spelt unit length": lambda g, x: g.Div(x, g.Clip(g.ReduceL2(x, axes=[-1]), 1e-12)),
}


@both_precisions
@pytest.mark.parametrize("normalisation", NORMALISATIONS)
@pytest.mark.parametrize("scale", [1e-4, 5000], ids=["squares underflow", "squares overflow"])
def test_normalisations(target, precision, normalisation, scale):
    g = graphs.Graph()
    # The product puts the normalisation's input in 16 bits, as it is inside a network.
    x = g.MatMul(g.input("x", [2, 3, 768]), np.eye(768, dtype=np.float32))
    x_values = seeded.normal("x", (2, 3, 768), scale)
    x_values[0, 0] = 0  # only the epsilon, which float16 cannot hold, keeps this row from being 0 / 0
    assert_accurate(g.model(y=NORMALISATIONS[normalisation](g, x)), {"x": x_values}, target, precision)


@both_precisions
def test_batch_norm_with_a_variance_out_of_range(target, precision):
    g = graphs.Graph()
    statistics = [np.full(4, value, np.float32) for value in (1, 0, 100, 4e6)]
    model = g.model(y=g.BatchNormalization(g.Relu(g.input("x", [2, 4, 5, 5])), *statistics))
    assert_accurate(model, {"x": seeded.normal("x", (2, 4, 5, 5), 2000)}, target, precision)


SOFTMAXES = {
    "softmax": lambda g, x: g.Softmax(x),
    "log softmax": lambda g, x: g.LogSoftmax(x),
    "spelt softmax": lambda g, x: g.spelt_softmax(x),
    "spelt softmax without its maximum": lambda g, x: g.Div(powers := g.Exp(x), g.ReduceSum(powers, [-1])),
}


@both_precisions
@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_softmax_of_large_scores(target, precision, softmax):
    g = graphs.Graph()
    model = g.model(y=SOFTMAXES[softmax](g, g.Relu(g.input("x", [4, 500]))))
    assert_accurate(model, {"x": seeded.integers("x", (4, 500), 0, 40).astype(np.float32)}, target, precision)


@both_precisions
def test_a_mean_whose_sum_is_out_of_range(target, precision):
    g = graphs.Graph()
    x = g.Relu(g.input("x", [1, 3, 100, 100]))
    model = g.model(pooled=g.GlobalAveragePool(x), mean=g.ReduceMean(x, axes=[2, 3]))
    assert_accurate(model, {"x": seeded.uniform("x", (1, 3, 100, 100), 50, 100)}, target, precision)


MASKS = {
    "product": lambda g, x, keep, value: g.Add(x, g.Mul(g.Sub(1.0, g.Cast(keep, to=onnx.TensorProto.FLOAT)), value)),
    "chosen bias": lambda g, x, keep, value: g.Add(x, g.Where(keep, 0.0, value)),
    "chosen score": lambda g, x, keep, value: g.Where(keep, x, value),
}


@both_precisions
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("value", [-1e12, LOWEST])
@pytest.mark.parametrize("softmax", ["softmax", "spelt softmax"])
def test_masks_out_of_range(target, precision, mask, value, softmax):
    g = graphs.Graph()
    q, k, v = g.input("q", [3, 9, 16]), g.input("k", [3, 16, 20]), g.input("v", [3, 20, 16])
    scores = MASKS[mask](g, g.Mul(g.MatMul(q, k), 0.25), g.input("keep", [3, 1, 20], bool), value)
    model = g.model(y=g.MatMul(SOFTMAXES[softmax](g, scores), v))
    inputs = {
        "q": seeded.normal("q", (3, 9, 16)),
        "k": seeded.normal("k", (3, 16, 20)),
        "v": seeded.normal("v", (3, 20, 16)),
    }
    assert_accurate(model, inputs | {"keep": np.arange(20) < np.reshape([20, 7, 1], (3, 1, 1))}, target, precision)
    # With every key masked, float32 gives their mean. An infinite mask would give NaN.
    engine = isobit.build(model, target=target, precision=precision, tune="none")
    assert np.isfinite(engine.run(inputs | {"keep": np.zeros((3, 1, 20), bool)})["y"]).all()


@both_precisions
@pytest.mark.parametrize("masked", [-1e12, LOWEST])
def test_a_transformer_layer_in_small_operators(target, precision, masked):
    assert_accurate(graphs.encoder(masked), graphs.encoder_inputs([40, 3, 17]), target, precision)


@both_precisions
def test_the_precision_is_used_and_the_interface_keeps_its_types(target, precision):
    model, inputs = graphs.dense(), {"x": seeded.normal("x", (50, 8))}
    engine, single = (isobit.build(model, target=target, precision=p) for p in (precision, "model"))
    assert (engine.inputs, engine.outputs) == (single.inputs, single.outputs)
    assert engine.fingerprint != single.fingerprint
    error = relative_error(engine.run(inputs)["y"], single.run(inputs)["y"].astype(np.float64))
    assert EPSILON[precision] / 16 < error < EPSILON[precision]


@pytest.mark.parametrize("keep", [["MatMul"], ["matmul0"]], ids=["by type", "by name"])
def test_keep_fp32(target, keep):
    g = graphs.Graph()
    model = g.model(y=g.MatMul(g.input("x", [4, 8]), g.weights(8, 5)))
    inputs = {"x": seeded.normal("x", (4, 8), 1e6)}
    assert not np.isfinite(isobit.build(model, target=target, precision="fp16").run(inputs)["y"]).all()
    kept = isobit.build(model, target=target, precision="fp16", keep_fp32=keep)
    assert_same_bits(kept.run(inputs), isobit.build(model, target=target).run(inputs))


def learned_queries(batch):
    """As in a detector's decoder: queries that are the same for each sample pass a layer before they meet the input."""
    g = graphs.Graph()
    x = g.input("x", [batch, 6, 32])
    queries = g.Expand(g.weights(1, 6, 32), g.Shape(x))
    scores = g.MatMul(g.linear(queries, 32, 32), g.Transpose(queries, perm=[0, 2, 1]))
    mixed = g.MatMul(g.Softmax(g.Mul(scores, 0.125), axis=-1), queries)
    queries = g.LayerNormalization(g.Add(queries, mixed), g.weights(32), g.weights(32))
    return g.model(y=g.linear(g.Add(g.MatMul(x, g.weights(32, 32, fan_in=32)), queries), 32, 8))


@both_precisions
@pytest.mark.parametrize("declared", [1, 3])
def test_a_layer_of_constants_has_the_same_bits_whether_or_not_the_model_fixes_the_batch(target, precision, declared):
    inputs = {"x": seeded.normal("x", (declared, 6, 32))}
    fixed, dynamic = (
        isobit.build(learned_queries(batch), target=target, precision=precision, tune="none").run(inputs)
        for batch in (declared, "batch")
    )
    assert_same_bits(fixed, dynamic)


@pytest.mark.parametrize(("rows", "stored"), [(1024, np.float16), (1023, np.float32)])
def test_a_large_embedding_table_is_rounded_like_other_weights(target, rows, stored):
    g, table, ids = graphs.Graph(), seeded.normal("table", (rows, 64)), np.array([5, 0, rows - 1])
    model = g.model(y=g.Gather(table, g.input("ids", ["count"], np.int64)))
    engine = isobit.build(model, target=target, precision="fp16", tune="none")
    assert_same_bits(engine.run({"ids": ids})["y"], table[ids].astype(stored).astype(np.float32))
    assert engine.describe()["memory"]["weights"] == table.astype(stored).nbytes


@both_precisions
def test_the_angles_of_a_rotary_embedding_stay_in_float32(target, precision):
    g = graphs.Graph()
    positions = g.Cast(g.input("positions", [1, "length"], np.int64), to=onnx.TensorProto.FLOAT)
    model = g.model(y=g.Cos(g.MatMul(np.float32([[1], [0.3], [0.01]]), positions)))
    assert_accurate(model, {"positions": np.arange(4000)[None]}, target, precision)
