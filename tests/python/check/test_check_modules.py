"""A PyTorch module against its own export."""

import numpy as np
import pytest
import torch
from torch import nn

import isobit
from benchmarks import seeded

X = torch.from_numpy(seeded.normal("x", (2, 3, 12, 12)))


class Drifting(nn.Module):
    """Its export does not do what it does."""

    def forward(self, x):
        return x.tanh() if torch.onnx.is_in_onnx_export() else x.tanh() * 1.01


class Network(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.relu = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        self.activation, self.head = activation, nn.Linear(16, 5)

    def forward(self, x, unused=None):
        features = self.relu(self.activation(self.relu(self.norm(self.conv(x)))) - 0.1).mean((2, 3))
        return {"scores": self.head(features), "features": features}


@pytest.mark.parametrize("precision", ["model", "fp16", "bf16"])
def test_an_honest_module(precision, target, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = Network(nn.GELU()).eval().to(target)
    report = isobit.check(module, (X, X), precision=precision, against="isobit", target=target, tune="none")
    assert report.verdict == "rounding", report
    pytorch, _ = report.to_dict()["results"]
    assert [output["name"] for output in pytorch["outputs"]] == ["output0", "output1"]
    shown = {tensor["name"] for tensor in pytorch["tensors"] if tensor["judgement"]}
    assert {"self.conv", "self.norm", "self.relu", "self.relu#2", "self.activation"} <= shown
    assert next(module.parameters()).dtype == torch.float32


def test_the_submodule_whose_export_differs_is_named():
    result = isobit.check(Network(Drifting()).eval(), {"x": X}).to_dict()["results"][0]
    assert (result["verdict"], result["tensors"][result["culprit"]]["name"]) == ("wrong", "self.activation")


def test_a_module_against_an_export_of_the_users(tmp_path):
    module = Network(nn.GELU()).eval()
    with pytest.warns(DeprecationWarning):  # noqa: PT030
        torch.onnx.export(module, (X,), tmp_path / "own.onnx", dynamo=False, input_names=["image"])
    assert isobit.check(tmp_path / "own.onnx", {"image": X}, module).verdict == "rounding"
    module.head.bias.data += 1e-4
    assert isobit.check(tmp_path / "own.onnx", {"image": np.asarray(X)}, module).verdict == "wrong"


def test_training_mode_is_refused():
    with pytest.raises(isobit.Error, match=r"norm is in training mode; call module.eval\(\)"):
        isobit.check(Network(nn.GELU()), X)
