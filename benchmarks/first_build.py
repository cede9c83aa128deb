"""Times builds as a new process meets them, with the start of CUDA: `python -m benchmarks.first_build MODEL.onnx`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer
from onnx import helper, numpy_helper

_BUILD = """
import sys, time, isobit
start = time.perf_counter()
isobit.gpu_architecture()
driver = time.perf_counter()
isobit.build(sys.argv[1], target=sys.argv[2], precision="fp16", cache=sys.argv[3])
print(f"{time.perf_counter() - driver:.2f} s, after {driver - start:.2f} s to load the driver")
"""


def five_nodes() -> onnx.ModelProto:
    """Two dense layers with a ReLU between them."""
    random = np.random.default_rng(0)
    shapes = {"w1": (256, 512), "b1": (512,), "w2": (512, 64), "b2": (64,)}
    weights = [numpy_helper.from_array(random.standard_normal(s, np.float32), name) for name, s in shapes.items()]
    steps = [("MatMul", "x w1", "a"), ("Add", "a b1", "b"), ("Relu", "b", "c"), ("MatMul", "c w2", "d")]
    nodes = [helper.make_node(kind, reads.split(), [gives]) for kind, reads, gives in [*steps, ("Add", "d b2", "y")]]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [8, n]) for name, n in (("x", 256), ("y", 64)))
    return helper.make_model(helper.make_graph(nodes, "five nodes", [x], [y], weights))


def main(models: Annotated[list[Path] | None, typer.Argument()] = None, target: str = "cuda") -> None:
    """Build a graph of five nodes, and each model, with an empty cache and then again."""
    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder) / "five_nodes.onnx"
        onnx.save(five_nodes(), small)
        for number, model in enumerate([small, *(models or [])]):
            for state in ("cold", "warm"):
                print(f"{model.stem}, {state}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", _BUILD, model, target, f"{folder}/{number}"], check=True)


if __name__ == "__main__":
    typer.run(main)
