"""Work in place, in a program that is not yet functional: which tensors share memory, and what follows from that."""

import collections
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit.torch._layout import inverse, is_dense, storage_order
from isobit.torch._steps import all_arguments, is_item, is_tensor

aten = torch.ops.aten
# These give a view or a copy, as their operand's strides fall out.
_VIEW_OR_COPY = (aten.contiguous, aten.flatten, aten.ravel, aten.reshape, aten.reshape_as)
# PyTorch cannot make a write through these functional, or not exactly: it zeroes what `unfold` skips, for example.
_WITHOUT_INVERSE = (aten.as_strided, aten.broadcast_to, aten.expand, aten.expand_as, aten.unfold)
_AXES_IN_PLACE = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.swapaxes_.default: aten.transpose.int,
    aten.swapdims_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
_DROPOUTS = (aten.alpha_dropout, aten.dropout, aten.feature_alpha_dropout, aten.feature_dropout)
# A `with torch.autocast` or the like in a trace, and the position of its body among its arguments.
_REGIONS = {wrap_with_autocast: 4, wrap_with_set_grad_enabled: 1}


class RecordIdleCopies(TorchFunctionMode):
    """Keeps `contiguous` in a trace even where it returns its operand, since at other strides it would not."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.contiguous, aten.contiguous.default):
            return aten.contiguous.default(aten.alias.default(args[0]), **kwargs)
        if function is torch.Tensor.to and kwargs.get("memory_format") is not None:
            return function(aten.alias.default(args[0]), *args[1:], **kwargs)
        return function(*args, **kwargs)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _storages(node: fx.Node) -> set[int]:
    values = pytree.tree_leaves(node.meta.get("val"))
    return {x.untyped_storage()._cdata for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided}


def _may_copy(node: fx.Node) -> bool:
    return _packet(node) in _VIEW_OR_COPY or (_packet(node) is aten.to and "memory_format" in node.kwargs)


def _changes_shape_in_place(node: fx.Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, torch._ops.OpOverload) or _changes_shape_in_place(node):
        return []
    written = [given for argument, given in all_arguments(node) if argument.alias_info and argument.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


def _is_item_of_list(node: fx.Node) -> bool:
    """Of an operator such as `broadcast_tensors`, each of whose results views the operand in its place."""
    return is_item(node) and _packet(node.args[0]) in (aten.broadcast_tensors, aten.meshgrid)


def _viewed_by(node: fx.Node, storages: set[int]) -> fx.Node | None:
    """The operand that lies in one of these storages."""
    if _is_item_of_list(node):
        return node.args[0].args[0][node.args[1]]
    if _packet(node) in _DROPOUTS:
        return node.args[0] if _is_idle_dropout(node) else None
    viewed = next((x for x in (*_written_by(node), *node.all_input_nodes) if storages & _storages(x)), None)
    is_new_tuple = viewed is not None and not is_tensor(viewed) and _viewed_by(viewed, storages) is None
    return None if is_new_tuple else viewed


def _is_idle_dropout(node: fx.Node) -> bool:
    """It returns its operand, where PyTorch's decomposition returns a copy."""
    return _packet(node) in _DROPOUTS and not (node.args[1] and node.args[2])


def _lineage(node: fx.Node, through_copies: bool = False) -> list[fx.Node]:
    """The node, the one that it is a view of, and so on to the one that owns the memory."""
    nodes, storages = [node], _storages(node)
    while True:
        if through_copies and _may_copy(node):
            node = node.args[0]
            storages = _storages(node)
        elif (viewed := _viewed_by(node, storages)) is not None:
            storages = _storages(viewed) if _is_idle_dropout(node) else storages
            node = viewed
        else:
            return nodes
        nodes.append(node)


def _inlined(module: fx.GraphModule, graph: fx.Graph, operands: Sequence[Any] | None = None) -> Any:
    """Copies the module's nodes into `graph`, with those of its regions in their places. Returns its results."""
    placeholders = module.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = {} if operands is None else dict(zip(placeholders, operands, strict=True))
    for node in module.graph.nodes:
        if node.target in _REGIONS:
            body = _REGIONS[node.target]
            given = fx.map_arg(node.args[body + 1 :], values.__getitem__)
            values[node] = _inlined(module.get_submodule(node.args[body].target), graph, given)
        elif is_item(node) and node.args[0].target in _REGIONS:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op != "output" and node not in values:
            values[node] = graph.node_copy(node, values.__getitem__)
    return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)


def inputs_whose_layout_matters(program: ExportedProgram) -> dict[int, bool]:
    """The positions of the inputs whose strides decide whether something is a view or a copy, where that shows.

    With each: whether it shows in values, and not only in whether a result is a view of an input.
    """
    graph = fx.Graph()
    graph.output(_inlined(program.graph_module, graph))
    specs = zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    inputs = [node for spec, node in specs if spec.kind.name == "USER_INPUT"]
    deciding = _decided_by_strides(graph)
    for node in reversed(graph.nodes):
        if node in deciding and _storages(node):  # a size does not depend on strides
            deciding |= {operand: deciding[node] or deciding.get(operand, False) for operand in node.all_input_nodes}
    return {position: deciding[node] for position, node in enumerate(inputs) if node in deciding and _storages(node)}


def changed_state_that_shares_memory(program: ExportedProgram) -> list[str]:
    """The name of a buffer or weight that the program changes, and those of others in its storage; or no names."""
    graph = fx.Graph()
    graph.output(_inlined(program.graph_module, graph))
    state = program.state_dict | program.constants
    specs = zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    tensors = {node: spec.target for spec, node in specs if isinstance(state.get(spec.target), torch.Tensor)}
    storages = {
        name: state[name].untyped_storage()._cdata for name in tensors.values() if torch._C._has_storage(state[name])
    }
    for changed in (tensors.get(_lineage(target)[-1]) for node in graph.nodes for target in _written_by(node)):
        if others := [name for name in storages if name != changed and storages[name] == storages.get(changed)]:
            return [str(changed), *others]
    return []


def _decided_by_strides(graph: fx.Graph) -> dict[fx.Node, bool]:
    """The nodes whose operand's strides show, and whether that is in values."""
    deciding: dict[fx.Node, bool] = {node: True for node in graph.nodes if _packet(node) is aten.as_strided}
    for result in graph.output_node().all_input_nodes:
        if (lineage := _lineage(result, through_copies=True))[-1].op == "placeholder":
            deciding |= {node: False for node in lineage if _may_copy(node)}
    return deciding | dict.fromkeys(_copies_that_writes_show(graph), True)


def _copies_that_writes_show(graph: fx.Graph) -> Iterator[fx.Node]:
    """Those of `_may_copy` with a later write on one side, and after that a reader on the other."""
    if not any(map(_written_by, graph.nodes)):
        return
    # For each owner of memory, the nodes that may share it, each with the possible copies that lead to it.
    families: dict[fx.Node, dict[fx.Node, frozenset[fx.Node]]] = collections.defaultdict(dict)
    owners: dict[fx.Node | None, fx.Node] = {}
    for node in graph.nodes:
        viewed = node.args[0] if _may_copy(node) else _viewed_by(node, _storages(node))
        family = families[owners.setdefault(node, owners.get(viewed, node))]
        copies = frozenset() if viewed is None else family[viewed]
        family[node] = copies | {node} if _may_copy(node) else copies
    for owner, family in families.items():
        writes = [(user, node) for node in family for user in node.users if node in _written_by(user)]
        for copied in filter(_may_copy, family):
            for write, target in writes:
                others = (node for node in family if (copied in family[node]) != (copied in family[target]))
                outlives = owner.op == "placeholder" and copied in family[target]
                if write > copied and (outlives or any(user >= write for node in others for user in node.users)):
                    yield copied
                    break


def prepared(program: ExportedProgram) -> ExportedProgram:
    """The same program, without what PyTorch would get wrong in making it functional."""
    nodes = (node for module in _graph_modules(program) for node in module.graph.nodes)
    if not any(_is_idle_dropout(x) or _written_by(x) or _packet(x) is aten.as_strided for x in nodes):
        return program
    program = copy.copy(program)
    program._graph_module, original = copy.deepcopy(program.graph_module), program.graph
    for node, twin in zip(original.nodes, program.graph.nodes, strict=True):
        twin.name = node.name  # a copy renames some, and the program's signature refers to them
    for module in _graph_modules(program):
        _prepare(module.graph)
        module.recompile()
    return program


def _graph_modules(program: ExportedProgram) -> list[fx.GraphModule]:
    return [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]


def _is_input_itself(node: fx.Node) -> bool:
    *steps, owner = _lineage(node)
    return owner.op == "placeholder" and all(_written_by(step) or _changes_shape_in_place(step) for step in steps)


def _prepare(graph: fx.Graph) -> None:
    for node in graph.nodes:
        # Later nodes name its result, so a plain view does the same, and leaves the owner its traced shape.
        if node.target in _AXES_IN_PLACE and not _is_input_itself(node.args[0]):
            node.target = _AXES_IN_PLACE[node.target]
    deciding = _decided_by_strides(graph)
    owners = {node: _lineage(node.args[0])[-1] for node in deciding}
    strided = {owner for node, owner in owners.items() if _packet(node) is aten.as_strided}
    for write, target in ((node, target) for node in list(graph.nodes) for target in _written_by(node)):
        lineage = _lineage(target)
        if _storages(write) == _storages(target):
            write.replace_all_uses_with(target)
        traced = lineage[-1].meta["val"]
        if lineage[-1] in strided and (not is_dense(traced) or traced.storage_offset() != 0):
            raise Error(
                f"'{write.name}' changes a part of a larger tensor, which as_strided views too. That cannot be traced; "
                "pass a clone of it, or use slices."
            )
        if any(_packet(view) in _WITHOUT_INVERSE or _is_item_of_list(view) for view in lineage[:-1]):
            _write_by_positions(write, lineage)
        elif _packet(write) is not aten.copy_ and (deciding or not _is_row_major(traced)):
            # A functional operator chooses its result's layout, and only `copy` keeps that of its operand.
            _insert_after(write, aten.copy_.default, target, _divert(write, target))
    for owner in set(owners.values()):
        if owner.op != "placeholder" and is_dense(owner.meta["val"]):  # a decomposition may give another layout
            relaid = _insert_after(owner, _in_order, owner, storage_order(owner.meta["val"]))
            owner.replace_all_uses_with(relaid, lambda user, relaid=relaid: user is not relaid)
    for node in filter(_is_idle_dropout, graph.nodes):
        node.target, node.args = aten.alias.default, node.args[:1]
    for node in graph.find_nodes(op="call_function", target=aten.fill_diagonal_.default):
        node.replace_all_uses_with(_insert_after(node, _fill_diagonal, *node.args, **node.kwargs))
        graph.erase_node(node)


def _is_row_major(x: torch.Tensor) -> bool:
    return is_dense(x) and storage_order(x) == list(range(x.dim()))


def _insert_after(place: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    with place.graph.inserting_after(place):
        node = place.graph.call_function(function, args, kwargs)
    node.meta = {key: value for key, value in place.meta.items() if key in ("nn_module_stack", "stack_trace")}
    return node


def _divert(write: fx.Node, target: fx.Node) -> fx.Node:
    """Lets it change a copy instead, and returns that."""
    with write.graph.inserting_before(write):
        changed = write.graph.call_function(aten.clone.default, (target,))
    write.replace_input_with(target, changed)
    return changed


def _write_by_positions(write: fx.Node, lineage: list[fx.Node]) -> None:
    """Puts the new values into the owner, at the positions that the same views pick from a count of its elements."""
    *views, owner = lineage
    if views[0].meta["val"].dtype != owner.meta["val"].dtype:
        raise Error(f"'{write.name}' writes through views that change the type and the strides. Use slices instead.")
    order = storage_order(owner.meta["val"])
    positions = _insert_after(write, _count_like, owner, order)
    for view in reversed(views):
        if _is_item_of_list(view):
            whole, item = view.args
            operands = _insert_after(positions, _in_place_of, whole.args[0], item, positions)
            results = _insert_after(operands, whole.target, operands, **whole.kwargs)
            positions = _insert_after(results, operator.getitem, results, item)
        elif not _written_by(view) and _packet(view) not in (aten.to, aten.type_as, *_DROPOUTS):
            counted = {x: x for x in view.all_input_nodes} | {lineage[lineage.index(view) + 1]: positions}
            args, kwargs = fx.map_arg((view.args, view.kwargs), counted.__getitem__)
            positions = _insert_after(positions, view.target, *args, **kwargs)
    _insert_after(positions, _put, owner, order, positions, _divert(write, views[0]))


def _fill_diagonal(x: torch.Tensor, value: Any, wrap: bool = False) -> torch.Tensor:
    """PyTorch's own goes through as_strided, with the strides of the trace."""
    rows, *others = torch.meshgrid([torch.arange(size, device=x.device) for size in x.shape], indexing="ij")
    rows = rows % (x.shape[1] + 1) if wrap else rows
    return x.masked_fill_(functools.reduce(torch.logical_and, (rows == other for other in others)), value)


def _in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return x.permute(order).contiguous().permute(inverse(order))


def _in_place_of(tensors: Sequence[torch.Tensor], item: int, positions: torch.Tensor) -> list[torch.Tensor]:
    return [positions if i == item else positions.new_empty(x.shape) for i, x in enumerate(tensors)]


def _count_like(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.permute(order).shape).permute(inverse(order))


def _put(owner: torch.Tensor, order: list[int], positions: torch.Tensor, values: torch.Tensor) -> None:
    stored = owner.permute(order)
    stored.copy_(stored.reshape(-1).index_put((positions.reshape(-1),), values.reshape(-1)).view(stored.shape))
