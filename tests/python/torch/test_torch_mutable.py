"""Torch-TensorRT's module that follows its weights, and its way to a bare engine."""

import pytest
import torch
from torch import nn

import isobit
import isobit.torch as torch_tensorrt
from bits import assert_same_bits


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 4), nn.ReLU()).eval()


def fresh(module, x):
    return torch_tensorrt.compile(module, inputs=[x])(x).numpy()


def test_a_mutable_module_follows_weights_shapes_and_layers():
    module, x = network(0), torch.rand(2, 8)
    mutable = torch_tensorrt.MutableTorchTensorRTModule(module)
    assert_same_bits(mutable(x).numpy(), fresh(module, x))
    (first,) = mutable._compiled.values()
    mutable(-x)
    assert [*mutable._compiled.values()] == [first], "nothing is compiled again"
    mutable.load_state_dict(network(1).state_dict())
    assert_same_bits(mutable(x).numpy(), fresh(network(1), x))
    module[0].bias.data += 1
    mutable.refit_gm()
    assert_same_bits(mutable(x).numpy(), fresh(module, x))
    module[1] = nn.Tanh().eval()
    assert_same_bits(mutable(x[:1]).numpy(), fresh(module, x[:1]))


def test_a_module_becomes_the_file_of_an_engine():
    module, x = network(0), torch.rand(2, 8)
    engine = isobit.load(torch_tensorrt.ts.convert_method_to_trt_engine(torch.jit.trace(module, x), "forward", [x]))
    (y,) = engine.run({engine.inputs[0].name: x.numpy()}).values()
    assert_same_bits(y, fresh(module, x))
    with pytest.raises(isobit.Error, match="only forward"):
        torch_tensorrt.convert_method_to_trt_engine(module, "encode", [x])
