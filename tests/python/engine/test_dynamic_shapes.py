"""Any axis may vary, with or without profiles, down to nothing."""

import numpy as np
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import EPSILON, assert_same_bits, reference, relative_error

both_precisions = pytest.mark.parametrize("precision", ["model", "fp16"])


def attention(g, q, k, v):
    return g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.25)), v)


def reductions(g, x):
    parts = [
        g.ReduceSum(x, [1]),
        g.ReduceSum(x, [0, 2]),
        g.ReduceSum(x),
        g.CumSum(x, np.int64(1)),
        g.Softmax(x, axis=1),
    ]
    return [*parts, g.ReduceProd(x, axes=[2]), g.ReduceMax(x, axes=[1]), g.ReduceL2(x, axes=[0])]


def views(g, x, z):
    joined = g.Concat(x, z, axis=1)
    flat = g.Reshape(g.Transpose(joined), [-1])
    return [joined, flat, g.Pad(x, [0, 1, 2, 0]), g.Slice(joined, [1], [-1], [1], [2]), g.Tile(z, [2, 3])]


# The inputs' shapes with a letter for each size that varies, the model, and the sizes to run one engine with.
CASES = {
    "matmul": (
        {"a": ("b", "m", "k"), "c": ("k", "n")},
        lambda g, a, c: [g.Relu(g.Add(g.MatMul(a, c), 1.0))],
        {"b": (2, 0, 1, 2, 2, 1), "m": (70, 3, 0, 3, 3, 1), "k": (300, 5, 5, 0, 5, 1), "n": (33, 4, 4, 4, 0, 1)},
    ),
    "batched matmul": (
        {"a": ("b", 5, "k"), "c": ("b", "k", 24)},
        lambda g, a, c: [g.MatMul(a, c)],
        {"b": (3, 0, 2, 1), "k": (17, 8, 0, 64)},
    ),
    "convolution": (
        {"x": ("n", 16, "h", "w")},
        lambda g, x: [
            y := g.Conv(x, g.weights(24, 16, 3, 3, fan_in=144), g.weights(24), pads=[1] * 4, strides=[2, 1]),
            g.Conv(x, g.weights(16, 1, 3, 3), pads=[1] * 4, group=16),
            g.Conv(g.Slice(x, [0], [3], [1]), g.weights(8, 3, 3, 3), pads=[1] * 4),
            g.ConvTranspose(x, g.weights(16, 8, 2, 2), strides=[2, 2]),
            g.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4),
            g.GlobalAveragePool(y),
        ],
        {"n": (2, 0, 1, 1), "h": (9, 5, 1, 20), "w": (14, 5, 1, 3)},
    ),
    "attention": (
        {"q": ("b", "m", 16), "k": ("b", "n", 16), "v": ("b", "n", 16)},
        lambda g, q, k, v: [attention(g, q, k, v)],
        {"b": (2, 0, 2, 2, 1), "m": (70, 3, 0, 3, 1), "n": (130, 4, 4, 0, 1)},
    ),
    "attention with heads of any size": (
        {"q": (2, 5, "d"), "k": (2, 7, "d"), "v": (2, 7, "e")},
        lambda g, q, k, v: [attention(g, q, k, v)],
        {"d": (16, 0, 3), "e": (9, 4, 0)},
    ),
    "reductions": (
        {"x": ("a", "b", "c")},
        reductions,
        {"a": (3, 0, 2, 2, 0, 1), "b": (300, 3, 0, 3, 0, 1), "c": (5, 4, 4, 0, 0, 1)},
    ),
    "layer norm": (
        {"x": ("n", "c"), "scale": ("c",)},
        lambda g, x, scale: [g.LayerNormalization(x, scale)],
        {"n": (3, 0, 2), "c": (70, 4, 0)},
    ),
    "views": (
        {"x": ("n", "a"), "z": ("n", "b")},
        views,
        {"n": (3, 0, 2, 2, 1), "a": (5, 2, 0, 2, 0), "b": (4, 3, 3, 0, 0)},
    ),
    "scalars": (
        {"s": (), "x": ("n",)},
        lambda g, s, x: [g.Exp(s), g.Mul(x, s), g.Add(g.MatMul(x, x), s), g.Expand(s, g.Shape(x)), g.Size(x)],
        {"n": (40, 0, 1)},
    ),
}


def model_of(shapes, function):
    g = graphs.Graph()
    outputs = function(g, *(g.input(name, shape) for name, shape in shapes.items()))
    return g.model(**{f"y{i}": y for i, y in enumerate(outputs)})


def inputs_of(shapes, **sizes):
    """Their mean is 1, so that no long sum cancels."""
    sized = {name: [sizes.get(size, size) for size in shape] for name, shape in shapes.items()}
    return {name: np.asarray(seeded.normal(name, shape) + np.float32(1)) for name, shape in sized.items()}


def assert_close(actual, exact, precision, note):
    assert actual.shape == exact.shape, note
    if np.isfinite(exact).all() and exact.any():
        assert relative_error(actual, exact) < 16 * EPSILON[precision], note
    else:
        np.testing.assert_array_equal(actual, exact, note)


@both_precisions
@pytest.mark.parametrize("case", CASES)
def test_one_engine_takes_every_size(target, case, precision):
    shapes, function, sizes = CASES[case]
    model = model_of(shapes, function)
    engine = isobit.build(model, target=target, precision=precision, tune="none")
    for values in zip(*sizes.values(), strict=True):
        inputs = inputs_of(shapes, **dict(zip(sizes, values, strict=True)))
        outputs, exact = engine.run(inputs), reference(model, inputs)
        assert engine.output_shapes(inputs) == {name: y.shape for name, y in outputs.items()}
        for name, y in outputs.items():
            assert_close(y, exact[name], precision, f"{name} at {values}")


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_a_fixed_shape_gives_the_same_bits_even_if_empty(target, case):
    shapes, function, sizes = CASES[case]
    model = model_of(shapes, function)
    dynamic = isobit.build(model, target=target, precision="fp16", tune="none")
    for values in zip(*sizes.values(), strict=True):
        inputs = inputs_of(shapes, **dict(zip(sizes, values, strict=True)))
        fixed = {name: x.shape for name, x in inputs.items()}
        engine = isobit.build(model, target=target, precision="fp16", tune="none", shapes=fixed)
        assert_same_bits(engine.run(inputs), dynamic.run(inputs), f"at {values}")


def test_several_profiles(target):
    shapes = {"x": ("n", "length", 16), "z": ("n", 16, 8)}
    model = model_of(shapes, lambda g, x, z: [g.MatMul(x, z)])
    # The second input takes the range of n from the first.
    profiles = [{"x": [(0, 1, 16), (1, 50, 16), (2, 200, 16)]}, {"x": [(8, 4, 16), (8, 4, 16), (32, 8, 16)]}]
    built = isobit.build(model, target=target, precision="fp16", shapes=profiles, tune="none")
    engine = isobit.load(built.serialize(), target=target)
    unbounded = isobit.build(model, target=target, precision="fp16", tune="none")
    for n, length in [(2, 200), (32, 8), (0, 1), (8, 4)]:
        inputs = inputs_of(shapes, n=n, length=length)
        assert_same_bits(engine.run(inputs), unbounded.run(inputs))
    for n, length in [(4, 4), (32, 200), (1, 0)]:
        with pytest.raises(isobit.Error, match=rf"\[{n}, {length}, 16\]"):
            engine.run(inputs_of(shapes, n=n, length=length))
    with pytest.raises(isobit.Error, match="'n'"):
        engine.output_shapes(inputs_of(shapes, n=2, length=3) | {"z": np.zeros((1, 16, 8), np.float32)})


def test_a_size_that_depends_on_values_has_a_bound_before_the_run(target):
    g = graphs.Graph()
    boxes, scores = g.input("boxes", [1, "n", 4]), g.input("scores", [1, 2, "n"])
    kept = g.NonMaxSuppression(boxes, scores, [5], np.float32([0.5]), np.float32([0.5]))
    engine = isobit.build(g.model(kept=kept, places=g.NonZero(scores)), target=target, tune="none")
    for n, score, count in [(8, 1, 10), (3, 1, 6), (8, 0, 0), (0, 1, 0)]:
        apart = np.float32([0, 0, 1, 1]) + np.arange(0, 2 * n, 2, dtype=np.float32).reshape(1, n, 1)
        inputs = {"boxes": apart, "scores": np.full((1, 2, n), score, np.float32)}
        bounds = engine.output_shapes(inputs)
        assert bounds == {"kept": (2 * min(n, 5), 3), "places": (3, 2 * n)}
        room = np.full(bounds["kept"], -1)
        outputs = engine.run(inputs, out={"kept": room})
        assert (outputs["kept"].shape, outputs["places"].shape) == ((count, 3), (3, 2 * n * score))
        assert room[:count].tolist() == [[0, label, box] for label in range(2) for box in range(count // 2)]
        assert (room[count:] == -1).all()
