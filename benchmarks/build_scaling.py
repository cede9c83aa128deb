"""Measures how a build's CPU time and memory grow with the number of nodes: python -m benchmarks.build_scaling."""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import isobit
from isobit.cli.reports import print_table

_WIDTH = 16


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._generator = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weights(self, *shape: int) -> str:
        name = f"w{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(self._generator.standard_normal(shape, np.float32), name))
        return name

    def linear(self, x: str) -> str:
        return self.node("Add", self.node("MatMul", x, self.weights(_WIDTH, _WIDTH)), self.weights(_WIDTH))


def _chain(g: _Graph, nodes: int) -> list[str]:
    x = "x"
    while len(g.nodes) < nodes:
        x = g.node("Tanh", g.node("Add", x, g.weights(_WIDTH)))
    return [x]


def _views(g: _Graph, nodes: int) -> list[str]:
    x = "x"
    while len(g.nodes) < nodes:
        shape = g.node("Shape", x)
        x = g.node("Reshape", g.node("Transpose", g.node("Add", x, g.weights(_WIDTH)), perm=[0, 2, 1]), shape)
    return [x]


def _residual(g: _Graph, nodes: int) -> list[str]:
    x = "x"
    while len(g.nodes) < nodes:
        inner = g.node("Relu", g.node("Conv", x, g.weights(_WIDTH, _WIDTH, 3), pads=[1, 1]))
        x = g.node("Add", x, g.node("BatchNormalization", inner, *(g.weights(_WIDTH) for _ in range(4))))
    return [x]


def _transformer(g: _Graph, nodes: int) -> list[str]:
    x = "x"
    while len(g.nodes) < nodes:
        scores = g.node("MatMul", g.linear(x), g.node("Transpose", g.linear(x), perm=[0, 2, 1]))
        mixed = g.node("MatMul", g.node("Softmax", scores), g.linear(x))
        x = g.node("LayerNormalization", g.node("Add", x, g.linear(mixed)), g.weights(_WIDTH))
    return [x]


def _fan_out(g: _Graph, nodes: int) -> list[str]:
    """Every branch is alive until the sum."""
    return [g.node("Sum", *(g.node("Softmax", g.linear("x")) for _ in range(nodes // 3)))]


def _outputs(g: _Graph, nodes: int) -> list[str]:
    return [g.node("Tanh", g.node("Mul", "x", g.weights(_WIDTH))) for _ in range(nodes // 2)]


KINDS: dict[str, Callable[[_Graph, int], list[str]]] = {
    "chain": _chain,
    "views": _views,
    "residual": _residual,
    "transformer": _transformer,
    "fan-out": _fan_out,
    "outputs": _outputs,
}


class Cost(NamedTuple):
    seconds: float
    """The CPU time of the build and of the first run, which plans the memory."""
    mebibytes: float
    """How far they raised the process's peak of resident memory."""


def _model(kind: str, nodes: int) -> bytes:
    g = _Graph()
    outputs = [helper.make_empty_tensor_value_info(name) for name in KINDS[kind](g, nodes)]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", _WIDTH, _WIDTH])
    graph = helper.make_graph(g.nodes, kind, [x], outputs, g.constants)
    model: bytes = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    return model


def _peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _build(model: bytes, target: str, precision: str) -> Cost:
    memory, start = _peak_mebibytes(), time.process_time()
    # Idle threads spin, which would count as time.
    engine = isobit.build(model, target=target, precision=precision, tune="none", cache=False, threads=1)
    if engine.target in ("cpu", isobit.gpu_architecture()):
        engine.run({"x": np.zeros((1, _WIDTH, _WIDTH), np.float32)})
    return Cost(time.process_time() - start, _peak_mebibytes() - memory)


def measure(kind: str, nodes: int, target: str = "cpu", precision: str = "fp16") -> Cost:
    """In a fresh process, whose peak of memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_build, (_model(kind, nodes), target, precision))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--nodes", nargs=2, type=int, default=[1000, 10000], metavar=("FEW", "MANY"))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="fp16")
    options = parser.parse_args()
    rows = []
    for kind in options.kinds:
        costs = [measure(kind, nodes, options.target, options.precision) for nodes in options.nodes]
        cells = [
            (f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}" if few else "") for few, many in zip(*costs, strict=True)
        ]
        rows.append([kind, *cells[0], *cells[1]])
    headers = [[*(f">{unit} at {nodes}" for nodes in options.nodes), ">ratio"] for unit in ("CPU s", "MiB")]
    print_table(
        f"Build and first run, {options.precision} for {options.target}", ["graph", *headers[0], *headers[1]], rows
    )


if __name__ == "__main__":
    main()
