"""Inputs from files or from a seed, and outputs to a file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import Engine, Error
from isobit._tensors import numpy_dtype

Arrays = dict[str, NDArray[Any]]


def read(sources: list[str], option: str = "--inputs") -> Arrays:
    """Each source is FILE.npz, which names its arrays, or NAME=FILE.npy."""
    arrays: Arrays = {}
    for source in sources:
        name, _, path = ("", "", source) if Path(source).exists() else source.rpartition("=")
        try:
            loaded = np.load(path)
            if isinstance(loaded, np.ndarray) != bool(name):
                raise Error(f"{option} {source} cannot be used; write FILE.npz or NAME=FILE.npy")
            arrays |= {name: loaded} if name else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise Error(f"{path} holds no plain NumPy arrays; write it with numpy.save or numpy.savez") from error
    # NumPy's files store bfloat16 as two opaque bytes.
    return {name: x.view(numpy_dtype("bfloat16")) if x.dtype == "V2" else x for name, x in arrays.items()}


def read_samples(sources: list[str]) -> list[Arrays]:
    """Naming an input again starts a new sample."""
    samples: list[Arrays] = [{}]
    for source in sources:
        arrays = read([source], "--calibrate")
        if arrays.keys() & samples[-1].keys():
            samples.append({})
        samples[-1] |= arrays
    return samples


def write(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Like numpy.savez, whose keyword arguments would clash with a tensor called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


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
