"""One float32 chain is rounding, in every operator that sums or multiplies many terms. A lost term is not."""

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from graphs import Graph
from isobit.testing import assert_matches

OPTIONS = {"target": "cpu", "tune": "none", "threads": 1}
CONSTANTS = [0.1, 0.3, 1 / 3, 0.7, 1.7, -2.9]


def verdict(model, inputs, y):
    return isobit.check(model, inputs, {"y": y}, threads=1).verdict


def assert_honest(model, inputs):
    assert_matches(model, inputs, "onnxruntime", threads=1)
    assert_matches(model, inputs, **OPTIONS)


def scatter(operator, reduction, x, rows, updates):
    indices = rows[:, None] if operator == "ScatterND" else np.repeat(rows[:, None], x.shape[1], 1)
    g = Graph(opset=18, dtype=x.dtype.type)
    y = getattr(g, operator)(
        g.input("x", list(x.shape)), indices, g.input("u", list(updates.shape)), reduction=reduction
    )
    return g.model(y=y), {"x": x, "u": updates}


def scattered(reduction, x, rows, updates):
    y = x.copy()
    (np.add if reduction == "add" else np.multiply).at(y, rows, updates)
    return y


@pytest.mark.parametrize("count", [20, 100, 3000])
@pytest.mark.parametrize("reduction", ["add", "mul"])
@pytest.mark.parametrize("operator", ["ScatterND", "ScatterElements"])
def test_a_scatter_may_round_each_update_but_not_drop_one(operator, reduction, count):
    x, rows = seeded.normal("x", (5, 6)), seeded.uniform("rows", (count,), 0, 4).astype(np.int64)
    updates = seeded.normal("u", (count, 6))
    updates = updates if reduction == "add" else 1 + updates / 100
    model, inputs = scatter(operator, reduction, x, rows, updates)
    assert_honest(model, inputs)
    assert verdict(model, inputs, scattered(reduction, x, rows[::-1], updates[::-1])) == "rounding"
    assert verdict(model, inputs, scattered(reduction, x, rows[1:], updates[1:])) == "wrong"
    y = scattered(reduction, x, rows, updates)
    y[4] *= 1 + 4e-6  # this row has no updates
    assert verdict(model, inputs, y) == "wrong"


@pytest.mark.parametrize("term", CONSTANTS)
def test_a_scatter_of_equal_updates(term):
    x, rows = seeded.normal("x", (4, 16), 100), np.arange(1000) % 4
    updates = np.full((1000, 16), term, np.float32)
    model, inputs = scatter("ScatterND", "add", x, rows, updates)
    assert_honest(model, inputs)
    assert verdict(model, inputs, scattered("add", x, rows[1:], updates[1:])) == "wrong"


def test_a_float16_scatter_may_round_each_update_to_float16():
    x, updates = (seeded.normal(name, (rows, 6)).astype(np.float16) for name, rows in [("x", 4), ("u", 200)])
    rows = np.arange(200) % 4
    model, inputs = scatter("ScatterND", "add", x, rows, updates)
    assert_matches(model, inputs, **OPTIONS)
    assert verdict(model, inputs, scattered("add", x, rows, updates)) == "rounding"
    assert verdict(model, inputs, scattered("add", x, rows[1:], updates[1:])) == "wrong"


def cumulative(operator, x, **attributes):
    g = Graph(opset=26 if operator == "CumProd" else 18)
    return g.model(y=getattr(g, operator)(g.input("x", [len(x)]), np.int64(0), **attributes)), {"x": x}


@pytest.mark.parametrize("length", [1000, 20000])
@pytest.mark.parametrize("term", CONSTANTS)
def test_a_cumulative_sum_of_equal_terms(term, length):
    x = np.full(length, term, np.float32)
    assert_honest(*cumulative("CumSum", x))
    assert verdict(*cumulative("CumSum", x), np.cumsum(x) - x * (np.arange(length) >= 500)) == "wrong"


SERIES = {
    "random": seeded.normal("x", (6000,)),
    "positive": seeded.uniform("x", (6000,), 0, 1),
    "nearly equal": seeded.uniform("x", (6000,), 0.1, 0.100001),
    "periodic": np.tile([0.1, 0, 0.7], 2000),
    "there and back": np.repeat([0.7, -0.3, -0.4], 2000),
    "a wave": np.sin(np.arange(6000) / 300),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_cumulative_sum_keeps_the_errors_of_its_way(name):
    x = SERIES[name].astype(np.float32)
    assert_honest(*cumulative("CumSum", x))
    assert_honest(*cumulative("CumSum", x, exclusive=1, reverse=1))
    assert verdict(*cumulative("CumSum", x), np.cumsum(x) * np.float32(1.0001)) == "wrong"


@pytest.mark.parametrize("factor", [1.000001, 0.99999, 1.0003, 0.999])
def test_products_of_equal_factors(factor):
    x = np.full(5000, factor, np.float32)
    assert_matches(*cumulative("CumProd", x), **OPTIONS)
    assert verdict(*cumulative("CumProd", x), np.cumprod(x)) == "rounding"
    assert verdict(*cumulative("CumProd", x), np.cumprod(x) * np.float32(1.0001)) == "wrong"
    g = Graph()
    model = g.model(y=g.ReduceProd(g.input("x", [5000])))
    assert_honest(model, {"x": x})
    assert verdict(model, {"x": x}, np.cumprod(x)[-1:]) == "rounding"
    assert verdict(model, {"x": x}, np.cumprod(x)[-1:] * np.float32(1.01)) == "wrong"


POOLS = {
    "AveragePool": lambda g, x: g.AveragePool(x, kernel_shape=[60, 60], strides=[20, 20]),
    "padded": lambda g, x: g.AveragePool(x, kernel_shape=[41, 41], strides=[20, 20], pads=[20] * 4),
    "GlobalAveragePool": lambda g, x: g.GlobalAveragePool(x),
    "LpPool": lambda g, x: g.LpPool(x, kernel_shape=[41, 41], strides=[20, 20], pads=[20] * 4),
    "RoiAlign": lambda g, x: g.RoiAlign(x, np.float32([[1, 1, 99, 99]]), np.int64([0])),
    "DFT": lambda g, x: g.DFT(g.Slice(g.Reshape(x, [200, 100, 1]), [0], [2])),
    "masked": lambda g, x: g.ReduceSum(g.Mul(x, np.float32(np.arange(100) % 2)), [2, 3]),
}


@pytest.mark.parametrize("term", [*CONSTANTS[:4], None])
@pytest.mark.parametrize("name", POOLS)
def test_large_windows(name, term):
    g, shape = Graph(opset=18), (1, 2, 100, 100)
    model = g.model(y=POOLS[name](g, g.input("x", list(shape))))
    inputs = {"x": seeded.uniform("x", shape, 0, 1) if term is None else np.full(shape, term, np.float32)}
    assert_honest(model, inputs)
    assert verdict(model, inputs, isobit.build(model, **OPTIONS).run(inputs)["y"] * np.float32(1.01)) == "wrong"
