"""Shrinks a failing ONNX model to a few of its nodes, with inputs on which they still fail."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isobit import _core
from isobit._check import runners
from isobit._check.session import Judge, Settings
from isobit._check.subject import Arrays, Subject, optional
from isobit._core import Error
from isobit._options import Progress


@dataclasses.dataclass(frozen=True)
class Part:
    model: Any
    """An `onnx.ModelProto`."""
    inputs: Arrays


def _reads(node: Any) -> Iterator[str]:
    """Also the names that its subgraphs use, among them their own, which the main graph does not have."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (name for inner in graph.node for name in _reads(inner))
            yield from (output.name for output in graph.output)


class _Cutter:
    """Makes a model of any of a model's nodes. The tensors that are cut take their values from one run."""

    def __init__(self, subject: Subject, values: Arrays) -> None:
        self._onnx = optional("onnx", "reducing a model")
        self._model, self._values = subject.proto(), values
        graph = self._model.graph
        self._reads = [list(dict.fromkeys(_reads(node))) for node in graph.node]
        self.writers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
        self.producers = [[self.writers[name] for name in names if name in self.writers] for names in self._reads]
        self._inputs = {x.name for x in graph.input} - {x.name for x in graph.initializer}
        self._varying = set(self._inputs)
        for node, names in zip(graph.node, self._reads, strict=True):
            if node.op_type not in ("Shape", "Size") and self._varying.intersection(names):
                self._varying.update(node.output)

    def cut(self, positions: Sequence[int]) -> Part | None:
        """None if a tensor that would be cut has no value, as a sequence has none."""
        onnx, whole = self._onnx, self._model.graph
        nodes = [whole.node[i] for i in positions]
        read = dict.fromkeys(name for i in positions for name in self._reads[i])
        written = dict.fromkeys(name for node in nodes for name in node.output if name)
        own = {output.name for output in whole.output}
        outputs = [name for name in written if name in own or name not in read]
        cut = [name for name in read if name not in written and (name in self.writers or name in self._inputs)]
        if not self._values.keys() >= {*cut, *outputs}:
            return None
        inputs = {name: self._values[name] for name in cut if name in self._varying}
        constants = [onnx.numpy_helper.from_array(self._values[name], name) for name in cut if name not in inputs]
        constants += [tensor for tensor in whole.initializer if tensor.name in read]
        graph = onnx.helper.make_graph(
            nodes, whole.name or "reduced", [*map(self._declare, inputs)], [*map(self._declare, outputs)], constants
        )
        graph.sparse_initializer.extend(tensor for tensor in whole.sparse_initializer if tensor.values.name in read)
        kept = {"ir_version": max(self._model.ir_version, 4), "functions": self._model.functions}
        return Part(onnx.helper.make_model(graph, opset_imports=self._model.opset_import, **kept), inputs)

    def _declare(self, name: str) -> Any:
        helper, value = self._onnx.helper, self._values[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _values(subject: Subject, sample: Arrays, settings: Settings) -> Arrays:
    """Every tensor in the model's own type. ONNX Runtime steps in for a model that isobit cannot build."""
    try:
        runner = runners.of_isobit("model", {"target": "cpu", "threads": settings.build.get("threads")})
        return sample | runner.call(runner.prepare(subject, subject.graph.tensors, 0), sample)
    except Error:
        names = [name for node in subject.proto(weights=False).graph.node for name in node.output if name]
        results = runners.of_onnxruntime(settings.threads).prepare(subject, names, 0)(sample)
        return sample | {name: value for name, value in results.items() if hasattr(value, "dtype")}


def _shrink(cutter: _Cutter, suspect: str | None, fails: Callable[[Part], bool], progress: Progress | None) -> Part:
    total = smallest = len(cutter.producers)

    def part_fails(positions: list[int]) -> bool:
        nonlocal smallest
        if progress:
            progress("nodes removed", total - smallest, total)
        part = cutter.cut(positions)
        if part is None or not fails(part):
            return False
        smallest = len(positions)
        return True

    result = cutter.cut(_core.shrink(cutter.producers, cutter.writers.get(suspect or ""), part_fails))
    if result is None:
        raise Error("an output of the model is not a tensor; export it with tensors as outputs")
    return result


def by_test(subject: Subject, sample: Arrays, fails: Callable[[Part], bool], settings: Settings) -> Part:
    if not fails(Part(subject.proto(), sample)):
        raise Error("the command does not fail on the whole model, so there is nothing to reduce; check the command")
    return _shrink(_Cutter(subject, _values(subject, sample, settings)), None, fails, settings.progress)


def by_verdict(subject: Subject, sample: Arrays, runner: runners.Live, settings: Settings) -> Part:
    """Keeps the whole model's verdict, which must be "overflow" or "wrong"."""

    def findings(model: Subject, inputs: Arrays, chosen: Settings) -> tuple[dict[str, Any], runners.Run]:
        run = next(runner.runs(model, [inputs], model.graph.tensors if chosen.inner else ()))
        return Judge(model, inputs, chosen).findings(run, *chosen.declared_for(runner), brief=True), run

    whole, run = findings(subject, sample, settings)
    if whole["verdict"] == "rounding":
        raise Error(f"the verdict on {runner.name} is rounding, so there is nothing to reduce; try other inputs")

    def fails(part: Part) -> bool:
        try:
            found, _ = findings(
                Subject(part.model.SerializeToString()), part.inputs, dataclasses.replace(settings, progress=None)
            )
        except Error:
            return False  # another failure than the one that is sought
        return bool(found["verdict"] == whole["verdict"])

    values = _values(subject, sample, settings)
    # The fault may need the runner's own values.
    values |= {
        name: x.astype(values[name].dtype)
        for name, x in run.shown.items()
        if name in values and x.shape == values[name].shape
    }
    flagged = (x["name"] for x in whole["tensors"] if x["judgement"] and x["judgement"]["verdict"] == whole["verdict"])
    return _shrink(_Cutter(subject, values), next(flagged, None), fails, settings.progress)
