"""The CPU's own kernels give the bits of the plainer ways to compute the same thing."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits, cpu_instruction_sets
from graphs import Graph


@pytest.fixture(params=cpu_instruction_sets())
def build(request, monkeypatch):
    monkeypatch.setenv("ISOBIT_CPU_ISA", request.param)
    return lambda model, **options: isobit.build(model, target="cpu", cache=False, **options)


def kinds(engine):
    return [kernel["kind"] for kernel in engine.describe()["kernels"]]


def random_geometry(seed):
    random = np.random.default_rng(seed)
    axes = int(random.integers(1, 4))
    taps, strides, dilations = (random.integers(1, most + 1, axes) for most in (5 if axes < 3 else 3, 2, 2))
    pads = random.integers(0, 4, 2 * axes)
    least = np.maximum((taps - 1) * dilations + 1 - pads[:axes] - pads[axes:], 1)
    space = least + random.integers(0, (300, 20, 7)[axes - 1], axes)
    return taps.tolist(), space.tolist(), pads.tolist(), {"strides": strides.tolist(), "dilations": dilations.tolist()}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("special", [None, np.inf, np.nan])
def test_padding_counts_as_zeros(build, seed, special):
    """Taps in the padding are skipped, unless zero times some weight is not zero."""
    taps, space, pads, geometry = random_geometry(seed)
    channels, columns = (9, 40, 70)[seed % 3], (7, 33, 80, 130)[seed % 4]
    weights = seeded.normal("filter", (columns, channels, *taps))
    if special is not None:
        weights[1].flat[0] = special
    x = seeded.normal("x", (2, channels, *space))
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[: len(taps)], pads[len(taps) :], strict=True)])

    def run(x, pads):
        g = Graph()
        return build(g.model(y=g.Relu(g.Conv(g.input("x", x.shape), weights, pads=pads, **geometry)))).run({"x": x})

    assert_same_bits(run(x, pads), run(padded, [0] * len(pads)))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("special", [None, np.inf])
def test_the_zeros_of_an_input_may_be_skipped(build, seed, special, monkeypatch):
    """The portable product skips none. Tiny terms give sums of -0, and some epilogues cannot stay in registers."""
    taps, space, pads, geometry = random_geometry(seed)
    channels, columns = (64, 45, 150)[seed % 3], (64, 80, 128, 200)[seed % 4]
    weights = seeded.normal("filter", (columns, channels, *taps))
    weights[2] *= 1e-30
    if special is not None:
        weights[1].flat[0] = special
    x = seeded.normal("x", (2, channels, *space))
    x[0] *= 1e-30
    x *= seeded.normal("kept", x.shape) > 1
    x[1].flat[[5, -1]] = np.nan, np.inf
    g = Graph()
    y = g.Conv(g.input("x", x.shape), weights, pads=pads, **geometry)
    rows = g.input("rows", (x.size // channels, channels))
    product = g.MatMul(rows, weights.reshape(columns, channels, -1)[..., 0].T.copy())
    model = g.model(y=g.Div(y, g.Cos(y)) if seed % 2 else y, z=g.Mul(product, g.Sigmoid(product)))
    inputs = {"x": x, "rows": np.moveaxis(x, 1, -1).reshape(-1, channels)}
    found = build(model).run(inputs)
    monkeypatch.setenv("ISOBIT_CPU_ISA", "portable")
    assert_same_bits(found, isobit.build(model, target="cpu").run(inputs))


@pytest.mark.parametrize("seed", range(12))
def test_a_depthwise_convolution_is_a_chain_over_its_taps(build, seed):
    taps, space, pads, geometry = random_geometry(seed)
    channels = (2, 15, 16, 50, 64, 137)[seed % 6]
    weights = seeded.normal("filter", (channels, 1, *taps))
    x = seeded.normal("x", (2, channels, *space))

    def run(weights):
        g = Graph()
        y = g.Conv(g.input("x", x.shape), weights, pads=pads, group=channels, **geometry)
        return build(g.model(y=y)).run({"x": x})["y"]

    # With two filters for each channel it is an unrolled program.
    assert_same_bits(run(weights), run(np.repeat(weights, 2, 0))[:, ::2])


@pytest.mark.parametrize("seed", range(12))
def test_thin_groups_have_the_bits_of_each_group_alone(build, seed):
    taps, space, pads, geometry = random_geometry(seed)
    channels, groups = (2, 4, 8)[seed % 3], (2, 3, 9, 19)[seed % 4]
    weights = seeded.normal("filter", (groups * channels, channels, *taps))
    x = seeded.normal("x", (2, groups * channels, *space))
    x[0, 1].flat[0] = np.inf

    def run(weights):
        g = Graph()
        y = g.Conv(g.input("x", x.shape), weights, pads=pads, group=groups, **geometry)
        return build(g.model(y=y)).run({"x": x})["y"]

    # With more filters than channels, each group is a product of its own.
    assert_same_bits(run(weights), run(np.repeat(weights, 2, 0))[:, ::2])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("stored_in_float32", [False, True])
def test_16_bit_weights_stay_16_bit(build, half, stored_in_float32, tmp_path):
    weights = seeded.normal("w", (600, 200)).astype(half)
    weights[:2, 0] = ml_dtypes.finfo(half).smallest_subnormal, -0.0
    dtype = np.float32 if stored_in_float32 else half
    g, given = Graph(dtype=dtype), Graph()
    engine = build(g.model(y=g.MatMul(g.input("x", ["rows", 600]), weights.astype(dtype))))
    wide = build(given.model(y=given.MatMul(given.input("x", ["rows", 600]), given.input("w", weights.shape))))
    assert engine.describe()["memory"]["weights"] < 1.5 * weights.nbytes
    engine.save(tmp_path / "saved.isobit")
    loaded = isobit.load(tmp_path / "saved.isobit", target="cpu")
    for rows in (1, 3, 4, 5, 50):
        x = seeded.normal("x", (rows, 600)).astype(dtype)
        expected = wide.run({"x": x.astype(np.float32), "w": weights.astype(np.float32)})["y"].astype(dtype)
        assert_same_bits(engine.run({"x": x})["y"], expected)
        assert_same_bits(loaded.run({"x": x})["y"], expected)


@pytest.mark.parametrize("columns", [1, 2, 3, 4])
def test_a_thin_product_has_the_bits_of_a_wide_one(build, columns):
    def run(b):
        g = Graph()
        return build(g.model(y=g.MatMul(g.input("a", (3, 9, 300)), g.input("b", b.shape)))).run({"a": a, "b": b})["y"]

    a, b = seeded.normal("a", (3, 9, 300)), seeded.normal("b", (3, 300, 40))
    assert_same_bits(run(b[..., :columns].copy()), run(b)[..., :columns])


def test_float16_conversions_keep_every_value(build):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    # Each number, the ties between them, and the neighbours of both.
    x = (exact.view(np.uint32) + np.uint32([[0], [1], [0xFFF], [0x1000], [0x1001]])).view(np.float32)
    g = Graph()
    narrow = g.Cast(g.input("x", x.shape), to=10)
    wide = g.Cast(g.input("h", halves.shape, np.float16), to=1)
    found = build(g.model(narrow=narrow, rounded=g.Cast(narrow, to=1), wide=wide)).run({"x": x, "h": halves})
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(np.float16)
    assert_same_bits(found, {"narrow": expected, "rounded": expected.astype(np.float32), "wide": exact})
    assert np.all(found["narrow"].view(np.uint16)[np.isnan(x)] == 0x7FFF)


EPILOGUES = {
    "clip": lambda g, y: g.Clip(y, -0.5, 0.25),
    "max with minus zero": lambda g, y: g.Max(y, -0.0),
    "residual": lambda g, y: g.Relu(g.Add(g.input("z", ["rows", 77]), y)),
    "gate": lambda g, y: g.Mul(g.Sigmoid(y), g.input("z", ["rows", 77])),
    "by column": lambda g, y: g.Div(g.weights(77), g.Sub(y, g.weights(77))),
    "square": lambda g, y: g.Add(*[g.Mul(y, y)] * 2),
    "used twice": lambda g, y: g.Sub(g.Tanh(y), y),
    "gelu": lambda g, y: g.gelu(y),
    "hard swish": lambda g, y: g.HardSwish(y),
    "gated by itself": lambda g, y: g.Mul(y, g.Tanh(g.Softplus(y))),
    "scaled": lambda g, y: g.Min(g.Mul(y, g.weights(77)), g.weights(77)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_has_the_bits_of_a_kernel_of_its_own(build, name):
    def engine(source):
        g = Graph()
        y = source(g)
        return build(g.model(y=EPILOGUES[name](g, y), product=y))

    weights = seeded.normal("w", (300, 77), 0.1)
    fused = engine(lambda g: g.MatMul(g.input("x", ["rows", 300]), weights))
    alone = engine(lambda g: (g.constant(weights), g.input("x", ["rows", 77]))[1])
    assert kinds(fused) == ["contraction"]
    for rows in (1, 7, 29):
        inputs = {port.name: seeded.normal(port.name, (rows, port.shape[1])) for port in fused.inputs}
        inputs["x"][0] = 0
        found = fused.run(inputs)
        assert_same_bits(found, alone.run(inputs | {"x": found["product"]}))


@pytest.mark.parametrize("biases", [(), ("keys",), ("transposed",), ("queries", "whole")])
@pytest.mark.parametrize("guarded", [False, True])
def test_attention_has_the_bits_of_its_three_steps(build, biases, guarded):
    shapes = {"keys": [1, "k"], "queries": ["q", 1], "whole": [3, "q", "k"], "transposed": ["k", "q"]}
    shapes = {"q": [3, "q", 24], "k": [3, "k", 24], "v": [3, "k", 72]} | {name: shapes[name] for name in biases}
    g = Graph()
    for name, shape in shapes.items():
        g.input(name, shape)
    scores = g.Mul(g.MatMul("q", g.Transpose("k", perm=[0, 2, 1])), 0.25)
    terms = [g.Transpose(name) if name == "transposed" else name for name in biases]
    if terms:
        scores = g.Add(scores, terms[0] if len(terms) == 1 else g.Add(*terms))
    weights = g.Softmax(scores)
    if guarded:
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    fused = build(g.model(y=g.MatMul(weights, "v")))
    # The scale is a power of two, so that rounding the scaled scores changes nothing.
    softmax = build(g.model(weights=weights))
    product = Graph()
    product = build(product.model(y=product.MatMul(product.input("p", [3, "q", "k"]), product.input("v", shapes["v"]))))
    assert "attention" in kinds(fused)
    assert "attention" not in kinds(softmax)
    for sizes in ({"q": 1, "k": 1}, {"q": 25, "k": 17}, {"q": 50, "k": 64}, {"q": 7, "k": 600}):
        inputs = {name: seeded.normal(name, [sizes.get(n, n) for n in shape]) for name, shape in shapes.items()}
        inputs["q"][1, 0, 0], inputs["k"][2, -1, 3] = np.nan, np.inf
        expected = product.run({"p": softmax.run(inputs)["weights"], "v": inputs["v"]})
        assert_same_bits(fused.run(inputs), expected, str(sizes))


def test_attention_keeps_subnormal_weights(build):
    g = Graph()
    q, k, v = g.input("q", [2, 40, 8]), g.input("k", [2, 8, 72]), g.input("v", [2, 72, 72])
    weights = g.Softmax(g.Add(g.MatMul(q, k), g.input("mask", [72])))
    fused, softmax = build(g.model(y=g.MatMul(weights, v))), build(g.model(y=weights))
    assert "attention" in kinds(fused)
    # Values from the identity matrix make the result the weights themselves.
    inputs = {
        "q": seeded.normal("q", (2, 40, 8)),
        "k": seeded.normal("k", (2, 8, 72)),
        "v": np.tile(np.eye(72, dtype=np.float32), (2, 1, 1)),
        "mask": np.float32([0, 0, 0, -np.inf, *np.linspace(-80, -110, 68)]),
    }
    expected = softmax.run(inputs)["y"]
    assert np.mean((expected > 0) & (expected < np.finfo(np.float32).tiny)) > 0.3
    assert_same_bits(fused.run(inputs)["y"], expected)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_max_pooling_keeps_nan_and_the_sign_of_zero(build, size):
    x = -np.abs(seeded.normal("x", (1, 11, 9, 70)))
    x[0, ::4, ::3], x[0, 2::7, 1::5], x[0, 5, 5, ::2] = -0.0, 0.0, np.nan
    g = Graph()
    y = g.MaxPool(g.Transpose(g.input("x", x.shape), perm=[0, 3, 1, 2]), kernel_shape=[size] * 2, pads=[size // 2] * 4)
    padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    expected = windows.max((-2, -1))
    expected[expected == 0] = np.where(np.signbit(windows).all((-2, -1)), -0.0, 0.0)[expected == 0]
    assert_same_bits(build(g.model(y=g.Transpose(y, perm=[0, 2, 3, 1]))).run({"x": x})["y"], expected)


@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 1, 1), (3, 2, 1), (3, 2, 0), (4, 4, 0), (8, 8, 0)])
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_pooling_planes_has_the_bits_of_pooling_pixels(build, pool, size, stride, pad):
    def run(x, order):
        g = Graph()
        planes = g.Transpose(g.input("x", x.shape), perm=order)
        y = g.node(pool, planes, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4)
        return build(g.model(y=y)).run({"x": x})["y"]

    for width in (9, 32, 141):
        x = seeded.normal("x", (1, 17, 19, width))
        x[0, 1, 4, 8], x[0, 2] = np.nan, -0.0
        assert_same_bits(run(x, [0, 1, 2, 3]), run(x.transpose(0, 2, 3, 1).copy(), [0, 3, 1, 2]))


@pytest.mark.parametrize("shape", [(2, 5, 7), (1, 1100, 37), (1, 33000, 4), (3, 33, 1030)])
def test_a_scan_down_columns_has_the_bits_of_one_along_rows(build, shape):
    def run(x, axis):
        g = Graph()
        return build(g.model(y=g.CumSum(g.input("x", x.shape), np.int64(axis)))).run({"x": x})["y"]

    x = seeded.normal("x", shape)
    x[0, :, 0] = -0.0
    assert_same_bits(run(x, 1), run(x.swapaxes(1, 2).copy(), 2).swapaxes(1, 2).copy())


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "MeanVarianceNormalization"])
@pytest.mark.parametrize("length", [1, 7, 16, 49, 64, 100, 1000, 9001])
def test_normalising_rows_has_the_bits_of_normalising_columns(build, operator, length):
    def run(x, axis):
        g = Graph()
        along = {"axis": axis} if "Softmax" in operator else {"axes": [axis]}
        return build(g.model(y=g.node(operator, g.input("x", x.shape), **along))).run({"x": x})["y"]

    x = seeded.normal("x", (37, length), 30)
    x[0], x[1, 0], x[2, -1], x[3, ::2], x[4, ::3] = -0.0, np.nan, np.inf, -np.inf, 200
    assert_same_bits(run(x, 1), run(x.T.copy(), 0).T.copy())


@pytest.mark.parametrize("length", [600, 1024, 20000])
@pytest.mark.parametrize("last", [0, 1])
def test_arg_max_of_long_rows(build, length, last):
    x = seeded.normal("x", (60, length))
    x[0, 0], x[1, -1], x[2, 1], x[3, 70], x[4, -3] = 9, 9, np.inf, np.nan, np.nan
    x[30, [5, -5]], x[45, [7, 500]], x[59] = 9, np.nan, 0
    g = Graph()
    engine = build(g.model(y=g.ArgMax(g.input("x", ["rows", length]), axis=1, keepdims=0, select_last_index=last)))
    expected = length - 1 - x[:, ::-1].argmax(1) if last else x.argmax(1)
    assert_same_bits(engine.run({"x": x})["y"], expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_a_product_of_wide_integers_wraps(build, dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, np.iinfo(dtype).max, shape, dtype) for shape in ((37, 130), (130, 45)))
    g = Graph(dtype=dtype)
    assert_same_bits(build(g.model(y=g.MatMul(g.input("a", a.shape), b))).run({"a": a})["y"], a @ b)


def test_a_large_output_is_reused_only_once_it_is_dropped():
    g = Graph()
    engine = isobit.build(g.model(y=g.Neg(g.input("x", [3 << 20]))), target="cpu")
    x = np.ones(3 << 20, np.float32)
    kept, dropped = engine.run({"x": x})["y"][1:], engine.run({"x": 2 * x})["y"]
    address = dropped.ctypes.data
    del dropped
    last = engine.run({"x": 3 * x})["y"]
    assert last.ctypes.data == address
    del engine
    assert np.all(kept == -1)
    assert np.all(last == -3)


def test_the_benchmark_prints_its_table(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = "-m benchmarks.cpu lenet5 --peer onnxruntime --threads 1 --turns 1 --seconds 0"
    output = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, check=True).stdout
    header, _, row, mean = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()[2:])
    assert header == ["model", "isobit, 1 thread", "ONNX Runtime", "speed", "isobit, MiB", "ONNX Runtime"]
    assert float(row[3]) == pytest.approx(float(row[2]) / float(row[1]), rel=0.02, abs=0.01)
    assert mean[3] == row[3]
