"""Models as text, and what ISOBIT_DUMP writes for them."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import isobit


def parse(signature, body, opset=20, **constants):
    """A model in ONNX's own syntax. A constant that is a Python float is float32."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if type(value) is float else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def dump(model, **options):
    """The files of a build, in their order, by their names without the number."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ISOBIT_DUMP=folder):
        isobit.build(model, **{"target": "cpu", "threads": 1, "tune": "none"} | options)
        return {path.name.split("-", 1)[1]: path.read_text() for path in sorted(Path(folder, "0").iterdir())}


def after(name, model, **options):
    """The graph after one pass, or the plan."""
    return dump(model, **options)[f"{name}.txt"]
