"""Models in ONNX's text format, and their comparison with ONNX Runtime."""

import functools

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

import isobit
import matrix
from bits import reference
from operator_cases import assert_close


def model_of(signature, body, opset=18, **constants):
    opsets = f'["": {opset}, "com.microsoft": 1]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> g {signature} {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def from_peer(model, inputs):
    """`model` may be a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if hasattr(model, "graph") else model
    session = onnxruntime.InferenceSession(source, options)
    return {port.name: y for port, y in zip(session.get_outputs(), session.run(None, inputs), strict=True)}


def assert_like_peer(model, samples, target, **options):
    """Returns the engine."""
    engine = isobit.build(model, target=target, tune="none", **options)
    for inputs in samples:
        assert_close(engine.run(inputs), from_peer(model, inputs))
    return engine


def check_matrix(model, samples, target, *, same_fingerprint=True):
    """The baseline must agree with the reference. Variants, and so the fingerprint, depend on the profiles."""

    def judge(exact, precision, tensors, _first):
        if precision == "model":
            assert_close(tensors, exact)

    listed = [matrix.Sample(str(i), x, functools.partial(judge, reference(model, x))) for i, x in enumerate(samples)]
    subject = matrix.Subject("text", model, listed, [], same_fingerprint=same_fingerprint)
    for setting in matrix.FLOAT32_SETTINGS:
        matrix.check(subject, setting, target, matrix.deal(str(setting), target))
