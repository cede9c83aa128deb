"""Tensors in NumPy's, ONNX's and Polygraphy's files. Nothing is ever unpickled."""

import base64
import binascii
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._check.subject import Arrays, optional
from isobit._core import Error
from isobit._tensors import numpy_dtype

Results = dict[str, list[Arrays]]
"""Each runner's tensors in each iteration."""

_FOR_ONE_RUN = (".npz", ".npy", ".pb")
SUFFIXES = (*_FOR_ONE_RUN, ".json")
"""The formats that tensors can be written in."""

_CLASS = "polygraphy_class"
_OLD_CLASS = "__polygraphy_encoded_"


def read_inputs(sources: Sequence[str], names: Sequence[str]) -> list[Arrays]:
    """One dict for each iteration. Naming an input again starts the next. Nameless tensors take `names` in turn."""
    samples: list[Arrays] = [{}]
    for source in sources:
        for arrays in _read_samples(source, "input"):
            _join(samples, arrays, names, source)
    if samples == [{}]:
        raise Error(f"{', '.join(sources)} holds no inputs; save at least one iteration")
    return samples


def read_results(sources: Sequence[str], names: Sequence[str]) -> Results:
    """A Polygraphy file names its runners. Any other is a runner of its own, unless it adds tensors to the last."""
    results: Results = {}
    loose: list[Arrays] = []
    for source in sources:
        runners: Results = {}
        if documents := _polygraphy_files(split(source)[1]):
            for path in documents:
                for runner, iterations in _read_polygraphy(path, "outputs").items():
                    runners.setdefault(runner, []).extend(iterations)
        else:
            known = len(loose)
            loose = loose or [{}]
            for arrays in _read_samples(source, "output"):
                _join(loose, arrays, names, source)
            runners = {split(source)[1].name: [loose[-1]]} if len(loose) > known else {}
        for runner, iterations in runners.items():
            results[runner if runner not in results else f"{runner} ({len(results) + 1})"] = iterations
    return results


def write_inputs(path: Path, samples: Sequence[Arrays]) -> None:
    if path.suffix.lower() in _FOR_ONE_RUN:
        _write_one_run(path, samples)
    elif path.suffix:
        _write_json(path, list(samples))
    else:
        _write_folder(path, list(samples))


def write_results(path: Path, results: Results) -> None:
    def encode(chosen: slice) -> object:
        runners = [[name, [_encode_iteration(name, x) for x in runs[chosen]]] for name, runs in results.items()]
        return {"lst": runners, _CLASS: "RunResults"}

    if path.suffix.lower() in _FOR_ONE_RUN:
        _write_one_run(path, [x for runs in results.values() for x in runs])
    elif path.suffix:
        _write_json(path, encode(slice(None)))
    else:
        _write_folder(path, [encode(slice(i, i + 1)) for i in range(max(map(len, results.values())))])


def write_npz(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Like numpy.savez, whose keyword arguments would clash with a tensor called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _write_one_run(path: Path, runs: Sequence[Arrays]) -> None:
    if len(runs) != 1:
        raise Error(f"{path} can hold one run's tensors, and there are {len(runs)}; name a .json file")
    if path.suffix.lower() == ".npz":
        write_npz(path, runs[0])
        return
    if len(runs[0]) != 1:
        raise Error(f"{path} can hold one tensor, and there are {len(runs[0])}; name a .npz file")
    ((name, array),) = runs[0].items()
    if path.suffix.lower() == ".pb":
        path.write_bytes(optional("onnx", "a .pb file").numpy_helper.from_array(array, name).SerializeToString())
        return
    with path.open("wb") as file:
        np.save(file, array)


def split(source: str) -> tuple[str, Path]:
    """Reads [NAME=]FILE. Both may hold equals signs, so the file is the longest ending that exists."""
    words = source.split("=")
    readings = [("=".join(words[:i]), "=".join(words[i:])) for i in range(len(words))]
    for name, path in readings:
        if os.path.exists(path):  # noqa: PTH110, since Path.exists raises if a name is too long
            return name, Path(path)
    raise Error(f"there is no file {' or '.join(repr(path) for _, path in readings)}; check the path")


def _join(samples: list[Arrays], arrays: Arrays, names: Sequence[str], source: str) -> None:
    if "" in arrays:
        if not names or (len(names) > 1 and source.lower().endswith(".npy")):
            raise Error(f"{source} does not say which tensor it holds; write NAME={source}")
        arrays = {next((name for name in names if name not in samples[-1]), names[0]): arrays[""]}
    if arrays.keys() & samples[-1].keys():
        samples.append({})
    samples[-1] |= arrays


def _read_samples(source: str, role: str) -> list[Arrays]:
    name, path = split(source)
    if documents := _polygraphy_files(path):
        return [sample for document in documents for sample in _read_polygraphy(document, "inputs")[""]]
    if path.is_dir():
        numbered = {int(m[1]): file for file in path.iterdir() if (m := re.fullmatch(rf"{role}_(\d+)\.pb", file.name))}
        if not numbered:
            raise Error(f"the folder {path} has no .json file and no {role}_0.pb; name the files themselves")
        return [_read_proto(numbered[number], "") for number in sorted(numbered)]
    if path.suffix.lower() == ".pb":
        return [_read_proto(path, name)]
    loaded = read_numpy(path, str(path))
    if name and "" not in loaded:
        raise Error(f"{path} names its own tensors; leave out {name}=")
    return [{name: loaded[""]} if name else loaded]


def read_numpy(file: Path | io.BytesIO, label: str) -> Arrays:
    try:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        # NumPy's files store bfloat16 as two opaque bytes.
        return {name: x.view(numpy_dtype("bfloat16")) if x.dtype == "V2" else x for name, x in arrays.items()}
    except (ValueError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{label} holds no plain NumPy arrays; write it with numpy.save or numpy.savez") from error


def _read_proto(path: Path, name: str) -> Arrays:
    onnx = optional("onnx", "a .pb file")
    data = path.read_bytes()
    try:
        tensor = onnx.load_tensor_from_string(data)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return {name or tensor.name: onnx.numpy_helper.to_array(tensor)}
    except Exception as error:  # protobuf's and onnx's errors have no common base
        raise Error(f"{path} is not an ONNX tensor ({error}); write it with onnx.save_tensor") from error


def _polygraphy_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("*.json"))
    with path.open("rb") as file:
        starts_as_json = file.read(64).lstrip()[:1] in (b"[", b"{")
    return [path] if path.suffix.lower() == ".json" or (starts_as_json and path.suffix.lower() != ".pb") else []


def _read_polygraphy(path: Path, role: str) -> Results:
    """Inputs come as the results of a runner without a name."""

    def decode(fields: dict[str, Any]) -> Any:
        old = [key.removeprefix(_OLD_CLASS) for key in fields if key.startswith(_OLD_CLASS)]
        match fields.get(_CLASS, old[0] if old else None):
            case None:
                return fields
            case "ndarray":
                return next(iter(read_numpy(io.BytesIO(_decode_bytes(fields["array"])), str(path)).values()))
            case "LazyArray" | "LazyNumpyArray":
                return fields["values"]
            case "IterationResult":
                return fields["outputs"]
            case "RunResults":
                return tuple(fields["lst"])
            case "Tensor":
                raise Error(
                    f"{path} holds a PyTorch tensor, which is a pickle and could run code; "
                    "have the data loader yield NumPy arrays, and save it again"
                )
        raise ValueError(f"{fields.get(_CLASS, old)!r} is an unknown class")

    try:
        document = json.loads(path.read_bytes(), object_hook=decode)
        if isinstance(document, tuple) != (role == "outputs"):
            raise ValueError("it holds something else")
        results = dict(document) if role == "outputs" else {"": [document] if isinstance(document, dict) else document}
        if not all(isinstance(x, np.ndarray) for runs in results.values() for run in runs for x in run.values()):
            raise ValueError("a value is not an array")
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError) as error:
        raise Error(f"{path} is not a file of {role} ({error}); write it with --save-{role}") from error
    return results


def _decode_bytes(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        return text.encode("latin-1")  # as the oldest files have it


def _encode_iteration(runner: str, arrays: Arrays) -> object:
    outputs = {name: {"values": x, _CLASS: "LazyArray"} for name, x in arrays.items()}
    return {"outputs": outputs, "runtime": 0.0, "runner_name": runner, _CLASS: "IterationResult"}


def _write_json(path: Path, document: object) -> None:
    def encode(array: NDArray[Any]) -> object:
        data = io.BytesIO()
        np.save(data, array, allow_pickle=False)
        return {"array": base64.b64encode(data.getvalue()).decode(), _CLASS: "ndarray"}

    path.write_text(json.dumps(document, default=encode, indent=1))


def _write_folder(path: Path, documents: Sequence[object]) -> None:
    path.mkdir(exist_ok=True)
    if any(path.iterdir()):
        raise Error(f"the folder {path} is not empty; name a new one, or a .json file")
    for number, document in enumerate(documents):
        _write_json(path / f"{number:010}.json", document)
