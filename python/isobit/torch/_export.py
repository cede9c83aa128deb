"""From what the user passes to a functional graph of the operators that isobit reads."""

import contextlib
import copy
import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._decomp import decompositions, get_decompositions
from torch.export import Dim, ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from isobit import _core
from isobit._core import Error
from isobit.torch import _in_place
from isobit.torch._input import Input, example
from isobit.torch._script import ScriptInterpreter
from isobit.torch._selection import Selection
from isobit.torch._sizes import is_short_fraction

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments, with an Input in the place of each tensor."""

# Decompositions beyond PyTorch's core set, of operators that no builder is worth.
_ALSO_DECOMPOSED = (
    "_weight_norm_interface", "addmv", "amin", "aminmax", "bucketize", "col2im", "frac", "glu",
    "hypot", "index_add", "index_copy", "lerp", "native_dropout", "round", "std", "std_mean", "var", "var_mean",
)  # fmt: skip


class Renamed(nn.Module):
    """Gives the arguments names of their own. torch.export cannot match dynamic shapes to a `**kwargs`."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module = module

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.module(*args, **kwargs)

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


def describe(arguments: Any) -> Any:
    def leaf(given: Any) -> Any:
        if isinstance(given, torch.Size):
            return Input(given)
        return Input.from_tensor(given) if isinstance(given, torch.Tensor) else given

    return pytree.tree_map(leaf, arguments, is_leaf=lambda given: isinstance(given, torch.Size))


def choose_device(module: Any, arguments: Any, setting: str | None) -> torch.device:
    """The one that is asked for; or a GPU, if an example or a weight is on one."""
    if arguments is None and isinstance(module, torch.export.ExportedProgram):
        arguments = module.example_inputs
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)] + _weights(module)
    device = torch.device(setting or next((x.device for x in tensors if x.device.type != "cpu"), "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise Error(f"isobit does not run on {device}; move the module to the CPU or to a CUDA device")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Error(f"device={setting!r} is asked for, and PyTorch finds no GPU; pass device='cpu'")
    return torch.empty(0, device=device).device


def _weights(module: Any) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def to_program(module: Any, arguments: Arguments | None, device: torch.device) -> ExportedProgram:
    if isinstance(module, ExportedProgram):
        inputs = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        if any(isinstance(value, torch.Tensor) and value.device == device for value in inputs):
            return module
        return moved(module, device)
    if arguments is None:
        raise Error("the module's inputs are not known; pass inputs=[...] with an example tensor or an Input for each")
    weights = _weights(module)
    if weights and all(weight.device != device for weight in weights):
        module = copy.deepcopy(module).to(device)
    if isinstance(module, torch.jit.ScriptModule):
        module = ScriptInterpreter(module)
    program = export(module, arguments, device)
    if any(spec.min_shape != spec.max_shape for spec in pytree.tree_leaves(arguments) if isinstance(spec, Input)):
        program._guards_code = without_size_assumptions(program._guards_code)
        _check_smallest_shapes(module, program, arguments, device)
    return program


def moved(program: ExportedProgram, device: torch.device) -> ExportedProgram:
    with quietly():
        twin = copy.deepcopy(program)
    # Copying a graph renames nodes, such as "input", that the program's signature refers to.
    for node, original in zip(twin.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    move_to_device_pass(twin, device)
    twin.graph_module.recompile()
    return twin


def export(module: nn.Module, arguments: Arguments, device: torch.device) -> ExportedProgram:
    shapes = torch.export.ShapesCollection()

    def traced(spec: Input) -> torch.Tensor:
        # PyTorch takes a size of 0 or 1 for a constant, and a range of one size above these too.
        varying = {axis for axis, least in enumerate(spec.min_shape) if least != spec.max_shape[axis]}
        shape = [max(size, 2) if axis in varying else size for axis, size in enumerate(spec.opt_shape)]
        tensor = torch.empty(shape, dtype=spec.dtype, device=device, memory_format=spec.format)
        if spec._strides is not None and tuple(shape) == spec.opt_shape:
            tensor = tensor.new_empty_strided(shape, spec._strides)
        if varying:
            shapes[tensor] = {a: Dim.DYNAMIC(min=spec.min_shape[a], max=max(spec.max_shape[a], 3)) for a in varying}
        return tensor

    args, kwargs = pytree.tree_map_only(Input, traced, arguments)
    return export_examples(module, args, kwargs, shapes if len(shapes) else None)


def export_like(module: nn.Module, inputs: Sequence[Any], varying: Sequence[Iterable[int]]) -> ExportedProgram:
    """For a `forward(*inputs)`. `varying` has the axes of each input that may vary; an integer counts as one axis."""
    # The same tensor in two places must not become one input.
    examples = tuple(x.new_empty_strided(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
    shapes = tuple(
        None if not axes else dict.fromkeys(axes, Dim.AUTO) if isinstance(x, torch.Tensor) else Dim.AUTO
        for x, axes in zip(inputs, varying, strict=True)
    )
    return export_examples(module, examples, {}, {"inputs": shapes} if any(shapes) else None)


def export_examples(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> ExportedProgram:
    if shapes is not None and not kwargs.keys() <= inspect.signature(module.forward).parameters.keys():
        module = Renamed(module, [*(f"input{i}" for i in range(len(args))), *kwargs])
    try:
        with _tracing(), _in_place.RecordIdleCopies():
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"torch.export cannot trace the module with these inputs: {error}\nCorrect the inputs, or use "
            "torch.compile(module, backend='isobit'), which runs what cannot be traced in Python."
        ) from error


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    lstm_layer = decompositions.one_layer_lstm

    def corrected_lstm_layer(x: torch.Tensor, start: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch 2.11 traces an LSTM's last state with an axis too many."""
        y, last = lstm_layer(x, start, *args, **kwargs)
        return y, tuple(end.reshape(first.shape) for first, end in zip(start, last, strict=True))

    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it would hide whole layers in one operator
    try:
        with torch.no_grad(), quietly(), mock.patch.object(decompositions, "one_layer_lstm", corrected_lstm_layer):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what PyTorch says about its own use of itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated.*")
        warnings.filterwarnings("ignore", message=".*instance-level annotations.*")
        yield


def without_size_assumptions(guards: list[str]) -> list[str]:
    """PyTorch assumes that no size is 1. It lets an input's sizes be 1 all the same, but not derived ones."""
    return [guard for guard in guards if not re.search(r" (!= 1|> 1|>= 2)$", guard)]


def _check_smallest_shapes(
    module: nn.Module, program: ExportedProgram, arguments: Arguments, device: torch.device
) -> None:
    """A trace misses what a module does differently at a size of 1, such as a branch. Running both shows it."""

    def run(network: nn.Module) -> list[Any]:
        args, kwargs = pytree.tree_map_only(Input, lambda spec: example(spec, spec.min_shape, device), arguments)
        state = {name: buffer.clone() for name, buffer in network.named_buffers()}
        with _tracing(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            return list(pytree.tree_leaves(torch.func.functional_call(network, state, args, kwargs)))

    try:
        expected = run(module)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return  # the module does not take made-up values
    try:
        with quietly():
            traced = run(program.module(check_guards=False))
        for found, wanted in zip(traced, expected, strict=True):
            if isinstance(wanted, torch.Tensor):
                torch.testing.assert_close(found, wanted, rtol=0, atol=_rounding_of(wanted), equal_nan=True)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise Error(
            f"at min_shape the module does not do what torch.export traced at opt_shape: {error}\nRaise min_shape, and "
            "compile the smaller shape by itself."
        ) from error


def _rounding_of(result: torch.Tensor) -> float:
    """How far two runs of the same operators may differ, in proportion to the result, however small that is."""
    if not result.is_floating_point() or result.numel() == 0:
        return 0
    return max(8 * torch.finfo(result.dtype).eps, 1e-5) * result.abs().nan_to_num(0, 0).max().item()


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED]) | table
    whole = {f"aten.{name}" for name in _core.AtenProgram.operators()}
    einsum = table[torch.ops.aten.einsum.default]
    table = {op: function for op, function in table.items() if str(op) not in whole and op.namespace == "aten"}
    # PyTorch spells a product of two otherwise where a size is 1. For more it chooses their order, and one is a view.
    table[torch.ops.aten.einsum.default] = lambda equation, operands, **options: (
        NotImplemented if len(operands) == 2 else einsum(equation, operands, **options)
    )
    table |= dict.fromkeys([torch.ops.aten.index_fill.int_Scalar, torch.ops.aten.index_fill.int_Tensor], _index_fill)
    resizes = [getattr(torch.ops.aten, name.split(".")[1]) for name in sorted(whole) if name.endswith(".vec")]
    return table | {packet.vec: functools.partial(_resize_to_sizes, packet.default) for packet in resizes}


def _index_fill(x: torch.Tensor, axis: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """PyTorch's own decomposition is not functional unless x is row-major."""
    fill = value.to(x.device, x.dtype) if isinstance(value, torch.Tensor) else x.new_full((), value)
    rows = x if x.dim() else x[None]
    return torch.ops.aten.index_put(rows, [*[None] * (axis % rows.dim()), index.reshape(-1)], fill).view(x.shape)


def _resize_to_sizes(resize: Any, x: torch.Tensor, sizes: Sequence[Any] | None, *options: Any) -> Any:
    """A size that varies, times a factor such as 1.7, is no formula of integers. So Python computes it."""
    *corners, factors = options
    if sizes is not None:
        return NotImplemented
    pairs = list(zip(x.shape[2:], factors, strict=True))
    if all(isinstance(size, int) or is_short_fraction(factor) for size, factor in pairs):
        return NotImplemented
    return resize(x, [torch.sym_int(size * factor) for size, factor in pairs], *corners, *factors)


def decompose(program: ExportedProgram, kept: list[Selection]) -> ExportedProgram:
    """Removes mutation, and spells out the operators that isobit lacks and the user does not name."""
    table = {op: f for op, f in _decompositions().items() if not any(names.names_operator(op) for names in kept)}
    prepared = _in_place.prepared(program)
    try:
        with _tracing():
            decomposed = prepared.run_decompositions(table)
    except Exception as error:
        if "expected compiled_fn" in str(error) and (names := _in_place.changed_state_that_shares_memory(program)):
            others = ", ".join(map(repr, names[1:]))
            raise Error(
                f"the module changes '{names[0]}' in place, which shares memory with {others}, and "
                "PyTorch cannot make that functional. Keep one buffer, and take its views inside forward."
            ) from error
        raise Error(
            f"PyTorch cannot make the module's trace functional: {error}\nRewrite that step, without work in place if "
            "it has any."
        ) from error
    for position, (before, after) in enumerate(zip(_output_types(program), _output_types(decomposed), strict=True)):
        if before != after:
            raise Error(
                f"PyTorch's decompositions change the type and rank of output {position} from {before} to {after}. "
                "Name the operator that computes it in torch_executed_ops."
            )
    return decomposed


def _output_types(program: ExportedProgram) -> list[tuple[torch.dtype, int] | None]:
    outputs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    values = [getattr(node, "meta", {}).get("val") for spec, node in outputs if spec.kind.name == "USER_OUTPUT"]
    return [(value.dtype, value.dim()) if isinstance(value, torch.Tensor) else None for value in values]
