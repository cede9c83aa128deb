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
    def __index__(self) -> int:
        return list(type(self)).index(self)


class DataType(_Numbered):
    """Each value is NumPy's name for the type. TensorRT lacks those from DOUBLE on."""

    FLOAT = "float32"
    HALF = "float16"
    INT8 = "int8"
    INT32 = "int32"
    BOOL = "bool"
    UINT8 = "uint8"
    FP8 = "float8_e4m3fn"
    BF16 = "bfloat16"
    INT64 = "int64"
    DOUBLE = "float64"
    INT16 = "int16"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.value).itemsize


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
