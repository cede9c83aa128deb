"""Seeded random graphs, aimed at the rewrites in which compilers go wrong.

Axis 0 of every tensor is the batch, and no step mixes samples.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper

from benchmarks import seeded
from graphs import Graph

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 67)
MOST_ELEMENTS = 6000  # of one sample
FLOATS = (np.dtype(np.float32), np.dtype(np.float16))
CASTS = (*FLOATS, *map(np.dtype, ("float64", "int8", "uint8", "int32", "int64", "bool")))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple
    """Without the batch."""

    @property
    def rank(self):
        return 1 + len(self.shape)


@dataclass(frozen=True)
class Step:
    """One operator, or a pattern that the compiler may compute as one."""

    nodes: slice
    operands: tuple
    result: Tensor
    exact: bool
    is_gated: bool  # GELU or SiLU


class RandomGraph:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.g, self.steps, self.tensors, self.ports = Graph(), [], [], []
        shape = (MOST_ELEMENTS,)
        while math.prod(shape) > MOST_ELEMENTS // 3:
            shape = tuple(self.random.choices(SIZES, k=self.random.choice((1, 2, 2, 3, 3, 3, 4))))
        self._add_input(self.random.choices(FLOATS, (3, 1))[0], shape)
        wanted = self.random.randint(2, 14)
        while len(self.steps) < wanted:
            self._grow()
        self.outputs = sorted({self.tensors[-1].name, *(t.name for t in self._some_results(2))})

    def model(self):
        return self.g.model(**{name: name for name in self.outputs})

    def model_of(self, step):
        """The step alone, with its operands as inputs."""
        g = Graph()
        for x in dict.fromkeys(step.operands):
            g.input(x.name, ["batch", *x.shape], x.dtype)
        g.nodes = self.g.nodes[step.nodes]
        g.constants = [c for c in self.g.constants if any(c.name in node.input for node in g.nodes)]
        return g.model(result=step.result.name)

    def inputs(self, batch, special):
        """With `special`, each input has a NaN, infinities and zeros of both signs."""
        arrays = {}
        for x in self.ports:
            key = f"{self.seed}/{x.name}"
            values = seeded.normal(key, (batch, *x.shape), 1.5)
            if special:
                values.flat[seeded.integers(key, [5], 0, values.size)] = [np.nan, np.inf, -np.inf, 0.0, -0.0]
            arrays[x.name] = values.astype(x.dtype)
        return arrays

    def _some_results(self, most):
        return self.random.sample(
            [step.result for step in self.steps], self.random.randint(0, min(most, len(self.steps)))
        )

    def _add_input(self, dtype, shape):
        x = Tensor(self.g.input(f"x{len(self.ports)}", ["batch", *shape], dtype), dtype, shape)
        self.ports.append(x)
        self.tensors.append(x)
        return x

    def _grow(self):
        small = [t for t in self.tensors if math.prod(t.shape) <= MOST_ELEMENTS]
        x = small[-1] if self.random.random() < 0.7 else self.random.choice(small)
        moves = [self.cast, self.transpose, self.reshape, self.slice, self.concat, self.gather, self.expand]
        if x.dtype in FLOATS:
            moves += [self.unary, self.binary, self.reduce, self.matmul] * 2
            moves += [self.twins, self.select, self.pad, self.softmax, self.normalise, self.attention, self.scan]
            moves += [self.conv, self.conv, self.pool] * (3 <= x.rank <= 5)
        else:
            moves += [self.cast] * 4 + [self.large_integers] * 3 * (x.dtype == np.int64)
        self.g.dtype = x.dtype
        self.random.choice(moves)(x)

    def _step(self, write, *operands, exact=False):
        first = len(self.g.nodes)
        name = write(*(x.name for x in operands))
        kind = self.g.model(**{name: name}).graph.output[0].type.tensor_type
        shape = tuple(size.dim_value for size in kind.shape.dim[1:])
        assert shape and all(shape), f"ONNX infers no shape for {name}"  # noqa: PT018
        result = Tensor(name, helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)
        gated = write == self.g.gelu or self._is_silu(self.g.nodes[-1])
        self.steps.append(Step(slice(first, len(self.g.nodes)), operands, result, exact, gated))
        self.tensors.append(result)
        return result

    def _is_silu(self, node):
        gates = ({other.input[0], other.output[0]} for other in self.g.nodes if other.op_type == "Sigmoid")
        return node.op_type == "Mul" and set(node.input) in gates

    def _exact(self, operator, x, *constants, **attributes):
        return self._step(lambda x: self.g.node(operator, x, *constants, **attributes), x, exact=True)

    def _rounded(self, operator, x, *constants, **attributes):
        return self._step(lambda x: self.g.node(operator, x, *constants, **attributes), x)

    def _axis(self, x):
        return self.random.randrange(1, x.rank)

    def _axes(self, x):
        return sorted(self.random.sample(range(1, x.rank), self.random.randint(1, x.rank - 1)))

    def _broadcastable(self, x):
        return tuple(size if self.random.random() < 0.6 else 1 for size in x.shape)

    def _partner(self, x):
        """A tensor of the same type that broadcasts to `x`: an old one or a new input."""
        fits = [
            t
            for t in self.tensors
            if (t.dtype, t.rank) == (x.dtype, x.rank)
            and all(a in (1, b) for a, b in zip(t.shape, x.shape, strict=True))
        ]
        return (
            self.random.choice(fits) if self.random.random() < 0.7 else self._add_input(x.dtype, self._broadcastable(x))
        )

    def _clamp(self, x):
        low, high = self.random.choice([(0.0, 6.0), (-1.0, 1.0), (0.25, 0.5), (-3.0, -0.5)])
        return self._exact("Clip", x, low, high) if self.random.random() < 0.6 else self._exact("Relu", x)

    def cast(self, x):
        for dtype in [
            *self.random.choices(CASTS, k=self.random.randint(0, 2)),
            self.random.choice(CASTS[:2] + CASTS[6:7]),
        ]:
            x = self._exact("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def large_integers(self, x):
        """These need more digits than a float has."""
        x = self._exact("Add", self._exact("Mod", x, np.int64(1000)), np.int64(2**53 + 1))
        self._exact("Mod", self._exact("Div", x, np.int64(self.random.choice((1, 3, -7)))), np.int64(11))

    def transpose(self, x):
        return self._exact("Transpose", x, perm=[0, *self.random.sample(range(1, x.rank), x.rank - 1)])

    def reshape(self, x):
        rest, shape = math.prod(x.shape), []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([size for size in range(1, 70) if rest % size == 0]))
            rest //= shape[-1]
        self._exact("Reshape", x, [0, *shape, rest])

    def slice(self, x):
        axis = self._axis(x)
        size, step = x.shape[axis - 1], self.random.choice((1, 1, 2, 3, -1, -2))
        start = self.random.randrange(size)
        end = self.random.randint(start + 1, size + 1) if step > 0 else -size - 1
        self._exact("Slice", x, [start], [end], [axis], [step])

    def concat(self, x):
        axis = self._axis(x)

        def rest(t):
            return t.dtype, t.rank, t.shape[: axis - 1], t.shape[axis:]

        parts = [x, *self.random.choices([t for t in self.tensors if rest(t) == rest(x)], k=self.random.randint(1, 2))]
        self.random.shuffle(parts)
        self._step(lambda *names: self.g.Concat(*names, axis=axis), *parts, exact=True)

    def gather(self, x):
        axis = self._axis(x)
        size = x.shape[axis - 1]
        self._exact("Gather", x, self.random.choices(range(-size, size), k=self.random.randint(1, 5)), axis=axis)

    def expand(self, x):
        self._exact("Expand", x, [1, *(self.random.choice((1, 3, 8)) if size == 1 else 1 for size in x.shape)])

    def pad(self, x):
        mode = self.random.choice(("constant", "constant", "edge", "reflect"))
        pads = [0, *(self.random.randint(0, min(2, size - (mode == "reflect"))) for size in x.shape)]
        after = [self.random.randint(0, before) for before in pads]
        self._exact("Pad", x, pads + after, self.random.choice((0.0, -1.5)), mode=mode)

    def unary(self, x):
        choice = self.random.choice(
            ("Neg", "Abs", "Floor", "Round", "Sign", "Tanh", "Sigmoid", "Erf", "gelu", "exp", "clamp")
        )
        if choice == "gelu":
            self._step(self.g.gelu, x)
        elif choice == "exp":
            self._rounded("Exp", self._clamp(self._exact("Min", x, 3.0)))
        elif choice == "clamp":
            self._clamp(x)
        else:
            (self._rounded if choice in ("Tanh", "Sigmoid", "Erf") else self._exact)(choice, x)

    def binary(self, x):
        operator = self.random.choice(("Add", "Add", "Sub", "Mul", "Div", "Max", "Min"))
        if operator == "Div":
            divisor = self._rounded("Add", self._exact("Abs", self._partner(x)), 0.5)
            self._step(self.g.Div, x, divisor)
        elif self.random.random() < 0.4:
            sizes = self._broadcastable(x)[self.random.randrange(x.rank) :]
            self._rounded(
                operator, x, self.random.choice((self.g.weights(*sizes), self.random.choice((0.0, -0.0, 1.0))))
            )
        else:
            operands = self.random.sample([x, self._partner(x)], 2)
            self._step(lambda a, b: self.g.node(operator, a, b), *operands, exact=operator in ("Max", "Min"))

    def twins(self, x):
        """Two nodes that differ in an attribute alone."""
        operator, attribute, values = self.random.choice(
            [("LeakyRelu", "alpha", (0.1, 0.2)), ("HardSigmoid", "beta", (0.5, 0.25)), ("Softmax", "axis", (1, -1))]
        )
        self._step(self.g.Sub, *(self._rounded(operator, x, **{attribute: value}) for value in values))

    def select(self, x):
        operator, other = self.random.choice(("Less", "GreaterOrEqual", "Equal")), self._partner(x)
        condition = self._step(lambda a, b: self.g.node(operator, a, b), x, other, exact=True)
        self._step(self.g.Where, condition, *self.random.sample([x, self._partner(x)], 2), exact=True)

    def reduce(self, x):
        axes = self._axes(x)
        keep = int(len(axes) == len(x.shape) or self.random.random() < 0.6)
        operator = self.random.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ArgMax"))
        if operator == "ReduceSum":
            self._rounded(operator, x, axes, keepdims=keep)
        elif operator == "ArgMax":
            self._exact(operator, x, axis=axes[0], keepdims=keep)
        else:
            (self._rounded if operator == "ReduceMean" else self._exact)(operator, x, axes=axes, keepdims=keep)

    def scan(self, x):
        flags = {"exclusive": self.random.randint(0, 1), "reverse": self.random.randint(0, 1)}
        self._rounded("CumSum", x, np.int64(self._axis(x)), **flags)

    def softmax(self, x):
        if self.random.random() < 0.3:
            self._step(self.g.spelt_softmax, x)
        else:
            self._rounded("Softmax", x, axis=self._axis(x))

    def normalise(self, x):
        """Like layer norm, but over any axes and with a scale that broadcasts in any way."""
        g, axes, epsilon = self.g, self.random.choice(([-1], [-1], self._axes(x))), 0.125

        def spelt(name):
            centred = g.Sub(name, g.ReduceMean(name, axes=axes))
            unit = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=axes), epsilon)))
            return g.Add(g.Mul(unit, g.weights(*self._broadcastable(x))), g.weights(*self._broadcastable(x)))

        if self.random.random() < 0.6:
            self._step(spelt, x)
        else:
            axis = self._axis(x)
            self._rounded("LayerNormalization", x, g.weights(*x.shape[axis - 1 :]), axis=axis, epsilon=epsilon)

    def matmul(self, x):
        if x.rank > 2 and self.random.random() < 0.4:
            x = self.transpose(x)
        if x.rank > 2 and x.shape[-2] < 70 and self.random.random() < 0.3:
            y = self._step(
                self.g.MatMul, x, self._exact("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            )
        else:
            depth, columns = x.shape[-1], self.random.choice(SIZES)
            y = self._rounded("MatMul", x, self.g.weights(depth, columns, fan_in=depth))
        self._epilogue(y)

    def attention(self, x):
        if x.rank < 3 or x.shape[-2] > 70:
            return
        g, (length, size) = self.g, x.shape[-2:]
        bias = self.random.choice(
            [None, g.weights(length, length), np.triu(np.full((length, length), -np.inf, x.dtype), 1)]
        )

        def attend(q, v):
            keys = g.Transpose(q, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            scores = g.Mul(g.MatMul(q, keys), 1 / size)
            return g.MatMul(g.Softmax(scores if bias is None else g.Add(scores, bias), axis=-1), v)

        self._step(attend, self._rounded("Tanh", x), x)

    def _window(self, x):
        kernel = [self.random.randint(1, min(3, size)) for size in x.shape[1:]]
        strides = self.random.choices((1, 1, 2), k=len(kernel))
        return kernel, {"strides": strides, "pads": [self.random.randrange(size) for size in kernel * 2]}

    def _pad_space(self, x):
        """Padding in a node of its own is not that of a pool: its zeros count."""
        if self.random.random() < 0.6:
            return x
        pads = [self.random.randint(0, 1) * (axis % x.rank >= 2) for axis in range(2 * x.rank)]
        return self._exact("Pad", x, pads, self.random.choice((0.0, 0.0, 1.0)))

    def conv(self, x):
        x = self._pad_space(x)
        channels, (kernel, window) = x.shape[0], self._window(x)
        group = self.random.choice([1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
        outputs = group * self.random.choice((1, 2) if group > 3 else SIZES[:12])
        filters = self.g.weights(outputs, channels // group, *kernel, fan_in=channels // group * math.prod(kernel))
        bias = [self.g.weights(outputs)] * self.random.randint(0, 1)
        y = self._rounded("Conv", x, filters, *bias, group=group, **window)
        if self.random.random() < 0.4:
            y = self._step(lambda name: self.g.batch_norm(name, outputs), y)
        self._epilogue(y)

    def pool(self, x):
        x = self._pad_space(x)
        kernel, window = self._window(x)
        if self.random.random() < 0.5:
            self._exact("MaxPool", x, kernel_shape=kernel, **window)
        else:
            self._rounded("AveragePool", x, kernel_shape=kernel, count_include_pad=self.random.randint(0, 1), **window)

    def _epilogue(self, y):
        for _ in range(self.random.randint(0, 3)):
            self.random.choice((self._clamp, self.binary, self.unary))(y)
            y = self.tensors[-1]
