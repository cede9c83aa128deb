"""The model under test, and inputs that suit it."""

import functools
import importlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import _core, _tensors
from isobit._core import Error

Arrays = dict[str, NDArray[Any]]
Shapes = Mapping[str, Sequence[int]]
Ranges = Mapping[str, tuple[float, float]]
"""By input name; the name "" stands for all the others."""

_OPEN_LENGTH, _OPEN_SIDE = 16, 64


def optional(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise Error(f"{purpose} needs the package {package}; install it, or isobit's extra [check]") from None


def to_array(name: str, value: Any) -> NDArray[Any]:
    """A dense array in the host's byte order, from anything that an engine takes."""
    try:
        given = value.cpu() if _tensors.is_torch(value) else value
        if hasattr(given, "__array__") and not _tensors.is_torch(given):
            given = np.asarray(given)
        view = _tensors.view(given, writable=False, device=0, stream=0)
        if view.on_gpu:
            raise Error("it is on a GPU; copy it to the host")
        return _tensors.to_numpy(view)
    except Error as error:
        raise Error(f"tensor {name!r}: {error}") from None


def to_tensors(arrays: Arrays) -> dict[str, _core.Tensor]:
    return {name: _tensors.view(x, writable=False, device=0, stream=0) for name, x in arrays.items()}


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


class Subject:
    def __init__(self, source: Path | bytes, name: str | None = None) -> None:
        self.source = source
        self.name = name or (source.name if isinstance(source, Path) else "the model")

    @functools.cached_property
    def graph(self) -> _core.CheckedModel:
        if isinstance(self.source, Path):
            return _core.CheckedModel.from_file(self.source)
        return _core.CheckedModel.from_bytes(self.source)

    def proto(self, marked: Sequence[str] = (), *, weights: bool = True) -> Any:
        """An `onnx.ModelProto` with more outputs. Without `weights`, external data stays in its files."""
        onnx = optional("onnx", "changing a model")
        try:
            if isinstance(self.source, Path):
                model = onnx.load(self.source, format="protobuf", load_external_data=weights)
            else:
                model = onnx.load_from_string(self.source)
        except Exception as error:  # protobuf's and onnx's errors have no common base
            raise Error(
                f"{self.name} cannot be read as ONNX ({error}); only isobit's runner takes other models"
            ) from error
        own = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in marked if name not in own)
        return model

    def conform(self, given: Mapping[str, Any]) -> Arrays:
        """Every runner gets the model's own types, so that the reference starts from the same values."""
        types = {name: _tensors.numpy_dtype(dtype) for name, dtype, _, _ in self.graph.inputs}
        if wrong := sorted(given.keys() ^ types.keys(), key=lambda name: (name in types, name)):
            fault = "is missing" if wrong[0] in types else "is not one of the model's"
            raise Error(f"input {wrong[0]!r} {fault}; pass these: {', '.join(types)}")
        arrays = {}
        for name, dtype in types.items():
            x = to_array(name, given[name])
            arrays[name] = x.astype(dtype, copy=False)
            if x.dtype == dtype:
                continue
            if not _is_float(dtype) and not np.array_equal(x, arrays[name]):
                raise Error(f"input {name!r} is {x.dtype}, with values that {dtype} cannot hold; pass {dtype}")
            logging.getLogger("isobit").info("input %r is converted from %s to %s", name, x.dtype, dtype)
        return arrays

    def generate(self, seed: int, shapes: Shapes | None = None, ranges: Ranges | None = None) -> Arrays:
        """Normal floats, indices within what they index, and masks whose last quarter is padding."""
        random = np.random.default_rng(seed)
        sizes = self._sizes(shapes or {}, ranges or {}, guess=True)
        arrays = {}
        for name, type_name, _, limit in self.graph.inputs:
            dtype, shape = _tensors.numpy_dtype(type_name), sizes[name]
            bounds = (ranges or {}).get(name, (ranges or {}).get(""))
            values: Any
            if bounds and _is_float(dtype):
                values = random.uniform(*bounds, shape)
            elif bounds:
                values = random.integers(int(bounds[0]), int(bounds[1]), shape, endpoint=True)
            elif "mask" in name.lower() and shape:
                values = np.broadcast_to(np.arange(shape[-1]) < shape[-1] - shape[-1] // 4, shape)
            elif _is_float(dtype):
                values = random.standard_normal(shape)
            else:
                most = 1 if dtype.kind == "b" else np.iinfo(dtype).max
                values = random.integers(0, min(limit or (256 if dtype == np.uint8 else 2), most + 1), shape)
            arrays[name] = np.array(values, order="C").astype(dtype)
        return arrays

    def generate_as_polygraphy(self, seed: int, shapes: Shapes, ranges: Ranges) -> Arrays:
        """The values of Polygraphy's own loader, from which its saved outputs come unless it was given others."""
        random = np.random.RandomState(seed)
        sizes = self._sizes(shapes, ranges, guess=False)
        arrays = {}
        for name, type_name, _, _ in self.graph.inputs:
            dtype, (low, high) = _tensors.numpy_dtype(type_name), ranges.get(name, ranges.get("", (0, 1)))
            if _is_float(dtype):
                values = np.array((high - low) * random.random_sample(sizes[name]) + low)
            else:
                values = np.array(random.randint(int(low), int(high) + 1, sizes[name], dtype))
            arrays[name] = values.astype(dtype)
        return arrays

    def _sizes(self, shapes: Shapes, ranges: Ranges, *, guess: bool) -> dict[str, tuple[int, ...]]:
        declared = {name: shape for name, _, shape, _ in self.graph.inputs}
        if unknown := sorted({*shapes, *ranges} - {*declared, ""}):
            raise Error(f"{unknown[0]!r} is not an input; use one of {', '.join(declared)}")
        named: dict[int | str, int] = {}
        for name, shape in shapes.items():
            named |= {axis: size for axis, size in zip(declared[name], shape, strict=False) if isinstance(axis, str)}
        for axes in declared.values():
            for position, axis in enumerate(axes):
                is_batch = position == 0 and len(axes) > 1
                guessed = 1 if is_batch or not guess else _OPEN_SIDE if len(axes) > 3 else _OPEN_LENGTH
                named.setdefault(axis, guessed if isinstance(axis, str) else axis)
        return {name: tuple(shapes.get(name, [named[axis] for axis in axes])) for name, axes in declared.items()}
