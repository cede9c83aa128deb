"""The models that isobit is measured on, with weights and inputs that have the same bits on every machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks import networks, seeded

Inputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Model:
    network: Callable[[], nn.Module]
    inputs: Callable[[str, int], Inputs]
    """From a random stream's key and a batch size."""
    large_batch: int


def normal_inputs(**shapes: tuple[int, ...]) -> Callable[[str, int], Inputs]:
    return lambda key, batch: {name: seeded.normal(f"{key}/{name}", (batch, *s)) for name, s in shapes.items()}


def _tokens(length: int, lowest: int, highest: int) -> Callable[[str, int], Inputs]:
    def make(key: str, batch: int) -> Inputs:
        lengths = seeded.integers(f"{key}/lengths", (batch, 1), length * 3 // 4, length + 1)
        ids = seeded.integers(f"{key}/ids", (batch, length), lowest, highest)
        return {"ids": ids, "mask": (np.arange(length) < lengths).astype(np.int64)}

    return make


def _small_bert() -> nn.Module:
    return networks.Bert(
        vocab_size=1000, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512
    )


_IMAGE = normal_inputs(x=(3, 224, 224))
_SCENE = normal_inputs(x=(3, 640, 640))

MODELS = {
    "lenet5": Model(networks.lenet5, normal_inputs(x=(1, 28, 28)), 128),
    "resnet18": Model(lambda: networks.from_torchvision("resnet18"), _IMAGE, 32),
    "resnet18_v2": Model(lambda: networks.from_timm("resnetv2_18"), _IMAGE, 32),
    "resnet50": Model(lambda: networks.from_torchvision("resnet50"), _IMAGE, 32),
    "efficientnet_b2": Model(lambda: networks.from_torchvision("efficientnet_b2"), normal_inputs(x=(3, 288, 288)), 32),
    "vit_b16": Model(lambda: networks.from_timm("vit_base_patch16_224"), _IMAGE, 32),
    "yolov5s": Model(lambda: networks.YoloV5(32, 1), _SCENE, 16),
    "yolov5m": Model(lambda: networks.YoloV5(48, 2), _SCENE, 16),
    "yolov5x": Model(lambda: networks.YoloV5(80, 4), _SCENE, 16),
    "tsm": Model(networks.Tsm, normal_inputs(x=(8, 3, 224, 224)), 16),
    "swin3d_t": Model(lambda: networks.from_torchvision("swin3d_t"), normal_inputs(x=(3, 16, 224, 224)), 4),
    "bert_base": Model(networks.Bert, _tokens(128, 1000, 30000), 32),
    "transformer": Model(networks.Transformer, normal_inputs(source=(128, 512), target=(128, 512)), 32),
    # For quick tests; not a benchmark.
    "bert_small": Model(_small_bert, _tokens(48, 1, 1000), 32),
}
BENCHMARKED = tuple(name for name in MODELS if name != "bert_small")
CORE = ("lenet5", "resnet18", "resnet50", "vit_b16", "bert_base")


def inputs(name: str, batch: int = 1) -> Inputs:
    """In the order of the module's arguments. A larger batch starts with the samples of a smaller one."""
    return MODELS[name].inputs("input", batch)


def module(name: str) -> nn.Module:
    return with_seeded_weights(MODELS[name])


def with_seeded_weights(model: Model) -> nn.Module:
    """The float32 module, in evaluation mode."""
    network = model.network().eval().requires_grad_(False)
    for prefix, layer in network.named_modules():
        for role, parameter in layer.named_parameters(recurse=False):
            parameter.copy_(torch.from_numpy(_weights(f"{prefix}.{role}", layer, tuple(parameter.shape))))
    _fit_batch_norms(network, model.inputs("statistics", 2))
    return network


def _weights(key: str, layer: nn.Module, shape: tuple[int, ...]) -> NDArray[np.float32]:
    is_weight = key.endswith("weight")
    if isinstance(layer, nn.BatchNorm2d):
        return seeded.uniform(key, shape, 0.3, 0.7) if is_weight else seeded.normal(key, shape, 0.2)
    if isinstance(layer, nn.LayerNorm) and is_weight:
        return seeded.uniform(key, shape, 0.8, 1.2)
    if is_weight and not isinstance(layer, nn.Embedding):
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        return seeded.uniform(key, shape, -bound, bound)
    return seeded.normal(key, shape, 0.02)


def _fit_batch_norms(network: nn.Module, sample: Inputs) -> None:
    """Default statistics let activations vanish or overflow, which would hide errors."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    if not norms:
        return
    hooks = [norm.register_forward_pre_hook(_take_statistics) for norm in norms]
    network.double()(*(torch.from_numpy(x).double() for x in sample.values()))
    network.float()
    for hook in hooks:
        hook.remove()


def _take_statistics(norm: Any, arguments: tuple[Tensor, ...]) -> None:
    """Keeps 6 of float64's 53 bits, so that the last ones, which differ between machines, do not matter."""
    variance, mean = (x.numpy() for x in torch.var_mean(arguments[0], (0, 2, 3)))
    fraction, exponent = np.frexp(variance + 2.0**-20)
    variance = np.ldexp(np.rint(fraction * 64), exponent - 6)
    step = np.ldexp(1.0, np.frexp(variance)[1] // 2 - 6)
    norm.running_var.copy_(torch.from_numpy(variance))
    norm.running_mean.copy_(torch.from_numpy(np.rint(mean / step) * step + 0.0))
