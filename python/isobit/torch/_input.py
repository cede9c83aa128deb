"""How a user describes the inputs of a module."""

from collections.abc import Sequence
from typing import Any

import torch

from isobit._core import Error
from isobit._options import integer

_Shape = Sequence[int]


class Input:
    """One shape, or a range of shapes whose kernels are tuned for `opt_shape`.

    Args:
        format: The memory format that is read without a copy. Any other is accepted too.
        name: For messages.
        tensor_domain: The half-open range of the values of `example_tensor`.
    """

    def __init__(
        self,
        shape: _Shape | None = None,
        *,
        min_shape: _Shape | None = None,
        opt_shape: _Shape | None = None,
        max_shape: _Shape | None = None,
        dtype: torch.dtype = torch.float32,
        format: torch.memory_format = torch.contiguous_format,
        name: str = "",
        tensor_domain: tuple[float, float] | None = None,
    ) -> None:
        ranged = [given for given in (min_shape, opt_shape, max_shape) if given is not None]
        if len(ranged) != (3 if shape is None else 0):
            raise Error("an Input takes one shape, or all of min_shape, opt_shape and max_shape; pass one of the two")
        self.min_shape, self.opt_shape, self.max_shape = map(_sizes, ranged if shape is None else [shape] * 3)
        least, usual, most = self.min_shape, self.opt_shape, self.max_shape
        if not len(least) == len(usual) == len(most) or not all(
            a <= b <= c for a, b, c in zip(least, usual, most, strict=True)
        ):
            raise Error(f"an Input has the shapes {least}, {usual} and {most}; each size must be min <= opt <= max")
        if not isinstance(dtype, torch.dtype) or not isinstance(format, torch.memory_format):
            raise Error(f"an Input has dtype={dtype!r} and format={format!r}; use PyTorch's, such as torch.float32")
        self.dtype, self.format, self.name, self.tensor_domain = dtype, format, name, tensor_domain or (0, 2)
        self._strides: Sequence[int] | None = None
        """Those of an example, at `opt_shape`."""

    @property
    def shape(self) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
        if self.min_shape == self.max_shape:
            return self.opt_shape
        return {"min_shape": self.min_shape, "opt_shape": self.opt_shape, "max_shape": self.max_shape}

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Input":
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        dense = (format for format in formats if tensor.is_contiguous(memory_format=format))
        spec = cls(tensor.shape, dtype=tensor.dtype, format=next(dense, torch.contiguous_format))
        spec._strides = tensor.stride()
        return spec

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> torch.Tensor:
        """Random values on the host, in "min_shape", "opt_shape" or "max_shape"."""
        return example(self, getattr(self, optimization_profile_field), torch.device("cpu"))

    def __repr__(self) -> str:
        return f"Input({self.shape}, dtype={self.dtype})"


def _sizes(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise Error(f"an Input has the shape {shape!r}; use a tuple of sizes")
    return tuple(integer("a size of an Input", size, bits=63) for size in shape)


def example(spec: Input, shape: _Shape, device: torch.device, seed: int = 0) -> torch.Tensor:
    """It leaves PyTorch's own random state alone."""
    low, high = spec.tensor_domain
    values = torch.rand(tuple(shape), generator=torch.Generator().manual_seed(seed), device="cpu") * (high - low) + low
    whole = not (spec.dtype.is_floating_point or spec.dtype.is_complex)
    return (values.floor() if whole else values).to(device, spec.dtype).contiguous(memory_format=spec.format)


def Device(name: str | None = None, *, gpu_id: int = 0) -> torch.device:  # noqa: N802
    """Torch-TensorRT's spelling of a device: `Device("cuda:0")` or `Device(gpu_id=0)`."""
    return torch.device("cuda", gpu_id) if name is None else torch.device(name.replace("gpu", "cuda"))
