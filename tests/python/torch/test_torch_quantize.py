"""`quantize` and `calibrate` in isobit.torch."""

import pytest
import torch
from torch import nn

import isobit
import isobit.torch


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(256, 10)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("cuts", [[], ["aten.tanh"]], ids=["whole", "two engines"])
def test_each_engine_is_calibrated_on_its_own_inputs(cuts, target):
    module, x = network().to(target), torch.randn(4, 3, 8, 8, device=target)
    samples = [x.cpu(), (x * 1.5,), {"input": x}]
    settings = {"quantize": "int8", "torch_executed_ops": cuts, "min_block_size": 1, "tune": "none"}
    compiled = isobit.torch.compile(module, inputs=[x], calibrate=iter(samples), **settings)
    assert len(compiled.engines) == 1 + len(cuts)
    assert 1e-3 < error(compiled(x), module(x)) < 0.03
    assert torch.equal(isobit.torch.refit_module_weights(compiled, module, calibrate=samples)(x), compiled(x))


def test_samples_that_do_not_fit_are_named():
    x = torch.randn(4, 3, 8, 8)
    with pytest.raises(isobit.Error, match="calibrate, sample 1: "):
        isobit.torch.compile(network(), inputs=[x], quantize="int8", calibrate=[x, x[:, :2]])
    with pytest.raises(isobit.Error, match="cannot take calibrate"):
        isobit.torch.compile(network(), ir="torch_compile", quantize="int8", calibrate=x)
