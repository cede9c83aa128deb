"""The Open Inference Protocol's requests and responses, with Triton's binary tensors and classification."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._core import Error
from isobit._engine import Engine
from isobit._serve import json_arrays
from isobit._serve.batching import Arrays
from isobit._serve.json_arrays import field
from isobit._tensors import numpy_dtype

DATATYPES = {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"} | {
    f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_REFUSED_PARAMETERS = {
    "shared_memory_region": "the server reads no shared memory; send the tensor in the request",
    "sequence_id": "the server keeps nothing between requests; send the state as an input",
}


@dataclasses.dataclass
class Wanted:
    """How the client takes an output."""

    is_binary: bool
    classes: int = 0


@dataclasses.dataclass
class InferenceRequest:
    inputs: Arrays
    outputs: dict[str, Wanted]
    id: str | None
    seed: int | None


def _parameters(owner: object) -> dict[str, Any]:
    parameters = field(owner, "parameters", dict, {})
    for name, reason in _REFUSED_PARAMETERS.items():
        if parameters.get(name):
            raise Error(f"the parameter {name!r} is not supported: {reason}")
    return parameters


def read_request(body: bytes, header_bytes: int, engine: Engine) -> InferenceRequest:
    """The body is `header_bytes` of JSON, and then the elements of the inputs that are binary, in their order."""
    header, binary = json_arrays.read_object(body[:header_bytes]), memoryview(body)[header_bytes:]
    types = {tensor.name: tensor.dtype for tensor in engine.inputs}
    inputs: Arrays = {}
    for entry in field(header, "inputs", list):
        name = field(entry, "name", str)
        if name not in types or name in inputs:
            raise Error(f"the input {name!r} is unknown or repeated; send each of {list(types)} once")
        inputs[name], binary = _read_input(entry, name, types[name], binary)
    if missing := [name for name in types if name not in inputs]:
        raise Error(f"the request lacks the inputs {missing}; send each of {list(types)}")
    if binary:
        raise Error(f"{len(binary)} bytes follow the last input; send each input's size as binary_data_size")

    parameters = _parameters(header)
    is_binary = field(parameters, "binary_data_output", bool, False)
    known = [tensor.name for tensor in engine.outputs]
    outputs = {}
    for entry in field(header, "outputs", list, []) or [{"name": name} for name in known]:
        if (name := field(entry, "name", str)) not in known:
            raise Error(f"the model has no output {name!r}; ask for some of {known}")
        own = _parameters(entry)
        outputs[name] = Wanted(field(own, "binary_data", bool, is_binary), field(own, "classification", int, 0))
    seed = None if parameters.get("seed") is None else field(parameters, "seed", int)
    return InferenceRequest(inputs, outputs, field(header, "id", str, "") or None, seed)


def _read_input(entry: dict[str, Any], name: str, own_type: str, binary: memoryview) -> tuple[NDArray[Any], memoryview]:
    """The input, and the binary data that follows it."""
    if (datatype := field(entry, "datatype", str)) != DATATYPES[own_type]:
        raise Error(f"input {name!r} has the datatype {datatype!r}; send {DATATYPES[own_type]}")
    shape, dtype, parameters = field(entry, "shape", list), numpy_dtype(own_type), _parameters(entry)
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise Error(f"the shape of input {name!r} cannot be read; send a list of sizes")
    count = math.prod(shape)
    if "binary_data_size" in parameters:
        size = field(parameters, "binary_data_size", int)
        if size != count * dtype.itemsize or size > len(binary):
            raise Error(
                f"input {name!r} has binary_data_size {size}, and {len(binary)} bytes are left; "
                f"send {count * dtype.itemsize} for {datatype} {shape}"
            )
        # Any byte but 0 is true, and an engine expects 1.
        flat = (
            np.frombuffer(binary[:size], np.uint8) != 0 if own_type == "bool" else np.frombuffer(binary[:size], dtype)
        )
        binary = binary[size:]
    else:
        flat = json_arrays.to_array(name, field(entry, "data", list), dtype)
        if flat.size != count:
            raise Error(f"input {name!r} has {flat.size} elements; send {count} for the shape {shape}")
    try:
        return flat.reshape(shape), binary
    except ValueError:
        raise Error(f"the shape of input {name!r} is too large; send smaller sizes") from None


def write_response(identity: Mapping[str, Any], request: InferenceRequest, outputs: Arrays) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    entries, blobs = [], []
    for name, wanted in request.outputs.items():
        array = _classes(name, outputs[name], wanted.classes) if wanted.classes else outputs[name]
        datatype = "BYTES" if wanted.classes else DATATYPES[array.dtype.name]
        entry = f'{{"name":{json.dumps(name)},"datatype":"{datatype}","shape":{list(array.shape)},'
        if wanted.is_binary:
            blobs.append(_binary_texts(array) if wanted.classes else array.tobytes())
            entries.append(f'{entry}"parameters":{{"binary_data_size":{len(blobs[-1])}}}}}')
        else:
            entries.append(f'{entry}"data":{json_arrays.flat_list(array)}}}')
    head = json.dumps(identity if request.id is None else {**identity, "id": request.id})
    header = f'{head[:-1]},"outputs":[{",".join(entries)}]}}'.encode()
    return b"".join([header, *blobs]), len(header) if blobs else None


def _classes(name: str, scores: NDArray[Any], count: int) -> NDArray[Any]:
    """Texts "SCORE:INDEX" for the highest scores of each sample."""
    if count < 0 or scores.ndim == 0:
        raise Error(f"output {name!r} has no {count} classes; ask for a positive number, of an output with an axis")
    samples = scores.shape[:1] if scores.ndim > 1 else ()
    rows = scores.astype(np.float64).reshape(math.prod(samples), math.prod(scores.shape[len(samples) :]))
    best = np.argsort(-rows, axis=1, kind="stable")[:, :count]
    texts = [f"{row[index]:f}:{index}" for row, indices in zip(rows, best, strict=True) for index in indices]
    return np.array(texts, object).reshape(*samples, best.shape[1])


def _binary_texts(texts: NDArray[Any]) -> bytes:
    return b"".join(len(text).to_bytes(4, "little") + text.encode() for text in texts.flat)
