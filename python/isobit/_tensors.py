"""Tensors of NumPy, PyTorch and other DLPack producers, to and from those of the C++ library."""

import contextlib
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from isobit import _core, _streams
from isobit._core import Error

_DLPACK_CUDA = 2
_DLPACK_CUDA_MANAGED = 13


class DeviceTensor:
    """An output in GPU memory. Take it with any `from_dlpack`, which waits for the run on the taker's stream."""

    def __init__(self, tensor: _core.Tensor, device: int, stream: int) -> None:
        self._tensor, self._device, self._stream = tensor, device, stream
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("isobit shares its outputs and does not copy them; copy the tensor after taking it")
        taker = stream or _streams.DLPACK_DEFAULT
        if taker not in (_streams.DLPACK_UNORDERED, self._stream or _streams.DLPACK_DEFAULT):
            _streams.order(self._stream, taker, self._device)
        return self._tensor.capsule(self._device)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}{list(self.shape)}, cuda:{self._device})"


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(torch, "Tensor", ()))


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def view(value: Any, *, writable: bool, device: int, stream: int) -> _core.Tensor:
    """Shares the memory of `value` where it can, and orders `stream` after the work that produces it."""
    if isinstance(value, np.ndarray | np.generic):
        return _view_numpy(np.asarray(value), writable)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"it is of type {type(value).__name__}; pass a NumPy array or a tensor that supports DLPack")
    if is_torch(value):
        if value.is_neg() and (writable or value.is_cuda):
            raise Error("it is a negated view, whose memory holds the opposite values; pass its resolve_neg()")
        value = value.detach().resolve_neg()
    try:
        kind, index = value.__dlpack_device__()
        if kind not in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
            capsule = value.__dlpack__()
        elif index == device:
            # PyTorch shares only the tensors of its current device.
            with sys.modules["torch"].cuda.device(device) if is_torch(value) else contextlib.nullcontext():
                capsule = value.__dlpack__(stream=stream or _streams.DLPACK_DEFAULT)
        else:
            raise Error(f"it is on GPU {index} and the engine on GPU {device}; move it, or build with device={index}")
    except (BufferError, ValueError) as error:
        raise Error(f"its framework cannot share it ({error}); pass a dense tensor") from error
    return _core.Tensor.view(capsule, writable)


def _view_numpy(array: NDArray[Any], writable: bool) -> _core.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return _view_numpy(array.view(np.uint16), writable).as_bfloat16()
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise Error(f"its type {array.dtype} is not supported; convert it to the type that the engine lists")
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        if writable:
            raise Error("it is strided, misaligned or byte-swapped; pass a contiguous array, such as np.empty gives")
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return _core.Tensor.view(array, writable)


def host_copy(value: Any) -> _core.Tensor:
    shared = view(value.cpu() if is_torch(value) else value, writable=False, device=0, stream=_streams.DEFAULT)
    return _view_numpy(to_numpy(shared).copy(), writable=False)


def to_numpy(tensor: _core.Tensor) -> NDArray[Any]:
    return tensor.numpy().view(numpy_dtype(tensor.dtype))


def to_user(tensor: _core.Tensor, *, as_torch: bool, device: int, stream: int) -> Any:
    if as_torch:
        return sys.modules["torch"].from_dlpack(tensor.capsule(device))
    return DeviceTensor(tensor, device, stream) if tensor.on_gpu else to_numpy(tensor)
