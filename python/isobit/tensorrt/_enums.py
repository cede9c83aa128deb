"""TensorRT's enumerations. Scripts shift by their numbers, and count on nothing else about them."""

import enum
from typing import Any

from isobit._tensors import numpy_dtype
from isobit.tensorrt._base import unknown


class _Members(enum.EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        members = cls.__dict__.get("_member_map_", {})
        if name not in members:
            raise unknown(cls.__name__, name, members)
        return members[name]


class _Numbered(enum.Enum, metaclass=_Members):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> int:
        return count

    def __index__(self) -> int:
        return int(self.value)


class DataType(_Numbered):
    """TensorRT lacks those from DOUBLE on."""

    FLOAT = enum.auto()
    HALF = enum.auto()
    INT8 = enum.auto()
    INT32 = enum.auto()
    BOOL = enum.auto()
    UINT8 = enum.auto()
    FP8 = enum.auto()
    BF16 = enum.auto()
    INT64 = enum.auto()
    DOUBLE = enum.auto()
    INT16 = enum.auto()
    UINT16 = enum.auto()
    UINT32 = enum.auto()
    UINT64 = enum.auto()

    @property
    def itemsize(self) -> int:
        return numpy_dtype(NUMPY_NAMES[self]).itemsize


NUMPY_NAMES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.INT8: "int8",
    DataType.INT32: "int32",
    DataType.BOOL: "bool",
    DataType.UINT8: "uint8",
    DataType.FP8: "float8_e4m3fn",
    DataType.BF16: "bfloat16",
    DataType.INT64: "int64",
    DataType.DOUBLE: "float64",
    DataType.INT16: "int16",
    DataType.UINT16: "uint16",
    DataType.UINT32: "uint32",
    DataType.UINT64: "uint64",
}
DATA_TYPES = {name: dtype for dtype, name in NUMPY_NAMES.items()}


class BuilderFlag(_Numbered):
    FP16 = enum.auto()
    INT8 = enum.auto()
    DEBUG = enum.auto()
    GPU_FALLBACK = enum.auto()
    REFIT = enum.auto()
    DISABLE_TIMING_CACHE = enum.auto()
    TF32 = enum.auto()
    SPARSE_WEIGHTS = enum.auto()
    STRICT_TYPES = enum.auto()
    OBEY_PRECISION_CONSTRAINTS = enum.auto()
    PREFER_PRECISION_CONSTRAINTS = enum.auto()
    DIRECT_IO = enum.auto()
    REJECT_EMPTY_ALGORITHMS = enum.auto()
    VERSION_COMPATIBLE = enum.auto()
    EXCLUDE_LEAN_RUNTIME = enum.auto()
    FP8 = enum.auto()
    DISABLE_COMPILATION_CACHE = enum.auto()
    BF16 = enum.auto()
    INT4 = enum.auto()


class NetworkDefinitionCreationFlag(_Numbered):
    EXPLICIT_BATCH = enum.auto()
    STRONGLY_TYPED = enum.auto()
    EXPLICIT_PRECISION = enum.auto()


class OnnxParserFlag(_Numbered):
    NATIVE_INSTANCENORM = enum.auto()


class MemoryPoolType(_Numbered):
    WORKSPACE = enum.auto()
    DLA_MANAGED_SRAM = enum.auto()
    DLA_LOCAL_DRAM = enum.auto()
    DLA_GLOBAL_DRAM = enum.auto()
    TACTIC_DRAM = enum.auto()
    TACTIC_SHARED_MEMORY = enum.auto()


class TacticSource(_Numbered):
    CUBLAS = enum.auto()
    CUBLAS_LT = enum.auto()
    CUDNN = enum.auto()
    EDGE_MASK_CONVOLUTIONS = enum.auto()
    JIT_CONVOLUTIONS = enum.auto()


class ProfilingVerbosity(_Numbered):
    LAYER_NAMES_ONLY = enum.auto()
    NONE = enum.auto()
    DETAILED = enum.auto()


class HardwareCompatibilityLevel(_Numbered):
    NONE = enum.auto()
    AMPERE_PLUS = enum.auto()
    SAME_COMPUTE_CAPABILITY = enum.auto()


class TensorIOMode(_Numbered):
    NONE = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()


class TensorLocation(_Numbered):
    DEVICE = enum.auto()
    HOST = enum.auto()


class TensorFormat(_Numbered):
    LINEAR = enum.auto()
