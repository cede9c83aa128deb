"""TensorRT's Python API for ONNX models, in the styles of versions 8 and 10: `import isobit.tensorrt as trt`.

Addresses are those of GPU memory, or of the host's on a machine without a GPU. Where TensorRT logs an error and returns
None or False, this raises `isobit.Error`; only the parser keeps its errors for `get_error`.
"""

import re as _re
import sys as _sys

from isobit.tensorrt import _reasons
from isobit.tensorrt._base import unknown as _unknown
from isobit.tensorrt._builder import Builder
from isobit.tensorrt._callbacks import (
    IAlgorithmSelector,
    IDebugListener,
    IErrorRecorder,
    IGpuAllocator,
    IGpuAsyncAllocator,
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
    IProfiler,
    IProgressMonitor,
    IStreamReader,
    IStreamReaderV2,
    IStreamWriter,
    Profiler,
)
from isobit.tensorrt._config import IBuilderConfig, IOptimizationProfile, ITimingCache
from isobit.tensorrt._context import IExecutionContext, IOutputAllocator
from isobit.tensorrt._engine import ICudaEngine, Runtime
from isobit.tensorrt._enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    RuntimePlatform,
    SeekPosition,
    TacticSource,
    TempfileControlFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
)
from isobit.tensorrt._inspector import EngineInspector
from isobit.tensorrt._layers import ILayer, ITensor
from isobit.tensorrt._logger import ILogger, Logger
from isobit.tensorrt._network import INetworkDefinition
from isobit.tensorrt._parser import OnnxParser, ParserError
from isobit.tensorrt._values import Dims, Dims2, Dims3, Dims4, IHostMemory, nptype, volume

__all__ = [
    "Builder",
    "BuilderFlag",
    "CalibrationAlgoType",
    "DataType",
    "DeviceType",
    "Dims",
    "Dims2",
    "Dims3",
    "Dims4",
    "EngineCapability",
    "EngineInspector",
    "ExecutionContextAllocationStrategy",
    "HardwareCompatibilityLevel",
    "IAlgorithmSelector",
    "IBuilderConfig",
    "ICudaEngine",
    "IDebugListener",
    "IErrorRecorder",
    "IExecutionContext",
    "IGpuAllocator",
    "IGpuAsyncAllocator",
    "IHostMemory",
    "IInt8Calibrator",
    "IInt8EntropyCalibrator",
    "IInt8EntropyCalibrator2",
    "IInt8LegacyCalibrator",
    "IInt8MinMaxCalibrator",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IProfiler",
    "IProgressMonitor",
    "IStreamReader",
    "IStreamReaderV2",
    "IStreamWriter",
    "ITensor",
    "ITimingCache",
    "LayerInformationFormat",
    "LayerType",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserFlag",
    "ParserError",
    "PreviewFeature",
    "Profiler",
    "ProfilingVerbosity",
    "QuantizationFlag",
    "Runtime",
    "RuntimePlatform",
    "SeekPosition",
    "TacticSource",
    "TempfileControlFlag",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "TilingOptimizationLevel",
    "bfloat16",
    "bool",
    "e8m0",
    "float16",
    "float32",
    "fp4",
    "fp8",
    "init_libnvinfer_plugins",
    "int4",
    "int8",
    "int32",
    "int64",
    "nptype",
    "uint8",
    "volume",
]

# Scripts choose their style by it, so it is the version of TensorRT whose API this follows.
__version__ = "10.13.0"
# Scripts also write trt.tensorrt.DataType.
tensorrt = _sys.modules[__name__]

float32, float16, bfloat16 = DataType.FLOAT, DataType.HALF, DataType.BF16
int8, int32, int64, uint8, bool = DataType.INT8, DataType.INT32, DataType.INT64, DataType.UINT8, DataType.BOOL
fp8, int4, fp4, e8m0 = DataType.FP8, DataType.INT4, DataType.FP4, DataType.E8M0


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str = "") -> object:
    """There is nothing to initialise. The parser names any node of a model that needs a plugin."""
    return True


# The rest of TensorRT's names.
_ABSENT = {
    r".*[Pp]lugin.*|I(SymExprs?|DimensionExpr|ExprBuilder|VersionedInterface)|DimsExprs|DimensionOperation"
    r"|KernelLaunchParams|TensorRTPhase|InterfaceInfo|APILanguage": _reasons.OWN_PLUGINS,
    r".*Refit.*|WeightsRole": _reasons.REFIT,
    r"I\w+Layer|ILoop|IIfConditional|IAttention|Weights|Permutation|DimsHW|LoopOutput|TripLimit|BoundingBoxFormat"
    r"|(Activation|Pooling|MoEAct)Type|(Padding|Scale|Scatter|Gather|Interpolation|Sample|Slice|KVCache)Mode"
    r"|(ElementWise|Unary|Reduce|TopK|Matrix|Fill|Cumulative|Collective)Operation|AttentionNormalizationOp"
    r"|Resize(Mode|Selector|RoundMode|CoordinateTransformation)": _reasons.NO_LAYERS,
    r"IAlgorithm(Context|Variant|IOInfo)?": _reasons.SAME_BITS,
    r"TimingCache(Key|Value)": _reasons.OWN_CACHE,
    r"ISerializationConfig|SerializationFlag|EngineStat": _reasons.WHOLE_WEIGHTS,
    r"IRuntimeConfig|AllocatorFlag": _reasons.OWN_MEMORY,
    r"ErrorCode(TRT)?": _reasons.RAISES,
    r"(Uff|Caffe)Parser|NodeIndices|SubGraphCollection": "isobit reads whole ONNX models, with OnnxParser",
}


def __getattr__(name: str) -> object:
    remedy = next((text for names, text in _ABSENT.items() if _re.fullmatch(names, name)), None)
    raise _unknown("isobit.tensorrt", name, __all__, remedy)
