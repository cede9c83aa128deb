"""Values that fit the model's own types must not be pushed out of the range of 16 bits."""

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import EPSILON, assert_same_bits, reference, relative_error
from graphs import Graph


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("head", [16, 20], ids=["fused attention", "separate operators"])
def test_a_mask_that_is_an_input_may_hold_the_lowest_float(target, precision, head):
    g = Graph()
    x, mask = g.input("x", [1, "length", head]), g.input("mask", [1, "length", "length"])
    for _ in range(2):
        scores = g.Add(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), mask), g.weights(1))
        x = g.MatMul(g.Softmax(scores), x)
    engine = isobit.build(g.model(y=x), target=target, precision=precision, tune="none")

    def run(length):
        real = np.arange(length) < 5
        bias = np.where(real[:, None] & real, np.float32(0), np.finfo(np.float32).min)
        tokens = seeded.normal("tokens", (1, 9, head), 0.25)[:, :length]
        return engine.run({"x": tokens, "mask": bias[None]})["y"]

    assert np.isfinite(run(9)).all()
    assert_same_bits(run(9)[:, :5], run(5))


@pytest.mark.parametrize(
    ("pixel", "weight", "scale", "variance"), [(1e-3, 300, 1, 0), (6000, 1e-3, 0.01, 1e4)], ids=["large", "small"]
)
def test_batch_norm_in_a_float16_model_with_an_extreme_factor(target, pixel, weight, scale, variance):
    g = Graph(dtype=np.float16)
    sums = g.Conv(g.input("x", [1, 16, 2, 2]), np.full((2, 16, 1, 1), weight, np.float16))
    model = g.model(y=g.BatchNormalization(sums, *(np.full(2, v, np.float16) for v in (scale, 0, 0, variance))))
    inputs = {"x": np.full((1, 16, 2, 2), pixel, np.float16)}
    result = isobit.build(model, target=target, tune="none").run(inputs)["y"]
    assert relative_error(result, reference(model, inputs)["y"]) < EPSILON["fp16"]
