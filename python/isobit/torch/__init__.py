"""Compiles PyTorch modules. `import isobit.torch as torch_tensorrt` runs scripts written for Torch-TensorRT."""

from isobit import __version__
from isobit.torch import _backend, dynamo
from isobit.torch._aliases import EngineCapability, convert_method_to_trt_engine, dtype, logging, runtime, ts
from isobit.torch._compile import compile
from isobit.torch._input import Device, Input
from isobit.torch._module import CompiledModule
from isobit.torch._mutable import MutableTorchTensorRTModule
from isobit.torch._refit import refit_module_weights
from isobit.torch._saving import load, save

__all__ = [
    "CompiledModule",
    "Device",
    "EngineCapability",
    "Input",
    "MutableTorchTensorRTModule",
    "__version__",
    "compile",
    "convert_method_to_trt_engine",
    "dtype",
    "dynamo",
    "load",
    "logging",
    "refit_module_weights",
    "runtime",
    "save",
    "ts",
]

_backend.register()
