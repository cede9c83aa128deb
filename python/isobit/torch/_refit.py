"""New weights for a compiled module."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit.torch import _calibration, _export, _stored
from isobit.torch._compile import gather_arguments
from isobit.torch._export import Arguments
from isobit.torch._input import Input
from isobit.torch._layout import layout_of, strides_for
from isobit.torch._module import CompiledModule
from isobit.torch._pipeline import compile_module
from isobit.torch._runtime import Runtime
from isobit.torch._settings import Settings
from isobit.torch._sizes import Sizes, evaluate


def refit_module_weights(
    compiled_module: Any,
    new_weight_module: nn.Module | ExportedProgram,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    use_weight_map_cache: bool = True,
    in_place: bool = False,
    calibrate: Any = None,
) -> CompiledModule:
    """Gives the bits of a fresh `compile` of the new module with the same settings, without tuning again.

    Args:
        compiled_module: From `compile`, or the program that `load` returns.
        new_weight_module: The same architecture with other weights.
        arg_inputs: With `kwarg_inputs`, examples for `verify_output`; and the inputs, if neither module has any.
        verify_output: Raise unless the results on the examples are close to PyTorch's.
        use_weight_map_cache: Has no effect.
        in_place: Change and return `compiled_module`, which must be from `compile`.
        calibrate: As in `compile`. It is needed exactly if that had samples.
    """
    examples = gather_arguments(None, arg_inputs, kwarg_inputs)
    if isinstance(compiled_module, CompiledModule):
        old, settings = compiled_module._runtimes(), compiled_module._settings
        arguments, device = compiled_module._arguments, compiled_module._signature.device
    elif isinstance(compiled_module, ExportedProgram) and not in_place:
        old, settings = _stored_engines(compiled_module)
        arguments, device = _arguments_of(compiled_module), old[0].device
    else:
        raise Error("compiled_module must be what compile returns; or, without in_place, a loaded exported program")
    if verify_output and examples is None:
        raise Error("verify_output needs examples; pass arg_inputs")
    settings = dataclasses.replace(settings, device=str(device))
    samples = _calibration.listed(calibrate)
    refitted: CompiledModule = compile_module(new_weight_module, arguments or examples, settings, old, samples=samples)
    if verify_output and examples is not None:
        _verify(refitted, new_weight_module, examples)
    if not in_place:
        return refitted
    vars(compiled_module).update(vars(refitted))
    return compiled_module


def _stored_engines(program: ExportedProgram) -> tuple[list[Runtime], Settings]:
    with _export.quietly():
        module = program.module(check_guards=False)
    calls = module.graph.find_nodes(op="call_function", target=torch.ops.isobit.run.default)
    if not calls:
        raise Error("compiled_module holds no engine; pass a program that isobit.torch.save wrote")
    runtimes = [
        _stored.runtime_of(operator.attrgetter(code.target)(module), description, tensors[0].meta["val"].device)
        for code, tensors, description in (call.args for call in calls)
    ]
    return runtimes, Settings(**_stored.parse(calls[0].args[2])["settings"])


def _arguments_of(program: ExportedProgram) -> Arguments:
    """With the ranges that it was saved with."""
    sizes = Sizes(program.graph, program.range_constraints)
    points = [[getattr(variable, point) for variable in sizes.variables] for point in ("least", "typical", "most")]

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        least, typical, most = ([evaluate(term, at.__getitem__) for term in sizes.shape(value)] for at in points)
        spec = Input(min_shape=least, opt_shape=typical, max_shape=most, dtype=value.dtype)
        spec._strides = strides_for(typical, layout_of(value))
        return spec

    inputs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    leaves = [describe(node.meta.get("val")) for spec, node in inputs if spec.kind.name == "USER_INPUT"]
    arguments: Arguments = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return arguments


def _verify(compiled: CompiledModule, module: Any, examples: Arguments) -> None:
    def run(network: Any) -> list[Any]:
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, examples)
        with torch.no_grad():
            return [y for y in pytree.tree_leaves(network(*args, **kwargs)) if isinstance(y, torch.Tensor)]

    expected = run(module.module() if isinstance(module, ExportedProgram) else module)
    for position, (found, wanted) in enumerate(zip(run(compiled), expected, strict=True)):
        error = (found.double() - wanted.double()).norm() / wanted.double().norm().clamp_min(1e-30)
        if not error <= 0.05:
            raise Error(f"after the refit, output {position} is {error:.0%} off PyTorch's; compile in float32")
