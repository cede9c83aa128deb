"""Small models in each quantised form."""

import itertools
import logging
import tempfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx

import graphs
import isobit
from benchmarks import seeded
from matrix import Sample, Subject


def integers(key, shape, dtype):
    limits = np.iinfo(dtype)
    return seeded.integers(key, shape, limits.min, limits.max + 1).astype(dtype)


def images(count, key="images"):
    return {"x": seeded.normal(key, (count, 3, 33, 31))}


def odd_values(inputs):
    """The same, but with floats far outside any calibrated range, and some that are not finite."""
    changed = {name: x * np.float32(50) if x.dtype == np.float32 else x for name, x in inputs.items()}
    changed["x"].flat[[5, 77, 200]] = np.inf, np.nan, -np.inf
    return changed


def subject(name, model, inputs, **options):
    made = [tensor for node in model.graph.node for tensor in node.output]
    inner = [tensor for tensor in made if tensor not in {port.name for port in model.graph.output}]
    return Subject(name, model, [Sample(str(i), x) for i, x in enumerate(inputs)], inner, options=options)


def quantised_by_onnx_runtime(model, sample=None, **options):
    """With a sample it is static, and otherwise dynamic."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([sample])

        def get_next(self):
            return next(self.samples, None)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(logging, "warning"):
        given, made = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
        onnx.save(model, given)
        if sample is None:
            quantization.quantize_dynamic(given, made, **options)
        else:
            quantization.quantize_static(given, made, Reader(), **options)
        return onnx.load(made)


def onnx_runtime(model, inputs):
    """Operator by operator, since its fused kernels may saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(node.op_type == "QLinearConv" for node in model.graph.node):
        # Without VNNI that operator saturates too, unless an optimisation makes its weights unsigned.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs), strict=True))


def residual_network():
    """x[batch, 3, 33, 31]: a stem, a pool, two residual blocks, a gate and a concatenation, without batch norms."""
    g = graphs.Graph()

    def conv(x, inputs, outputs, size, stride=1, group=1):
        filters = g.weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size / 2)
        bias = g.weights(outputs, fan_in=25)
        return g.Conv(x, filters, bias, strides=[stride] * 2, pads=[size // 2] * 4, group=group)

    x = g.Relu(conv(g.input("x", ["batch", 3, 33, 31]), 3, 32, 7, stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(conv(g.Relu(conv(x, 32, 24, 3)), 24, 64, 1), conv(x, 32, 64, 1)))
    x = g.Relu(g.Add(conv(g.Relu(conv(x, 64, 32, 1)), 32, 64, 3), x))
    side = conv(x, 64, 64, 3, group=64)
    side = conv(g.Mul(side, g.Sigmoid(side)), 64, 48, 3)
    x = g.Relu(conv(g.Concat(x, side, axis=1), 112, 72, 1, stride=2))
    return g.model(y=g.Gemm(g.Flatten(g.GlobalAveragePool(x)), g.weights(50, 72, fan_in=72), g.weights(50), transB=1))


def perceptron(*widths):
    """x[rows, widths[0]]"""
    g = graphs.Graph()
    x = g.linear(g.input("x", ["rows", widths[0]]), *widths[:2])
    for inputs, outputs in itertools.pairwise(widths[1:]):
        x = g.linear(g.Relu(x), inputs, outputs)
    return g.model(y=x)


def float8_layer(terms, columns):
    """As NVIDIA's Model Optimizer writes it: both operands are quantised and dequantised in the graph."""
    g = graphs.Graph(opset=21)

    def rounded(x, scale):
        parameters = g.constant(np.float32(scale)), g.constant(np.zeros((), ml_dtypes.float8_e4m3fn))
        return g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters)

    weights = rounded(g.weights(terms, columns, fan_in=terms), 0.001)
    return g.model(y=g.Add(g.MatMul(rounded(g.input("x", ["rows", terms]), 0.02), weights), g.weights(columns)))


def block_layer(terms, columns, block, dtype, has_zeros=True):
    """Weights that a DequantizeLinear takes in blocks. Returns them as floats too."""
    limits, blocks = ml_dtypes.iinfo(dtype), (-(-terms // block), columns)
    codes = seeded.integers("codes", (terms, columns), limits.min, limits.max + 1)
    zeros = seeded.integers("zeros", blocks, limits.min, limits.max + 1) * has_zeros
    scales = seeded.uniform("scales", blocks, 0.5, 1.5) / np.float32(limits.max * terms**0.5)
    g = graphs.Graph(opset=21)
    parameters = [scales, zeros.astype(dtype)][: 1 + has_zeros]
    weights = g.DequantizeLinear(codes.astype(dtype), *parameters, axis=0, block_size=block)
    model = g.model(y=g.Relu(g.Add(g.MatMul(g.input("x", ["rows", terms]), weights), g.weights(columns))))
    return model, codes, zeros.repeat(block, 0)[:terms], scales.repeat(block, 0)[:terms]


def dump_of(model, folder, monkeypatch, name, **options):
    monkeypatch.setenv("ISOBIT_DUMP", str(folder))
    isobit.build(model, **options)
    monkeypatch.delenv("ISOBIT_DUMP")
    return max(folder.glob(f"*/*{name}.txt")).read_text()
