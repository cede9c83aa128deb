"""Calls an engine on PyTorch's tensors, with memory from PyTorch's allocator and on its current stream."""

import collections
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from isobit import _core
from isobit._core import Error

_STREAMS_PER_THREAD = 4
_MOST_SHAPES = 1024
# As Inductor allocates: torch.empty's parsing and dispatch would be a third of a call's time.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda


class _Caller:
    """A context, and for the inputs that it has seen, their number and the outputs' shapes, strides and types."""

    def __init__(self, engine: _core.Engine) -> None:
        self.call = _core.AddressCall(engine)
        self.known: dict[tuple[Any, ...], tuple[int, list[Any]]] = {}


class _Callers(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[int, _Caller] = {}


class Runtime:
    """Threads may share it. Runs on two streams may overlap, so each stream of each thread has a context."""

    def __init__(self, engine: _core.Engine, device: torch.device) -> None:
        self.engine, self.device = engine, device
        self._gpu = device.index if device.type == "cuda" else None
        inputs, outputs = _core.AddressCall.ports_of(engine)
        self._input_types = [getattr(torch, dtype) for dtype in inputs]
        # The positions of the outputs that are a buffer's new value, with those of their inputs.
        self._state = {output: replaced for output, (_, replaced) in enumerate(outputs) if replaced is not None}
        self._output_types = [getattr(torch, port.dtype) for port in engine.outputs]
        self._callers = _Callers()
        self._captured: dict[tuple[int, int], _Caller] = {}

    def run(self, tensors: Sequence[Any], verify: Callable[[Sequence[Any]], None] | None = None) -> list[torch.Tensor]:
        """`verify` sees each new combination of shapes, types and devices first. No tensor is changed."""
        return self.update(tensors, in_place=False) if self._state else self._call(tensors, verify)

    def update(self, tensors: Sequence[Any], *, in_place: bool = True) -> list[torch.Tensor]:
        """As `run`, but a buffer's new value is the buffer itself, unless that is strided or another input views it."""
        if not self._state:
            return self._call(tensors, None)
        tensors = list(tensors)
        storages = collections.Counter(x.untyped_storage()._cdata for x in tensors)
        for position in self._state.values():
            x = tensors[position]
            if not in_place or not x.is_contiguous() or x.is_neg() or storages[x.untyped_storage()._cdata] > 1:
                tensors[position] = x.clone(memory_format=torch.contiguous_format)
        outputs = self._call(tensors, None)
        for output, position in self._state.items():
            outputs.insert(output, tensors[position])
        return outputs

    def _call(self, tensors: Sequence[Any], verify: Callable[[Sequence[Any]], None] | None) -> list[torch.Tensor]:
        stream, allocate = 0, _empty_on_cpu
        if (gpu := self._gpu) is not None:
            stream = torch._C._cuda_getCurrentRawStream(gpu)
            allocate = _empty_on_current_gpu if torch._C._cuda_getDevice() == gpu else self._empty
        if stream and torch._C._cuda_isCurrentStreamCapturing():
            caller = self._caller_in_capture(stream)
        else:
            caller = self._callers.by_stream.get(stream) or self._new_caller(stream)

        key: Any = ()
        dense, addresses = [], []
        for x in tensors:
            key += (x.shape, x.dtype, x.device)
            if not x.is_contiguous() or x.is_neg():  # a negated view holds the values before their negation
                x = x.resolve_neg().contiguous()
                dense.append(x)  # keeps it until the run is queued
            addresses.append(x.data_ptr())
        if (known := caller.known.get(key)) is None:
            if verify is not None:
                verify(tensors)
            known = self._learn(caller, key, addresses)
        outputs = []
        for shape, strides, dtype in known[1]:
            y = allocate(shape, strides, dtype)
            outputs.append(y)
            addresses.append(y.data_ptr())
        caller.call.run(known[0], addresses, stream)
        return outputs

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _new_caller(self, stream: int) -> _Caller:
        callers = self._callers.by_stream
        if len(callers) == _STREAMS_PER_THREAD:
            del callers[next(iter(callers))]
        return callers.setdefault(stream, _Caller(self.engine))

    def _caller_in_capture(self, stream: int) -> _Caller:
        """A CUDA graph may be replayed beside anything, so it has a workspace of its own, as long as this lives."""
        status, capture = ctypes.c_int(), ctypes.c_uint64()
        query = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
        if code := query(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture), None, None, None):
            raise Error(f"the stream's capture has failed with CUDA error {code}; begin it again")
        if (capture.value, stream) not in self._captured:
            self._captured[capture.value, stream] = _Caller(self.engine)
        return self._captured[capture.value, stream]

    def _learn(self, caller: _Caller, key: tuple[Any, ...], addresses: list[int]) -> tuple[int, Any]:
        shapes, dtypes, devices = key[0::3], list(key[1::3]), key[2::3]
        if dtypes != self._input_types or any(device != self.device for device in devices):
            raise Error(
                f"an engine for {self._input_types} on {self.device} got {dtypes} on {sorted(set(map(str, devices)))}. "
                "Call the module with the types and the device that it was compiled for, and outside torch.autocast."
            )
        if len(caller.known) == _MOST_SHAPES:
            caller.known.clear()
            caller.call.forget_shapes()
        results = [
            (tuple(shape), tuple(torch._prims_common.make_contiguous_strides_for(shape)), dtype)
            for shape, dtype in zip(caller.call.add_shapes(shapes, addresses), self._output_types, strict=True)
        ]
        return caller.known.setdefault(key, (len(caller.known), results))
