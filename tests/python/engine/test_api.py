"""The Python interface: where models come from, which tensors go in and out, and engine files."""

import gc
import importlib
import logging
import os
import re
import signal
import sys
import types

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphs
import isobit
import workload
from benchmarks import seeded
from bits import assert_same_bits, cpu_twin
from paths import ROOT

X = seeded.normal("x", (6, 8))
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["float32", "float16", "bfloat16", "float64", "bool", *INTEGERS]


@pytest.fixture
def engine(target):
    return isobit.build(graphs.dense(), target=target)


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def transposing(dtype, shape=("rows", "columns")):
    g = graphs.Graph(dtype=ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    return g.model(y=g.Transpose(g.input("x", shape)))


class Foreign:
    """A tensor that offers nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_the_version_is_that_of_the_package():
    project = (ROOT / "pyproject.toml").read_text()
    assert re.search(r'^version = "(.*)"', project, re.M)[1] == isobit.__version__


def test_every_source_of_a_model_gives_the_same_engine(tmp_path):
    model = graphs.dense()
    onnx.save(model, tmp_path / "whole.onnx")
    onnx.save(graphs.dense(), tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0)
    sources = [
        model.SerializeToString(),
        tmp_path / "whole.onnx",
        str(tmp_path / "whole.onnx"),
        tmp_path / "split.onnx",
    ]
    expected = isobit.build(model, target="cpu")
    engines = [isobit.build(source, target="cpu") for source in sources]
    for file in tmp_path.iterdir():  # an engine must not go on reading its sources
        file.write_bytes(b"")
    for engine in engines:
        assert engine.fingerprint == expected.fingerprint
        assert_same_bits(engine.run({"x": X}), expected.run({"x": X}))


def test_an_engine_lists_its_inputs_and_outputs(engine):
    assert engine.inputs == (("x", "float32", (-1, 8)),)
    assert engine.outputs == (("y", "float32", (-1, 5)),)


def test_the_description_has_the_kernels_and_a_sound_memory_plan(target):
    inputs = workload.inputs("convnet", 2)
    engine = isobit.build(graphs.convnet(), target=target, shapes=workload.shapes_of(inputs), tune="none")
    description = engine.describe()
    fused = [{node["type"] for node in kernel["fused"]} for kernel in description["kernels"]]
    assert any({"Conv", "Add", "Relu"} <= types for types in fused)
    assert len(engine.time_kernels(inputs)) == len(fused)
    buffers = sorted(description["memory"]["buffers"], key=lambda buffer: buffer["offset"])
    assert 0 < max(b["offset"] + b["bytes"] for b in buffers) <= description["memory"]["workspace"]
    for index, a in enumerate(buffers):
        for b in buffers[index + 1 :]:
            assert a["offset"] + a["bytes"] <= b["offset"] or a["last"] < b["first"] or b["last"] < a["first"]


def test_fingerprints_differ_where_bits_may():
    changed = graphs.dense()
    changed.graph.initializer[0].raw_data = changed.graph.initializer[0].raw_data[::-1]
    settings = [{}, {"precision": "fp16"}, {"precision": "bf16"}, {"precision": "fp16", "emulate": "sm_90"}]
    engines = [isobit.build(graphs.dense(), target="cpu", **options) for options in settings]
    assert len({engine.fingerprint for engine in [*engines, isobit.build(changed, target="cpu")]}) == 5


def test_fingerprints_agree_where_bits_must():
    for precision, arithmetic in (("model", "ieee"), ("fp16", "sm_90")):
        for_gpu = isobit.build(graphs.dense(), target="sm_90", precision=precision)
        assert for_gpu.fingerprint == cpu_twin(graphs.dense(), precision, arithmetic).fingerprint


@pytest.mark.parametrize(
    ("processor", "precision", "mentions"),
    [("sm_90", "model", True), ("sm_90", "fp16", False), ("cpu", "model", False)],
)
def test_only_a_float32_build_for_a_gpu_mentions_fp16(processor, precision, mentions, caplog):
    with caplog.at_level(logging.INFO, "isobit"):
        isobit.build(graphs.dense(), target=processor, precision=precision)
    assert ('precision="fp16"' in caplog.text) == mentions


def test_a_gpu_engine_loads_on_the_cpu_in_emulation_and_says_so(caplog, recwarn):
    model, inputs = graphs.convnet(), workload.inputs("convnet", 2)
    file = isobit.build(model, target="sm_90", precision="fp16").serialize()
    with caplog.at_level(logging.INFO, "isobit"):
        emulated = isobit.load(file, target="cpu")
    assert "emulat" in caplog.text + "".join(str(warning.message) for warning in recwarn)
    assert_same_bits(emulated.run(inputs), cpu_twin(model, "fp16", "sm_90").run(inputs))


def test_an_arithmetic_that_is_not_emulated_must_be_replaced():
    model, inputs = graphs.convnet(), workload.inputs("convnet", 2)
    file = isobit.build(model, target="sm_87", precision="fp16").serialize()
    with pytest.raises(isobit.Error, match=r"sm_87.*arithmetic"):
        isobit.load(file, target="cpu")
    replaced = isobit.load(file, target="cpu", arithmetic="ieee")
    assert_same_bits(replaced.run(inputs), cpu_twin(model, "fp16", "ieee").run(inputs))


def test_strict_loading_never_compiles():
    file = isobit.build(graphs.dense(), target="cpu").serialize()
    assert isobit.load(file, target="sm_90").target == "sm_90"
    with pytest.raises(isobit.Error, match="strict"):
        isobit.load(file, target="sm_90", strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_goes_in_and_out(target, dtype, torch):
    engine = isobit.build(transposing(dtype), target=target)
    x = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    assert_same_bits(engine.run({"x": x})["y"], x.T)
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).to(target)
    y = engine.run({"x": tensor})["y"]
    assert (y.dtype, y.device, y.tolist()) == (tensor.dtype, tensor.device, tensor.T.tolist())


def test_scalars_and_empty_tensors(target, engine):
    scalar = isobit.build(transposing("float32", shape=[]), target=target)
    assert_same_bits(scalar.run({"x": np.float32(3)})["y"], np.array(3, np.float32))
    assert engine.run({"x": X[:0]})["y"].shape == (0, 5)


LAYOUTS = {
    "column-major": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda: X[::-1].copy()[::-1],
    "byte-swapped": lambda: X.astype(">f4"),
    "read-only": lambda: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
    "misaligned": lambda: np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape),
    "DLPack": lambda: Foreign(X),
    "strided DLPack": lambda: Foreign(np.asfortranarray(X)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_host_arrays_of_any_layout(engine, layout):
    assert_same_bits(engine.run({"x": LAYOUTS[layout]()}), engine.run({"x": X}))


def test_torch_tensors_on_the_host(engine, torch):
    y = engine.run({"x": torch.from_numpy(X.T.copy()).requires_grad_().T})["y"]
    assert_same_bits(y.numpy(), engine.run({"x": X})["y"])


def test_out_is_filled_and_nothing_beside_it(engine):
    guarded = np.full((8, 5), 7, np.float32)
    y = guarded[1:7]
    assert engine.run({"x": X}, out={"y": y})["y"] is y
    assert_same_bits(y, engine.run({"x": X})["y"])
    engine.run({"x": -X})
    assert_same_bits(y, engine.run({"x": X})["y"], "after a later run")
    assert (guarded[[0, 7]] == 7).all()


def test_outputs_outlive_later_runs_and_the_engine(target):
    engine = isobit.build(graphs.dense(), target=target)
    y = engine.run({"x": X})["y"]
    expected = y.copy()
    engine.run({"x": -X})
    del engine
    gc.collect()
    assert_same_bits(y, expected)


def test_progress_is_reported_and_can_end_a_build(target):
    calls = []
    isobit.build(graphs.convnet(), target=target, cache=False, tune="none", progress=lambda *call: calls.append(call))
    assert calls
    assert all(stage and 0 <= done <= total for stage, done, total in calls)

    def give_up(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        isobit.build(graphs.convnet(), target=target, cache=False, progress=give_up)


def test_ctrl_c_ends_a_build(request):
    # A job that a shell starts in the background inherits an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    calls = []

    def interrupt(*call):
        calls.append(call)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        isobit.build(graphs.convnet(), target="cpu", cache=False, progress=interrupt)
    assert len(calls) == 1


def test_digests_count_the_sign_of_zero_but_not_the_kind_of_nan():
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        x = np.array([0.0, np.nan], dtype)
        assert isobit.digest(x) == isobit.digest(np.array([0.0, -np.nan], dtype))
        assert isobit.digest(x) != isobit.digest(np.array([-0.0, np.nan], dtype))
        assert isobit.digest(x) != isobit.digest(x.reshape(1, 2))


def late_copy(torch, source):
    """A copy that the current stream only makes after a long wait, so that a reader that does not wait sees zeros."""
    copy = torch.zeros_like(source)
    torch.cuda._sleep(200_000_000)
    return copy.copy_(source)


def test_gpu_tensors_follow_the_current_stream_of_torch(gpu, torch):
    engine, x = isobit.build(graphs.dense(), target=gpu), torch.from_numpy(X).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        engine.run({"x": -x})  # the first run on a stream may wait for the GPU
        y = engine.run({"x": late_copy(torch, x)})["y"]
        assert y.device == x.device
        assert_same_bits(y.cpu().numpy(), engine.run({"x": X})["y"])


def test_other_gpu_tensors_come_back_through_dlpack(gpu, torch):
    engine, x = isobit.build(graphs.dense(), target=gpu), torch.from_numpy(X).cuda()
    stream = torch.cuda.Stream()
    engine.run({"x": torch.zeros_like(x)}, stream=stream)  # the first run on a stream may wait for the GPU
    late = late_copy(torch, x)
    y = engine.run({"x": Foreign(late)}, stream=stream.cuda_stream)["y"]
    assert isinstance(y, isobit.DeviceTensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_bits(torch.from_dlpack(y).cpu().numpy(), engine.run({"x": X})["y"])


def test_gpu_tensors_at_any_address(gpu, torch):
    engine = isobit.build(graphs.dense(), target=gpu, precision="fp16")
    for offset in (0, 1, 4):
        x = torch.empty(offset + X.size, device="cuda")[offset:].view(X.shape).copy_(torch.from_numpy(X))
        guarded = torch.full((offset + 31,), 7.0, device="cuda")
        y = guarded[offset:-1].view(6, 5)
        assert engine.run({"x": x}, out={"y": y})["y"] is y
        assert_same_bits(y.cpu().numpy(), engine.run({"x": X})["y"])
        assert guarded[:offset].tolist() + guarded[-1:].tolist() == [7] * (offset + 1)


def test_gpu_tensors_that_cannot_be_used(gpu, torch):
    with pytest.raises(isobit.Error, match=r"'x'.*contiguous"):
        isobit.build(graphs.dense(), target=gpu).run({"x": torch.ones(8, 6, device="cuda").T})
    with pytest.raises(isobit.Error, match=r"'x'.*host"):
        isobit.build(graphs.dense(), target="cpu").run({"x": torch.ones(6, 8, device="cuda")})


def test_a_run_while_another_thread_is_importing_torch(monkeypatch):
    engine, inputs = isobit.build(graphs.dense(), target="cpu"), {"x": np.ones((2, 8), np.float32)}
    expected = engine.run(inputs)
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert_same_bits(engine.run(inputs), expected)
