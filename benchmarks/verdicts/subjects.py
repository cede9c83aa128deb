"""The modules that are checked. The thresholds were set on TUNING, and the table is scored on SCORED."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import seeded, zoo

Size = Callable[[int, int], int]
"""A random size between two bounds."""


class _Formula(nn.Module):
    def __init__(self, formula: Callable[..., Tensor]) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.formula(*inputs)


def _square_image(size: Size, channels: int) -> list[tuple[int, ...]]:
    side = size(6, 28)
    return [(size(1, 3), channels, side, side)]


def _conv(size: Size, taps: int, stride: int = 1, depthwise: bool = False) -> tuple[nn.Module, list[tuple[int, ...]]]:
    channels = 8 * size(1, 24)
    outputs, groups = (channels, channels) if depthwise else (8 * size(1, 12), 1)
    return nn.Conv2d(channels, outputs, taps, stride, taps // 2, groups=groups), _square_image(size, channels)


def _on_image(make: Callable[[int], nn.Module]) -> Callable[[Size], tuple[nn.Module, list[tuple[int, ...]]]]:
    return lambda size: (make(channels := 4 * size(1, 12)), _square_image(size, channels))


def _on_rows(make: Callable[[int], nn.Module], longest: int = 1500, count: int = 1) -> Any:
    return lambda size: (make(length := size(4, longest)), [(size(1, 4), size(1, 24), length)] * count)


def _formula(formula: Callable[..., Tensor], count: int = 1, longest: int = 1500) -> Any:
    return _on_rows(lambda _: _Formula(formula), longest, count)


OPERATORS: dict[str, Callable[[Size], tuple[nn.Module, list[tuple[int, ...]]]]] = {
    "conv1x1": lambda size: _conv(size, 1),
    "conv3x3": lambda size: _conv(size, 3),
    "conv5x5_strided": lambda size: _conv(size, 5, 2),
    "conv_depthwise": lambda size: _conv(size, 3, depthwise=True),
    "conv_transposed": _on_image(lambda c: nn.ConvTranspose2d(c, 24, 4, 2, 1)),
    "linear": _on_rows(lambda n: nn.Linear(n, 96), 4096),
    "linear_positive": _on_rows(lambda n: nn.Sequential(nn.ReLU(), nn.Linear(n, 8)), 16384),
    "matmul": _formula(lambda a, b: a @ b.transpose(-1, -2), 2),
    "attention": _formula(lambda q, k, v: functional.scaled_dot_product_attention(q[None], k[None], v[None]), 3, 128),
    "batch_norm": _on_image(nn.BatchNorm2d),
    "group_norm": _on_image(lambda c: nn.GroupNorm(4, c)),
    "instance_norm": _on_image(lambda c: nn.InstanceNorm2d(c, affine=True)),
    "layer_norm": _on_rows(nn.LayerNorm),
    "softmax": _formula(lambda x: (4 * x).softmax(-1)),
    "log_softmax": _formula(lambda x: x.log_softmax(-1)),
    "gelu": _on_rows(lambda _: nn.GELU()),
    "silu": _on_rows(lambda _: nn.SiLU()),
    "sigmoid": _formula(lambda x: (3 * x).sigmoid()),
    "tanh": _on_rows(lambda _: nn.Tanh()),
    "relu6": _formula(lambda x: functional.relu6(3.3 * x)),
    "hardswish": _on_rows(lambda _: nn.Hardswish()),
    "exp_log": _formula(lambda x: (x.exp() + 1).log()),
    "arithmetic": _formula(lambda a, b: a * b / (b * b + 1).sqrt() - a, 2),
    "mean": _formula(lambda x: x.abs().mean(-1), longest=20000),
    "average_pool": _on_image(lambda _: nn.AvgPool2d(3, 2, 1)),
    "max_pool": _on_image(lambda _: nn.MaxPool2d(3, 2, 1)),
    "resize": _on_image(lambda _: nn.Upsample(scale_factor=2, mode="bilinear")),
    "argmax": _on_rows(lambda n: nn.Sequential(nn.Linear(n, 500), _Formula(lambda x: x.argmax(-1))), 256),
    "top_k": _on_rows(lambda n: nn.Sequential(nn.Linear(n, 300), _Formula(lambda x: x.topk(20)[1])), 256),
    "floor": _on_rows(lambda n: nn.Sequential(nn.Linear(n, 64), _Formula(lambda x: (10 * x).floor())), 256),
}

# The shapes of the zoo's inputs, made smaller. Its three largest models would take longer than all the rest.
_SHAPES: dict[str, tuple[int, ...]] = {
    "lenet5": (4, 1, 28, 28),
    "resnet18": (1, 3, 64, 64),
    "bert_small": (2, 48),
    "resnet18_v2": (1, 3, 64, 64),
    "resnet50": (1, 3, 64, 64),
    "efficientnet_b2": (1, 3, 64, 64),
    "yolov5s": (1, 3, 64, 64),
    "yolov5m": (1, 3, 64, 64),
    "transformer": (1, 16, 512),
    "swin3d_t": (1, 3, 4, 32, 32),
    "tsm": (1, 8, 3, 32, 32),
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    seed: int

    @property
    def is_operator(self) -> bool:
        return self.name in OPERATORS

    def make(self) -> tuple[nn.Module, dict[str, Any]]:
        if not self.is_operator:
            return zoo.module(self.name), self._zoo_inputs()
        random = np.random.default_rng([self.seed, *self.name.encode()])
        torch.manual_seed(self.seed)
        module, shapes = OPERATORS[self.name](lambda low, high: round(low * (high / low) ** random.random()))
        for name, tensor in module.state_dict().items():
            if "Norm" in type(module).__name__ and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if name in ("weight", "running_var") else tensor.normal_(0, 0.3)
        scale, offset = 2 ** random.uniform(-3, 1), random.choice([0, 0, 1])
        inputs = {
            f"x{i}": (scale * random.normal(offset, 1, shape)).astype(np.float32) for i, shape in enumerate(shapes)
        }
        return module.eval().requires_grad_(False), inputs

    def _zoo_inputs(self) -> dict[str, Any]:
        shape, key = _SHAPES[self.name], f"verdicts/{self.seed}"
        if not self.name.startswith("bert"):
            return {name: seeded.normal(f"{key}/{name}", shape) for name in zoo.inputs(self.name)}
        mask = np.broadcast_to(np.arange(shape[1]) < shape[1] - 3, shape).astype(np.int64)
        return {"ids": seeded.integers(key, shape, 1, 1000), "mask": mask}


def _cases(models: list[str], seeds: range) -> Iterator[Case]:
    for seed in seeds:
        yield from (Case(name, seed) for name in OPERATORS)
        if seed == seeds[0]:
            yield from (Case(name, seed) for name in models)


TUNING = list(_cases(list(_SHAPES)[:3], range(100, 104)))
SCORED = list(_cases(list(_SHAPES)[3:], range(3)))
