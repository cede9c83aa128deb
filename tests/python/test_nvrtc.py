"""Every kernel template compiles with NVRTC 12 and 13, and each gives the same bits."""

import json
import os
import sys
from pathlib import Path

import pytest

import native
from isobit import _options

# A process keeps the first NVRTC that it loads.
SCRIPT = """
import json, re, sys
from pathlib import Path
import isobit, graphs, workload
from benchmarks import seeded

library, target = sys.argv[1:]
isobit._options._installed_nvrtc = lambda: [Path(library)]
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


def compile_with(major, target):
    libraries = [path for path in _options._installed_nvrtc() if path.name.endswith(f".so.{major}")]
    if not libraries:
        pytest.skip(f"the extra cu{major} is not installed")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    result = json.loads(native.run(sys.executable, "-c", SCRIPT, libraries[0], target, env=environment).stdout)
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
