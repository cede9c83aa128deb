"""Running an engine on raw addresses."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from isobit import _core
from isobit._core import Error
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._callbacks import IProfiler
from isobit.tensorrt._enums import DATA_TYPES, ProfilingVerbosity
from isobit.tensorrt._inspector import layer_name
from isobit.tensorrt._ports import Port, Ports
from isobit.tensorrt._values import Dims

_UNBOUNDED = 1 << 40
_ALIGNMENT = 256
_NEVER_READ = _ALIGNMENT  # an address for asking about shapes


class IOutputAllocator:
    """The base of an object that supplies an output's memory during a run, and is then told its real shape."""

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        raise NotImplementedError("a subclass of IOutputAllocator must define reallocate_output")

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        raise NotImplementedError("a subclass of IOutputAllocator must define notify_shape")


class IExecutionContext(Object):
    """For one thread at a time."""

    _WITHOUT_EFFECT: ClassVar = {
        "debug_sync": "execute_v2 waits for the run",
        "error_recorder": _reasons.RAISES,
        "nvtx_verbosity": "kernels are always named after what they compute",
    } | dict.fromkeys(("device_memory", "temporary_allocator", "persistent_cache_limit"), _reasons.OWN_MEMORY)
    _UNSUPPORTED: ClassVar = {
        "set_communicator": _reasons.ONE_GPU,
        "get_runtime_config": _reasons.OWN_MEMORY,
        **dict.fromkeys(("set_shape_input", "get_shape"), "every input is an ordinary tensor, with a buffer"),
        **dict.fromkeys(("set_input_consumed", "get_input_consumed"), "record an event after the run"),
        **dict.fromkeys(
            ("set_debug_", "get_debug_", "set_tensor_debug", "set_all_tensors_debug", "unfused_tensors_debug"),
            _reasons.NO_DEBUG_TENSORS,
        ),
    }
    name = ""
    profiler: IProfiler | None = None
    enqueue_emits_profile = True

    debug_sync = False
    error_recorder = temporary_allocator = None
    device_memory = persistent_cache_limit = 0
    nvtx_verbosity = ProfilingVerbosity.DETAILED
    set_device_memory = without_effect(_reasons.OWN_MEMORY, None)
    update_device_memory_size_for_shapes = without_effect(_reasons.OWN_MEMORY, 0)
    set_aux_streams = without_effect(_reasons.ONE_STREAM, None)

    def __init__(self, owner: Object, engine: _core.Engine, ports: Ports) -> None:
        self._owner, self._ports = owner, ports
        self._context = engine.create_context()
        self._on_gpu = engine.target != "cpu"
        self._profile = 0
        self._input_shapes = {port.name: port.info.shape for port in ports.inputs}
        # Of every tensor for those inputs, with bounds where they depend on data; empty until they are asked for.
        self._shapes: dict[str, list[int]] = {}
        self._addresses = dict.fromkeys(ports.by_name, 0)
        # The tensors whose binding in the core is out of date.
        self._stale = set(ports.by_name)
        self._allocators: dict[str, IOutputAllocator] = {}

    @property
    def engine(self) -> Any:
        """The ICudaEngine that created it."""
        return self._owner

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self._profile = self._ports.check_profile(profile_index)

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        self.active_optimization_profile = profile_index
        return True

    # TensorRT 10: tensors by name

    def set_input_shape(self, name: str, shape: Iterable[int]) -> bool:
        port, sizes = self._ports.named(name), list(map(operator.index, shape))
        least, _, most = self._ports.range_of(port, self._profile)
        if len(sizes) != len(most) or not all(
            size >= max(low, 0) and (size <= high or high < 0)
            for size, low, high in zip(sizes, least, most, strict=True)
        ):
            raise Error(
                f"input {name!r} cannot be {tuple(sizes)}: profile {self._profile} takes {least} to {most}; "
                "choose another profile, or build with one that includes it"
            )
        if sizes != self._input_shapes[name]:
            self._input_shapes[name] = sizes
            self._shapes.clear()
        return True

    def get_tensor_shape(self, name: str) -> Dims:
        """A size is -1 if it waits for the shape of an input, or depends on data."""
        port = self._ports.named(name)
        if port.is_input:
            return Dims(self._input_shapes[name])
        if self.infer_shapes():
            return Dims(port.info.shape)
        return Dims(-1 if axis in port.axes_from_data else size for axis, size in enumerate(self._all_shapes()[name]))

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.get_tensor_shape(name)
        return Dims(-1 if -1 in shape[axis + 1 :] else math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def get_max_output_size(self, name: str) -> int:
        """The bytes that are enough for an output, whatever the inputs' values."""
        port = self._ports.named(name)
        size = math.prod(self._all_shapes()[name]) * DATA_TYPES[port.info.dtype].itemsize
        if port.axes_from_data and size >= _UNBOUNDED:
            raise Error(f"the inputs' values decide the size of {name!r} without a bound; run it with isobit.load")
        return size

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes are still to be set."""
        return [name for name, shape in self._input_shapes.items() if -1 in shape]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return True

    def set_tensor_address(self, name: str, memory: int) -> bool:
        address = int(memory or 0)
        if self._addresses.get(name) != address:
            if not 0 <= address < 2**64:
                raise Error(f"{memory!r} is not an address; pass that of the memory for {name!r}")
            self._addresses[self._ports.named(name).name] = address
            self._stale.add(name)
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses[self._ports.named(name).name]

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator) -> bool:
        """In each run it is asked for `get_max_output_size` bytes."""
        if self._ports.named(name).is_input:
            raise Error(f"{name!r} is an input; give it memory with set_tensor_address")
        self._allocators[name] = output_allocator
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    def execute_async_v3(self, stream_handle: int) -> bool:
        stream, shapes = int(stream_handle or 0), self._all_shapes()
        for name, allocator in self._allocators.items():
            size, current = self.get_max_output_size(name), self._addresses[name]
            self.set_tensor_address(name, allocator.reallocate_output_async(name, current, size, _ALIGNMENT, stream))
        for name in self._stale:
            if not self._addresses[name] and 0 not in shapes[name]:
                raise Error(f"{name!r} has no address; give it one with set_tensor_address, or in the bindings")
            self._bind(self._ports.by_name[name], self._addresses[name], shapes[name])
        self._stale.clear()
        self._context.enqueue(stream, self._on_gpu)
        for name, allocator in self._allocators.items():
            allocator.notify_shape(name, Dims(self._context.output(name).shape))
        if self.profiler is not None and self.enqueue_emits_profile:
            self.report_to_profiler()
        return True

    def report_to_profiler(self) -> bool:
        """Waits for the latest run, and repeats it kernel by kernel."""
        if self.profiler is None:
            raise Error("the context has no profiler; set its attribute profiler")
        self._context.synchronize()
        timed = list(zip(self._ports.description["kernels"], self._context.time_kernels(), strict=True))
        plans = {(kernel["profile"], kernel["variant"]) for kernel, milliseconds in timed if milliseconds}
        for kernel, milliseconds in timed:
            if (kernel["profile"], kernel["variant"]) in plans:
                self.profiler.report_layer_time(layer_name(kernel), milliseconds)
        return True

    # TensorRT 8: bindings by index

    def set_binding_shape(self, binding: int, shape: Iterable[int]) -> bool:
        return self.set_input_shape(self._ports.binding(binding).name, shape)

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self._ports.binding(binding).name)

    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(self._ports.binding(binding).name)

    def execute_async_v2(self, bindings: Sequence[int], stream_handle: int, input_consumed: None = None) -> bool:
        if input_consumed is not None:
            raise Error("input_consumed is not supported: record an event after the run")
        self._take(bindings)
        return self.execute_async_v3(stream_handle)

    def execute_v2(self, bindings: Sequence[int]) -> bool:
        self._take(bindings)
        self.execute_async_v3(0)
        self._context.synchronize()
        return True

    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[int] = (), stream_handle: int = 0, input_consumed: None = None
    ) -> bool:
        self._ignore_batch(batch_size)
        return self.execute_async_v2(bindings, stream_handle, input_consumed)

    def execute(self, batch_size: int = 1, bindings: Sequence[int] = ()) -> bool:
        self._ignore_batch(batch_size)
        return self.execute_v2(bindings)

    def _ignore_batch(self, batch_size: int) -> None:
        if batch_size != 1:
            self._has_no_effect("batch_size", "the batch is an axis of the inputs", depth=1)

    def _take(self, bindings: Sequence[int]) -> None:
        """Takes an address for each tensor, or such a list for each profile in turn."""
        ports = self._ports.all
        profiles, rest = divmod(len(bindings), len(ports))
        if rest or (profiles != 1 and profiles <= self._profile):
            raise Error(f"there are {len(bindings)} bindings; pass one for each of {list(self._ports.by_name)}")
        first = 0 if profiles == 1 else self._profile * len(ports)
        for position, port in enumerate(ports, first):
            self.set_tensor_address(port.name, bindings[position])
            if port.info.dtype == "int64":
                self._warn_once(f"{port.name!r} is int64, which TensorRT 8 narrows to int32; check its buffer", depth=1)

    def _bind(self, port: Port, address: int, shape: list[int]) -> None:
        self._context.bind(port.name, _core.tensor_at(address, port.info, shape, self._on_gpu))

    def _all_shapes(self) -> dict[str, list[int]]:
        if not self._shapes:
            if missing := self.infer_shapes():
                raise Error(f"the shapes of {missing} are not set; call set_input_shape or set_binding_shape first")
            self._stale.update(self._addresses)
            for port in self._ports.inputs:
                self._bind(port, _NEVER_READ, self._input_shapes[port.name])
            outputs = {port.name: self._context.output_shape(port.name) for port in self._ports.outputs}
            self._shapes = self._input_shapes | outputs
        return self._shapes
