"""What happens beside a GPU that isobit cannot use, played by a stand-in driver."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest

import graphs
import isobit
import native

# The driver's version of CUDA, the GPU's architecture and the status of the driver's start; then the cause.
UNUSABLE = {
    "an old driver": ((11080, 90, 0), "CUDA 11.8"),
    "a mismatched driver": ((13000, 90, 803), "did not start"),
    "a V100": ((12040, 70, 0), "sm_70"),
}
NO_DEVICE = (11080, 90, 100)

ATTEMPTS = """
import json, pathlib, pickle, warnings, numpy, isobit, isobit.tensorrt as trt

def read(name):
    return pathlib.Path(name).read_bytes()

def through_tensorrt():
    builder = trt.Builder(trt.Logger())
    trt.OnnxParser(network := builder.create_network(0), trt.Logger()).parse_from_file("model.onnx")
    builder.build_serialized_network(network, builder.create_builder_config())

attempts = {
    "build": lambda: isobit.build("model.onnx").target,
    "load": lambda: isobit.load("sm_90.isobit").target,
    "cpu": lambda: isobit.build("model.onnx", target="cpu").target,
    "sm_90": lambda: isobit.load("sm_90.isobit", target="sm_90").target,
    "architecture": isobit.gpu_architecture,
    "cuda": lambda: isobit.build("model.onnx", target="cuda").target,
    "pickle": lambda: pickle.loads(read("sm_90.pkl")).run({"x": numpy.ones((1, 8), "f")}),
    "tensorrt build": through_tensorrt,
    "tensorrt load": lambda: trt.Runtime(trt.Logger()).deserialize_cuda_engine(read("cpu.isobit")).name,
}
results = {}
for name, attempt in attempts.items():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            results[name] = [attempt(), *(str(warning.message) for warning in caught)]
        except isobit.Error as error:
            results[name] = ["error", str(error)]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("unusable")
    (path / "model.onnx").write_bytes(graphs.dense().SerializeToString())
    isobit.build(graphs.dense(), target="cpu").save(path / "cpu.isobit")
    engine = isobit.build(graphs.dense(), target="sm_90", precision="fp16", tune="none")
    engine.save(path / "sm_90.isobit")
    (path / "sm_90.pkl").write_bytes(pickle.dumps(engine))
    return path


def run_beside(machine, script, folder):
    prelude = f"import ctypes\nctypes.CDLL({str(native.built(native.COUNTING_DRIVER))!r}).pose_as{machine}\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path)}
    return native.run(sys.executable, "-c", prelude + script, cwd=folder, env=environment)


@pytest.mark.parametrize("case", UNUSABLE)
def test_auto_warns_once_and_what_needs_the_gpu_raises(case, folder):
    machine, cause = UNUSABLE[case]
    results = json.loads(run_beside(machine, ATTEMPTS, folder).stdout)
    assert [results.pop(name) for name in ("cpu", "sm_90", "architecture")] == [["cpu"], ["sm_90"], [None]]
    assert "emulating" in results["load"][1]
    for name, (outcome, message) in results.items():
        assert outcome == ("cpu" if name in ("build", "load") else "error"), name
        assert cause in message, name


def test_a_driver_without_a_gpu_is_no_news(folder):
    results = json.loads(run_beside(NO_DEVICE, ATTEMPTS, folder).stdout)
    assert [results[name] for name in ("build", "tensorrt build", "tensorrt load")] == [["cpu"], [None], [""]]


def test_tensor_cores_that_fail_the_probe_get_an_arithmetic_of_their_own(folder):
    """This driver computes nothing, so as a B200 it differs from the rule."""
    script = """
import isobit, pytest
with pytest.raises(isobit.Error, match=r'Pass arithmetic="sm_100-\\w+" to accept.*isobit doctor'):
    isobit.load("sm_90.isobit")
with pytest.warns(UserWarning, match="which no CPU replays"):
    engine = isobit.build("model.onnx", precision="fp16", tune="none")
assert engine.fingerprint != isobit.build("model.onnx", precision="fp16", emulate="sm_100").fingerprint
assert isobit.load(engine.serialize()).arithmetic == engine.arithmetic
with pytest.raises(isobit.Error, match="which the target cpu cannot"):
    isobit.load(engine.serialize(), target="cpu")
print(isobit.load("cpu.isobit").target)
"""
    assert run_beside((13000, 100, 0), script, folder).stdout == "sm_100\n"


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_command_warns_once(command, folder):
    script = (
        f"import runpy, sys\nsys.argv[1:] = [{command!r}, 'model.onnx']\nrunpy.run_module('isobit', None, '__main__')"
    )
    assert run_beside(UNUSABLE["a V100"][0], script, folder).stderr.count("sm_70") == 1


def test_the_c_api_without_a_callback_warns_on_standard_error(folder):
    script = f"""
library, engine = ctypes.CDLL({str(native.built("libisobit.so"))!r}), ctypes.c_void_p()
assert not library.isobit_load(b"cpu.isobit", None, ctypes.byref(engine))
library.isobit_engine_target.restype = ctypes.c_char_p
assert library.isobit_engine_target(engine) == b"cpu"
"""
    assert run_beside(UNUSABLE["a V100"][0], script, folder).stderr.count("sm_70") == 1
