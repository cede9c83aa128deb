"""Loading an engine, and asking about its tensors."""

from collections.abc import Iterator
from typing import ClassVar

from isobit import _core, _options
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object
from isobit.tensorrt._callbacks import IStreamReader, IStreamReaderV2, bytes_of
from isobit.tensorrt._context import IExecutionContext
from isobit.tensorrt._enums import (
    DATA_TYPES,
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from isobit.tensorrt._inspector import EngineInspector
from isobit.tensorrt._logger import ILogger, reporter
from isobit.tensorrt._ports import Ports
from isobit.tensorrt._values import Dims, IHostMemory


def set_shared_options(options: _core.BuildOptions | _core.LoadOptions, *, use_cache: bool = True) -> None:
    """As in TensorRT, the GPU is that of the current CUDA context."""
    cache: _options.Cache = None if use_cache else False
    _options.set_shared(options, target="auto", arithmetic=None, cache=cache, device=_core.current_gpu(), threads=None)


class ICudaEngine(Object):
    _WITHOUT_EFFECT: ClassVar = {"error_recorder": _reasons.RAISES} | dict.fromkeys(
        ("weight_streaming_budget", "weight_streaming_budget_v2"), "the weights always stay on the GPU"
    )
    _UNSUPPORTED: ClassVar = {
        "create_runtime_config": _reasons.OWN_MEMORY,
        "get_engine_stat": "use create_engine_inspector, or `isobit inspect`",
        **dict.fromkeys(("create_serialization_config", "serialize_with_config"), _reasons.WHOLE_WEIGHTS),
        **dict.fromkeys(("get_tensor_profile_values", "get_profile_shape_input"), "no input is a shape tensor"),
        **dict.fromkeys(
            ("get_binding_bytes", "get_binding_components", "get_binding_format", "get_binding_vectorized"),
            "every tensor is row-major, without vectors",
        ),
    }
    error_recorder = None
    refittable = False
    engine_capability = EngineCapability.STANDARD
    profiling_verbosity = ProfilingVerbosity.DETAILED
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE
    num_aux_streams = tactic_sources = 0
    streamable_weights_size = weight_streaming_budget = weight_streaming_budget_v2 = 0
    minimum_weight_streaming_budget = weight_streaming_scratch_memory_size = 0
    name = ""
    max_batch_size = 1
    has_implicit_batch_dimension = False

    def __init__(self, engine: _core.Engine) -> None:
        self._engine, self._ports = engine, Ports(engine)

    def create_execution_context(self, strategy: ExecutionContextAllocationStrategy | None = None) -> IExecutionContext:
        """Under every strategy a context allocates its own memory."""
        return IExecutionContext(self, self._engine, self._ports)

    def create_execution_context_without_device_memory(self) -> IExecutionContext:
        return self.create_execution_context()

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self._ports)

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.serialize())

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._ports.profiles)

    @property
    def num_layers(self) -> int:
        return sum(kernel["profile"] == 0 for kernel in self._ports.description["kernels"])

    @property
    def device_memory_size(self) -> int:
        """For inner tensors, at the first profile's `opt` shapes."""
        return int(self._ports.description["memory"]["workspace"])

    @property
    def device_memory_size_v2(self) -> int:
        return self.device_memory_size

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        """What a script must allocate for a context: nothing."""
        self._ports.check_profile(profile_index)
        return 0

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def get_weight_streaming_automatic_budget(self) -> int:
        return 0

    # TensorRT 10: tensors by name

    @property
    def num_io_tensors(self) -> int:
        return len(self._ports.all)

    def get_tensor_name(self, index: int) -> str:
        return self._ports.binding(index).name

    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(self._ports.named(name).info.shape)

    def get_tensor_dtype(self, name: str) -> DataType:
        return DATA_TYPES[self._ports.named(name).info.dtype]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._ports.by_name:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if self._ports.named(name).is_input else TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        return self._ports.range_of(self._ports.named(name), profile_index)

    def get_tensor_location(self, name: str) -> TensorLocation:
        self._ports.named(name)
        return TensorLocation.HOST if self._engine.target == "cpu" else TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        self._ports.named(name)
        return TensorFormat.LINEAR

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        return f"Row major linear {self.get_tensor_dtype(name).name} format"

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self.get_tensor_dtype(name).itemsize

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_aliased_input_tensor(self, name: str) -> None:
        """No output shares an input's memory."""

    def is_debug_tensor(self, name: str) -> bool:
        return False

    def is_shape_inference_io(self, name: str) -> bool:
        """No tensor needs to be on the host."""
        self._ports.named(name)
        return False

    # TensorRT 8: bindings by index or by name

    @property
    def num_bindings(self) -> int:
        return len(self._ports.all) * len(self._ports.profiles)

    def __len__(self) -> int:
        return self.num_bindings

    def __iter__(self) -> Iterator[str]:
        return iter(self._ports.by_name)

    def __getitem__(self, key: int | str) -> int | str:
        return self.get_binding_index(key) if isinstance(key, str) else self._ports.binding_names()[key]

    def get_binding_index(self, name: str) -> int:
        names = self._ports.binding_names()
        return names.index(name) if name in names else -1

    def get_binding_name(self, index: int) -> str:
        self._ports.binding(index)
        return self._ports.binding_names()[index]

    def binding_is_input(self, binding: int | str) -> bool:
        return self._ports.binding(binding).is_input

    def get_binding_shape(self, binding: int | str) -> Dims:
        return Dims(self._ports.binding(binding).info.shape)

    def get_binding_dtype(self, binding: int | str) -> DataType:
        return DATA_TYPES[self._ports.binding(binding).info.dtype]

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self._ports.range_of(self._ports.binding(binding), profile_index)

    def get_location(self, index: int) -> TensorLocation:
        return self.get_tensor_location(self._ports.binding(index).name)

    def is_execution_binding(self, binding: int | str) -> bool:
        return not self.is_shape_binding(binding)

    def is_shape_binding(self, binding: int | str) -> bool:
        return self.is_shape_inference_io(self._ports.binding(binding).name)


class Runtime(Object):
    _WITHOUT_EFFECT: ClassVar = {
        "gpu_allocator": _reasons.OWN_MEMORY,
        "error_recorder": _reasons.RAISES,
        "DLA_core": _reasons.NO_DLA,
        "max_threads": "a load uses the threads that the process may use",
    } | dict.fromkeys(
        ("engine_host_code_allowed", "temporary_directory", "tempfile_control_flags"), "an engine holds no host code"
    )
    _UNSUPPORTED: ClassVar = {"get_plugin_registry": _reasons.OWN_PLUGINS, "load_runtime": _reasons.PORTABLE}
    engine_host_code_allowed = False
    gpu_allocator = error_recorder = temporary_directory = None
    num_DLA_cores = tempfile_control_flags = 0  # noqa: N815
    DLA_core = -1
    max_threads = 1

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def deserialize_cuda_engine(self, serialized_engine: bytes | IStreamReader | IStreamReaderV2) -> ICudaEngine:
        """Takes an engine of isobit's, which then lives in the current CUDA context, or else in the primary one."""
        options = _core.LoadOptions()
        set_shared_options(options)
        return ICudaEngine(_core.load(bytes_of(serialized_engine), options, reporter(self._logger), None))
