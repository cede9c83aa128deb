"""A hash of a tensor's bits, as the contract counts them."""

import hashlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


def digest(array: NDArray[Any]) -> str:
    """Hashes the type, shape and bits of a NumPy array. Every NaN is the same; the sign of zero counts."""
    array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16:
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = np.nan
    header = f"{array.dtype.name}{array.shape}".encode()
    return hashlib.sha256(header + array.tobytes()).hexdigest()[:32]
