"""NVRTC 12 and 13 compile every template to the same bits, and a driver gets only code that it can run."""

import json
import os
import sys
from pathlib import Path

import pytest

import graphs
import native
from isobit import _options

# A process keeps the first NVRTC that it loads.
SCRIPT = """
import json, re, sys
from pathlib import Path
import isobit, graphs, workload
from benchmarks import seeded

library, target = sys.argv[1:]
isobit._options.installed_nvrtc = lambda: [Path(library)]
g = graphs.Graph()
x = g.CumSum(g.input("x", [4, 8]), 1)
g.nodes.append(graphs.helper.make_node("TopK", [x, g.constant([8])], ["top", "order"]))
cases = [(g.model(y=g.ScatterElements(x, "order", "top", axis=1)), {"x": seeded.normal("x", (4, 8))}, "model")]
cases += [(workload.model(name), workload.inputs(name, 2), "fp16") for name in ("convnet", "encoder")]
cases += [(graphs.dense(), {"x": seeded.normal("x", (4, 8))}, precision) for precision in ("model", "bf16")]
kinds, digests = set(), []
for model, inputs, precision in cases:
    shapes = workload.shapes_of(inputs)
    engine = isobit.build(model, target=target, precision=precision, shapes=shapes, tune="none", cache=False)
    kinds |= {f"{kernel['kind']} {kernel['config']}" for kernel in engine.describe()["kernels"]}
    if target == "cuda":
        twin = isobit.load(engine.serialize(), target="cpu")
        digests.append([isobit.digest(each.run(inputs)["y"]) for each in (engine, twin)])
loaded = re.findall(r"libnvrtc\\.so\\.(\\d+)", Path("/proc/self/maps").read_text())
print(json.dumps({"versions": sorted(set(loaded)), "kinds": sorted(kinds), "digests": digests}))
"""


def library_of(major):
    libraries = [path for path in _options.installed_nvrtc() if path.name.endswith(f".so.{major}")]
    return libraries[0] if libraries else pytest.skip(f"the extra cu{major} is not installed")


def compile_with(major, target):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    result = json.loads(native.run(sys.executable, "-c", SCRIPT, library_of(major), target, env=environment).stdout)
    assert result["versions"] == [str(major)]
    return result


@pytest.mark.parametrize(
    ("major", "architecture", "product"),
    [
        (12, "sm_90", "wgmma"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [(13, "sm_90", "wgmma"), (12, "sm_80", "mma"), (13, "sm_80", "mma")]
        ),
    ],
)
def test_every_template_compiles(major, architecture, product):
    words = {word for kind in compile_with(major, architecture)["kinds"] for word in kind.split()}
    assert words >= {"pointwise", "reduction", "attention", "scan", "sort", "scatter", "fma", product}


@pytest.mark.parametrize("major", [12, 13])
def test_the_gpu_has_the_bits_of_the_cpu(hopper, major):
    digests = compile_with(major, hopper)["digests"]
    assert digests
    assert all(on_gpu == on_cpu for on_gpu, on_cpu in digests)


@pytest.fixture
def machine(tmp_path):
    """Runs statements with the given NVRTCs, beside a driver that poses as an H100's. All share a folder."""
    (tmp_path / "m.onnx").write_bytes(graphs.dense().SerializeToString())

    def machine(statements, *, nvrtc, driver=None, status=0):
        script = f"""
import ctypes, isobit, pathlib
isobit._options.installed_nvrtc = lambda: [pathlib.Path(path) for path in {[str(library_of(n)) for n in nvrtc]}]
def build(target="sm_90"):
    return isobit.build("m.onnx", target=target, tune="none", cache="cache")
"""
        if driver:
            script += f"ctypes.CDLL({str(native.built(native.COUNTING_DRIVER))!r}).support_cuda({driver})\n"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path)}
        return native.run(sys.executable, "-c", script + statements, cwd=tmp_path, env=environment, status=status)

    return machine


SAVE = "build().save('e.isobit')"
LOAD_STRICTLY = "isobit.load('e.isobit', target='cuda', strict=True)"


def test_code_that_is_too_new_for_the_driver_is_refused_or_compiled_again(machine):
    machine(SAVE, nvrtc=[13])
    machine(LOAD_STRICTLY, nvrtc=[], driver=13)
    error = machine(LOAD_STRICTLY, nvrtc=[], driver=12, status=1).stderr
    assert "needs a newer driver" in error
    assert "isobit[cu12]" in error
    machine("isobit.load('e.isobit', target='cuda', cache='cache').save('e.isobit')", nvrtc=[13, 12], driver=12)
    for driver in (12, 13):
        machine(LOAD_STRICTLY, nvrtc=[], driver=driver)


@pytest.mark.parametrize(("version", "early"), [(12020, False), (12030, True)])
def test_a_driver_from_535_on_gets_graphs_that_it_knows(machine, version, early):
    script = f"""
import numpy
driver = ctypes.CDLL("libcuda.so.1")
driver.pose_as({version}, 90, 0)
engine = isobit.build({str(native.LENET)!r}, tune="none", cache=pathlib.Path("..") / "lenet")
engine.time({{"image": numpy.zeros((1, 1, 28, 28), "f")}})
assert driver.edges_made({early}) == len(engine.describe()["kernels"]) - 1 and driver.edges_made({not early}) == 0
"""
    machine(script, nvrtc=[12], driver=12)


def test_a_file_whose_keys_have_changed_is_tuned_again_or_says_why_not(machine):
    """Kernels for another path have other keys, as those of another release do."""
    forced = "import os; os.environ['ISOBIT_FORCE_GPU_PATH'] = 'sm_80'\n"
    machine(forced + SAVE, nvrtc=[13])
    load = "import logging; logging.basicConfig(level='INFO'); isobit.load('e.isobit', target='sm_90', cache='cache')"
    assert machine(load, nvrtc=[13], driver=13).stderr.count("compiled and tuned again") == 1
    no_gpu = 'ctypes.CDLL("libcuda.so.1").pose_as(13000, 90, 100)\n'
    assert machine(no_gpu + load, nvrtc=[13], driver=13).stderr.count("UserWarning: The engine file's tuning") == 1
    assert "another release" not in machine(forced + load, nvrtc=[], driver=13).stderr
    assert "this release of isobit" in machine(LOAD_STRICTLY, nvrtc=[], driver=13, status=1).stderr


def test_the_cache_gives_no_code_of_another_nvrtc(machine):
    machine("build()", nvrtc=[13])
    machine(SAVE, nvrtc=[12])
    machine(LOAD_STRICTLY, nvrtc=[], driver=12)


def test_a_build_for_another_gpu_does_not_choose_the_nvrtc_for_this_one(machine):
    machine(f"build('sm_80'); {SAVE}", nvrtc=[13, 12], driver=12)
    machine(LOAD_STRICTLY, nvrtc=[], driver=12)


def test_nvrtc_does_not_reach_for_the_drivers_cache(machine, tmp_path):
    """It would crash, since this driver lacks the private functions for that."""
    machine("build('cuda')", nvrtc=[13], driver=13)
    assert list((tmp_path / "cache").glob("*.isobit-cache"))


SIGNAL_HANDLERS = """
import signal
class Action(ctypes.Structure):
    _fields_ = [("handler", ctypes.c_void_p), ("mask", ctypes.c_ulong * 16), ("flags", ctypes.c_int),
                ("restorer", ctypes.c_void_p)]
def handlers():
    actions = {number.name: Action() for number in (signal.SIGINT, signal.SIGTERM, signal.SIGXFSZ)}
    for name, action in actions.items():
        assert ctypes.CDLL(None).sigaction(getattr(signal, name), None, ctypes.byref(action)) == 0
    return {name: (action.handler, action.mask[0], action.flags) for name, action in actions.items()}
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
signal.signal(signal.SIGTERM, lambda *_: None)
before = handlers()
"""


@pytest.mark.parametrize("major", [12, 13])
def test_a_build_leaves_the_signal_handlers_as_they_were(machine, major):
    machine(SIGNAL_HANDLERS + "build()\nassert handlers() == before, (before, handlers())", nvrtc=[major])
