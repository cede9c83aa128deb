"""Random arrays with the same bits on every machine and with every version of NumPy.

Element i of the stream `key` is SplitMix64 of a counter, so a longer array starts with the shorter one.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 15  # keeps the temporaries in the cache


def _words(key: str, shape: Sequence[int]) -> NDArray[np.uint64]:
    start = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
    words = np.arange(math.prod(shape), dtype=np.uint64)
    for first in range(0, words.size, _CHUNK):
        z = words[first : first + _CHUNK]
        z += np.uint64(start)
        z *= np.uint64(0x9E3779B97F4A7C15)
        z ^= z >> np.uint64(30)
        z *= np.uint64(0xBF58476D1CE4E5B9)
        z ^= z >> np.uint64(27)
        z *= np.uint64(0x94D049BB133111EB)
        z ^= z >> np.uint64(31)
    return words


def integers(key: str, shape: Sequence[int], low: int, high: int) -> NDArray[np.int64]:
    """From `low` up to, but without, `high`."""
    return ((_words(key, shape) % np.uint64(high - low)).astype(np.int64) + low).reshape(shape)


def uniform(key: str, shape: Sequence[int], low: float, high: float) -> NDArray[np.float32]:
    steps = (_words(key, shape) >> np.uint64(40)).astype(np.float32)
    return (steps * np.float32((high - low) / 2**24) + np.float32(low)).reshape(shape)


def normal(key: str, shape: Sequence[int], deviation: float = 1.0) -> NDArray[np.float32]:
    """Nearly normal: the sum of four uniform integers, which needs no logarithm from a maths library."""
    parts = _words(key, shape).view(np.uint16).reshape(-1, 4)
    total = (parts[:, 0].astype(np.int32) + parts[:, 1] + parts[:, 2] + parts[:, 3] - 2 * 0xFFFF).astype(np.float32)
    scaled: NDArray[np.float32] = total * np.float32(deviation * math.sqrt(3) / 2**16)
    return scaled.reshape(shape)
