"""Operators that isobit does not implement itself."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isobit import _core, _tensors
from isobit._core import Error, Size
from isobit._tensors import DeviceTensor

Attributes = Mapping[str, Any]
Shape = Sequence[int | Size]
_Kernel = Callable[[Sequence[_core.Tensor], Sequence[_core.Tensor], int], None]


class TensorType(NamedTuple):
    dtype: str
    """NumPy's name for the type."""
    shape: tuple[int | Size, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Plugin:
    """An operator in Python. Its results must depend on its inputs and attributes alone.

    Attributes:
        name: "domain::Operator", as in the ONNX node.
        outputs: Takes the inputs' `(dtype, shape)` and the attributes, and returns a `(dtype, shape)` for each output.
        cpu: Takes the inputs, the outputs to fill and the attributes. The tensors are NumPy arrays.
        cuda: The same with `DeviceTensor`s, and the handle of the stream on which it queues its work.
        version: It enters the fingerprint, and must change whenever the results do.
    """

    name: str
    outputs: Callable[[Sequence[TensorType], Attributes], Iterable[tuple[Any, Shape]]] | None = None
    cpu: Callable[[Sequence[NDArray[Any]], Sequence[NDArray[Any]], Attributes], None] | None = None
    cuda: Callable[[Sequence[DeviceTensor], Sequence[DeviceTensor], Attributes, int], None] | None = None
    version: str = "1"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or "::" not in self.name:
            raise Error(f"a plugin is named {self.name!r}; name it 'domain::Operator', as in the ONNX node")
        if not isinstance(self.version, str):
            raise Error(f"plugin {self.name!r} has the version {self.version!r}; use a string")


Plugins = Iterable[Plugin | str | os.PathLike[str]] | Plugin | str | os.PathLike[str] | None


def listed(plugins: Plugins) -> list[Plugin | Path]:
    """Each plugin once, and each library by a path that holds in any working folder."""
    if plugins is None:
        return []
    given = list(plugins) if isinstance(plugins, Iterable) and not isinstance(plugins, str) else [plugins]
    for entry in given:
        if not isinstance(entry, Plugin | str | os.PathLike):
            raise Error(f"plugins holds {entry!r}; pass an isobit.Plugin or the path of a shared library")
    return list(dict.fromkeys(entry if isinstance(entry, Plugin) else Path(entry).resolve() for entry in given))


def handles(plugins: Plugins, device: int) -> list[_core.Plugin]:
    """What the C++ options take, for engines on the GPU `device` or on the CPU."""
    found = []
    for entry in listed(plugins):
        if isinstance(entry, Plugin):
            adapter = _Adapter(entry, device)
            found.append(_core.Plugin.create(entry.name, entry.version, adapter.results, adapter.prepare))
        else:
            found += _core.Plugin.load(entry)
    return found


@dataclasses.dataclass
class _Adapter:
    plugin: Plugin
    device: int

    def results(self, inputs: list[tuple[str, Shape]], attributes: Attributes) -> list[tuple[str, list[int | Size]]]:
        if self.plugin.outputs is None:
            raise self._mistake("does not say what its outputs are; pass outputs= to isobit.Plugin")
        types = [TensorType(dtype, tuple(shape)) for dtype, shape in inputs]
        declared = self.plugin.outputs(types, _readable(attributes))
        try:
            return [(_type_name(dtype), [_size(size) for size in shape]) for dtype, shape in declared]
        except (TypeError, ValueError) as error:
            raise self._mistake(f"declared the outputs {declared!r}; return a list of (dtype, shape)") from error

    def prepare(self, given: Attributes, on_gpu: bool) -> _Kernel | None:
        attributes, cpu, cuda = _readable(given), self.plugin.cpu, self.plugin.cuda

        def run(inputs: Sequence[_core.Tensor], outputs: Sequence[_core.Tensor], stream: int) -> None:
            returned: object = None
            if on_gpu and cuda:
                views = [[DeviceTensor(tensor, self.device, stream) for tensor in part] for part in (inputs, outputs)]
                returned = cuda(views[0], views[1], attributes, stream)
            elif cpu:
                returned = cpu(list(map(_read_only, inputs)), list(map(_tensors.to_numpy, outputs)), attributes)
            if returned is not None:
                raise self._mistake("returned a value; write the results into the outputs, and return None")

        return run if (cuda if on_gpu else cpu) else None

    def _mistake(self, text: str) -> Error:
        return Error(f"plugin {self.plugin.name!r} {text}")


def _type_name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _size(size: int | Size) -> int | Size:
    return size if isinstance(size, Size) else Size(operator.index(size))


def _read_only(tensor: _core.Tensor) -> NDArray[Any]:
    array = _tensors.to_numpy(tensor)
    array.flags.writeable = False
    return array


def _readable(attributes: Attributes) -> Attributes:
    return MappingProxyType({k: _read_only(v) if isinstance(v, _core.Tensor) else v for k, v in attributes.items()})
