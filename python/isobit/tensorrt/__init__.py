"""TensorRT's Python API for ONNX models, in the styles of versions 8 and 10: `import isobit.tensorrt as trt`.

Addresses are those of GPU memory, or of the host's on a machine without a GPU. Where TensorRT logs an error and returns
None or False, this raises `isobit.Error`; only the parser keeps its errors for `get_error`.
"""

import sys as _sys

from isobit.tensorrt._base import unknown as _unknown
from isobit.tensorrt._builder import Builder, IBuilderConfig, IOptimizationProfile, ITimingCache
from isobit.tensorrt._context import IExecutionContext, IOutputAllocator
from isobit.tensorrt._engine import ICudaEngine, Runtime
from isobit.tensorrt._enums import (
    BuilderFlag,
    DataType,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    ProfilingVerbosity,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from isobit.tensorrt._logger import ILogger, Logger
from isobit.tensorrt._network import INetworkDefinition, ITensor, OnnxParser, ParserError
from isobit.tensorrt._values import Dims, Dims2, Dims3, Dims4, IHostMemory, nptype, volume

__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "Dims",
    "Dims2",
    "Dims3",
    "Dims4",
    "HardwareCompatibilityLevel",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "ITensor",
    "ITimingCache",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserFlag",
    "ParserError",
    "ProfilingVerbosity",
    "Runtime",
    "TacticSource",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "bfloat16",
    "bool",
    "float16",
    "float32",
    "init_libnvinfer_plugins",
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


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str = "") -> object:
    """There is nothing to initialise. The parser names any node of a model that needs a plugin."""
    return True


def __getattr__(name: str) -> object:
    if "Calibrat" in name:
        remedy = "isobit does not quantise a model; use BuilderFlag.FP16, or a model with Q/DQ nodes"
    elif "plugin" in name.lower():
        remedy = "write an isobit plugin, and pass it to isobit.build(plugins=...)"
    elif "Refit" in name:
        remedy = "use isobit.refit(engine, model)"
    else:
        remedy = None
    raise _unknown("isobit.tensorrt", name, __all__, remedy)
