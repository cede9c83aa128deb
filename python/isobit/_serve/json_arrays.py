"""Arrays to and from JSON. No integer is rounded, a zero keeps its sign, and NaN is spelt as in Python."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from isobit._core import Error
from isobit._engine import TensorInfo
from isobit._tensors import numpy_dtype

# The json module holds the GIL for a whole call, unless it calls back into Python. So other requests go on only if
# numbers are read by the two functions below, and written this many at a time.
_NUMBERS_AT_ONCE = 4096
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_Value = TypeVar("_Value")


def _integer(text: str) -> int | float:
    return -0.0 if text == "-0" else int(text)


def _real(text: str) -> float:
    return float(text)


_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_real)


def read_object(text: bytes) -> dict[str, Any]:
    try:
        value = _DECODER.decode(text.decode().removeprefix("\ufeff"))
    except (RecursionError, ValueError) as error:
        raise Error(f"the request cannot be read ({error}); send a JSON object") from None
    if not isinstance(value, dict):
        raise Error("the request is not an object; send a JSON object")
    return value


def field(owner: object, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
    """Of a JSON object. Without a default it is required."""
    value = owner.get(key) if isinstance(owner, dict) else None
    if value is None and default is not None:
        return default
    if type(value) is not kind:
        raise Error(f"the field {key!r} is missing or has another type; send {_KINDS[kind]}")
    return value


def arrays_from_json(body: bytes, inputs: Sequence[TensorInfo]) -> dict[str, NDArray[Any]]:
    """From an object that has nested lists for each name."""
    types = {tensor.name: tensor.dtype for tensor in inputs}
    return {name: to_array(name, x, numpy_dtype(types.get(name, "float64"))) for name, x in read_object(body).items()}


def to_array(name: str, lists: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        values = np.array(lists, object)
        numbers = values.reshape(-1).tolist()
        if set(map(type, numbers)) <= {bool, int, float}:
            if dtype.kind not in "biu":
                return values.astype(np.float64).astype(dtype)
            array = np.array([int(number) for number in numbers], dtype)
            if array.tolist() == numbers:
                return array.reshape(values.shape)
    except (OverflowError, ValueError):
        pass
    raise Error(f"input {name!r} is not an array of {dtype}; send numbers of that type, in lists of equal length")


def flat_list(array: NDArray[Any]) -> str:
    flat = array.reshape(-1)
    pieces = (flat[start : start + _NUMBERS_AT_ONCE].tolist() for start in range(0, len(flat), _NUMBERS_AT_ONCE))
    return "[" + ",".join(json.dumps(piece, separators=(",", ":"))[1:-1] for piece in pieces) + "]"
