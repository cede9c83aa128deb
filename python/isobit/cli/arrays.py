"""Inputs from files or from a seed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import Engine, Error
from isobit._check import files
from isobit._tensors import numpy_dtype

Arrays = dict[str, NDArray[Any]]


def read(sources: list[str], option: str = "--inputs") -> Arrays:
    """Each source is FILE.npz, which names its arrays, or NAME=FILE.npy."""
    arrays: Arrays = {}
    for source in sources:
        name, path = files.split(source)
        loaded = files.read_numpy(path, str(path))
        if ("" in loaded) != bool(name):
            raise Error(f"{option} {source} cannot be used; write FILE.npz or NAME=FILE.npy")
        arrays |= {name: loaded[""]} if name else loaded
    return arrays


def read_samples(sources: list[str]) -> list[Arrays]:
    """Naming an input again starts a new sample."""
    samples: list[Arrays] = [{}]
    for source in sources:
        arrays = read([source], "--calibrate")
        if arrays.keys() & samples[-1].keys():
            samples.append({})
        samples[-1] |= arrays
    return samples


def random(engine: Engine, seed: int) -> Arrays:
    """At the first profile's `opt` shapes, with 1 for a size that is still open.

    Integers are 0 or 1, which are valid as masks and as indices.
    """
    generator = np.random.default_rng(seed)
    profile = (engine.describe()["profiles"] or [{}])[0]
    arrays = {}
    for name, dtype, shape in engine.inputs:
        sizes = profile[name]["opt"] if name in profile else [1 if size < 0 else size for size in shape]
        values = generator.standard_normal(sizes) if "float" in dtype else generator.integers(0, 2, sizes)
        arrays[name] = np.asarray(values).astype(numpy_dtype(dtype))
    return arrays
