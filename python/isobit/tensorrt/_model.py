"""The ONNX model behind a network, and what a script has changed about it."""

import functools
from pathlib import Path

from isobit import _core
from isobit._core import Error


def _stamp_of(source: Path | bytes) -> tuple[int, ...] | None:
    """What changes with a model's file."""
    if isinstance(source, bytes) or not source.exists():
        return None
    status = source.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Model:
    """Tensors go by their names in the model, whatever a script calls them. The weights of bytes lie in `folder`."""

    def __init__(self, source: Path | bytes, folder: Path) -> None:
        self._source, self.folder, self._stamp = source, folder, _stamp_of(source)
        inputs, outputs = _core.read_ports(source, folder, _core.PortEdits(), False)
        self.inputs = {x.name: x for x in inputs}
        self.outputs = [y.name for y in outputs]
        self._own_outputs = list(self.outputs)
        self._known = {y.name: y for y in outputs}
        self._shapes: dict[str, list[int]] = {}
        self.types: dict[str, str] = {}
        self.names: dict[str, str] = {}

    @property
    def source(self) -> Path | bytes:
        if _stamp_of(self._source) != self._stamp:
            raise Error(f"'{self._source!s}' has changed since it was parsed; keep it until the engine is built")
        return self._source

    @functools.cached_property
    def outline(self) -> _core.Outline:
        return _core.read_outline(self.source)

    def set_input_shape(self, name: str, shape: list[int]) -> None:
        if shape != self.shape_of(name):
            self._shapes[name] = shape
            self._known.clear()

    def shape_of(self, name: str) -> list[int]:
        return self._shapes[name] if name in self._shapes else self._info(name).shape

    def dtype_of(self, name: str) -> str:
        return self.types.get(name) or self._info(name).dtype

    def _info(self, name: str) -> _core.TensorInfo:
        if name in self.inputs:
            return self.inputs[name]
        if name not in self._known:
            edits, is_inner = _core.PortEdits(), name not in self._own_outputs
            edits.input_shapes = self._shapes
            found = _core.read_ports(self.source, self.folder, edits, is_inner)[1]
            self._known.update((info.name, info) for info in [*(self.outline.weights if is_inner else ()), *found])
        if name not in self._known:
            raise Error(f"{name!r} is not a tensor that an engine could return; leave it as it is")
        return self._known[name]

    def edits(self) -> _core.PortEdits:
        if not self.outputs:
            raise Error("the network has no output; call mark_output")
        ports, edits = {*self.inputs, *self.outputs}, _core.PortEdits()
        edits.input_shapes = self._shapes
        edits.outputs = [] if self.outputs == self._own_outputs else self.outputs
        edits.names = {name: new for name, new in self.names.items() if name in ports and new != name}
        if len({self.names.get(name, name) for name in ports}) < len(ports):
            raise Error("two of the network's inputs and outputs have one name; rename one")
        for name in ports & self.types.keys():
            edits.set_type(name, self.types[name])
        return edits
