"""CUDA streams as integer handles."""

import ctypes
import sys
from typing import Any

from isobit._core import Error

DEFAULT = 0
DLPACK_DEFAULT = 1  # DLPack forbids 0, and uses the driver's other handle for the default stream
DLPACK_UNORDERED = -1


def handle_of(stream: Any) -> int:
    """Takes a handle, or a stream of PyTorch, CuPy or anything with `__cuda_stream__`."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise Error(f"stream={stream!r} is not a CUDA stream; pass a stream object or its integer handle")
    return handle


def current_in_torch(device: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def order(first: int, then: int, device: int) -> None:
    """Makes the stream `then` wait for the work that is queued on `first`. The host does not wait."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise Error(
                f"{name} failed with CUDA error {status}; keep a run's stream alive until its outputs are taken"
            )

    gpu, context, event = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    without_timing = 2
    # As an engine chooses: the current context if it is on that GPU, and otherwise the primary one.
    is_current = driver.cuCtxGetDevice(ctypes.byref(gpu)) == 0 and gpu.value == device
    if not is_current:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxPushCurrent_v2", context)
    try:
        call("cuEventCreate", ctypes.byref(event), without_timing)
        call("cuEventRecord", event, ctypes.c_void_p(first))
        call("cuStreamWaitEvent", ctypes.c_void_p(then), event, 0)
    finally:
        driver.cuEventDestroy_v2(event)
        if not is_current:
            driver.cuCtxPopCurrent_v2(ctypes.byref(context))
            driver.cuDevicePrimaryCtxRelease_v2(device)
