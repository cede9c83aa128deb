"""How a tensor's axes lie in memory."""

from collections.abc import Sequence

import torch

REPEATED, DENSE, SPACED = range(3)
Layout = tuple[tuple[int, int], ...]
"""The axes from the fastest to the slowest, without those of size 1. Each has a stride of 0, follows the one before it
without a gap, or does neither. This is all that decides whether a reshape is a view."""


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


def layout_of(tensor: torch.Tensor) -> Layout:
    sizes, strides = ([_hint(size) or 0 for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    layout, reach = [], 1
    for axis in sorted(range(len(sizes)), key=strides.__getitem__):
        if sizes[axis] != 1:
            layout.append((axis, REPEATED if strides[axis] == 0 else DENSE if strides[axis] == reach else SPACED))
            reach = strides[axis] * sizes[axis] or reach
    return tuple(layout)


def is_dense(tensor: torch.Tensor) -> bool:
    return all(spacing == DENSE for _, spacing in layout_of(tensor))


def strides_for(shape: Sequence[int], layout: Layout) -> list[int]:
    strides, reach = {}, 1
    for axis, spacing in layout:
        strides[axis] = {REPEATED: 0, DENSE: reach, SPACED: 2 * reach}[spacing]
        reach = strides[axis] * shape[axis] or reach
    for axis in reversed(range(len(shape))):
        strides.setdefault(axis, strides[axis + 1] * shape[axis + 1] if axis + 1 < len(shape) else 1)
    return [strides[axis] for axis in range(len(shape))]
