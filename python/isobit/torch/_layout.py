"""The order in which a traced tensor's axes lie in memory."""

import torch


def _hint(size: int | torch.SymInt) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def storage_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the slowest to the fastest. Those of size 1 keep their places."""
    order = list(range(tensor.dim()))
    strides = [_hint(stride) or 0 for stride in tensor.stride()]
    moving = [axis for axis in order if _hint(tensor.shape[axis]) != 1]
    if all(strides[axis] for axis in moving):
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
            order[place] = axis
    return order


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
