"""What the rows of the workloads are made of."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Row = tuple[nn.Module, tuple[Tensor, ...]]


class Call(nn.Module):
    """A library's model with positional tensors in and one tensor out."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)


def timm_row(name: str, batch: int, size: int, **config: Any) -> Row:
    import timm

    return timm.create_model(name, pretrained=False, **config), (torch.randn(batch, 3, size, size),)
