"""Writes small MXNet checkpoints without MXNet, and compares isobit with the outputs that MXNet recorded."""

import json
import struct

import numpy as np

import isobit

OPERATOR_CASES = [
    *("unary", "binary", "activations", "convolutions", "deconvolutions", "pooling"),
    *("normalisations", "softmaxes", "products", "reductions", "layout"),
]


def node(op, name, *inputs, **attributes):
    attributes = {key: str(value) for key, value in attributes.items()}
    return {"op": op, "name": name, "attrs": attributes, "inputs": [[source, 0, 0] for source in inputs]}


def variable(name, **attributes):
    return node("null", name, **attributes)


def params(**weights):
    parts = [struct.pack("<3Q", 0x112, 0, len(weights))]
    for array in weights.values():
        flag = ["float32", "float64", "float16"].index(array.dtype.name)
        parts += [
            struct.pack(f"<3I{array.ndim}q3I", 0xF993FAC9, 0, array.ndim, *array.shape, 1, 0, flag),
            array.tobytes(),
        ]
    parts.append(struct.pack("<Q", len(weights)))
    parts += [struct.pack("<Q", len(key := f"arg:{name}".encode())) + key for name in weights]
    return b"".join(parts)


def checkpoint(folder, nodes, **weights):
    """Its output is the last node."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net-0000.params").write_bytes(params(**weights))
    (folder / "net-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[len(nodes) - 1, 0, 0]]}))
    return folder / "net-symbol.json"


def recording(prefix):
    """The inputs and MXNet's outputs."""
    outputs = dict(np.load(f"{prefix}.npz"))
    return {"data": outputs.pop("data")}, outputs


def assert_matches_mxnet(prefix, target):
    inputs, expected = recording(prefix)
    engine = isobit.build(f"{prefix}-symbol.json", target=target, shapes={"data": inputs["data"].shape}, tune="none")
    actual = engine.run(inputs)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        np.testing.assert_allclose(actual[name], values, rtol=1e-5, atol=2e-6, err_msg=name)
