"""`quantize` on float models."""

import logging
import re

import numpy as np
import pytest

import graphs
import isobit
import matrix
import quantised_models as models
from benchmarks import seeded
from bits import assert_same_bits, reference, relative_error

TEXT = graphs.encoder_inputs([9, 5, 12])
CASES = {
    "int8 convolutions": (models.residual_network, "int8", True),
    "int8 gates": (graphs.convnet, "int8", True),
    "int8 by row": (graphs.encoder, "int8", False),
    "int8 fixed": (graphs.encoder, "int8", True),
    "fp8 by row": (graphs.encoder, "fp8", False),
    "fp8 fixed": (graphs.encoder, "fp8", True),
    "int4": (graphs.encoder, "int4", False),
}
LARGEST_ERROR = {"int8": 0.03, "fp8": 0.08, "int4": 0.15}


def case(name):
    make, quantize, is_calibrated = CASES[name]
    inputs = TEXT if make is graphs.encoder else models.images(3)
    return make(), inputs, {"quantize": quantize, "calibrate": inputs if is_calibrated else None}


@pytest.mark.parametrize("setting", [matrix.Setting("model", False), matrix.Setting("fp16", True)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_keeps_the_contract(name, setting, target):
    model, inputs, options = case(name)
    # A model with fixed sizes must take the calibration's sample, so then all have one shape.
    fewer = [] if options["calibrate"] else [{key: x[:1] for key, x in inputs.items()}]
    subject = models.subject(name, model, [inputs, *fewer, models.odd_values(inputs)], **options)
    matrix.check(subject, setting, target, matrix.deal(name, target))


@pytest.mark.parametrize("name", CASES)
def test_it_is_close_and_keeps_samples_apart(name, target):
    model, inputs, options = case(name)
    engine = isobit.build(model, target=target, tune="none", **options)
    together = engine.run(inputs)["y"]
    assert 1e-4 < relative_error(together, reference(model, inputs)["y"]) < LARGEST_ERROR[options["quantize"]]
    assert_same_bits(engine.run({key: x[1:2] for key, x in inputs.items()})["y"], together[1:2])
    assert engine.describe()["quantize"] == options["quantize"]


def test_padding_changes_no_bit():
    engine = isobit.build(graphs.encoder(), target="cpu", quantize="int8")
    padded = graphs.encoder_inputs([5], padded=20)
    assert_same_bits(engine.run(padded)["y"], engine.run({key: x[:, :5] for key, x in padded.items()})["y"])


def test_it_errs_no_more_than_onnx_runtime():
    model, sample, inputs = models.residual_network(), models.images(8), models.images(8, "others")
    exact = reference(model, inputs)["y"]
    theirs = models.onnx_runtime(models.quantised_by_onnx_runtime(model, sample, per_channel=True), inputs)["y"]
    ours = isobit.build(model, target="cpu", quantize="int8", calibrate=sample).run(inputs)["y"]
    assert relative_error(ours, exact) <= relative_error(theirs, exact)


def test_activations_stay_in_eight_bits(tmp_path, monkeypatch):
    options = {"quantize": "int8", "calibrate": models.images(2), "shapes": {"x": (2, 3, 33, 31)}}
    plan = models.dump_of(models.residual_network(), tmp_path, monkeypatch, "plan", target="cpu", **options)
    # The depthwise convolution reads floats, and so does the mean at the end.
    assert len(re.findall(r"temporary : float32 \d{4}", plan)) <= 2, plan


def test_a_projected_shortcut_leaves_no_sums_in_memory(tmp_path, monkeypatch):
    g = graphs.Graph()

    def conv(x):
        return g.Conv(x, g.weights(32, 32, 1, 1, fan_in=32), g.weights(32))

    x = g.Relu(conv(g.input("x", [2, 32, 9, 9])))
    model = g.model(y=conv(g.Relu(g.Add(conv(g.Relu(conv(x))), conv(x)))))
    options = {"target": "cpu", "quantize": "int8", "calibrate": {"x": seeded.normal("x", (2, 32, 9, 9))}}
    plan = models.dump_of(model, tmp_path, monkeypatch, "plan", **options)
    assert set(re.findall(r"temporary : (\w+)", plan)) <= {"qint8", "quint8"}, plan


def test_layers_that_differ_in_their_scales_share_a_gpu_kernel(tmp_path, monkeypatch):
    options = {"quantize": "fp8", "calibrate": {"x": seeded.normal("x", (8, 64))}, "shapes": {"x": (8, 64)}}
    models.dump_of(models.perceptron(*[64] * 9), tmp_path, monkeypatch, "plan", target="sm_90", tune="none", **options)
    assert len(list(tmp_path.glob("*/*product*.cu"))) <= 3, (
        "the first layer's, the last one's, and that of the six between"
    )


def test_siblings_with_a_scale_for_each_row_are_one_product():
    def products(**options):
        kernels = isobit.build(graphs.encoder(), target="cpu", **options).describe()["kernels"]
        return sum(kernel["kind"] == "contraction" for kernel in kernels)

    assert products(quantize="int8") == products()


@pytest.mark.parametrize("groups", [0, 1, 2], ids=["matmul", "convolution", "groups"])
def test_rounding_the_weights_does_not_shift_a_result(groups):
    """One large weight in each column rounds the others, which all have one sign, to 0."""
    g = graphs.Graph()
    weights = np.full((16, 64), 0.003, np.float32)
    weights[:, 0] = 1
    x = seeded.uniform("x", (500, 64 * max(groups, 1)), 0, 1) * np.linspace(1, 2, 64 * max(groups, 1), dtype=np.float32)
    inputs = {"x": x[..., None, None] if groups else x}
    port = g.input("x", inputs["x"].shape)
    model = g.model(y=g.Conv(port, weights[..., None, None], group=groups) if groups else g.MatMul(port, weights.T))
    found = isobit.build(model, target="cpu", quantize="int8", calibrate=inputs).run(inputs)["y"]
    lost = 63 * 0.003 * x.mean()
    assert np.abs((found - reference(model, inputs)["y"]).mean(0)).max() < lost / 100


def _with_an_outlier():
    """The second layer's input has one huge column, which its weights ignore."""
    g = graphs.Graph()
    bias, weights = np.zeros(64, np.float32), seeded.normal("w", (64, 64), 0.125)
    bias[0], weights[0] = 300, 0
    hidden = g.Add(g.MatMul(g.input("x", ["rows", 64]), g.weights(64, 64, fan_in=64)), bias)
    return g.model(y=g.linear(g.MatMul(hidden, weights), 64, 64)), {"x": seeded.normal("x", (30, 64))}


def test_the_report_names_the_layer_that_keep_fp32_should_exempt(caplog):
    model, inputs = _with_an_outlier()
    exact = reference(model, inputs)["y"]
    with caplog.at_level(logging.INFO, "isobit"):
        error = relative_error(isobit.build(model, quantize="int8", calibrate=inputs).run(inputs)["y"], exact)
    reported, worst = re.search(r"error of ([\d.]+)%.*?change most are '(\w+)'", caplog.text).groups()
    assert float(reported) == pytest.approx(100 * error, rel=0.01)
    assert worst == "matmul2"
    exempt = isobit.build(model, quantize="int8", calibrate=inputs, keep_fp32=[worst])
    assert relative_error(exempt.run(inputs)["y"], exact) < error / 10


def test_without_samples_the_report_is_of_the_weights(caplog):
    with caplog.at_level(logging.INFO, "isobit"):
        isobit.build(models.perceptron(64, 96, 32), target="cpu", quantize="int4")
    assert re.search(r"Quantised 2 layers.*weights change most are 'matmul\d' [78]\.\d+%", caplog.text)


def test_a_refit_and_the_cache_know_the_setting(tmp_path):
    model, inputs = models.perceptron(64, 96, 32), {"x": seeded.normal("x", (5, 64))}
    options = {"target": "cpu", "cache": tmp_path, "engine_cache_size": 1 << 20}
    engines = [isobit.build(model, quantize=quantize, **options) for quantize in (None, "int8", "fp8", "int4")]
    assert len({engine.fingerprint for engine in engines}) == len(engines)
    for engine in engines:
        assert_same_bits(
            isobit.refit(isobit.load(engine.serialize(), target="cpu"), model).run(inputs), engine.run(inputs)
        )


def test_what_cannot_be_quantised_is_said():
    with pytest.raises(isobit.Error, match="needs samples to find the scales of convolutions"):
        isobit.build(models.residual_network(), target="cpu", quantize="int8")
    with pytest.raises(isobit.Error, match="quantize='int3' is not known"):
        isobit.build(graphs.dense(), quantize="int3")
    with pytest.warns(UserWarning, match="quantize has no effect"):
        isobit.build(models.perceptron(64, 8), target="cpu", quantize="int8", keep_fp32=["MatMul"])


@pytest.mark.parametrize("name", ["int8 convolutions", "int8 by row", "fp8 fixed", "int4"])
def test_check_allows_for_it_only_where_it_is_declared(name):
    model, inputs, options = case(name)
    report = isobit.check(model, inputs, target="cpu", **options)
    assert report.passed, report
    outputs = isobit.build(model, target="cpu", **options).run(inputs)
    assert not isobit.check(model, inputs, outputs).passed
    assert isobit.check(model, inputs, outputs, accumulation=options["quantize"]).passed
    assert not isobit.check(model, inputs, {"y": -outputs["y"]}, accumulation=options["quantize"]).passed


@pytest.mark.parametrize("settings", [{"precision": "tf32"}, {"accumulation": "tf32"}], ids=str)
def test_check_allows_for_it_together_with_tf32(settings):
    """The first layer has too few terms to be quantised."""
    model = models.perceptron(12, 64, 32)
    report = isobit.check(model, emulate="sm_90", quantize="int8", **settings)
    assert report.passed, report


def test_check_knows_that_an_engine_is_quantised():
    model = models.perceptron(64, 32)
    report = isobit.check(model, None, isobit.build(model, target="cpu", quantize="int8"))
    assert report.passed, report


@pytest.mark.parametrize("kind", ["padding", "int8", "fp8"])
def test_check_allows_for_the_corrected_bias_where_the_input_is_zero(kind):
    g = graphs.Graph()
    if kind == "padding":
        x = seeded.uniform("x", (2, 16, 5, 5), 0, 1)
        y = g.Conv(g.input("x", x.shape), g.weights(8, 16, 1, 1, fan_in=16), pads=[1] * 4)
    else:
        x = seeded.uniform("x", (20, 64), 0, 1)
        x[0] = 0
        y = g.MatMul(g.input("x", x.shape), g.weights(64, 32, fan_in=64))
    options = {"target": "cpu", "quantize": "fp8" if kind == "fp8" else "int8", "calibrate": {"x": x}}
    report = isobit.check(g.model(y=y), {"x": x}, **options)
    assert report.passed, report


@pytest.mark.parametrize(("count", "value"), [(0, 1), (2, 0), (2, np.nan), (2, np.inf)])
def test_samples_without_a_range_are_refused(count, value):
    """The biases would still give every later layer one."""
    sample = {"x": np.full((count, 3, 33, 31), value, np.float32)}
    with pytest.raises(isobit.Error, match=r"hold only zeros, NaN and infinities\. Pass typical inputs"):
        isobit.build(models.residual_network(), target="cpu", quantize="int8", calibrate=sample)
    isobit.build(models.residual_network(), target="cpu", quantize="int8", calibrate=[sample, models.images(1)])


def test_a_convolution_without_a_range_is_reported(caplog):
    g = graphs.Graph()
    x = g.input("x", [1, 16, 3, 3])
    model = g.model(**{name: g.Conv(v, g.weights(8, 16, 1, 1)) for name, v in {"y": x, "z": g.Relu(x)}.items()})
    with caplog.at_level(logging.INFO, "isobit"):
        isobit.build(model, target="cpu", quantize="int8", calibrate={"x": np.full((1, 16, 3, 3), -1, np.float32)})
    assert "Without a range in the samples, 1 convolutions stay" in caplog.text
