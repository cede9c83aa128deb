"""Writes a fuzzer's first inputs: `python tests/fuzz/seeds.py onnx|mxnet|engine FOLDER`."""

import contextlib
import io
import json
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import isobit

LARGEST = 4096


def onnx_models():
    """ONNX's node tests. Their small integer inputs become constants, as most operators need them to be."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        if case.model is None:
            model = onnx.load(Path(case.model_dir) / "model.onnx")
            files = sorted(Path(case.model_dir).glob("test_data_set_0/input_*.pb"))
            values = [path.read_bytes() for path in files]
        else:
            model, values = case.model, case.data_sets[0][0]
        for port, value in zip(model.graph.input[1:], values[1:], strict=False):
            if port.type.HasField("tensor_type"):
                tensor = as_tensor(value)
                tensor.name = port.name
                if tensor.ByteSize() < 100:
                    model.graph.initializer.append(tensor)
        if model.ByteSize() <= LARGEST:
            yield model.SerializeToString()


def as_tensor(value):
    if isinstance(value, bytes):
        return onnx.TensorProto.FromString(value)
    return value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(value)


def mxnet_checkpoints():
    """Each output of the recorded checkpoints, as a symbol of its own."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "data" / "mxnet_operators.zip") as archive:
        for case in (name.removesuffix(".npz") for name in archive.namelist() if name.endswith(".npz")):
            symbol = json.loads(archive.read(f"{case}-symbol.json"))
            shape = np.load(io.BytesIO(archive.read(f"{case}.npz")))["data"].shape
            symbol["nodes"][0]["attrs"] = {"__shape__": str(shape)}
            for head in symbol["heads"]:
                text = json.dumps(upstream(symbol["nodes"], head), separators=(",", ":"))
                yield text.encode() + b"\0" + archive.read(f"{case}-0000.params")


def upstream(nodes, head):
    kept = {head[0]}
    for index in reversed(range(len(nodes))):
        if index in kept:
            kept.update(entry[0] for entry in nodes[index]["inputs"])
    order = sorted(kept)
    inputs = [[[order.index(source), output] for source, output, _ in nodes[index]["inputs"]] for index in order]
    nodes = [nodes[index] | {"inputs": entries} for index, entries in zip(order, inputs, strict=True)]
    return {"nodes": nodes, "heads": [[len(order) - 1, head[1]]]}


def engines():
    for number, model in enumerate(onnx_models()):
        # Every other one has an open batch size, and every third is in float16.
        model = onnx.ModelProto.FromString(model)
        for port in model.graph.input[: number % 2]:
            for dimension in port.type.tensor_type.shape.dim[:1]:
                dimension.dim_param = "n"
        with contextlib.suppress(isobit.Error):
            precision = "model" if number % 3 else "fp16"
            file = isobit.build(model, target="cpu", precision=precision, cache=False, threads=1).serialize()
            if len(file) <= LARGEST:
                yield file


def main(kind, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, content in enumerate({"onnx": onnx_models, "mxnet": mxnet_checkpoints, "engine": engines}[kind]()):
        Path(folder, f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main(*sys.argv[1:])
