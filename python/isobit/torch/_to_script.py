"""A compiled module as TorchScript. It is scripted and not traced, so that its sizes stay dynamic.

PyTorch 2.16 has `script`, `save` and `load` only in the modules that define them, and no longer in `torch.jit`.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit.torch import _export
from isobit.torch._signature import Port, Signature
from isobit.torch._sizes import evaluate, is_variable

_BUILT_IN = {torch.sym_min: min, torch.sym_max: max, torch.sym_float: float, torch.sym_not: operator.not_}


def script(root: fx.GraphModule, signature: Signature) -> torch.jit.ScriptModule:
    graph = fx.Graph()
    args, kwargs = pytree.tree_unflatten(signature.ports, signature.in_spec)
    arguments = list(zip(signature.names(), [*args, *kwargs.values()], strict=True))
    placeholders = [graph.placeholder(name, _type_of(tree)) for name, tree in arguments]
    leaves = [leaf for node, (_, tree) in zip(placeholders, arguments, strict=True) for leaf in _leaves(node, tree)]
    _check(graph, signature, leaves)
    _add_guards(graph, signature, leaves)

    values = dict(zip(root.graph.find_nodes(op="placeholder"), leaves, strict=True))
    graph.output(_plain(pytree.tree_unflatten(graph.graph_copy(root.graph, values), signature.out_spec)))
    for node in graph.nodes:
        if node.target is torch.ops.aten.full.default and isinstance(node.args[1], bool):
            node.update_kwarg("dtype", node.kwargs.get("dtype") or torch.bool)  # TorchScript would infer another
        if node.op == "call_function":
            node.target = _scriptable(node.target)
    try:
        with _export.quietly():
            return torch.jit._script.script(fx.GraphModule(root, graph))
    except Exception as error:
        raise Error(f"TorchScript cannot hold this module: {error}\nUse output_format='exported_program'.") from error


def _add_guards(graph: fx.Graph, signature: Signature, leaves: list[fx.Node]) -> None:
    if signature.guards is None:
        return
    tracer = fx.proxy.GraphAppendingTracer(graph)
    pairs = zip(signature.ports, leaves, strict=True)
    try:
        signature.guards(*(port.value if port.shape is None else fx.Proxy(leaf, tracer) for port, leaf in pairs))
    except (fx.proxy.TraceError, TypeError) as error:
        raise Error(
            "TorchScript cannot hold the conditions on this module's shapes; use output_format='exported_program'"
        ) from error


def _scriptable(target: Any) -> Any:
    return getattr(target, "overloadpacket", _BUILT_IN.get(target, target))


def _type_of(tree: Any) -> Any:
    if isinstance(tree, Port):
        return torch.Tensor if tree.dtype is not None else int if tree.shape is not None else type(tree.value)
    types = [_type_of(item) for item in (tree.values() if isinstance(tree, dict) else tree)]
    if isinstance(tree, tuple):
        return tuple[tuple(types)]  # type: ignore[misc]
    item = types[0] if types else torch.Tensor
    return dict[str, item] if isinstance(tree, dict) else list[item]  # type: ignore[valid-type]


def _leaves(node: fx.Node, tree: Any) -> list[fx.Node]:
    if isinstance(tree, Port):
        return [node]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [
        leaf for key, item in items for leaf in _leaves(node.graph.call_function(operator.getitem, (node, key)), item)
    ]


def _plain(tree: Any) -> Any:
    """TorchScript has no subclasses of the containers."""
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    return tree


def _check(graph: fx.Graph, signature: Signature, leaves: list[fx.Node]) -> None:
    """The parts in PyTorch hold only for the sizes and values that were traced, and nothing else checks theirs."""

    def call(function: Any, *operands: Any) -> fx.Node:
        return graph.call_function(_scriptable(function), operands)

    def expect(port: Port, compare: Any, a: Any, b: Any) -> None:
        call(torch._assert, call(compare, a, b), f"input '{port.name}' is not one that the module was compiled for")

    sizes = []
    for port, leaf in zip(signature.ports, leaves, strict=True):
        if port.dtype is not None:
            expect(port, operator.eq, graph.call_method("dim", (leaf,)), len(port.shape or ()))
            if port.needs_layout:
                fits = call(torch.ops.isobit.has_layout, leaf, *port.layout_lists())
                call(torch._assert, call(bool, fits), port.layout_message())
            sizes += [
                (port, graph.call_method("size", (leaf, axis)), term) for axis, term in enumerate(port.shape or ())
            ]
        elif port.shape is not None:
            sizes += [(port, leaf, term) for term in port.shape]
        elif port.value is not None:
            expect(port, operator.eq, leaf, port.value)
    known = {term[1]: size for _, size, term in sizes if is_variable(term)}
    for port, size, term in sizes:
        expect(port, operator.eq, size, evaluate(term, known.__getitem__, call))
        if is_variable(term):
            expect(port, operator.ge, size, signature.ranges[term[1]][0])
            expect(port, operator.le, size, signature.ranges[term[1]][1])
