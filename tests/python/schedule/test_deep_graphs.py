"""Deep chains of layers, along which the formulas of sizes and positions must not grow exponentially."""

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits, reference, relative_error
from graphs import Graph

END = 2**63 - 1
LAYERS = 24


def cut(g, x, start, end):
    return g.Slice(x, [start], [end], [2])


# Each is as long as its input for the lengths below, but not provably so for all.
BRANCHES = {
    "token shift": lambda g, x: g.Pad(cut(g, x, 0, -1), [0, 0, 1, 0, 0, 0]),
    "roll": lambda g, x: g.Concat(cut(g, x, -3, END), cut(g, x, 0, -3), axis=2),
    "down and up": lambda g, x: g.ConvTranspose(
        g.Conv(x, g.weights(1, 1, 2), strides=[2]), g.weights(1, 1, 2), strides=[2]
    ),
}


def residual_network(branch):
    g = Graph()
    x = g.input("x", ["batch", 1, "length"])
    for _ in range(LAYERS):
        x = g.Tanh(g.Add(x, BRANCHES[branch](g, x)))
    return g.model(y=x)


@pytest.mark.parametrize("branch", BRANCHES)
def test_residual_branches_along_a_dynamic_axis(target, branch):
    model = residual_network(branch)
    engine = isobit.build(model, target=target, tune="none")
    for length in (2, 12):
        inputs = {"x": seeded.normal("x", (3, 1, length))}
        assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) < 1e-5


def test_a_branch_of_another_length_is_still_refused():
    engine = isobit.build(residual_network("down and up"), target="cpu")
    with pytest.raises(isobit.Error, match="length = 13"):
        engine.run({"x": np.zeros((1, 1, 13), np.float32)})


@pytest.mark.parametrize("shape", [(5, 12), ("batch", 12), ("batch", "width")], ids=str)
@pytest.mark.parametrize("negated", [False, True])
def test_many_shuffles(target, shape, negated):
    g = Graph()
    y = g.input("x", list(shape))
    expected = x = seeded.normal("x", (5, 12))
    for layer in range(LAYERS):
        groups = (2, 3, 4, 6, 3)[layer % 5]
        y = g.Reshape(g.Transpose(g.Reshape(y, [0, groups, -1]), perm=[0, 2, 1]), [0, -1])
        expected = expected.reshape(5, groups, -1).transpose(0, 2, 1).reshape(5, 12)
        if negated:
            y, expected = g.Neg(y), -expected
    assert_same_bits(isobit.build(g.model(y=y), target=target, tune="none").run({"x": x})["y"], expected)
