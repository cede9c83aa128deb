"""Further names of Torch-TensorRT that scripts reach for."""

import contextlib
import enum
import functools
import logging as standard_logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from isobit._core import Error
from isobit.torch import _compile
from isobit.torch._module import only_engine

_TYPES = {
    torch.float16: ("f16", "fp16", "half", "float16"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float32: ("f32", "fp32", "float", "float32"),
    torch.float64: ("f64", "double", "float64"),
    torch.int8: ("i8", "int8"),
    torch.uint8: ("u8", "uint8"),
    torch.int32: ("i32", "int32"),
    torch.int64: ("i64", "long", "int64"),
    torch.bool: ("b", "bool"),
}
_LEVELS = {"debug": "DEBUG", "graphs": "DEBUG", "info": "INFO", "warnings": "WARNING", "errors": "ERROR"}


@contextlib.contextmanager
def _log_level(level: str) -> Iterator[None]:
    logger = standard_logging.getLogger("isobit")
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


def _enable_cudagraphs(compiled_module: Any = None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(compiled_module)


def _compile_script(module: Any, inputs: Any = None, **settings: Any) -> Any:
    return _compile.compile(module, inputs=inputs, **settings)


def convert_method_to_trt_engine(
    module: Any, method_name: str = "forward", inputs: Any = None, **settings: Any
) -> bytes:
    """The file of one engine for the whole module, which `isobit.load` and `isobit.tensorrt` take."""
    if method_name != "forward":
        raise Error(f"only forward can be compiled; wrap {method_name} in a module of its own")
    settings["require_full_compilation"] = True
    compiled = _compile.compile(module, inputs=inputs, **settings)
    if (only := only_engine(compiled._root)) is None:
        raise Error("the module needs more than one engine's inputs and outputs; use compile, and save its result")
    return only[0].runtime.engine.serialize()


class EngineCapability(enum.IntEnum):
    STANDARD = 0
    SAFETY = 1
    DLA_STANDALONE = 2


dtype = SimpleNamespace(**{name: value for value, names in _TYPES.items() for name in names})
logging = SimpleNamespace(**{name: functools.partial(_log_level, level) for name, level in _LEVELS.items()})
# An engine always runs as a CUDA graph.
runtime = SimpleNamespace(enable_cudagraphs=_enable_cudagraphs, set_cudagraphs_mode=lambda mode: None)
ts = SimpleNamespace(compile=_compile_script, convert_method_to_trt_engine=convert_method_to_trt_engine)
