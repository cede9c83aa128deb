"""Decides what runs in engines, what runs in PyTorch, and in which order.

Nodes get levels: even ones run in PyTorch, and each odd one is an engine. A view, or a tensor that follows from
weights and sizes alone, *floats*: it is computed again wherever it is needed, and so never causes a copy or a cut.
"""

import collections
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from isobit.torch._selection import Selection
from isobit.torch._settings import Settings
from isobit.torch._sizes import NoTermError, Sizes, variables_in
from isobit.torch._steps import Steps, is_float, is_item, is_tensor

aten = torch.ops.aten
# A trace has these or not as its strides fall out, and these depend on whether the batch size is 1.
_COPIES = (aten.clone.default, aten.copy.default)
_NO_OPERATORS = (aten.sym_size.int, aten.sym_numel.default, aten._assert_async.default, aten._assert_async.msg)


class Reason(NamedTuple):
    """Why an operator runs in PyTorch."""

    text: str
    setting: Literal["torch_executed", "min_block_size"] | None = None
    """The user's setting that it follows from, if any."""


def is_view(node: fx.Node) -> bool:
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_write(node: fx.Node) -> bool:
    """The end of a functional graph copies new values into the inputs and buffers that the module mutates."""
    return node.target is aten.copy_.default and node.args[0].op in ("placeholder", "get_attr")


def _tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


class Partition:
    def __init__(self, graph: fx.Graph, sizes: Sizes, device: torch.device, settings: Settings) -> None:
        self.graph, self.sizes = graph, sizes
        self.steps = Steps(sizes, draws_random_numbers=settings.require_full_compilation)
        self.mutated = {node.args[0] for node in graph.nodes if is_write(node)}
        self.weights = {node for node in graph.find_nodes(op="get_attr") if is_tensor(node)} - self.mutated
        self.reasons: dict[fx.Node, Reason] = {}
        self.floating: set[fx.Node] = set()
        self.levels: dict[fx.Node, int] = {}
        """Of the nodes that are needed, in the graph's order."""

        operators = [node for node in graph.nodes if node.op == "call_function" and self._is_operator(node)]
        self._find_refusals(operators, settings)
        self._find_floating(operators, device)
        self._anchor_results(device)
        self._anchor_selections()
        self._assign_levels()
        while self._dissolve_small_parts(settings):
            self._assign_levels()

    def is_formula(self, node: fx.Node) -> bool:
        """A size that follows from variables, so that what it was read from is not needed."""
        value = node.meta.get("val")
        if node.op != "call_function" or not self.sizes.has_term(value):
            return False
        return all(self.sizes.variables[v].source is not node for v in variables_in(self.sizes.term(value)))

    def has_step(self, node: fx.Node) -> bool:
        owner = node.args[0] if is_item(node) else node
        return owner in self.steps.by_node and owner not in self.reasons

    def parts(self) -> dict[int, list[fx.Node]]:
        """The operators of each engine by its level, without those that float."""
        parts = collections.defaultdict(list)
        for node, level in self.levels.items():
            if self.has_step(node) and node not in self.floating and not is_item(node):
                parts[level].append(node)
        return dict(sorted(parts.items()))

    def fallbacks(self) -> dict[fx.Node, Reason]:
        return {node: self.reasons[node] for node in self.levels if node in self.reasons}

    @staticmethod
    def _is_operator(node: fx.Node) -> bool:
        """The rest is arithmetic on sizes, assertions and plumbing."""
        if is_item(node) or is_write(node) or node.target in _NO_OPERATORS:
            return False
        if is_float(node) and all(x.op == "placeholder" for x in filter(is_tensor, node.all_input_nodes)):
            return False  # how torch.compile passes a float
        return bool(_tensors_of(node)) or any(map(is_tensor, node.all_input_nodes))

    def _find_refusals(self, operators: list[fx.Node], settings: Settings) -> None:
        named_operators = Selection("torch_executed_ops", settings.torch_executed_ops)
        named_modules = Selection("torch_executed_modules", settings.torch_executed_modules)
        wide = Selection("keep_fp32", settings.keep_fp32)
        for node in operators:
            keeps_fp32 = wide.has_operator_of(node) | wide.has_module_of(node)
            if named_operators.has_operator_of(node) | named_modules.has_module_of(node):
                self.reasons[node] = Reason("named by the user", "torch_executed")
                continue
            try:
                self.steps.add(node).keep_fp32 = keeps_fp32
            except NoTermError as error:
                self.reasons[node] = Reason(str(error))
        described = list(self.steps.by_node)
        refusals = zip(described, self.steps.program(described).refusals(), strict=True)
        self.reasons |= {node: Reason(text) for node, text in refusals if text}
        for selection in (named_operators, named_modules, wide):
            selection.warn_of_unmatched()

    def _find_floating(self, operators: list[fx.Node], device: torch.device) -> None:
        constant = set(self.weights)
        for node in filter(self.has_step, operators):
            step = self.steps.by_node[node]
            whole = [node, *filter(is_item, node.users)]
            varying = [operand for operand in step.operands if operand not in constant and not is_float(operand)]
            if not varying and step.plugin_call is None and step.seeds is None:
                constant.update(whole)
                self.floating.update(whole)
                continue
            checked = [node, *(step.operands if step.plugin_call else varying)]
            if other := next((x.device for n in checked for x in _tensors_of(n) if x.device != device), None):
                self.reasons[node] = Reason(f"it has a tensor on {other}")
            elif is_view(node):
                self.floating.update(whole)

    def _anchor_results(self, device: torch.device) -> None:
        """A result that follows from weights alone still comes from an engine, and so has the same bits everywhere."""
        for node in self.graph.output_node().all_input_nodes:
            while node in self.floating and (is_view(node) or is_item(node)):
                node = node.args[0]
            if node in self.floating and all(x.device == device for x in _tensors_of(node)):
                self.floating -= {node, *filter(is_item, node.users)}

    def _anchor_selections(self) -> None:
        """An engine that returns only a class token, say, need not compute the other rows. Nothing else sees them."""
        for node in self.graph.output_node().all_input_nodes:
            if node.target is not aten.select.int or node not in self.floating:
                continue
            source = node.args[0]
            while source in self.floating and is_view(source) and len(source.users) == 1:
                source = source.args[0]
            if self.has_step(source) and source not in self.floating and len(source.users) == 1:
                self.floating.remove(node)

    def _needs(self, node: fx.Node) -> Iterator[fx.Node]:
        def sources(variables: Iterator[int]) -> Iterator[fx.Node]:
            return (self.sizes.variables[variable].source for variable in variables)

        if self.is_formula(node):
            yield from sources(variables_in(self.sizes.term(node.meta["val"])))
            return
        has_step = self.has_step(node) and not is_item(node)
        yield from (x for x in node.all_input_nodes if not (has_step and self.steps.float_formula(x)))
        if has_step:
            yield from sources(iter(self.steps.variables_of(node)))
            for operand in filter(is_tensor, self.steps.by_node[node].operands):
                yield from sources(variables_in(self.sizes.shape(operand.meta["val"])))

    def _assign_levels(self) -> None:
        needs = {node: list(self._needs(node)) for node in self.graph.nodes}
        live: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            if node in live or node.is_impure():
                live.update([node, *needs[node]])
        self.levels = {}
        last_effect = 0
        for node in self.graph.nodes:
            if node not in live:
                continue
            level = max((self.levels.get(needed, 0) for needed in needs[node]), default=0)
            if node not in self.floating and not self.is_formula(node):
                level += (level + self.has_step(node)) % 2
                if node in self.reasons and node.is_impure():  # random numbers are drawn in the module's order
                    level = last_effect = max(level, last_effect)
            self.levels[node] = level

    def _dissolve_small_parts(self, settings: Settings) -> bool:
        if not self.fallbacks():
            return False
        least = max(settings.min_block_size, 1)
        small = [part for part in self.parts().values() if sum(n.target not in _COPIES for n in part) < least]
        reason = Reason(f"its part is below min_block_size={least}", "min_block_size")
        self.reasons |= {node: reason for part in small for node in part}
        return bool(small)
