"""Whole models, as PyTorch's exporters write them, compile whole, match PyTorch and keep their bits."""

import functools
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import isobit
from benchmarks import export, zoo
from bits import assert_same_bits, relative_error
from graphs import Graph

pytestmark = pytest.mark.full

# Against PyTorch in float32. A wrong operator misses these by far; test_accuracy.py judges rounding.
TOLERANCES = {"model": 2**-14, "fp16": 2**-6}
EXPORTERS = ["torchscript", "dynamo"]


def in_torch(module, inputs):
    with torch.no_grad():
        return module(*map(torch.from_numpy, inputs.values())).numpy()


def check(model, target, precision, inputs, expected):
    """Also with another schedule, on the last sample alone."""
    y = isobit.build(model, target=target, precision=precision, tune="none").run(inputs)["y"]
    assert relative_error(y, expected) < TOLERANCES[precision]
    last = {name: x[-1:] for name, x in inputs.items()}
    assert_same_bits(isobit.build(model, target=target, precision=precision, schedule_seed=1).run(last)["y"], y[-1:])


@functools.lru_cache(maxsize=1)
def zoo_case(name):
    inputs = zoo.inputs(name, 2)
    return inputs, in_torch(zoo.module(name), inputs)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_zoo(name, exporter, precision, target):
    check(export.onnx_file(name, exporter=exporter), target, precision, *zoo_case(name))


class Calling(torch.nn.Module):
    """Gives a model positional inputs and one output."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def transformer(kind, repository, real, **config):
    """With its published weights, or with seeded ones, which need no download."""
    import transformers

    architecture = getattr(transformers, kind)
    torch.manual_seed(0)
    return architecture.from_pretrained(repository) if real else architecture(architecture.config_class(**config))


def tokens(*shape):
    return np.random.default_rng(shape).integers(5, 999, shape)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


# Each of these gives a module and a function from a number to inputs. The sizes that grow with it are dynamic.


def detr(real):
    model = transformer("DetrForObjectDetection", "facebook/detr-resnet-50", real)
    return Calling(model, lambda m, x: m(x).logits), lambda n: {"image": normal(n, 3, 50 * n + 30, 70 * n)}


def whisper(real):
    model = transformer("WhisperForConditionalGeneration", "openai/whisper-tiny", real)
    module = Calling(model, lambda m, x, ids: m(x, decoder_input_ids=ids, use_cache=False).logits)
    return module, lambda n: {"features": normal(n, 80, 3000), "ids": tokens(n, n + 3)}


def gpt2(real):
    import transformers

    def with_cache(model, ids, mask, past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[:, layer, 0], past[:, layer, 1], layer)
        return model(ids, attention_mask=mask, past_key_values=cache).logits

    module = Calling(transformer("GPT2LMHeadModel", "distilbert/distilgpt2", real, n_layer=6), with_cache)
    return module, lambda n: {
        "ids": tokens(n, n + 1),
        "mask": np.ones((n, 2 * n + 4), np.int64),
        "past": normal(n, 6, 2, 12, n + 3, 64),
    }


def t5(real, repository="google-t5/t5-small"):
    model = transformer("T5ForConditionalGeneration", repository, real)
    module = Calling(model, lambda m, ids, so_far: m(ids, decoder_input_ids=so_far, use_cache=False).logits)
    return module, lambda n: {"ids": tokens(n, 9 * n), "so_far": tokens(n, n + 2)}


@functools.lru_cache(maxsize=1)
def published_case(make, exporter, real):
    module, inputs_for = make(real)
    example, inputs = inputs_for(2), inputs_for(3)
    varying = {name: np.flatnonzero(np.not_equal(x.shape, inputs[name].shape)).tolist() for name, x in example.items()}
    if exporter == "dynamo":
        shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying.values()),)
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": shapes}
    else:
        names = {name: {axis: f"{name}{axis}" if axis else "batch" for axis in axes} for name, axes in varying.items()}
        options = {"dynamo": False, "dynamic_axes": names, "opset_version": 17}

    def write(path):
        arguments = tuple(map(torch.from_numpy, example.values()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module, arguments, str(path), input_names=list(example), output_names=["y"], verbose=False, **options
            )

    module.eval().requires_grad_(False)
    # Seeded weights differ between releases of PyTorch.
    file = export.cached(f"{make.__name__}-{'real' if real else torch.__version__}-{exporter}.onnx", write)
    return file, inputs, in_torch(module, inputs)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("make", "exporter"),
    # TorchScript cannot export Whisper, which uses torch.diff.
    [(whisper, "dynamo"), *((make, exporter) for make in (detr, gpt2, t5) for exporter in EXPORTERS)],
)
def test_published_models(make, exporter, precision, target):
    file, inputs, expected = published_case(make, exporter, real=target == "cpu")
    check(file, target, precision, inputs, expected)


def flan_t5(real):
    return t5(real, "google/flan-t5-small")


# "translate English to German: The house is wonderful." Random tokens do not bring out T5's large activations.
SENTENCE = {
    "ids": np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]]),
    "so_far": np.array([[0, 644, 4598, 229, 19250, 5, 1]]),
}


def assert_calibration_is_accurate(file, target):
    engine = isobit.build(file, target=target, precision="fp16", calibrate=SENTENCE, tune="none")
    expected = onnxruntime.InferenceSession(file).run(["y"], SENTENCE)[0]
    assert relative_error(engine.run(SENTENCE)["y"], expected) < TOLERANCES["fp16"]


def test_t5_with_calibration(target):
    assert_calibration_is_accurate(published_case(t5, "torchscript", real=target == "cpu")[0], target)


def test_flan_t5_overflows_without_calibration():
    """On the CPU alone, since only the published weights overflow."""
    file = published_case(flan_t5, "torchscript", real=True)[0]
    assert np.isnan(isobit.build(file, target="cpu", precision="fp16").run(SENTENCE)["y"]).any()
    assert_calibration_is_accurate(file, "cpu")


def detect(model, image, least_score):
    import torchvision

    rows = model(image.float() / 255)[0]
    centres, half_sizes = rows[:, :2] * 640, rows[:, 2:4] * 60
    scores = (rows[:, 5:] * rows[:, 4:5]).max(1).values
    found = torch.cat([centres - half_sizes, centres + half_sizes, scores[:, None]], 1)[scores > least_score]
    return found[torchvision.ops.nms(found[:, :4], found[:, 4], 0.45)]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_detector_with_suppression(exporter, precision, target):
    """Rounding reorders boxes whose scores nearly tie, so the peer suppresses the boxes that isobit computed."""
    inputs = {
        "image": np.random.default_rng(0).integers(0, 256, (1, 3, 640, 640), np.uint8),
        "least": np.float32([0.35]),
    }
    opset = export.DEFAULT_OPSET[exporter]
    file = export.cached(
        f"detector-{exporter}.onnx",
        lambda path: export.export(Calling(zoo.module("yolov5s"), detect).eval(), inputs, path, False, exporter, opset),
    )
    graph = onnx.load(file).graph
    (node,) = (node for node in graph.node if node.op_type == "NonMaxSuppression")
    engine = isobit.build(file, target=target, precision=precision, outputs=[*node.input, *node.output], tune="none")
    outputs = engine.run(inputs)

    g = Graph()
    peer = onnxruntime.InferenceSession(
        g.model(y=g.NonMaxSuppression(*(outputs[name] for name in node.input))).SerializeToString()
    )
    (kept,) = peer.run(None, {})
    assert engine.output_shapes(inputs)["y"] == (25200, 5)
    assert 10 < len(kept) < outputs[node.input[0]].shape[1]
    np.testing.assert_array_equal(outputs[node.output[0]], kept)
    np.testing.assert_array_equal(outputs["y"][:, :4], outputs[node.input[0]][0, kept[:, 2]])
    assert_same_bits(outputs, isobit.build(file, target=target, precision=precision, schedule_seed=1).run(inputs))
    assert engine.run(inputs | {"least": np.float32([2])})["y"].shape == (0, 5)
