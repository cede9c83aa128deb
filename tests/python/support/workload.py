"""Whole models for the tests: small ones by default, and the zoo's core under the marker `full`."""

import onnx
import pytest

import graphs
from benchmarks import seeded

SMALL = ("convnet", "encoder", "lenet5", "bert_small")
LARGE = ("resnet18", "resnet50", "vit_b16", "bert_base")
EVERY = (*SMALL, *(pytest.param(name, marks=pytest.mark.full) for name in LARGE))


def model(name):
    """A ModelProto with a dynamic batch size and an output "y"."""
    if name in ("convnet", "encoder"):
        return getattr(graphs, name)()
    from benchmarks import export  # imports PyTorch, which most tests do without

    return onnx.load(export.onnx_file(name))


def inputs(name, batch):
    if name == "convnet":
        return {"x": seeded.normal("image", (batch, 3, 33, 31))}
    if name == "encoder":
        return graphs.encoder_inputs([37 - 5 * (sample % 7) for sample in range(batch)])
    from benchmarks import zoo

    return zoo.inputs(name, batch)


def shapes_of(arrays):
    return {name: x.shape for name, x in arrays.items()}
