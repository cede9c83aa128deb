"""Loading an engine, and asking about its tensors."""

from collections.abc import Iterator
from typing import ClassVar

from isobit import _core, _options
from isobit.tensorrt._base import Object
from isobit.tensorrt._context import IExecutionContext
from isobit.tensorrt._enums import DATA_TYPES, DataType, TensorFormat, TensorIOMode, TensorLocation
from isobit.tensorrt._logger import ILogger, reporter
from isobit.tensorrt._ports import Ports
from isobit.tensorrt._values import Dims, IHostMemory


def set_shared_options(options: _core.BuildOptions | _core.LoadOptions, *, use_cache: bool = True) -> None:
    """As in TensorRT, the GPU is that of the current CUDA context."""
    cache: _options.Cache = None if use_cache else False
    _options.set_shared(options, target="auto", arithmetic=None, cache=cache, device=_core.current_gpu(), threads=None)


class ICudaEngine(Object):
    _UNSUPPORTED: ClassVar = {
        "create_engine_inspector": "save the engine, and run `isobit inspect` on it",
        "create_execution_context_without": "a context allocates its own memory. Use create_execution_context",
    }
    name = ""
    max_batch_size = 1
    has_implicit_batch_dimension = False

    def __init__(self, engine: _core.Engine) -> None:
        self._engine, self._ports = engine, Ports(engine)

    def create_execution_context(self) -> IExecutionContext:
        return IExecutionContext(self, self._engine, self._ports)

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

    def is_shape_binding(self, binding: int | str) -> bool:
        return self.is_shape_inference_io(self._ports.binding(binding).name)


class Runtime(Object):
    _WITHOUT_EFFECT: ClassVar = {"engine_host_code_allowed": "an engine holds no host code"}
    engine_host_code_allowed = False

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def deserialize_cuda_engine(self, serialized_engine: bytes) -> ICudaEngine:
        """Takes an engine of isobit's, which then lives in the current CUDA context, or else in the primary one."""
        options = _core.LoadOptions()
        set_shared_options(options)
        file = serialized_engine if isinstance(serialized_engine, bytes) else memoryview(serialized_engine).tobytes()
        return ICudaEngine(_core.load(file, options, reporter(self._logger), None))
