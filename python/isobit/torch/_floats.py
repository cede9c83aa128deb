"""The Python floats of a graph from Dynamo: which are inputs of the engines, and which are constants in them.

A constant may give other bits than an input of the same value, since patterns and the precision setting look at it.
Dynamo makes a float a constant until it has seen a second value. Here its role follows from the code alone.
"""

import math
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo, source
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

# The functions and methods that both torch.export and an engine can give a float of unknown value.
_TAKE_ANY_FLOAT = {
    "add", "clamp", "clamp_max", "clamp_min", "clip", "div", "divide", "eq", "fill", "floor_divide", "floordiv", "fmod",
    "full", "full_like", "ge", "gt", "iadd", "imul", "isub", "itruediv", "le", "leaky_relu", "lt", "masked_fill", "mod",
    "mul", "multiply", "ne", "new_full", "pow", "remainder", "rsub", "sub", "subtract", "true_divide", "truediv",
    "where",
}  # fmt: skip
_ARITHMETIC = {"_sym_sqrt", "abs", "add", "mul", "neg", "pos", "sub", "sym_max", "sym_min", "truediv"}


def open_float_arguments() -> None:
    """Makes Dynamo trace again if it has fixed a float argument at its first value."""
    if TracingContext.try_get() is None or not torch._dynamo.config.automatic_dynamic_shapes:
        return  # with dynamic=False, every value is a constant
    translator, opened = InstructionTranslator.current_tx(), False
    seen = pgo.get_code_state()[pgo.CodeId.make(translator.f_code)].automatic_dynamic
    for origin in {guard.originating_source for guard in TracingContext.get().guards_context.dynamo_guards}:
        entry = seen.get(origin.name) if _is_argument(origin) else None
        if entry is not None and type(entry.scalar) is float and math.isfinite(entry.scalar):
            entry.scalar, opened = pgo.auto_dynamic, True
    if opened:
        raise TensorifyScalarRestartAnalysis


def _is_argument(origin: Any) -> bool:
    """Or an item of one; but no attribute, global or variable of a closure."""
    while isinstance(origin, source.GetItemSource | source.DictGetItemSource):
        origin = origin.base
    return isinstance(origin, source.LocalSource) and not origin.is_derefed_cell_contents


def is_float(placeholder: fx.Node) -> bool:
    """Dynamo passes one that may vary in a tensor on the host."""
    value = placeholder.meta.get("example_value")
    is_wrapped = isinstance(value, torch.Tensor) and value.dtype == torch.float64 and value.device.type == "cpu"
    return is_wrapped and all(user.op == "call_method" and user.target == "item" for user in placeholder.users)


def can_be_input(placeholder: fx.Node) -> bool:
    pending = list(placeholder.users)
    while pending:
        for user in pending.pop().users:
            value = user.meta.get("example_value")
            if isinstance(value, torch.SymFloat) and _name(user) in _ARITHMETIC:
                pending.append(user)
            elif user.op != "output" and not (isinstance(value, torch.Tensor) and _name(user) in _TAKE_ANY_FLOAT):
                return False
    return "grapharg" in placeholder.meta and _is_argument(placeholder.meta["grapharg"].source)


def with_tensor_exponents(graph: fx.GraphModule) -> None:
    """torch.export asks whether a float exponent is 1, which it cannot know."""
    for node in graph.graph.nodes:
        has_float = any(isinstance(x.meta.get("example_value"), torch.SymFloat) for x in node.all_input_nodes)
        if _name(node) == "pow" and has_float and isinstance(result := node.meta.get("example_value"), torch.Tensor):
            operands, writes = (*node.args, *node.kwargs.values()), node.target == "pow_"
            node.op, node.target, node.args, node.kwargs = (
                "call_function",
                _power,
                (*operands, result.dtype, writes),
                {},
            )
    graph.recompile()


def _power(base: Any, exponent: Any, dtype: torch.dtype, writes: bool) -> torch.Tensor:
    tensor = base if isinstance(base, torch.Tensor) else exponent
    options = {"dtype": torch.promote_types(dtype, torch.float32), "device": tensor.device}
    operands = (torch.scalar_tensor(x, **options) if isinstance(x, torch.SymFloat) else x for x in (base, exponent))
    power = torch.pow(*operands).to(dtype)
    return tensor.copy_(power) if writes else power


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix("_")
