"""Memory, streams and contexts from another library than isobit, as PyCUDA or PyTorch would give them to a script."""

import contextlib
import ctypes
import functools

import numpy as np


@functools.cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == 0
    return driver


def call(name, *arguments):
    """Integers pass as 64 bits."""
    status = getattr(_driver(), name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments))
    assert status == 0, f"{name} gave CUDA error {status}"


def create(name, *arguments):
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


@contextlib.contextmanager
def own_context():
    context = create("cuCtxCreate_v2", 0, 0)
    try:
        yield context
    finally:
        call("cuCtxDestroy_v2", context)


class Host:
    """Without a GPU, addresses are the host's."""

    stream = 0

    def __init__(self):
        self._arrays = {}

    def allocate(self, size):
        array = np.full(size + 1, 0xFF, np.uint8)
        self._arrays[array.ctypes.data] = array
        return array.ctypes.data

    def upload(self, address, array):
        ctypes.memmove(address, array.tobytes(), array.nbytes)

    def download(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array


class Driver:
    """In the current context. Copies follow a stream that does not wait for the default one."""

    def __init__(self):
        self.stream = create("cuStreamCreate", 1)

    def allocate(self, size):
        return create("cuMemAlloc_v2", size + 1)

    def upload(self, address, array):
        call("cuMemcpyHtoDAsync_v2", address, array.tobytes(), array.nbytes, self.stream)
        call("cuStreamSynchronize", self.stream)

    def download(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self.stream)
        call("cuStreamSynchronize", self.stream)
        return array


class Torch(Driver):
    """In the primary context."""

    def __init__(self):
        import torch

        self._torch, self._stream, self._tensors = torch, torch.cuda.Stream(), []
        self.stream = self._stream.cuda_stream
        self.allocate(0)  # makes the context current

    def allocate(self, size):
        self._tensors.append(self._torch.full((size + 1,), 0xFF, dtype=self._torch.uint8, device="cuda"))
        self._torch.cuda.synchronize()
        return self._tensors[-1].data_ptr()
