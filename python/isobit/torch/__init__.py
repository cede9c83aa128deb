"""Compiles PyTorch modules. `import isobit.torch as torch_tensorrt` runs scripts written for Torch-TensorRT."""

from isobit import __version__
from isobit.torch import _backend, dynamo
from isobit.torch._aliases import dtype, logging, runtime, ts
from isobit.torch._compile import compile
from isobit.torch._input import Device, Input
from isobit.torch._module import CompiledModule
from isobit.torch._refit import refit_module_weights
from isobit.torch._saving import load, save

__all__ = [
    "CompiledModule",
    "Device",
    "Input",
    "__version__",
    "compile",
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
