"""Against PyTorch in float64, isobit's error is at most twice PyTorch's own at the same precision."""

import copy
import functools

import numpy as np
import pytest
import torch

import isobit
from benchmarks import export, zoo
from bits import assert_same_bits, relative_error

TORCH_DTYPES = {"model": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
QUICK = {"lenet5": 32, "bert_small": 4, "resnet18": 1}  # with a batch size that gives each a thousand outputs or so
SENTENCES = [
    "A cat sleeps.",
    "The same input should give the same embedding whatever else is in the batch.",
    "Floating-point addition is not associative, so the order of a sum decides its last bits, "
    "and most libraries choose that order by the size of the problem and by whichever kernel happened to be fastest.",
]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


class Judge:
    """Holds a module's float64 result on some inputs."""

    def __init__(self, module, inputs):
        self.module, self.inputs = module, inputs
        self.exact = self.run_torch(torch.float64, "cpu")

    def run_torch(self, dtype, device):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        tensors = (torch.from_numpy(x) for x in self.inputs.values())
        arguments = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors]
        with torch.no_grad():
            return copy.deepcopy(self.module).to(device, dtype)(*arguments).double().cpu().numpy()

    def check(self, model, target, precision, emulate=None):
        engine = isobit.build(model, target=target, precision=precision, emulate=emulate, tune="none")
        (y,) = engine.run(self.inputs).values()
        assert y.dtype == np.float32
        peer = self.run_torch(TORCH_DTYPES[precision], target)
        assert relative_error(y, self.exact) <= 2 * relative_error(peer, self.exact)


@functools.lru_cache(maxsize=1)
def zoo_judge(name):
    return Judge(zoo.module(name), zoo.inputs(name, QUICK.get(name, 1)))


@pytest.mark.parametrize("precision", TORCH_DTYPES)
@pytest.mark.parametrize("name", [*QUICK, *(full(name) for name in zoo.CORE if name not in QUICK)])
def test_the_zoo(target, name, precision):
    zoo_judge(name).check(export.onnx_file(name), target, precision)


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize(("exporter", "opset"), [("torchscript", 14), ("dynamo", 18)])
@pytest.mark.parametrize("name", ["bert_small", *map(full, zoo.CORE)])
def test_other_exports(target, name, exporter, opset, precision):
    zoo_judge(name).check(export.onnx_file(name, exporter=exporter, opset=opset), target, precision)


REAL_SETTINGS = pytest.mark.parametrize(("precision", "emulate"), [("model", None), ("fp16", None), ("fp16", "sm_90")])


@pytest.fixture(scope="module")
def real_resnet50():
    import timm
    from sklearn.datasets import load_sample_image

    module = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    photograph = load_sample_image("flower.jpg")[100:324, 200:424] / 255
    image = (photograph - module.pretrained_cfg["mean"]) / module.pretrained_cfg["std"]
    inputs = {"x": image.transpose(2, 0, 1)[None].astype(np.float32)}
    file = export.cached(
        "resnet50.a1_in1k.onnx", lambda path: export.export(module, inputs, path, False, "torchscript", 17)
    )
    return file, Judge(module, inputs)


@pytest.mark.full
@REAL_SETTINGS
def test_resnet50_with_real_weights(real_resnet50, precision, emulate):
    file, judge = real_resnet50
    judge.check(file, "cpu", precision, emulate)


class HiddenStates(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask, types):
        return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state


@pytest.fixture(scope="module")
def minilm():
    import huggingface_hub
    import transformers

    original = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = transformers.AutoTokenizer.from_pretrained(original)(SENTENCES, padding=True, return_tensors="np")
    inputs = {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}
    judge = Judge(HiddenStates(transformers.AutoModel.from_pretrained(original)).eval(), inputs)
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), judge


@pytest.mark.full
@REAL_SETTINGS
def test_minilm_as_published(minilm, precision, emulate):
    file, judge = minilm
    judge.check(file, "cpu", precision, emulate)


@pytest.mark.full
@REAL_SETTINGS
def test_a_minilm_embedding_is_the_same_alone_and_in_a_padded_batch(minilm, precision, emulate):
    file, judge = minilm
    engine = isobit.build(file, target="cpu", precision=precision, emulate=emulate)
    together = engine.run(judge.inputs)["last_hidden_state"]
    for row, length in enumerate(judge.inputs["attention_mask"].sum(1)):
        alone = engine.run({name: x[row : row + 1, :length] for name, x in judge.inputs.items()})["last_hidden_state"]
        assert_same_bits(alone[0], together[row, :length], SENTENCES[row])
    everything = isobit.build(file, target="cpu", precision=precision, emulate=emulate, outputs="all")
    assert_same_bits(everything.run(judge.inputs)["last_hidden_state"], together, "all outputs")
