"""`compile`, and the forms that its arguments take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from isobit import _options
from isobit._core import Error
from isobit.torch import _calibration, _settings
from isobit.torch._backend import backend_with
from isobit.torch._export import Arguments
from isobit.torch._pipeline import compile_module


def compile(
    module: nn.Module | ExportedProgram,
    ir: str = "default",
    inputs: Sequence[Any] | None = None,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    enabled_precisions: Any = None,
    *,
    progress: _options.Progress | None = None,
    calibrate: Any = None,
    **settings: Any,
) -> Any:
    """Compiles what isobit can into engines, and leaves the rest to PyTorch. docs/pytorch.md lists the settings.

    Args:
        module: An nn.Module, an ExportedProgram, an fx GraphModule or a TorchScript module.
        ir: "torch_compile" compiles at the first call, through `torch.compile`. The others are all alike.
        inputs: The positional arguments, with an example or an `Input` for each tensor. They may be nested.
        arg_inputs: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, in the same way.
        enabled_precisions: With torch.float16 or torch.bfloat16 in it, float32 tensors inside engines take that type.
        progress: As in `isobit.build`, for each engine in turn.
        calibrate: Typical arguments, as in `isobit.build`. Each is a tensor, a tuple, or a dict of keyword arguments.
    """
    if not isinstance(module, nn.Module | ExportedProgram):
        raise Error(f"the module is of type {type(module).__name__}; pass an nn.Module or an ExportedProgram")
    inputs = settings.pop("input_signature", inputs)
    parsed = _settings.parse(settings | {"ir": ir, "enabled_precisions": enabled_precisions})
    if ir == "torch_compile":
        if calibrate is not None:
            raise Error('ir="torch_compile" cannot take calibrate, since it cuts a module up; leave ir out')
        return torch.compile(module, backend=backend_with(parsed))
    examples = gather_arguments(inputs, arg_inputs, kwarg_inputs)
    return compile_module(module, examples, parsed, progress=progress, samples=_calibration.listed(calibrate))


def gather_arguments(inputs: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> Arguments | None:
    if inputs is not None and arg_inputs is not None:
        raise Error("inputs and arg_inputs are two names for one argument; pass only one")
    args = arg_inputs if inputs is None else inputs
    if args is None and kwarg_inputs is None:
        return None
    if args is not None and (not isinstance(args, list | tuple) or isinstance(args, torch.Size)):
        args = [args]
    return tuple(args or ()), dict(kwarg_inputs or {})
