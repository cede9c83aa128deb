"""Single operations at awkward sizes: below, at and above the blocks of every sum and tile."""

import functools
import math

import numpy as np

from benchmarks import seeded
from bits import EPSILON, reference
from graphs import Graph
from matrix import Sample, Subject, padded, padded_sample

# The largest error, in units of the last place of the largest result. Rounding the operands and the result costs a
# 16-bit type about one; float32 also pays for its accumulator, in chains of up to 256 terms.
ALLOWED_ULPS = {"model": 16, "fp16": 4, "bf16": 4}


class Case:
    def __init__(self, make, *arguments, **options):
        self._make = functools.partial(make, *arguments, **options)
        parts = [make.__name__, *map(_label, arguments), *(f"{key}{_label(value)}" for key, value in options.items())]
        self.name = "-".join(parts)
        # The exact result of these is 0, so that they have no relative error.
        self.cancels = "cancelling" in self.name

    def model(self):
        return self._make()

    def inputs(self):
        """By flavour. Each flavour is a dict of every input."""
        normal = {}
        for port in self.model().graph.input:
            shape = [size.dim_value for size in port.type.tensor_type.shape.dim]
            normal[port.name] = seeded.normal(f"case/{port.name}", shape)
        flavours = {
            "normal": lambda x: x,
            "zeros": lambda x: x * np.float32(0),
            "negative zeros": lambda x: np.full_like(x, -0.0),
            "subnormal in float16": lambda x: np.ldexp(x, -17),
            "subnormal in float32": lambda x: np.ldexp(x, -128),
            "overflowing in float16": lambda x: np.ldexp(x, 14),
            "overflowing in float32": lambda x: np.ldexp(x, 125),
            "infinite": lambda x: _sprinkled(x, [np.inf, -np.inf, np.inf, 0.0, -0.0]),
            "NaN": lambda x: _sprinkled(x, [np.nan, -np.inf]),
        }
        return {flavour: {name: change(x) for name, x in normal.items()} for flavour, change in flavours.items()}

    def subject(self):
        """With every axis of its inputs open."""
        model, flavours = self.model(), self.inputs()
        exact = {} if self.cancels else reference(model, flavours["normal"])
        for port in model.graph.input:
            for size in port.type.tensor_type.shape.dim:
                size.dim_param = f"n{size.dim_value}"

        def judge(precision, tensors, _first):
            for name, y in exact.items():
                bound = ALLOWED_ULPS[precision] * EPSILON[precision] * np.abs(y).max()
                np.testing.assert_allclose(tensors[name], y, rtol=0, atol=bound, err_msg=name)

        samples = [Sample(name, inputs, judge if name == "normal" else None) for name, inputs in flavours.items()]
        samples += self._padded(flavours["normal"])
        outputs = {port.name for port in model.graph.output}
        inner = [node.output[0] for node in model.graph.node if node.output[0] not in outputs]
        return Subject(self.name, model, samples, inner, samples_per_row=2)

    def _padded(self, inputs):
        """Terms that add nothing to a sum. Axes of one size have one name, so they grow together."""
        make, arguments = self._make.func, self._make.args
        if make is matmul:
            sizes, fills = {arguments[0][-1]}, {}
        elif make is transposed_gemm:
            sizes, fills = {arguments[1]}, {}
        elif make is reduce and arguments[0] in ("Sum", "L2"):
            sizes, fills = {arguments[1][axis] for axis in arguments[2]}, {}
        elif make is softmax:
            sizes, fills = {arguments[0][arguments[1]]}, {"x": -np.inf}
        elif make is attention and "bias" in inputs:
            sizes, fills = {arguments[3]}, {"k": 1.5, "v": -3.0, "bias": -np.inf}
        else:
            return []
        shapes = {name: [size + 70 * (size in sizes) for size in x.shape] for name, x in inputs.items()}
        return [padded_sample(padded(inputs, shapes, lambda name, _: fills.get(name, 0)), ["y"])]


def _label(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _sprinkled(x, values):
    x = x.copy()
    x.flat[seeded.integers(f"places{x.shape}", [len(values)], 0, x.size)] = values
    return x


def linear(rows, depth, columns, epilogue="bias"):
    g = Graph()
    y = g.linear(g.input("x", [rows, depth]), depth, columns)
    if epilogue == "gelu":
        y = g.gelu(y)
    if epilogue == "residual":
        y = g.Relu(g.Add(y, g.input("skip", [rows, columns])))
    return g.model(y=y)


def matmul(left, right):
    g = Graph()
    return g.model(y=g.MatMul(g.input("a", left), g.input("b", right)))


def transposed_gemm(rows, depth, columns):
    g = Graph()
    a, b, c = g.input("a", [depth, rows]), g.input("b", [columns, depth]), g.input("c", [rows, 1])
    return g.model(y=g.Gemm(a, b, c, transA=1, transB=1, alpha=0.75, beta=-2.0))


def cancelling_matmul(rows, depth, columns):
    """x @ w - x @ w in one sum. What is left is the accumulator's rounding, which 16-bit results otherwise hide."""
    g = Graph()
    x, w = g.input("x", [rows, depth]), seeded.normal("cancelling", (depth, columns), 256)
    return g.model(y=g.MatMul(g.Concat(x, x, axis=1), np.concatenate([w, -w])))


def cancelling_conv(channels, size):
    g = Graph()
    x, w = g.input("x", [2, channels, 9, 7]), seeded.normal("cancelling", (24, channels, size, size), 256)
    return g.model(y=g.Conv(g.Concat(x, x, axis=1), np.concatenate([w, -w], 1), pads=[size // 2] * 4))


def cancelling_stem(channels, size):
    """With few channels, neighbours in a sum would cancel without rounding. Here the filter's two halves do."""
    g = Graph()
    x, w = g.input("x", [3, channels, size, 31]), seeded.normal("cancelling", (24, channels, size, size), 256)
    return g.model(y=g.Conv(g.Concat(x, x, axis=2), np.concatenate([w, -w], 2), pads=[0, size // 2] * 2))


def conv(shape, outputs, kernel, stride=1, pad=0, dilation=1, group=1, bias=True):
    g = Graph()
    axes = len(kernel)

    def per_axis(value, count):
        return list(value) if isinstance(value, tuple) else [value] * count

    operands = [g.weights(outputs, shape[1] // group, *kernel, fan_in=shape[1] // group * math.prod(kernel))]
    operands += [g.weights(outputs)] * bias
    geometry = {
        "strides": per_axis(stride, axes),
        "pads": per_axis(pad, 2 * axes),
        "dilations": per_axis(dilation, axes),
    }
    return g.model(y=g.Conv(g.input("x", shape), *operands, group=group, **geometry))


def attention(batch, heads, queries, keys, size, mask="none"):
    g = Graph()
    q, k, v = (g.input(name, [batch, heads, n, size]) for name, n in (("q", queries), ("k", keys), ("v", keys)))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 1 / math.sqrt(size))
    if mask == "bias":
        scores = g.Add(scores, g.input("bias", [1, heads, queries, keys]))
    elif mask == "windows":  # a bias for each head, then a mask for each sample
        scores = g.Add(scores, g.Transpose(seeded.normal("bias", (1, queries, keys, heads)), perm=[0, 3, 1, 2]))
        scores = g.Add(scores, np.float32(-100) * (seeded.normal("mask", (batch, 1, queries, keys)) > 0))
    elif mask == "causal":
        scores = g.Add(scores, np.triu(np.full((queries, keys), -np.inf, np.float32), 1))
    elif mask == "padding":
        kept = np.arange(keys) < seeded.integers("kept", (batch, 1, 1, 1), 1, keys)
        scores = g.Add(scores, np.where(kept, np.float32(0), np.finfo(np.float32).min))
    elif mask == "guarded":  # the first query sees no key
        scores = g.Add(scores, np.triu(np.full((queries, keys), -np.inf, np.float32)))
    weights = g.Softmax(scores, axis=-1)
    if mask == "guarded":
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    return g.model(y=g.MatMul(weights, v))


def reduce(operator, shape, axes):
    g = Graph(opset=18)
    x = g.input("x", shape)
    # Terms of one sign keep the relative error of a single sum meaningful.
    return g.model(y=g.node(f"Reduce{operator}", g.Abs(x) if operator in ("Sum", "Mean") else x, list(axes)))


def softmax(shape, axis):
    g = Graph()
    return g.model(y=g.Softmax(g.input("x", shape), axis=axis))


def layer_norm(rows, width):
    g = Graph()
    x = g.Add(g.input("x", [rows, width]), g.input("skip", [rows, width]))
    return g.model(y=g.LayerNormalization(x, g.weights(width), g.weights(width)))


def group_norm(shape, groups, exported=False):
    """Behind a convolution, so that channels lie innermost. Exporters write it as an instance norm of merged axes."""
    g = Graph(opset=21)
    channels, ones = shape[1], [1] * (len(shape) - 2)
    x = g.Conv(g.input("x", shape), g.weights(channels, channels, *ones, fan_in=channels), g.weights(channels))
    if not exported:
        return g.model(y=g.GroupNormalization(x, g.weights(channels), g.weights(channels), num_groups=groups))
    normal = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), g.weights(groups), g.weights(groups))
    return g.model(y=g.Reshape(normal, g.Shape(x)))


def rotated_heads(rows, head):
    """Two projections, each with an RMS norm of its heads and then a rotary embedding."""
    g = Graph(opset=23)
    x, cos, sin = g.input("x", [rows, 48]), g.weights(head), g.weights(head)

    def project(heads):
        y = g.Reshape(g.MatMul(x, g.weights(48, heads * head, fan_in=48)), [0, heads, head])
        y = g.RMSNormalization(y, g.weights(head))
        turned = g.Concat(g.Neg(g.Slice(y, [head // 2], [head], [2])), g.Slice(y, [0], [head // 2], [2]), axis=2)
        return g.Add(g.Mul(y, cos), g.Mul(turned, sin))

    return g.model(q=project(4), k=project(2))


def resize(shape, scale):
    g = Graph(opset=19)
    x = g.Conv(g.input("x", shape), g.weights(shape[1], shape[1], 1, 1, fan_in=shape[1]))
    return g.model(y=g.Resize(x, "", np.float32([1, 1, scale, scale]), mode="linear"))


def pool(operator, shape, size, stride, pad):
    g = Graph()
    axes = len(shape) - 2
    window = {"kernel_shape": [size] * axes, "strides": [stride] * axes, "pads": [pad] * 2 * axes}
    return g.model(y=g.node(f"{operator}Pool", g.input("x", shape), **window))


def activations(count):
    g = Graph()
    x = g.input("x", [count])
    unary = {name.lower(): g.node(name, x) for name in ("Exp", "Tanh", "Sigmoid", "Erf", "Relu", "Softplus", "Sin")}
    positive = g.Add(g.Abs(x), 0.5)
    return g.model(**unary, gelu=g.gelu(x), log=g.Log(positive), root=g.Sqrt(positive), ratio=g.Div(x, positive))


CASES = [
    Case(linear, 1, 1, 9),
    Case(linear, 1, 800, 10),
    Case(linear, 3, 15, 7),
    Case(linear, 17, 17, 17, "gelu"),
    Case(linear, 64, 64, 64, "residual"),
    Case(linear, 65, 255, 33),
    Case(linear, 2, 257, 129, "residual"),
    Case(linear, 129, 520, 264, "gelu"),
    Case(linear, 300, 72, 8),
    Case(linear, 49, 2304, 40),
    Case(matmul, (37,), (37, 11)),
    Case(matmul, (23, 300), (300,)),
    Case(matmul, (3, 19, 33), (3, 33, 21)),
    Case(matmul, (2, 1, 70, 48), (1, 3, 48, 136)),
    Case(matmul, (5, 31), (4, 31, 6)),
    Case(transposed_gemm, 13, 270, 27),
    Case(transposed_gemm, 72, 64, 80),
    Case(cancelling_matmul, 33, 21, 19),
    Case(cancelling_matmul, 70, 392, 72),
    Case(cancelling_stem, 3, 5),
    Case(cancelling_conv, 13, 3),
    Case(cancelling_conv, 64, 3),
    Case(conv, (2, 5, 41), 7, (3,), pad=1),
    Case(conv, (1, 80, 50), 24, (5,), stride=2, dilation=3, pad=(4, 1)),
    Case(conv, (3, 1, 28, 28), 20, (5, 5)),
    Case(conv, (2, 3, 37, 35), 64, (7, 7), stride=2, pad=3),
    Case(conv, (1, 3, 32, 48), 40, (16, 16), stride=16),
    Case(conv, (1, 3, 30, 26), 32, (6, 6), stride=2, pad=2, bias=False),
    Case(conv, (2, 64, 14, 14), 64, (3, 3), pad=1),
    Case(conv, (1, 128, 7, 7), 136, (3, 3), pad=1, bias=False),
    Case(conv, (3, 64, 15, 13), 72, (3, 3), stride=2, pad=1),
    Case(conv, (2, 72, 9, 11), 255, (1, 1)),
    Case(conv, (2, 64, 9, 9), 128, (1, 1), stride=2),
    Case(conv, (1, 7, 10, 9), 13, (3, 2), stride=(2, 1), pad=(0, 1, 2, 0)),
    Case(conv, (2, 20, 12, 12), 50, (5, 5)),
    Case(conv, (1, 33, 13, 12), 17, (3, 3), dilation=(2, 3), pad=2),
    Case(conv, (1, 16, 2, 1), 8, (3, 3), pad=3),
    Case(conv, (2, 12, 8, 9), 18, (3, 3), pad=1, group=3),
    Case(conv, (1, 64, 8, 8), 96, (1, 3), group=2),
    Case(conv, (2, 32, 11, 10), 32, (3, 3), pad=1, group=32),
    Case(conv, (1, 13, 12, 15), 13, (5, 5), stride=2, pad=2, group=13),
    Case(conv, (1, 6, 9, 9), 18, (3, 3), dilation=2, group=6),
    Case(conv, (1, 3, 4, 16, 12), 24, (2, 4, 4), stride=(2, 4, 4)),
    Case(conv, (2, 10, 5, 6, 7), 9, (3, 3, 3), stride=(1, 2, 1), pad=1),
    Case(conv, (1, 16, 4, 5, 6), 16, (3, 1, 3), pad=1, dilation=(1, 1, 2), group=4),
    Case(attention, 1, 1, 1, 1, 16),
    Case(attention, 2, 3, 7, 7, 8),
    Case(attention, 1, 2, 197, 197, 64),
    Case(attention, 2, 2, 128, 128, 64, "padding"),
    Case(attention, 3, 2, 17, 65, 32, "padding"),
    Case(attention, 1, 2, 1, 300, 64, "bias"),
    Case(attention, 2, 3, 49, 49, 32, "bias"),
    Case(attention, 3, 4, 98, 200, 32, "windows"),
    Case(attention, 2, 2, 20, 70, 40, "windows"),
    Case(attention, 1, 1, 130, 130, 128, "causal"),
    Case(attention, 1, 2, 33, 33, 80, "causal"),
    Case(attention, 1, 2, 70, 70, 64, "guarded"),
    Case(attention, 1, 3, 9, 20, 13, "guarded"),
    Case(attention, 1, 1, 20, 31, 264),
    Case(reduce, "Sum", (5, 1), (1,)),
    Case(reduce, "Sum", (7, 33), (1,)),
    Case(reduce, "Sum", (3, 4099), (1,)),
    Case(reduce, "Sum", (1030, 5), (0,)),
    Case(reduce, "Sum", (3, 17, 5, 9), (0, 2)),
    Case(reduce, "Mean", (2, 72, 7, 7), (2, 3)),
    Case(reduce, "Mean", (70001,), (0,)),
    Case(reduce, "Max", (9, 257), (1,)),
    Case(reduce, "Min", (40, 3, 11), (0,)),
    Case(reduce, "L2", (6, 300), (1,)),
    Case(reduce, "LogSumExp", (6, 129), (1,)),
    Case(softmax, (5, 3), -1),
    Case(softmax, (3, 1001), -1),
    Case(softmax, (2, 37, 6), 1),
    Case(layer_norm, 5, 7),
    Case(layer_norm, 9, 768),
    Case(layer_norm, 2, 5003),
    Case(pool, "Max", (2, 24, 13, 12), 3, 2, 1),
    Case(pool, "Average", (1, 5, 11, 9), 3, 2, 1),
    Case(pool, "Average", (1, 8, 4, 6, 6), 2, 2, 0),
    Case(activations, 4099),
    Case(conv, (2, 32, 9, 12), 32, (3, 3), pad=1, group=8),
    Case(conv, (3, 72, 9, 14), 72, (3, 3), pad=1, group=3),
    Case(group_norm, (2, 24, 9, 13), 4),
    Case(group_norm, (1, 16, 2311), 16),
    Case(group_norm, (1, 20, 24, 20), 4, exported=True),
    Case(resize, (2, 16, 5, 7), 2),
    Case(rotated_heads, 21, 64),
    Case(rotated_heads, 5, 20),
]
