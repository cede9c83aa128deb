"""Small ONNX models, written as expressions."""

import functools
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import seeded


class Graph:
    """`g.Relu(x)` adds that operator and returns its output's name. An operand that is not a name is a constant."""

    def __init__(self, opset=17, dtype=np.float32):
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, shape, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        """A Python float takes the graph's type."""
        name = f"c{len(self.constants)}"
        array = np.asarray(value, self.dtype if type(value) is float else None)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def weights(self, *shape, fan_in=1, mean=0.0):
        values = seeded.normal(f"weights/{len(self.constants)}", shape, 1 / math.sqrt(fan_in)) + np.float32(mean)
        return self.constant(values.astype(self.dtype))

    def node(self, operator, *operands, name=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        label = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name or f"{label}_out"], label, **attributes))
        return self.nodes[-1].output[0]

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.node, operator)

    def model(self, **outputs):
        """`g.model(y=tensor)` gives a model whose output "y" is that tensor."""
        nodes = self.nodes + [helper.make_node("Identity", [x], [name]) for name, x in outputs.items() if x != name]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "test", self.inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model)

    def linear(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs)), self.weights(outputs, fan_in=25))

    def gelu(self, x):
        """As exporters spell it before opset 20."""
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, math.sqrt(2))), 1.0)), 0.5)

    def spelt_layer_norm(self, x, width, epsilon=1e-12):
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), epsilon))
        scaled = self.Mul(self.Div(centred, deviation), self.weights(width, fan_in=100, mean=1))
        return self.Add(scaled, self.weights(width, fan_in=100))

    def spelt_softmax(self, x):
        powers = self.Exp(self.Sub(x, self.ReduceMax(x, axes=[-1])))
        return self.Div(powers, self.ReduceSum(powers, [-1]))

    def batch_norm(self, x, channels):
        scale, variance = (self.weights(channels, fan_in=50, mean=1) for _ in range(2))
        shift, mean = (self.weights(channels, fan_in=25) for _ in range(2))
        return self.BatchNormalization(x, scale, shift, mean, variance)


def convnet():
    """x[batch, 3, 33, 31]: a stem, residual, depthwise and squeeze-excite blocks, a concatenation and a classifier."""
    g = Graph()

    def conv(x, inputs, outputs, size, stride=1, group=1):
        filters = g.weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size / 2)
        return g.batch_norm(g.Conv(x, filters, strides=[stride] * 2, pads=[size // 2] * 4, group=group), outputs)

    x = g.Relu(conv(g.input("x", ["batch", 3, 33, 31]), 3, 32, 7, stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(conv(g.Relu(conv(x, 32, 64, 3)), 64, 32, 3), x))
    side = conv(x, 32, 32, 3, group=32)
    side = g.Mul(side, g.Sigmoid(side))
    side = g.Mul(side, g.Sigmoid(conv(g.GlobalAveragePool(side), 32, 32, 1)))
    x = g.Relu(conv(g.Concat(x, side, axis=1), 64, 72, 1, stride=2))
    return g.model(y=g.Gemm(g.Flatten(g.GlobalAveragePool(x)), g.weights(50, 72, fan_in=72), g.weights(50), transB=1))


def encoder(masked=float(np.finfo(np.float32).min)):  # noqa: B008
    """x[batch, length, 64] and mask[batch, length]: a transformer layer in small operators, then a masked mean."""
    g = Graph(opset=14)
    x, mask = g.input("x", ["batch", "length", 64]), g.input("mask", ["batch", "length"], np.int64)
    weight = g.Cast(mask, to=onnx.TensorProto.FLOAT)
    bias = g.Mul(g.Sub(1.0, g.Unsqueeze(weight, [1, 2])), masked)
    q, k, v = (
        g.Transpose(g.Reshape(g.linear(x, 64, 64), [0, 0, 2, 32]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mixed = g.MatMul(g.Softmax(g.Add(g.Div(g.MatMul(q, k), math.sqrt(32)), bias), axis=-1), v)
    x = g.spelt_layer_norm(g.Add(x, g.linear(g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 64]), 64, 64)), 64)
    x = g.spelt_layer_norm(g.Add(x, g.linear(g.gelu(g.linear(x, 64, 300)), 300, 64)), 64)
    weight = g.Unsqueeze(weight, [2])
    return g.model(
        y=g.Div(g.ReduceSum(g.Mul(x, weight), [1], keepdims=0), g.ReduceSum(weight, [1], keepdims=0)), tokens=x
    )


def encoder_inputs(lengths, padded=None):
    shape = (len(lengths), padded or max(lengths))
    mask = np.arange(shape[1]) < np.array(lengths)[:, None]
    return {"x": seeded.normal("tokens", (*shape, 64)), "mask": mask.astype(np.int64)}


def dense(shape=("batch", 8)):
    """The smallest model with weights: y = relu(x @ w + b), with 5 columns."""
    g = Graph()
    return g.model(y=g.Relu(g.linear(g.input("x", list(shape)), shape[-1], 5)))


def quantised_dense():
    """x[batch, 8] passes through INT8 before a linear layer."""
    g, scale, zero = Graph(), np.float32(0.05), np.int8(0)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", ["batch", 8]), scale, zero), scale, zero)
    return g.model(y=g.linear(x, 8, 5))
