"""Sorts, scans, scatters, transforms and long sums, at lengths around those where a kernel changes its method."""

import functools

import ml_dtypes
import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits
from custom_nodes import Graph

SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0])


def build(model, target, **options):
    return isobit.build(model, target=target, tune="none", **options)


def keys(dtype, shape):
    """With many ties, and the extremes of the type."""
    if np.dtype(dtype).kind in "iu":
        words = seeded.integers("keys", shape, 0, 3000).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return words.astype(dtype)
    x = np.round(seeded.normal("keys", shape, 300)) / np.float32(64)
    x.ravel()[::37] = np.resize(SPECIAL, x.ravel()[::37].size)
    return x.astype(dtype)


def stable_order(x, descending):
    _, ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(np.float64), return_inverse=True)
    return np.argsort(ranks.reshape(x.shape) * (-1 if descending else 1), kind="stable")


def top_k(dtype, shape, k, largest):
    g = Graph(opset=24)
    count = g.Shape(g.input("k", ["k"])) if k is None else [k]
    return g.model(order=g.custom("::TopK", g.input("x", shape, dtype), count, largest=largest, results=2)[1])


SORTS = [(3, 1, 1), (700, 5, 5), (90, 100, 3), (3, 2048, 2048), (2, 2049, 1024), (2, 2049, 1025), (300, 4500, 2)]
SORTS += [(3, 30001, 300), (2, 30001, 30001), (300, 4500, 4500), (0, 3000, 7), (2, 3000, 0), (2, 0, 0)]


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(np.float32, 1), (np.float16, 0), (ml_dtypes.bfloat16, 1), (np.float64, 0), (np.int8, 1), (np.int64, 0)],
)
def test_a_sort_is_stable_at_any_length(dtype, largest, target):
    engine = build(top_k(dtype, ["rows", "length"], None, largest), target)
    for rows, length, k in SORTS if dtype is np.float32 else [case for case in SORTS if case[0] != 300]:
        x = keys(dtype, (rows, length))
        order = engine.run({"x": x, "k": np.zeros(k, np.float32)})["order"]
        assert_same_bits(order, stable_order(x, largest)[:, :k], f"{k} of {length}")


@pytest.mark.parametrize(("length", "k"), [(33, 33), (600, 2), (20000, 1000), (5000, 5000)])
def test_a_selection_takes_sorted_and_equal_rows(length, k, target):
    rising = np.arange(length, dtype=np.uint32)
    x = np.stack([rising, rising[::-1], rising * 0, ~(rising * 0)])
    order = build(top_k(np.uint32, x.shape, k, 1), target).run({"x": x})["order"]
    assert_same_bits(order, stable_order(x, descending=True)[:, :k])


def scan_in_groups(x, function, sizes=(4096, 256, 16, 1)):
    """The order of docs/numerics.md."""
    if sizes == (1,):
        return function.accumulate(x, axis=-1)
    parts = []
    for start in range(0, x.shape[-1], sizes[0]):
        part = scan_in_groups(x[..., start : start + sizes[0]], function, sizes[1:])
        parts.append(function(parts[-1][..., -1:], part) if parts else part)
    return np.concatenate(parts, -1)


def scans(dtype, target):
    g = Graph(opset=26)
    x, last = g.input("x", ["rows", "length"], dtype), np.int64(-1)
    return build(
        g.model(sums=g.CumSum(x, last), products=g.CumProd(x, last), back=g.CumSum(x, last, reverse=1)), target
    )


SCANS = [(300, 1), (300, 16), (70, 17), (40, 257), (5, 1000), (2, 4096), (3, 4097), (2, 20 * 4096 + 5)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_a_scan_of_floats_has_the_documented_order(dtype, target):
    engine = scans(dtype, target)
    for shape in SCANS:
        x = (seeded.normal("terms", shape, 0.01) + np.float32(1)).astype(dtype)
        x[:, ::2] *= -1
        wide = x.astype(np.promote_types(dtype, np.float32))
        padded = np.pad(wide, [(0, 0), (0, -shape[1] % 4096)])
        back = scan_in_groups(padded[:, ::-1], np.add)[:, ::-1][:, : shape[1]]
        expected = {"sums": scan_in_groups(wide, np.add), "products": scan_in_groups(wide, np.multiply), "back": back}
        assert_same_bits(engine.run({"x": x}), {name: y.astype(dtype) for name, y in expected.items()}, str(shape))


def test_a_running_sum_of_probabilities_never_falls(target):
    x = np.exp(seeded.normal("logits", (2, 20000), 8))
    x[:, ::3] = 0
    steps = np.diff(scans(np.float32, target).run({"x": x})["sums"])
    assert (steps >= 0).all()
    assert not steps[:, 2::3].any()


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_a_scan_of_integers_wraps(dtype, target):
    engine = scans(dtype, target)
    for shape in SCANS:
        x = keys(dtype, shape) | dtype(1)
        expected = {"sums": np.cumsum(x, 1, dtype), "products": np.cumprod(x, 1, dtype)}
        assert_same_bits(engine.run({"x": x}), expected, str(shape))


@pytest.mark.parametrize(("reduction", "function"), [("none", None), ("add", np.add), ("max", np.maximum)])
def test_a_scatter_applies_many_updates_in_order(reduction, function, target):
    g = Graph(opset=18)
    operands = g.input("x", ["a", "b", "c"]), g.input("at", ["n", 2], np.int64), g.input("new", ["n", "c"])
    engine = build(g.model(y=g.ScatterND(*operands, reduction=reduction)), target, threads=2)
    for shape, count in [((3, 4, 5), 0), ((3, 4, 5), 1), ((2, 3, 1), 5000), ((300, 301, 1), 9000), ((9, 8, 700), 150)]:
        x, new, sizes = seeded.normal("x", shape), seeded.normal("new", (count, shape[2])), np.array(shape[:2])
        at = np.stack([seeded.integers(f"axis {i}", (count,), -n - 1, n + 1) for i, n in enumerate(shape[:2])], 1)
        expected = x.copy()
        for place, values in zip(at, new, strict=True):
            if ((-sizes <= place) & (place < sizes)).all():
                expected[tuple(place)] = function(expected[tuple(place)], values) if function else values
        assert_same_bits(engine.run({"x": x, "at": at, "new": new})["y"], expected, str(shape))


@functools.cache
def transforms(target):
    g = Graph(opset=20)
    x = g.input("x", ["rows", "length", 2], np.float64)
    real = g.DFT(g.Slice(x, [0], [1], [2]), onesided=1)
    return build(g.model(forward=g.DFT(x), inverse=g.DFT(x, inverse=1), real=real), target)


@pytest.mark.parametrize(
    ("rows", "length"),
    [(2, 1), (1100, 2), (1300, 7), (3, 400), (2, 1023), (2, 2048), (515, 1025), (1, 10007), (1, 65536)],
)
def test_a_transform_of_any_length(rows, length, target):
    x = seeded.normal("signal", (rows, length, 2)).astype(np.float64)
    signal = x[..., 0] + 1j * x[..., 1]
    actual = transforms(target).run({"x": x})
    for name, y in {
        "forward": np.fft.fft(signal),
        "inverse": np.fft.ifft(signal),
        "real": np.fft.rfft(x[..., 0]),
    }.items():
        np.testing.assert_allclose(actual[name], np.stack([y.real, y.imag], -1), 0, 1e-14 * np.abs(y).max())
    if target != "cpu":
        assert_same_bits(actual, transforms("cpu").run({"x": x}))


def tree_sum(terms):
    """Along the last axis, as docs/numerics.md has it."""
    while terms.shape[-1] > 1:
        terms = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, terms.shape[-1] % 2)])
        terms = terms[..., ::2] + terms[..., 1::2]
    return terms.sum(-1) + 0


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_a_float64_product_is_a_balanced_tree(seed, target):
    g = Graph(dtype=np.float64)
    y = g.Add(g.MatMul(g.input("a", [2, "m", "k"]), g.input("b", [2, "k", "n"])), 1.0)
    engine = build(g.model(y=y), target, schedule_seed=seed)
    for m, k, n in [(1, 1, 1), (3, 0, 2), (35, 7, 131), (5, 64, 9), (33, 203, 17)]:
        a, b = (seeded.normal("factor", shape).astype(np.float64) / 3 for shape in [(2, m, k), (2, k, n)])
        expected = tree_sum(a[:, :, None] * b.transpose(0, 2, 1)[:, None]) + 1
        assert_same_bits(engine.run({"a": a, "b": b})["y"], expected, f"{m} x {k} x {n}")


def test_a_large_window_is_pooled_in_the_order_of_a_reduction(target):
    g = Graph(opset=19)
    x, window = g.input("x", [1, 3, "h", "w"]), {"kernel_shape": [7, 9], "strides": [2, 1], "pads": [3, 4, 3, 4]}
    model = g.model(largest=g.MaxPool(x, **window), mean=g.AveragePool(x, count_include_pad=1, **window))
    image = seeded.normal("image", (1, 3, 11, 21))

    def windows(fill):
        padded = np.pad(image, [(0, 0), (0, 0), (3, 3), (4, 4)], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (7, 9), (2, 3))[:, :, ::2]

    expected = {"largest": windows(-np.inf).max((4, 5)), "mean": tree_sum(tree_sum(windows(0))) / np.float32(63)}
    assert_same_bits(build(model, target).run({"x": image}), expected)
