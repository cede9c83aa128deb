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
    """TensorRT lacks those from DOUBLE to UINT64."""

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
    INT4 = enum.auto()
    FP4 = enum.auto()
    E8M0 = enum.auto()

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
    DataType.INT4: "int4",
    DataType.FP4: "float4_e2m1fn",
    DataType.E8M0: "float8_e8m0fnu",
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
    SAFETY_SCOPE = enum.auto()
    ERROR_ON_TIMING_CACHE_MISS = enum.auto()
    EDITABLE_TIMING_CACHE = enum.auto()
    STRIP_PLAN = enum.auto()
    WEIGHTLESS = enum.auto()
    REFIT_IDENTICAL = enum.auto()
    REFIT_INDIVIDUAL = enum.auto()
    WEIGHT_STREAMING = enum.auto()
    STRICT_NANS = enum.auto()
    MONITOR_MEMORY = enum.auto()
    FP4 = enum.auto()
    DISTRIBUTIVE_INDEPENDENCE = enum.auto()
    ENABLE_TACTIC_HEURISTIC = enum.auto()


class NetworkDefinitionCreationFlag(_Numbered):
    EXPLICIT_BATCH = enum.auto()
    STRONGLY_TYPED = enum.auto()
    EXPLICIT_PRECISION = enum.auto()
    PREFER_AOT_PYTHON_PLUGINS = enum.auto()
    PREFER_JIT_PYTHON_PLUGINS = enum.auto()


class OnnxParserFlag(_Numbered):
    NATIVE_INSTANCENORM = enum.auto()
    ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA = enum.auto()
    REPORT_CAPABILITY_DLA = enum.auto()
    ENABLE_PLUGIN_OVERRIDE = enum.auto()
    ADJUST_FOR_DLA = enum.auto()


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
    DEFAULT = 0
    VERBOSE = 2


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
    CHW2 = enum.auto()
    HWC8 = enum.auto()
    CHW4 = enum.auto()
    CHW16 = enum.auto()
    CHW32 = enum.auto()
    DHWC8 = enum.auto()
    CDHW32 = enum.auto()
    HWC = enum.auto()
    DLA_LINEAR = enum.auto()
    DLA_HWC4 = enum.auto()
    HWC16 = enum.auto()
    DHWC = enum.auto()


class LayerType(_Numbered):
    CONVOLUTION = enum.auto()
    CAST = enum.auto()
    ACTIVATION = enum.auto()
    POOLING = enum.auto()
    LRN = enum.auto()
    SCALE = enum.auto()
    SOFTMAX = enum.auto()
    DECONVOLUTION = enum.auto()
    CONCATENATION = enum.auto()
    ELEMENTWISE = enum.auto()
    PLUGIN = enum.auto()
    UNARY = enum.auto()
    PADDING = enum.auto()
    SHUFFLE = enum.auto()
    REDUCE = enum.auto()
    TOPK = enum.auto()
    GATHER = enum.auto()
    MATRIX_MULTIPLY = enum.auto()
    RAGGED_SOFTMAX = enum.auto()
    CONSTANT = enum.auto()
    IDENTITY = enum.auto()
    PLUGIN_V2 = enum.auto()
    SLICE = enum.auto()
    SHAPE = enum.auto()
    PARAMETRIC_RELU = enum.auto()
    RESIZE = enum.auto()
    TRIP_LIMIT = enum.auto()
    RECURRENCE = enum.auto()
    ITERATOR = enum.auto()
    LOOP_OUTPUT = enum.auto()
    SELECT = enum.auto()
    FILL = enum.auto()
    QUANTIZE = enum.auto()
    DEQUANTIZE = enum.auto()
    CONDITION = enum.auto()
    CONDITIONAL_INPUT = enum.auto()
    CONDITIONAL_OUTPUT = enum.auto()
    SCATTER = enum.auto()
    EINSUM = enum.auto()
    ASSERTION = enum.auto()
    ONE_HOT = enum.auto()
    NON_ZERO = enum.auto()
    GRID_SAMPLE = enum.auto()
    NMS = enum.auto()
    REVERSE_SEQUENCE = enum.auto()
    NORMALIZATION = enum.auto()
    PLUGIN_V3 = enum.auto()
    SQUEEZE = enum.auto()
    UNSQUEEZE = enum.auto()
    CUMULATIVE = enum.auto()
    DYNAMIC_QUANTIZE = enum.auto()
    ATTENTION_INPUT = enum.auto()
    ATTENTION_OUTPUT = enum.auto()
    ROTARY_EMBEDDING = enum.auto()
    KV_CACHE_UPDATE = enum.auto()
    MOE = enum.auto()
    DIST_COLLECTIVE = enum.auto()
    FULLY_CONNECTED = enum.auto()
    RNN_V2 = enum.auto()


class LayerInformationFormat(_Numbered):
    ONELINE = enum.auto()
    JSON = enum.auto()


class DeviceType(_Numbered):
    GPU = enum.auto()
    DLA = enum.auto()


class EngineCapability(_Numbered):
    STANDARD = enum.auto()
    SAFETY = enum.auto()
    DLA_STANDALONE = enum.auto()
    DEFAULT = 0
    SAFE_GPU = 1
    SAFE_DLA = 2


class RuntimePlatform(_Numbered):
    SAME_AS_BUILD = enum.auto()
    WINDOWS_AMD64 = enum.auto()


class PreviewFeature(_Numbered):
    PROFILE_SHARING_0806 = enum.auto()
    ALIASED_PLUGIN_IO_10_03 = enum.auto()
    RUNTIME_ACTIVATION_RESIZE_10_10 = enum.auto()
    MULTIDEVICE_RUNTIME_10_16 = enum.auto()
    FASTER_DYNAMIC_SHAPES_0805 = enum.auto()
    DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805 = enum.auto()


class TilingOptimizationLevel(_Numbered):
    NONE = enum.auto()
    FAST = enum.auto()
    MODERATE = enum.auto()
    FULL = enum.auto()


class QuantizationFlag(_Numbered):
    CALIBRATE_BEFORE_FUSION = enum.auto()


class CalibrationAlgoType(_Numbered):
    LEGACY_CALIBRATION = enum.auto()
    ENTROPY_CALIBRATION = enum.auto()
    ENTROPY_CALIBRATION_2 = enum.auto()
    MINMAX_CALIBRATION = enum.auto()


class ExecutionContextAllocationStrategy(_Numbered):
    STATIC = enum.auto()
    ON_PROFILE_CHANGE = enum.auto()
    USER_MANAGED = enum.auto()


class TempfileControlFlag(_Numbered):
    ALLOW_IN_MEMORY_FILES = enum.auto()
    ALLOW_TEMPORARY_FILES = enum.auto()


class SeekPosition(_Numbered):
    SET = enum.auto()
    CUR = enum.auto()
    END = enum.auto()
