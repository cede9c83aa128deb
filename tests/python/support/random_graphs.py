"""Seeded random graphs, aimed at the rewrites in which compilers go wrong, as subjects of the matrix."""

import functools
import math

import numpy as np
import onnx
from onnx import helper

import random_operators as operators
import random_sequences as sequences
from benchmarks import seeded
from bits import EPSILON, assert_same_bits, reference
from matrix import Sample, Subject, padded, padded_sample
from random_operators import FLOATS
from step_graphs import FIRST, PADDED, SECOND, SIZES, StepGraph, as_size, product

MOST_ELEMENTS = 4000  # of an operand, for each sample of the batch
# In last places of the step's largest operand or result: float32 pays for long sums, 16 bits for a few roundings.
FLOAT32_ULPS, HALF_ULPS = 64, 8
# Beyond this a step may overflow inside, where the reference does not. The contract is checked regardless.
LARGEST_JUDGED = 100

# Each move with its weight.
VIEWS = dict.fromkeys(
    [
        *(operators.cast, operators.transpose, operators.reshape, operators.slice_axis),
        *(operators.concat, operators.gather, operators.expand, operators.same_view),
    ],
    1,
)
ON_FLOATS = {
    **dict.fromkeys([operators.unary, operators.binary, operators.reduce, operators.matmul], 2),
    **dict.fromkeys([operators.twins, operators.select, operators.pad, operators.cumulative_sum], 0.7),
    **dict.fromkeys([operators.softmax, operators.normalise, operators.einsum], 1),
    **dict.fromkeys([operators.scale_by_size, operators.position_bias], 1),
    **dict.fromkeys([operators.rotary_angles, operators.constant_of_shape, operators.resize], 0.5),
    **dict.fromkeys([sequences.attention, sequences.recurrent], 2),
    **dict.fromkeys([sequences.counted_loop, sequences.branch], 0.7),
    **dict.fromkeys([sequences.conditional_loop, sequences.scan], 0.3),
}
ON_IMAGES = {operators.conv: 2.5, operators.pool: 1, operators.conv_transpose: 0.4}


def _first_input(g):
    """Some of its axes are open, and one of those may be a sequence with a mask."""
    shape = [as_size(MOST_ELEMENTS)]
    while product(shape).most > MOST_ELEMENTS // 3:
        sizes = g.random.choices(SIZES, k=g.pick(1, 2, 2, 2, 3, 3, 3, 4))
        shape = [g.open_size(n, g.pick(n, *SIZES[:11])) if g.chance(0.35) else as_size(n) for n in sizes]
        g.length = None
        if g.chance(0.45):
            axis = g.random.randrange(len(shape))
            shape[axis] = g.length = g.open_size(sizes[axis], g.pick(*SIZES[:11]), g.pick(1, 3, 8, 15, 64), "length")
    if g.length:
        g.mask = g.new_input(bool, (g.batch, g.length), "mask")
    g.new_input(g.random.choices(FLOATS, (4, 1))[0], (g.batch, *shape))


def _grow(g):
    small = [t for t in g.tensors if product(t.shape[1:]).most <= MOST_ELEMENTS]
    x = small[-1] if g.chance(0.7) else g.random.choice(small)
    if x.dtype in FLOATS:
        moves = VIEWS | ON_FLOATS | (ON_IMAGES if 3 <= x.rank <= 5 else {})
    else:
        moves = VIEWS | {operators.cast: 5, operators.large_integers: 3 * (x.dtype == np.int64)}
    g.dtype = x.dtype
    g.random.choices(list(moves), list(moves.values()))[0](g, x)


def random_steps(seed):
    g = StepGraph(seed)
    _first_input(g)
    wanted = g.random.randint(2, 12)
    while len(g.steps) < wanted:
        _grow(g)
    return g.steps


def _model(steps, inputs, outputs):
    ports = [
        helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(x.dtype), [size.declared for size in x.shape])
        for x in inputs
    ]
    nodes, constants = [n for step in steps for n in step.nodes], [c for step in steps for c in step.constants]
    graph = helper.make_graph(
        nodes, "random", ports, list(map(helper.make_empty_tensor_value_info, outputs)), constants
    )
    return onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", 23)], ir_version=11)


def _values(key, x, shape, special=False):
    """With `special`, floats have a NaN, infinities and zeros of both signs."""
    if x.startswith("mask"):
        return np.arange(shape[1]) < seeded.integers(key, (shape[0], 1), 1, shape[1] + 1)
    values = seeded.normal(key, shape, 1.5)
    if special and values.size and x.dtype.kind == "f":
        values.flat[seeded.integers(key, [5], 0, values.size)] = [np.nan, np.inf, -np.inf, 0.0, -0.0]
    return values.astype(x.dtype) if x.dtype.kind == "f" else values.astype(np.int64).astype(x.dtype)


def _largest(x):
    x = np.abs(x.astype(np.float64))
    return x.max(initial=1, where=np.isfinite(x))


def _judge_step(step, precision, tensors, exact):
    actual, operands = tensors[step.result], [tensors[x] for x in step.operands]
    if step.is_gated:  # the function has its limit at -inf, where its spelling gives -inf * 0
        exact[np.any([np.isneginf(x) for x in operands], axis=0)] = 0
    if step.is_attention:  # as one operation it hides other infinities and NaN than its spelling does
        rows = np.all([np.isfinite(x).all(tuple(range(1, x.ndim))) for x in operands], axis=0)
        actual, exact = actual[rows], exact[rows]
    with np.errstate(over="ignore"):
        rounded = exact.astype(actual.dtype)
    assert actual.shape == rounded.shape, step.result
    if np.array_equal(actual, rounded):
        return
    # A precision setting may round a float32 result that is otherwise exact.
    if step.exact and (precision == "model" or actual.dtype != np.float32):
        np.testing.assert_array_equal(actual, rounded, err_msg=step.result)
    elif max(largest := list(map(_largest, operands))) <= LARGEST_JUDGED:
        epsilon = max(EPSILON[precision], float(np.finfo(actual.dtype).eps))
        ulps = FLOAT32_ULPS if epsilon == EPSILON["model"] else HALF_ULPS
        bound = ulps * epsilon * max(_largest(exact), math.prod(largest))
        with np.errstate(invalid="ignore"):
            if not (np.abs(actual - exact) <= bound).all():
                np.testing.assert_allclose(actual.astype(np.float64), rounded, rtol=0, atol=bound, err_msg=step.result)


class RandomGraph:
    """Some or all of a seed's steps. What they read and none of them makes is an input."""

    def __init__(self, seed, steps=None):
        self.seed, self.steps = seed, random_steps(seed) if steps is None else steps
        self.results = [step.result for step in self.steps]
        self.operands = list(dict.fromkeys(x for step in self.steps for x in step.operands))
        self.ports = [x for x in self.operands if x not in self.results]
        self.model = _model(self.steps, self.ports, [y for y in self.results if y not in self.operands])

    def subject(self):
        first, second, special = self._inputs(FIRST), self._inputs(SECOND), self._inputs(FIRST, special=True)
        samples = [
            Sample("first sizes", first, functools.partial(self._judge, first, FIRST)),
            Sample("second sizes", second, functools.partial(self._judge, second, SECOND)),
            self._reordered(first),
            *self._padded(first),
            Sample("NaN and infinities", special, functools.partial(self._judge, special, FIRST)),
        ]
        return Subject(f"seed {self.seed}", self.model, samples, [str(y) for y in self.results if y in self.operands])

    def _inputs(self, sample, special=False):
        return {str(x): _values(f"{self.seed}/{x}", x, x.shape_in(sample), special) for x in self.ports}

    def _reordered(self, first):
        batch = self.ports[0].shape[0].values[FIRST]
        rows = seeded.integers(f"rows/{self.seed}", [1 if batch > 1 and self.seed % 2 else 4], 0, batch)

        def check(_precision, tensors, expected):
            assert_same_bits(tensors, {y: expected[y][rows] for y in self.results if "batch" not in y.mixed})

        return Sample("other rows of the batch", {name: x[rows] for name, x in first.items()}, check)

    def _padded(self, first):
        ports = {x: x for x in self.ports}
        shapes = {x: x.shape_in(PADDED) for x in self.ports}
        if all(shapes[name] == x.shape for name, x in first.items()):
            return []

        def fill(name, shape):
            return False if name.startswith("mask") else _values(f"padding/{name}", ports[name], shape)

        return [padded_sample(padded(first, shapes, fill), [y for y in self.results if "length" not in y.mixed])]

    @functools.cached_property
    def _separate_steps(self):
        """A model in which each step reads inputs, and not the steps before it."""
        model = _model(self.steps, self.operands, [f"exact {y}" for y in self.results])
        for node in model.graph.node:
            node.output[:] = [f"exact {y}" if y in self.results else y for y in node.output]
        return model

    def _judge(self, inputs, sample, precision, tensors, _first):
        """The reference gets each step's actual operands, so that no cancellation or jump amplifies errors."""
        tensors = inputs | tensors
        exact = reference(self._separate_steps, {str(x): tensors[x] for x in self.operands})
        for step in self.steps:
            actual = tensors[step.result]
            assert (actual.dtype, actual.shape) == (step.result.dtype, step.result.shape_in(sample)), step.result
            _judge_step(step, precision, tensors, exact[f"exact {step.result}"])
