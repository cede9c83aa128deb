"""Transposed convolutions against a float64 sum, with a tolerance that follows from the sum's length."""

import itertools

import numpy as np
import pytest

import isobit
from graphs import Graph

SEEDS = 200
OUT_CHANNELS = 7


def exact(x, w, strides, pads, dilations, output_padding, group):
    """Adds each tap's contribution where it lands."""
    (n, _, *space), (_, per_group, *kernel) = x.shape, w.shape
    spans = [(size - 1) * stride + 1 for size, stride in zip(space, strides, strict=True)]
    whole = [a + (k - 1) * d + e for a, k, d, e in zip(spans, kernel, dilations, output_padding, strict=True)]
    y = np.zeros((n, group * per_group, *whole))
    rows = x.astype(np.float64).reshape(n, group, -1, np.prod(space))
    for tap in np.ndindex(*kernel):
        matrix = w[(..., *tap)].astype(np.float64).reshape(group, -1, per_group).swapaxes(1, 2)
        places = [slice(t * d, t * d + a, s) for t, d, a, s in zip(tap, dilations, spans, strides, strict=True)]
        y[(..., *places)] += (matrix @ rows).reshape(n, -1, *space)
    return y[(..., *(slice(pad, size - pad) for pad, size in zip(pads, whole, strict=True)))]


def check(target, dtype, bias, kernel, strides, pads, *, dilations=None, output_padding=None, group=1, seeds=SEEDS):
    axes = len(kernel)
    geometry = {
        "strides": strides,
        "dilations": dilations or (1,) * axes,
        "output_padding": output_padding or (0,) * axes,
        "group": group,
    }
    shapes = {"x": (8, 3 * group, *(16 if axes < 3 else 5,) * axes), "w": (3 * group, OUT_CHANNELS, *kernel)}
    shapes |= {"b": (OUT_CHANNELS * group,)} if bias else {}

    def engine(**constants):
        g = Graph(dtype=dtype)
        operands = [constants[name] if name in constants else g.input(name, shape) for name, shape in shapes.items()]
        return isobit.build(
            g.model(y=g.ConvTranspose(*operands, pads=pads * 2, **geometry)), target=target, tune="none"
        )

    # All terms are positive, so each addition costs at most one ulp of the result in float32, even if it truncates.
    # Float16 is rounded after the sum and after the bias.
    tolerance = (3 * np.prod(kernel) + 1) * 2.0**-23 + (dtype == np.float16) * (1 + bias) * 2.0**-11
    with_any_weights = engine()
    for seed in range(seeds):
        random = np.random.default_rng(seed)
        inputs = {name: random.uniform(0.01, 1.01, shape).astype(dtype) for name, shape in shapes.items()}
        expected = exact(inputs["x"], inputs["w"], pads=pads, **geometry)
        if bias:
            expected += inputs["b"].reshape(-1, *(1,) * axes)
        results = [with_any_weights.run(inputs)["y"]]
        if seed == 0:  # Constant weights take other paths: they are packed, and the bias joins the sum.
            x = inputs.pop("x")
            results.append(engine(**inputs).run({"x": x})["y"])
        for actual in results:
            assert actual.shape == expected.shape
            assert (np.abs(actual - expected) <= tolerance * expected).all(), f"seed {seed}"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("kernel", [(3, 3), (3, 1), (1, 1)], ids=str)
def test_two_axes(target, dtype, kernel, strides):
    for pads, bias in itertools.product([(0, 0), (1, 1), (1, 0)], [False, True]):
        check(target, dtype, bias, kernel, strides, pads)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("kernel", "strides", "pads", "more"),
    [
        ((3, 3), (2, 2), (1, 1), {"group": 3}),
        ((3, 3), (2, 1), (1, 0), {"dilations": (2, 3)}),
        ((3, 3), (2, 2), (1, 1), {"output_padding": (1, 0)}),
        ((2, 2), (2, 2), (0, 0), {}),
        ((4, 4), (2, 2), (1, 1), {"group": 2, "output_padding": (1, 1)}),
        ((4, 3), (2, 2), (3, 0), {"dilations": (1, 2)}),
        ((16,), (8,), (4,), {}),
        ((2, 3, 3), (2, 3, 2), (0, 1, 1), {"output_padding": (0, 2, 1), "seeds": 10}),
    ],
    ids=str,
)
def test_groups_dilation_and_output_padding(target, dtype, kernel, strides, pads, more):
    check(target, dtype, True, kernel, strides, pads, **more)
