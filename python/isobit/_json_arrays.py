"""An engine's inputs from a JSON object of nested lists. No integer is rounded, and a zero keeps its sign."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._core import Error
from isobit._engine import TensorInfo


def arrays_from_json(body: bytes, inputs: Sequence[TensorInfo]) -> dict[str, NDArray[Any]]:
    types = {tensor.name: tensor.dtype for tensor in inputs}
    try:
        given = {name: np.array(lists, object) for name, lists in json.loads(body, parse_int=_integer).items()}
    except (AttributeError, RecursionError, ValueError) as error:
        raise Error(f"the request cannot be read ({error}); send a JSON object with lists for {list(types)}") from None
    return {name: _converted(name, values, np.dtype(types.get(name, np.float64))) for name, values in given.items()}


def _integer(text: str) -> int | float:
    return -0.0 if text == "-0" else int(text)


def _converted(name: str, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    numbers = values.reshape(-1).tolist()
    refusal = Error(f"input {name!r} is not an array of {dtype}; send numbers of that type, in lists of equal length")
    if not set(map(type, numbers)) <= {bool, int, float}:
        raise refusal
    try:
        if dtype.kind not in "biu":
            return values.astype(np.float64).astype(dtype)
        array = np.array([int(number) for number in numbers], dtype)
    except (OverflowError, ValueError):
        raise refusal from None
    if array.tolist() != numbers:
        raise refusal
    return array.reshape(values.shape)
