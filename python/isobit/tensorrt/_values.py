"""Shapes, types and serialised bytes."""

import math
import operator
from collections.abc import Iterable
from typing import Any

from isobit._tensors import numpy_dtype
from isobit.tensorrt._enums import NUMPY_NAMES, DataType


class Dims(list[int]):
    """A shape that can be changed in place, and that otherwise passes for a tuple. -1 is a size that is not known."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        super().__init__(map(operator.index, sizes))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(tuple(self))


def Dims2(*sizes: Any) -> Dims:  # noqa: N802
    """Takes the sizes one by one or as a sequence, like `Dims3` and `Dims4`."""
    return Dims(sizes[0] if len(sizes) == 1 else sizes)


Dims3 = Dims4 = Dims2


class IHostMemory(bytes):
    @property
    def nbytes(self) -> int:
        return len(self)

    def __enter__(self) -> "IHostMemory":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)


def nptype(dtype: DataType) -> Any:
    """NumPy's scalar type; for bfloat16 that of ml_dtypes."""
    return numpy_dtype(NUMPY_NAMES[dtype]).type
