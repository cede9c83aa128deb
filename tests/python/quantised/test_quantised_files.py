"""Models that other tools have quantised."""

import functools
import logging
import re

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType

import custom_nodes
import graphs
import isobit
import matrix
import quantised_models as models
from benchmarks import seeded
from bits import assert_same_bits, reference, relative_error

FORMS = {
    "qdq": {},
    "qdq unsigned": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "qdq symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}},
    "operators": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "per_channel": True},
}
SETTINGS = [matrix.Setting("model", tensor_cores=False), matrix.Setting("fp16", tensor_cores=True)]


@functools.cache
def network(form):
    return models.quantised_by_onnx_runtime(models.residual_network(), models.images(4), **FORMS[form])


def with_microsoft(model):
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("form", FORMS)
def test_a_network_is_within_a_step_of_its_definition(form, target):
    inputs = models.images(3, "others")
    found = isobit.build(network(form), target=target, tune="none").run(inputs)["y"]
    for wanted in (reference(network(form), inputs)["y"], models.onnx_runtime(network(form), inputs)["y"]):
        assert np.abs(found - wanted).max() <= 1.1 * np.diff(np.unique(wanted.astype(np.float32))).min()


@pytest.mark.parametrize("form", FORMS)
def test_activations_stay_in_eight_bits(form, tmp_path, monkeypatch):
    shapes = {"x": (2, 3, 33, 31)}
    plan = models.dump_of(network(form), tmp_path, monkeypatch, "plan", target="cpu", shapes=shapes)
    # The CPU's depthwise convolution reads floats.
    assert len(re.findall(r"temporary : float32 \d{4}", plan)) <= 1, plan
    assert len(re.findall(r"temporary : qu?int8", plan)) >= 10


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_network_keeps_the_contract(form, setting, target):
    inputs = [models.images(3), models.images(1), models.odd_values(models.images(2))]
    matrix.check(models.subject(form, network(form), inputs), setting, target, matrix.deal(form, target))


@pytest.mark.parametrize("form", FORMS)
def test_check_accepts_a_network_node_by_node(form):
    report = isobit.check(network(form), models.images(1), target="cpu")
    assert report.passed, report


@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("name", ["encoder", "convolutions"])
def test_dynamic_quantisation_says_that_it_mixes_samples(name, weights, target, caplog):
    is_text = name == "encoder"
    inputs = graphs.encoder_inputs([9, 5]) if is_text else models.images(2)
    model = models.quantised_by_onnx_runtime(
        graphs.encoder() if is_text else models.residual_network(), weight_type=weights, per_channel=is_text
    )
    with caplog.at_level(logging.INFO, "isobit"):
        found = isobit.build(model, target=target, tune="none").run(inputs)["y"]
    assert "mixes samples" in caplog.text
    assert relative_error(found, reference(model, inputs)["y"]) < 5e-3


def _operators():
    def codes(g, name, *shape):
        return g.input(name, shape, np.uint8), np.float32(0.03), np.uint8(100)

    result = np.float32(0.05), np.uint8(120)
    weights = models.integers("w", (40, 24), np.int8) // 2  # so that ONNX Runtime's AVX2 cannot saturate
    scales, zeros = seeded.uniform("s", (24,), 0.001, 0.002), models.integers("z", (24,), np.int8) // 16
    bias = seeded.normal("b", (24,))
    recurrent = [models.integers(key, (2, size, 32), np.int8) // 2 for key, size in (("w", 40), ("r", 8))]
    by_direction = np.float32([0.003, 0.004]), np.int8([0, 0])
    return {
        "QLinearAdd": lambda g: ([*codes(g, "a", 5, 7), *codes(g, "b", 7), *result], {}),
        "QLinearMul": lambda g: ([*codes(g, "a", 5, 7), *codes(g, "b", 5, 1), *result], {}),
        "QLinearSigmoid": lambda g: ([*codes(g, "a", 99), np.float32(1 / 256), np.uint8(0)], {}),
        "QLinearLeakyRelu": lambda g: ([*codes(g, "a", 99), *result], {"alpha": 0.2}),
        "QLinearSoftmax": lambda g: ([*codes(g, "a", 3, 4, 5), np.float32(1 / 256), np.uint8(0)], {"opset": 13}),
        "QLinearConcat": lambda g: ([*result, *codes(g, "a", 2, 3), *codes(g, "b", 2, 5)], {"axis": 1}),
        "QLinearWhere": lambda g: ([np.arange(9) % 2 == 0, *codes(g, "a", 9), *codes(g, "b", 9), *result], {}),
        "QLinearAveragePool": lambda g: ([*codes(g, "a", 1, 3, 6, 7), *result], {"kernel_shape": [3, 2]}),
        "QLinearGlobalAveragePool": lambda g: ([*codes(g, "a", 2, 3, 4, 5), *result], {"channels_last": 1}),
        "QGemm": lambda g: (
            [*codes(g, "a", 40, 3), weights.T, scales, zeros, np.int32(bias * 9000), *result],
            {"transA": 1, "transB": 1, "alpha": 0.5},
        ),
        "MatMulIntegerToFloat": lambda g: (
            [g.input("a", [2, 3, 40], np.uint8), weights, np.float32(0.1), scales, np.uint8(7), zeros, bias],
            {},
        ),
        "DynamicQuantizeMatMul": lambda g: ([g.input("a", [2, 3, 40]), weights, scales, zeros, bias], {}),
        "DynamicQuantizeLSTM": lambda g: (
            [g.input("a", [5, 1, 40]), *recurrent, seeded.normal("b", (2, 64)), "", "", "", "", *by_direction * 2],
            {"hidden_size": 8, "direction": "bidirectional"},
        ),
    }


@pytest.mark.parametrize("name", _operators())
def test_an_operator_of_onnx_runtime(name, target):
    g = custom_nodes.Graph()
    operands, attributes = _operators()[name](g)
    model = with_microsoft(g.model(y=g.custom(f"com.microsoft::{name}", *operands, **attributes)))
    engine = isobit.build(model, target=target, tune="none")
    inputs = {
        port.name: seeded.normal("x", port.shape)
        if port.dtype == "float32"
        else models.integers(port.name, port.shape, np.uint8)
        for port in engine.inputs
    }
    found, wanted = engine.run(inputs)["y"], models.onnx_runtime(model, inputs)["y"]
    assert found.dtype == wanted.dtype
    np.testing.assert_allclose(found * 1.0, wanted * 1.0, rtol=1e-5, atol=1 if found.dtype == np.uint8 else 1e-5)


@pytest.mark.parametrize(
    ("bits", "terms", "block", "has_zeros"), [(4, 256, 32, True), (4, 72, 16, False), (8, 96, 64, True)]
)
def test_matmul_n_bits(bits, terms, block, has_zeros, target):
    columns, blocks = 21, -(-terms // block)
    g = custom_nodes.Graph()
    operands = [
        g.input("x", ["rows", terms]),
        models.integers("codes", (columns, blocks, block * bits // 8), np.uint8),
        seeded.uniform("scales", (columns, blocks), 0.01, 0.02),
        models.integers("zeros", (columns, -(-blocks * bits // 8)), np.uint8),
    ][: 3 + has_zeros]
    y = g.custom("com.microsoft::MatMulNBits", *operands, K=terms, N=columns, bits=bits, block_size=block)
    model, inputs = with_microsoft(g.model(y=y)), {"x": seeded.normal("x", (3, terms))}
    found = isobit.build(model, target=target, tune="none").run(inputs)["y"]
    assert relative_error(found, models.onnx_runtime(model, inputs)["y"]) < 1e-6


BLOCKS = [
    (512, 72, 32, ml_dtypes.uint4, True),
    (336, 13, 16, ml_dtypes.int4, False),
    (1280, 200, 128, ml_dtypes.int4, True),
    (576, 40, 64, np.int8, True),
    (512, 33, 512, np.uint8, True),
]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("case", BLOCKS, ids=str)
def test_weights_in_blocks_have_the_bits_of_their_expansion(case, precision, dtype, target):
    model, codes, zeros, scales = models.block_layer(*case)
    g = graphs.Graph()
    weights = ((codes - zeros) * scales.astype(dtype).astype(np.float64)).astype(np.float32)
    product = g.MatMul(g.input("x", ["rows", case[0]]), weights)
    plain = g.model(y=g.Relu(g.Add(product, "bias")))
    plain.graph.initializer.add().CopyFrom(model.graph.initializer[-1])
    plain.graph.initializer[-1].name = "bias"
    options = {"target": target, "precision": precision, "tune": "none"}
    expanded = isobit.build(plain, **options)
    for seed, counts in ((None, (1, 1, 1)), (1, (1, 3, 5)), (2, (1, 9, 12)), (3, (1, 20, 40))):
        engine = isobit.build(model, shapes={"x": [(rows, case[0]) for rows in counts]}, schedule_seed=seed, **options)
        for rows in counts:
            inputs = {"x": seeded.normal("x", (rows, case[0]))}
            assert_same_bits(engine.run(inputs), expanded.run(inputs))


@pytest.mark.parametrize(("rows", "kernel", "bits"), [(64, "blocks", 5), (65, "wgmma", 16)])
def test_a_gpu_keeps_weights_in_blocks_for_few_rows(rows, kernel, bits):
    model = models.block_layer(1024, 512, 32, ml_dtypes.uint4)[0]
    plan = isobit.build(model, target="sm_90", precision="fp16", tune="none", shapes={"x": (rows, 1024)}).describe()
    assert plan["kernels"][-1]["config"].startswith(kernel)
    assert plan["memory"]["weights"] * 8 // (1024 * 512) == bits


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_float8(setting, target):
    model, inputs = models.float8_layer(400, 70), {"x": seeded.normal("x", (37, 400))}
    subject = models.subject("float8", model, [inputs, models.odd_values(inputs)])
    matrix.check(subject, setting, target, matrix.deal("float8", target))
    found = isobit.build(model, target=target, tune="none").run(inputs)["y"]
    assert relative_error(found, models.onnx_runtime(model, inputs)["y"]) < (1e-6 if target == "cpu" else 1e-3)


def test_every_float8_rounds_as_the_format_defines(target):
    numbers = np.unique(np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    ties = (numbers[1:] + numbers[:-1]) / 2
    x = np.concatenate(
        [numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), np.float32([1e9, np.inf, np.nan, 0, 0])]
    )
    x = np.concatenate([x, -x])
    g = graphs.Graph(opset=21)
    parameters = g.constant(1.0), g.constant(np.zeros((), ml_dtypes.float8_e4m3fn))
    model = g.model(y=g.DequantizeLinear(g.QuantizeLinear(g.input("x", x.shape), *parameters), *parameters))
    wanted = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same_bits(isobit.build(model, target=target).run({"x": x})["y"], wanted)
    assert_same_bits(reference(model, {"x": x})["y"].astype(np.float32), wanted)


def test_narrow_types_are_refused_where_they_would_show():
    g = graphs.Graph(opset=21)
    x = g.input("x", [4])
    with pytest.raises(isobit.Error, match="element type 22 is not supported"):
        isobit.build(g.model(y=g.DequantizeLinear(g.QuantizeLinear(x, 1.0, np.zeros((), ml_dtypes.int4)), 1.0)))
    g = graphs.Graph(opset=21)
    with pytest.raises(isobit.Error, match="'y' is float8, which no input or output can be"):
        isobit.build(g.model(y=g.QuantizeLinear(g.input("x", [4]), 1.0, np.zeros((), ml_dtypes.float8_e4m3fn))))


@pytest.mark.parametrize("terms", [17, 130, 2000])
@pytest.mark.parametrize("has_one_sign", [False, True])
def test_check_allows_for_the_short_sums_of_float8(terms, has_one_sign):
    model, inputs = models.float8_layer(terms, 33), {"x": seeded.normal("x", (8, terms))}
    if has_one_sign:
        inputs["x"] = np.abs(inputs["x"])
        for tensor in model.graph.initializer:
            if len(tensor.dims) == 2:
                tensor.CopyFrom(numpy_helper.from_array(np.abs(numpy_helper.to_array(tensor)), tensor.name))
    report = isobit.check(model, inputs, emulate="sm_90")
    assert report.passed, report
    y = isobit.build(model, emulate="sm_90").run(inputs)["y"]
    assert not isobit.check(model, inputs, {"y": y * np.float32(1.03)}).passed


def test_check_allows_for_the_share_of_a_zero_point():
    """In the padding it is all of the sum, and cancels, which leaves a small bias."""
    g = graphs.Graph()
    inputs = {"x": seeded.uniform("x", (2, 32, 5, 5), -1, 2)}
    x = g.input("x", inputs["x"].shape)
    model = g.model(y=g.Conv(x, g.weights(16, 32, 1, 1, fan_in=32), g.weights(16, fan_in=10000), pads=[1] * 4))
    quantised = models.quantised_by_onnx_runtime(model, inputs)
    report = isobit.check(quantised, inputs, target="cpu")
    assert report.passed, report
