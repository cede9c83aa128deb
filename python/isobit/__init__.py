"""isobit compiles a trained network into an engine for a GPU or a CPU that gives the same bits every time."""

from isobit._build import build, refit
from isobit._check import Report, check
from isobit._core import Error, Size, gpu_architecture
from isobit._core import version as _version
from isobit._digest import digest
from isobit._engine import Context, Engine, TensorInfo, load
from isobit._plugins import Plugin
from isobit._tensors import DeviceTensor

__all__ = [
    "Context",
    "DeviceTensor",
    "Engine",
    "Error",
    "Plugin",
    "Report",
    "Size",
    "TensorInfo",
    "build",
    "check",
    "digest",
    "gpu_architecture",
    "load",
    "refit",
]
__version__ = _version()
