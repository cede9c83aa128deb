"""PyTorch's symbolic sizes as terms: an integer, ("variable", position) or (operation, a, b)."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

Term = Any
UNBOUNDED = 1 << 40
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
# By the name of SymPy's or PyTorch's class.
_FORMULAS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
_FORMULAS |= {"Min": "min", "Max": "max"}


@dataclass
class Variable:
    name: str
    least: int
    typical: int
    most: int
    source: fx.Node
    axis: int | None
    """None if the source is itself a size."""


class NoTermError(Exception):
    """A value has no form that an engine can take."""


class Sizes:
    """The variables of a graph. Each size that no formula over earlier ones gives is a new one."""

    def __init__(self, graph: fx.Graph, ranges: dict[Any, Any]) -> None:
        self.variables: list[Variable] = []
        self._terms: dict[Any, Term] = {}
        self._ranges = ranges
        inputs = [found for node in graph.find_nodes(op="placeholder") for found in _sizes_of(node)]
        plain = [found for found in inputs if found[0].node.expr.is_Symbol]
        others = [found for node in graph.nodes for found in _sizes_of(node)]
        for size, node, axis in (*plain, *inputs, *others):
            if not self.has_term(size):
                self._add_variable(size, node, axis)

    def term(self, size: int | torch.SymInt) -> Term:
        return size if isinstance(size, int) else self._convert(size.node.expr)

    def has_term(self, size: object) -> bool:
        try:
            return isinstance(size, int | torch.SymInt) and self.term(size) is not None
        except NoTermError:
            return False

    def shape(self, tensor: torch.Tensor) -> list[Term]:
        return [self.term(size) for size in tensor.shape]

    def _add_variable(self, size: torch.SymInt, node: fx.Node, axis: int | None) -> None:
        expr = size.node.expr
        bounds = self._ranges.get(expr) or size.node.shape_env.bound_sympy(expr)
        if axis is None and bounds.lower < 0:
            return  # it travels to an engine as the size of a tensor
        least, most = (int(min(max(bound, 0), UNBOUNDED)) for bound in (bounds.lower, bounds.upper))
        if not expr.is_Symbol:
            least = 0
        elif node.op == "placeholder" and least <= 2 and axis is not None:
            least = 1  # PyTorch traces as if every size were at least 2
        typical = max(least, 1) if size.node.hint is None else int(size.node.hint)
        name = node.name if axis is None else f"{node.name}[{axis}]"
        self._terms[expr] = ("variable", len(self.variables))
        self.variables.append(Variable(name, least, min(typical, most), most, node, axis))

    def _convert(self, expr: Any) -> Term:
        if expr not in self._terms:
            self._terms[expr] = self._formula(expr)
        return self._terms[expr]

    def _formula(self, expr: Any) -> Term:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if kind in _FORMULAS:
            return functools.reduce(lambda a, b: (_FORMULAS[kind], a, b), map(self._convert, expr.args))
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return functools.reduce(lambda a, b: ("*", a, b), [self._convert(expr.args[0])] * int(expr.args[1]))
        if kind in ("FloorToInt", "CeilToInt") and type(expr.args[0]).__name__ == "IntTrueDiv":
            a, b = map(self._convert, expr.args[0].args)
            return ("//", a if kind == "FloorToInt" else ("+", a, ("+", b, -1)), b)
        raise NoTermError(f"the size {expr} is no formula of integers")


def is_short_fraction(factor: float) -> bool:
    """Whether its product with a size is exact, in float32's ratio as in float64."""
    return float(factor * 1024).is_integer() and factor < 1024


def _sizes_of(node: fx.Node) -> Iterator[tuple[torch.SymInt, fx.Node, int | None]]:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield value, node, None
    elif isinstance(value, torch.Tensor):
        yield from ((size, node, axis) for axis, size in enumerate(value.shape) if isinstance(size, torch.SymInt))


def variables_in(term: Term) -> Iterator[int]:
    """Also in a list of terms, or in an argument that holds some."""
    if isinstance(term, tuple) and term[0] == "variable":
        yield term[1]
    elif isinstance(term, list | tuple):
        for item in term:
            yield from variables_in(item)


def is_variable(term: Term) -> bool:
    """JSON turns a term's tuples into lists."""
    return not isinstance(term, int) and term[0] == "variable"


def evaluate(term: Term, variable: Callable[[int], Any], apply: Callable[..., Any] = lambda f, a, b: f(a, b)) -> Any:
    if isinstance(term, int):
        return term
    if is_variable(term):
        return variable(term[1])
    return apply(OPERATIONS[term[0]], evaluate(term[1], variable, apply), evaluate(term[2], variable, apply))
