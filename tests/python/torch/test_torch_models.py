"""Whole networks, as scripts for Torch-TensorRT compile them."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import isobit
import isobit.torch as torch_tensorrt
from benchmarks import export, torch_sweep, zoo
from torch_modules import batches, eager, load_script, normal, script, trace


def cosine(a, b):
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), 0).item()


def test_a_partitioned_resnet18_with_a_cold_a_warm_and_a_foreign_cache(target, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("ISOBIT_ENGINE_CACHE_SIZE")
    caplog.set_level(logging.DEBUG, "isobit")

    def check(model):
        caplog.clear()
        with pytest.warns(UserWarning, match="output_format|matmul") as caught:
            compiled = torch_tensorrt.compile(
                model,
                ir="dynamo",
                inputs=[batches(1, 8, 16, 3, 224, 224, dtype=torch.float32)],
                enabled_precisions={torch.float32, torch.float16},
                min_block_size=1,
                output_format="exported_program",
                cache_built_engines=True,
                reuse_cached_engines=True,
                engine_cache_dir=tmp_path,
                torch_executed_ops={torch.ops.aten.matmul, "torch.ops.aten.add"},
            )
        assert any("names aten.matmul, which the model does not have" in str(w.message) for w in caught)
        results = []
        for batch in (1, 8, 16):
            with CountOperators() as counter:
                results.append(compiled(x[:batch]))
            assert counter.counts[torch.ops.aten.add.Tensor] == 8
            assert torch.ops.aten.convolution.default not in counter.counts
            assert cosine(results[-1], expected[model][:batch]) > 0.9999
        return torch.cat(results), caplog.messages.count("The engine is in the cache.") / len(compiled.engines)

    model, other = zoo.module("resnet18").to(target), zoo.module("resnet18").to(target)
    for parameter in other.parameters():
        parameter.copy_(parameter.flip(0))
    x = normal(16, 3, 224, 224, device=target)
    expected = {network: eager(network, x) for network in (model, other)}
    assert cosine(*expected.values()) < 0.9

    (cold, warm, _), shares_reused = zip(check(model), check(model), check(other), strict=True)
    assert torch.equal(cold, warm)
    assert shares_reused == (0, 1, 0)


class CountOperators(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator] = self.counts.get(operator, 0) + 1
        return operator(*args, **kwargs or {})


FRESH_PROCESS = """
import sys, torch, isobit, isobit.torch as torch_tensorrt
path, device, action = sys.argv[1:]
x = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(device)
if action == "load":
    module = torch_tensorrt.load(path)
    module = module.module() if isinstance(module, torch.export.ExportedProgram) else module
else:
    inputs = [torch_tensorrt.Input(x.shape)]
    module = torch_tensorrt.compile(torch.jit._serialization.load(path), inputs=inputs, enabled_precisions={torch.half})
for output_format in ("exported_program", "torchscript") if action == "save" else ():
    torch_tensorrt.save(module, f"{path}.{output_format}", inputs=[x], output_format=output_format)
print(isobit.digest(module(x).cpu().numpy()))
"""


@pytest.mark.full
@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_a_torchscript_resnet50_gives_the_same_bits_in_fresh_processes(target, kind, tmp_path):
    def digests(*jobs):
        def start(number, path, action):
            variables = {"PYTHONPATH": os.pathsep.join(sys.path), "ISOBIT_CACHE": str(tmp_path / f"{action}{number}")}
            command = [sys.executable, "-c", FRESH_PROCESS, path, target, action]
            return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

        processes = [start(number, *job) for number, job in enumerate(jobs)]
        return [process.communicate()[0].strip() for process in processes]

    model, x, path = zoo.module("resnet50").to(target), normal(2, 3, 224, 224, device=target), tmp_path / "resnet50"
    (script(model) if kind == "scripted" else trace(model, x)).save(path)
    found = digests((path, "save"), *[(path, "run")] * 4)
    found += digests((f"{path}.exported_program", "load"), (f"{path}.torchscript", "load"))
    y = load_script(f"{path}.torchscript")(x)
    assert found == [isobit.digest(y.cpu().numpy())] * 7
    assert cosine(y, eager(model, x)) > 0.9999


@pytest.mark.parametrize(
    "name", ["lenet5", "bert_small", *(pytest.param(n, marks=pytest.mark.full) for n in zoo.BENCHMARKED[1:])]
)
def test_the_zoo_compiles_whole_and_as_accurately_as_through_onnx(target, name):
    model, inputs = zoo.module(name).to(target), zoo.inputs(name)
    tensors = [torch.from_numpy(x).to(target) for x in inputs.values()]
    compiled = torch_tensorrt.compile(
        model, inputs=tensors, enabled_precisions={torch.half}, require_full_compilation=True, optimization_level=0
    )
    shapes = {key: x.shape for key, x in inputs.items()}
    engine = isobit.build(export.onnx_file(name), target=target, precision="fp16", shapes=shapes, tune="none")
    expected = eager(model, *tensors).cpu().numpy()
    errors = [np.linalg.norm(y - expected) for y in (compiled(*tensors).cpu().numpy(), engine.run(inputs)["y"])]
    assert errors[0] <= 1.1 * errors[1]
    assert len(compiled.engines[0].describe()["kernels"]) <= len(engine.describe()["kernels"])


@pytest.mark.full
@pytest.mark.parametrize("name", torch_sweep.ARCHITECTURES)
def test_further_architectures_are_right(target, name):
    result = torch_sweep.measure(name, target)
    assert result.is_right, result
    assert result.is_whole == (name != "fnet"), result


@pytest.mark.full
def test_whisper_transcribes_through_torch_compile(target):
    from benchmarks import speech

    sound = speech.spoken_sentence()
    text = speech.transcriber(sound, target, compiled=True)()
    assert text == speech.transcriber(sound, target, compiled=False)()
    assert re.findall(r"\w+", text) == re.findall(r"\w+", speech.SENTENCE)
