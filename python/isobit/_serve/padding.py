"""Brings texts of different lengths to one, with zeros at their ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._core import Error
from isobit._engine import Engine

_SHORT = 32


class Padding:
    """`mask` names the input that is 0 where a text has no token, and `axis` its axis of tokens, by number or name."""

    def __init__(self, engine: Engine, mask: str, axis: int | str) -> None:
        shapes = {port["name"]: port["shape"] for port in engine.describe()["inputs"]}
        if mask not in shapes:
            raise Error(f"the mask {mask!r} is not an input; name one of {list(shapes)}")
        shape = shapes[mask]
        number = shape.index(axis) if isinstance(axis, str) and axis in shape else axis
        if not isinstance(number, int) or not 0 < number < len(shape) or not isinstance(shape[number], str):
            raise Error(f"{axis!r} is not an open axis of {mask!r}, which is {shape}; name one that follows the batch")
        self._mask, self._axis = mask, number
        self._axes = {name: [i for i, size in enumerate(s) if size == shape[number]] for name, s in shapes.items()}
        if not any(axes for name, axes in self._axes.items() if name != mask):
            # The model's inputs do not say that they have one length.
            opens = {name: len(s) > number and isinstance(s[number], str) for name, s in shapes.items()}
            self._axes = {name: [number] if is_open else [] for name, is_open in opens.items()}

    def length(self, request: Mapping[str, NDArray[Any]]) -> int:
        return int(request[self._mask].shape[self._axis])

    def size_class(self, request: Mapping[str, NDArray[Any]]) -> int | None:
        """Texts of one class are padded to at most twice their length, or to 32. None if this one must not be padded.

        A token that sees only masked ones attends to all alike, and so to the padding. None does if the first is there.
        """
        length = self.length(request)
        if length == 0 or not request[self._mask].take(0, self._axis).all():
            return None
        if any(request[name].shape[axis] != length for name, axes in self._axes.items() for axis in axes):
            return None
        return (max(length, _SHORT) - 1).bit_length()

    def shape_at(self, name: str, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        return tuple(length if axis in self._axes[name] else size for axis, size in enumerate(shape))

    def pad(self, name: str, array: NDArray[Any], length: int) -> NDArray[Any]:
        shape = self.shape_at(name, array.shape, length)
        if shape == array.shape:
            return array
        padded = np.zeros(shape, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded
