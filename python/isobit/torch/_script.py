"""Runs a TorchScript module in Python, so that torch.export can trace it with symbolic sizes."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from isobit._core import Error


@dataclass(frozen=True)
class _Size:
    """A number that a trace holds in a tensor. It stays a number for as long as only arithmetic is done on it."""

    value: Any


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" or (a >= 0 and b > 0) else -(-a // b)


def _returning_first(change: Callable[..., object]) -> Callable[..., Any]:
    return lambda container, *arguments: (change(container, *arguments), container)[1]


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "neg": operator.neg,
    "detach": lambda a: a,
}
# Overloads that no tensor kernel stands behind, and whose built-in forms would fix a symbolic size or copy a list.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    "__and__": operator.and_,
    "__contains__": operator.contains,
    "__derive_index": lambda index, start, step: start + index * step,
    "__getitem__": operator.getitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__or__": operator.or_,
    "_set_item": _returning_first(operator.setitem),
    "add_": operator.iadd,
    "append": _returning_first(list.append),
    "Bool": bool,
    "device": lambda x: x.device if isinstance(x, torch.Tensor) else torch.device(x),
    "dim": lambda x: x.dim(),
    "div": _divide,
    "dtype": lambda x: x.dtype,
    "extend": list.extend,
    "Float": torch.sym_float,
    "floordiv": operator.floordiv,
    "format": lambda text, *values: text,  # only ever the message of an exception
    "insert": list.insert,
    "Int": torch.sym_int,
    "items": lambda mapping: list(mapping.items()),
    "keys": list,
    "layout": lambda x: x.layout,
    "len": len,
    "list": list,
    "numel": lambda x: x.numel(),
    "pop": lambda container, *key: container.pop(*key),
    "remainder": operator.mod,
    "ScalarImplicit": lambda x: x.item() if isinstance(x, torch.Tensor) else x,
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "slice": lambda items, start, end, step: items[start:end:step],
    "values": lambda mapping: list(mapping.values()),
    "warn": lambda *_: None,
}
_READS_NUMBER = ("Bool", "Float", "Int", "ScalarImplicit")
_QUERIES = ("device", "dim", "dtype", "layout", "len", "numel", "size", *_READS_NUMBER)
_ENUMERATIONS = {
    "ScalarType": (
        torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
        torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32,
        torch.bfloat16,
    ),
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}  # fmt: skip
_PLUMBING: dict[str, Callable[[list[Any]], Any]] = {
    "prim::DictConstruct": lambda values: [dict(zip(values[::2], values[1::2], strict=True))],
    "prim::ListConstruct": lambda values: [values],
    "prim::ListUnpack": lambda values: values[0],
    "prim::NumToTensor": lambda values: [_Size(values[0])],
    "prim::TupleConstruct": lambda values: [tuple(values)],
    "prim::TupleIndex": lambda values: [values[0][values[1]]],
    "prim::TupleUnpack": lambda values: values[0],
    "prim::unchecked_cast": lambda values: values,
    "prim::Uninitialized": lambda values: [None],
}


class ScriptInterpreter(nn.Module):
    """As in Torch-TensorRT, a float32 module takes 16-bit inputs, and then gives results of that type."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        self._graph, self._root = script.inlined_graph, script._c
        self._names: dict[int, str] = {}
        for name, tensor in (*script.named_parameters(), *script.named_buffers()):
            self._names[id(tensor)] = name.replace(".", "_") + f"_{len(self._names)}"
            self.register_buffer(self._names[id(tensor)], tensor)
        self._is_float32 = {x.dtype for x in self.buffers() if x.is_floating_point()} == {torch.float32}
        self._arguments = script.forward.schema.arguments[1:]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature([inspect.Parameter(argument.name, kind) for argument in self._arguments])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self.signature.bind_partial(*args, **kwargs).arguments
        if missing := [a.name for a in self._arguments if a.name not in given and not a.has_default_value()]:
            raise Error(f"the TorchScript module needs the argument {missing[0]}; add it to the inputs")
        values = [given.get(argument.name, argument.default_value) for argument in self._arguments]
        types = {x.dtype for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_floating_point()}
        if self._is_float32 and types in ({torch.float16}, {torch.bfloat16}):
            half = types.pop()
            return _converted(self._call(_converted(values, half, torch.float32)), torch.float32, half)
        return self._call(values)

    def _call(self, values: list[Any]) -> Any:
        return _as_tensors(self._run(self._graph, [self._root, *values], {})[0])

    def _run(self, block: Any, arguments: list[Any], known: dict[int, Any]) -> list[Any]:
        known.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            results = self._results(node, [known[value.unique()] for value in node.inputs()], known)
            known.update(zip((value.unique() for value in node.outputs()), results, strict=True))
        return [known[value.unique()] for value in block.outputs()]

    def _results(self, node: Any, values: list[Any], known: dict[int, Any]) -> Any:
        kind = node.kind()
        if kind in _PLUMBING:
            return _PLUMBING[kind](values)
        if kind == "prim::Constant":
            return [_constant(node)]
        if kind == "prim::GetAttr":
            return [self._attribute(values[0], node.s("name"))]
        if kind == "prim::SetAttr" and values[1] is self._attribute(values[0], node.s("name")):
            return []  # `self.count += 1` has already changed the tensor
        if kind == "prim::If":
            return self._run(list(node.blocks())[0 if values[0] else 1], [], known)
        if kind == "prim::Loop":
            limit, proceed, *state = values
            iteration = 0
            while proceed and iteration < limit:
                proceed, *state = self._run(next(node.blocks()), [iteration, *state], known)
                iteration += 1
            return state
        if kind == "prim::RaiseException":
            raise Error(f"the TorchScript module refuses these inputs: {values[0]}")
        result = _call_operator(node, values)
        return result if node.outputsSize() > 1 else [result] * node.outputsSize()

    def _attribute(self, owner: Any, name: str) -> Any:
        found = owner.getattr(name)
        return getattr(self, self._names[id(found)]) if id(found) in self._names else found


def _constant(node: Any) -> Any:
    if node.output().type().kind() == "FunctionType":
        return None  # its calls are inlined
    value = node.output().toIValue()
    if isinstance(value, torch.Tensor) and value.dim() == 0 and value.dtype == torch.int64:
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            return _Size(value.item())
    return value


def _converted(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, tree)


def _as_tensors(tree: Any) -> Any:
    def tensor(size: _Size) -> torch.Tensor:
        whole = isinstance(size.value, int | torch.SymInt)
        return torch.scalar_tensor(size.value, dtype=torch.int64 if whole else torch.float32)

    return pytree.tree_map_only(_Size, tensor, tree)


def _call_operator(node: Any, values: list[Any]) -> Any:
    namespace, name = node.kind().split("::")
    if node.schema() == "(no schema)":
        raise Error(f"the TorchScript node {node.kind()} is not supported; compile the module that it was made from")
    if name == "_convolution":  # the same with cuDNN's switches, and without symbolic sizes
        return torch.convolution(*values[:9])
    schema = torch._C.parse_schema(node.schema())
    if namespace in ("aten", "prim"):
        numbers = [value.value if isinstance(value, _Size) else value for value in values]
        has_tensors = any(isinstance(value, torch.Tensor) for value in values)
        has_sizes = any(isinstance(value, _Size) for value in values)
        if has_sizes and not has_tensors and name.removesuffix("_") in _ON_SIZES:
            return _Size(_ON_SIZES[name.removesuffix("_")](*numbers))
        if name in _READS_NUMBER:
            return _IN_PYTHON[name](*(x.item() if isinstance(x, torch.Tensor) else x for x in numbers))
        takes_tensor = any(argument.type.kind() == "TensorType" for argument in schema.arguments)
        if name in _IN_PYTHON and (name in _QUERIES or not takes_tensor):
            return _IN_PYTHON[name](*(_as_tensors(values) if name in _QUERIES and has_sizes else values))
    args, kwargs = [], {}
    for argument, value in zip(schema.arguments, _as_tensors(values), strict=True):
        members = _ENUMERATIONS.get(str(argument.real_type).removeprefix("Optional[").removesuffix("]"))
        given = members[value] if members and isinstance(value, int) else value
        if argument.kwarg_only:
            kwargs[argument.name] = given
        else:
            args.append(given)
    return getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")(*args, **kwargs)
