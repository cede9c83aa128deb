"""What users store beside engine files still opens. `write_missing` writes the files of a new format."""

import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

import isobit
import isobit.llm
import isobit.torch
import stored_engines
from benchmarks import seeded
from bits import assert_same_bits
from custom_nodes import Graph
from isobit import _engine
from isobit._check import files
from isobit.llm import _description
from isobit.torch import _stored
from language_models import byte_tokenizer, model_of
from paths import DATA
from torch_modules import Function, batches, compile_for

X = seeded.normal("stored files", (3, 20))
MODULES = {"module_format_1.ep": "exported_program", "module_format_1.ts": "torchscript"}
MODULE_DIGEST = "9f8856c7cea5bad10ccbcac71b005ff1"
LLM_DIGEST = "9900a146945f02728afb5b5b226eacd6"
ARRAYS = {np.dtype(t).name: np.arange(6).reshape(2, 3).astype(t) for t in [*stored_engines.FLOATS, np.int64, bool]}

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # from torch.export.load


@torch.library.custom_op("isobit_stored::scale", mutates_args=())
def scale(x: torch.Tensor, factors: list[float], *, through: torch.dtype) -> torch.Tensor:
    return x.to(through).float() * factors[1]


scale.register_fake(lambda x, factors, *, through: torch.empty_like(x))


def compiled_module():
    """Two engines around a step in PyTorch, with a range of sizes, a custom operator and the arithmetic of sm_90."""
    return compile_for(
        module(), batches(1, 2, 8, 20), torch_executed_ops=["aten.neg"], precision="fp16", emulate="sm_90"
    )


def module():
    def forward(linear, x):
        y = -scale(linear(x), [1.0, 0.5], through=torch.bfloat16)
        return torch.cat([y, y.tanh()])

    linear = torch.nn.Linear(20, 4, bias=False)
    linear.weight.data = torch.from_numpy(seeded.normal("stored weights", (4, 20)))
    return Function(forward, linear)


def call(loaded):
    runnable = loaded.module() if isinstance(loaded, torch.export.ExportedProgram) else loaded
    return runnable(torch.from_numpy(X)).numpy()


@pytest.mark.parametrize("name", MODULES)
def test_a_stored_module_keeps_its_bits(name):
    assert isobit.digest(call(isobit.torch.load(DATA / name))) == MODULE_DIGEST


def test_a_stored_module_keeps_its_settings_for_a_refit():
    refitted = isobit.torch.refit_module_weights(isobit.torch.load(DATA / "module_format_1.ep"), module())
    assert refitted.fingerprint == compiled_module().fingerprint


@pytest.mark.parametrize("output_format", MODULES.values())
def test_a_module_of_a_later_format_is_refused(output_format, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_stored, "FORMAT", _stored.FORMAT + 1)
        isobit.torch.save(compiled_module(), tmp_path / "module", output_format=output_format)
    with pytest.raises(RuntimeError, match="later release of isobit; upgrade"):
        call(isobit.torch.load(tmp_path / "module"))


# The stored pickle names these two.
def negate(inputs, outputs, attributes):
    outputs[0][...] = -inputs[0]


def same_type(inputs, attributes):
    return inputs


def engine_with_a_plugin():
    g = Graph()
    model = g.model(y=g.custom("test::Negate", g.input("x", ["batch", 20])))
    return isobit.build(model, target="cpu", threads=1, plugins=isobit.Plugin("test::Negate", same_type, negate))


def test_a_stored_pickle_keeps_its_engine_and_its_plugin():
    engine = pickle.loads((DATA / "engine_pickle_1.pkl").read_bytes())
    assert_same_bits(engine.run({"x": X})["y"], -X)


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_engine, "_PICKLE_FORMAT", _engine._PICKLE_FORMAT + 1)
        pickled = pickle.dumps(engine_with_a_plugin())
    with pytest.raises(isobit.Error, match="later release of isobit; upgrade"):
        pickle.loads(pickled)


def test_a_stored_language_model_keeps_its_bits(target):
    llm = isobit.llm.load(DATA / "llm_format_1", target)
    prompts = [llm.chat_prompt([{"role": "user", "content": "naïve"}]), "Once"]
    results = llm.generate(prompts, 40, 0.9, 0.95, 50, seed=[1, 2], ignore_end=True, logprobs=True)
    assert isobit.digest(np.float32([result.tokens + result.logprobs for result in results])) == LLM_DIGEST


def test_the_present_formats_are_stored():
    assert (DATA / f"llm_format_{_description._FORMAT}").exists()
    assert f"module_format_{_stored.FORMAT}.ep" in MODULES
    assert (DATA / f"engine_pickle_{_engine._PICKLE_FORMAT}.pkl").exists()


@pytest.mark.parametrize("name", ["saved_inputs.npz", "saved_inputs.json"])
def test_saved_inputs_keep_their_bits(name):
    (sample,) = files.read_inputs([str(DATA / name)], [])
    assert_same_bits(sample, ARRAYS)


def test_saved_outputs_keep_their_bits():
    (outputs,) = files.read_results([str(DATA / "saved_outputs.json")], [])["isobit"]
    assert_same_bits(outputs, ARRAYS)


def write_module(path):
    """Without PyTorch's stack traces, which hold the paths of the machine."""
    isobit.torch.save(compiled_module(), path, output_format=MODULES[path.name])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if name.endswith("/model.json"):
                content = re.sub(rb'"stack_trace": "(\\.|[^"\\])*"', b'"stack_trace": ""', content)
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    print(path.name, isobit.digest(call(compiled_module())))


def write_language_model(path):
    isobit.llm.load(model_of("qwen3"), "cpu", tokenizer=byte_tokenizer()).save(path)


def write_missing():
    writers = dict.fromkeys(MODULES, write_module) | {
        f"engine_pickle_{_engine._PICKLE_FORMAT}.pkl": lambda path: path.write_bytes(
            pickle.dumps(engine_with_a_plugin())
        ),
        f"llm_format_{_description._FORMAT}": write_language_model,
        "saved_inputs.npz": lambda path: files.write_inputs(path, [ARRAYS]),
        "saved_inputs.json": lambda path: files.write_inputs(path, [ARRAYS]),
        "saved_outputs.json": lambda path: files.write_results(path, {"isobit": [ARRAYS]}),
    }
    for name, write in writers.items():
        if not (DATA / name).exists():
            write(DATA / name)
