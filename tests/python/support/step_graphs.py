"""Graphs that are written step by step, and know each tensor's shape at several sizes of their inputs."""

import math
import random
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

from graphs import Graph

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 67)
FIRST, SECOND, PADDED = range(3)
"""The samples for which a size has a value. The last is the first, but with a longer axis "length"."""


@dataclass(frozen=True)
class Size:
    values: tuple
    roots: frozenset = field(default=frozenset(), compare=False)
    """The names of the open axes that it follows from."""
    name: str = field(default="", compare=False)

    def __add__(self, other):
        return derived(lambda a, b: a + b, self, other)

    def __mul__(self, other):
        return derived(lambda a, b: a * b, self, other)

    @property
    def least(self):
        return min(self.values)

    @property
    def most(self):
        return max(self.values)

    @property
    def declared(self):
        return (self.name or "_".join(map(str, (*sorted(self.roots), *self.values)))) if self.roots else self.most


def as_size(size):
    return size if isinstance(size, Size) else Size((size,) * 3)


def derived(function, *sizes):
    sizes = [as_size(size) for size in sizes]
    values = tuple(map(function, *(size.values for size in sizes)))
    return Size(values, frozenset().union(*(size.roots for size in sizes)))


def product(sizes):
    return math.prod(sizes, start=ONE)


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


ONE = as_size(1)


class Tensor(str):
    """A name that knows its tensor. Axis 0 is the batch.

    `mixed` names the open axes along which some step upstream mixed positions, or used the size. Along the others,
    more samples or more padding must leave the tensor as it is.
    """

    def __new__(cls, name, dtype, shape, mixed=frozenset()):
        x = super().__new__(cls, name)
        x.dtype, x.shape, x.mixed, x.rank = np.dtype(dtype), tuple(map(as_size, shape)), mixed, len(shape)
        return x

    def shape_in(self, sample):
        return tuple(size.values[sample] for size in self.shape)


@dataclass(frozen=True)
class Step:
    """One operator, or a few that the reference judges as one."""

    nodes: list
    constants: list
    operands: list
    result: Tensor
    exact: bool
    is_gated: bool  # GELU or SiLU
    is_attention: bool


class StepGraph(Graph):
    """Write nodes as in any Graph, and then end the step with `close`."""

    def __init__(self, seed):
        super().__init__(opset=23)
        self.random, self.steps, self.tensors = random.Random(seed), [], []
        self.length = self.mask = None
        self._operands, self._names, self._closed_constants = {}, 0, 0
        samples = self.random.choice((1, 2, 3, 3))
        self.batch = self.open_size(samples, self.random.choice((1, 2)), name="batch")

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def new_name(self, stem):
        self._names += 1
        return f"{stem}{self._names}"

    def open_size(self, first, second, padding=0, name=None):
        name = name or self.new_name("n")
        return Size((first, second, first + padding), frozenset([name]), name)

    def new_input(self, dtype, shape, stem="x"):
        """The stem "mask" makes one whose rows are true up to some length."""
        x = Tensor(self.new_name(stem), dtype, shape)
        self.tensors += [x] * (stem == "x")
        return x

    def node(self, operator, *operands, **attributes):
        self._operands |= {x: None for x in operands if isinstance(x, Tensor)}
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(operator, names, [self.new_name(operator.lower())], **attributes))
        return self.nodes[-1].output[0]

    def several(self, count, operator, *operands, **attributes):
        first = self.node(operator, *operands, **attributes)
        self.nodes[-1].output.extend(f"{first}_{i}" for i in range(1, count))
        return list(self.nodes[-1].output)

    def subgraph(self, write, count=0):
        """`write` takes `count` inputs, and returns the outputs."""
        outer, self.nodes = self.nodes, []
        inputs = [self.new_name("inner") for _ in range(count)]
        outputs = [helper.make_empty_tensor_value_info(self.Identity(y)) for y in write(*inputs)]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "body", list(map(helper.make_empty_tensor_value_info, inputs)), outputs)

    def close(self, name, shape, dtype=None, *, along=(), exact=False, is_gated=False, is_attention=False):
        """`along` lists the sizes of the axes whose positions the step mixes, or whose sizes it uses."""
        mixed = frozenset().union(*(x.mixed for x in self._operands), *(size.roots for size in along))
        result = Tensor(name, dtype or self.dtype, shape, mixed)
        constants = self.constants[self._closed_constants :]
        self.steps.append(Step(self.nodes, constants, list(self._operands), result, exact, is_gated, is_attention))
        self.nodes, self._operands, self._closed_constants = [], {}, len(self.constants)
        self.tensors.append(result)
        return result

    def tensor(self, values):
        """For an attribute."""
        return numpy_helper.from_array(np.array(values, self.dtype))

    def cast(self, x, dtype=None):
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)))

    def size(self, x, axis):
        """A vector of one element."""
        return self.Gather(self.Shape(x), [axis])

    def count(self, x, axis):
        """A scalar."""
        return self.Gather(self.Shape(x), np.int64(axis))

    def positions(self, x, axis):
        return self.Range(np.int64(0), self.count(x, axis), np.int64(1))

    def table(self, x, sizes, fan_in=1):
        """Weights. An open size, which must be one of x's, is cut from a longer axis, as position embeddings are."""
        sizes = [as_size(size) for size in sizes]
        table = self.weights(*(size.most for size in sizes), fan_in=fan_in)
        for axis, size in enumerate(sizes):
            if size.roots:
                table = self.Slice(table, [0], self.size(x, x.shape.index(size, 1)), [axis])
        return table

    def mask_along(self, rank, axis, mask=None):
        others = [other for other in range(1, rank) if other != axis]
        return self.Unsqueeze(mask or self.mask, others) if others else mask or self.mask

    def hide_padding(self, x, axes, fill=0.0):
        """x with `fill` in the padding of these axes, and the sizes of those that it leaves as they are."""
        hidden, rest = x, []
        for axis in axes:
            if x.shape[axis] != self.length or self.chance(0.15):
                rest.append(x.shape[axis])
            elif fill == 0 and self.chance(0.5):
                hidden = self.Mul(hidden, self.cast(self.mask_along(x.rank, axis)))
            else:
                hidden = self.Where(self.mask_along(x.rank, axis), hidden, fill)
        return hidden, rest

    def axis(self, x):
        return self.random.randrange(1, x.rank)

    def axes(self, x):
        return sorted(self.random.sample(range(1, x.rank), self.random.randint(1, x.rank - 1)))

    def broadcastable(self, x):
        """Sizes for x's axes after the batch."""
        return tuple(size if self.chance(0.6) else ONE for size in x.shape[1:])

    def partner(self, x):
        """A tensor of the same type that broadcasts to `x`: an old one or a new input."""
        fits = [
            t
            for t in self.tensors
            if (t.dtype, t.rank) == (x.dtype, x.rank)
            and all(a in (ONE, b) for a, b in zip(t.shape, x.shape, strict=True))
        ]
        if self.chance(0.7):
            return self.random.choice(fits)
        sizes = [self.open_size(1, 1) if size == ONE and self.chance(0.3) else size for size in self.broadcastable(x)]
        return self.new_input(x.dtype, (self.batch, *sizes))
