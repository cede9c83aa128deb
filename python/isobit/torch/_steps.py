"""Describes the nodes of a graph to the C++ reader."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from isobit import _core
from isobit.torch import _plugins
from isobit.torch._sizes import NoTermError, Sizes, Term, variables_in

_UNUSED = -1
_DTYPES = {"float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"}
_RANDOM = {"bernoulli", "rand", "rand_like", "randn", "randn_like"}
# The name of each in src/aten/call.cpp, and a second operand where it has none.
_FLOAT_OPERATIONS: dict[Any, tuple[Any, ...]] = {
    operator.add: ("+",),
    operator.sub: ("-",),
    operator.mul: ("*",),
    operator.truediv: ("/",),
    operator.pow: ("**",),
    operator.neg: ("*", -1.0),
    torch.sym_float: ("*", 1.0),
    torch.sym_sqrt: ("**", 0.5),
    torch._sym_sqrt: ("**", 0.5),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float(node: object) -> bool:
    """A Python float that varies. An engine takes it as a formula, or else as a float64 tensor without axes."""
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.SymFloat)


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of an operator's results."""
    return node.target is operator.getitem


def all_arguments(node: fx.Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of the schema, with its value."""
    for position, argument in enumerate(node.target._schema.arguments):
        given = position < len(node.args)
        yield argument, node.args[position] if given else node.kwargs.get(argument.name, argument.default_value)


@dataclass
class Step:
    op: str
    arguments: list[tuple[str, Term, bool]]
    operands: list[fx.Node]
    results: list[int]
    plugin_call: str | None
    keep_fp32: bool = False
    seeds: int | None = None
    """The key of a random operator's seed, which is one more input of its engine."""


class Steps:
    """Gives each tensor a key, and each node that an engine might run a step."""

    def __init__(self, sizes: Sizes, *, draws_random_numbers: bool) -> None:
        self.sizes, self._draws_random_numbers = sizes, draws_random_numbers
        self.by_node: dict[fx.Node, Step] = {}
        self._keys: dict[object, int] = {}
        self.types: dict[int, tuple[str, list[Term]]] = {}

    def key(self, node: fx.Node) -> int:
        return self._key((node.args[0], node.args[1]) if is_item(node) else node, node.meta["val"])

    def new_key(self, dtype: str, shape: list[Term]) -> int:
        self.types[len(self.types)] = (dtype, shape)
        return len(self.types) - 1

    def add(self, node: fx.Node) -> Step:
        """Raises NoTermError if the node cannot even be described."""
        if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
            raise NoTermError("isobit does not have this operator")
        value = node.meta.get("val")
        if node.target.namespace == "aten":
            op, call = node.target.__name__, None
            arguments = [
                (argument.name, self._term(given), argument.has_default_value() and given != argument.default_value)
                for argument, given in all_arguments(node)
            ]
            operands = [x for x in node.all_input_nodes if is_tensor(x) or (is_float(x) and not self.float_formula(x))]
        else:
            op, call, operands = _plugins.describe(node.target, [given for _, given in all_arguments(node)])
            arguments = [("", self._term(operand), False) for operand in operands]
        if isinstance(value, list | tuple):
            used = range(len(value)) if call else {user.args[1] for user in node.users if is_item(user)}
            results = [self._key((node, i), item) if i in used else _UNUSED for i, item in enumerate(value)]
        else:
            if not is_tensor(node):
                raise NoTermError("it gives something other than tensors")
            results = [self._key(node, value)]
        step = self.by_node[node] = Step(op, arguments, operands, results, call)
        if self._draws_random_numbers and op.partition(".")[0] in _RANDOM:
            step.seeds = self.new_key("int64", [1])
            step.arguments.append(("seeds", ("tensor", step.seeds), False))
        return step

    def float_formula(self, node: fx.Node) -> Term | None:
        """Of a float that follows from sizes. The engine computes it, and so treats it as it would at fixed sizes."""
        if not is_float(node) or node.target not in _FLOAT_OPERATIONS:
            return None

        def term(given: Any) -> Term | None:
            value = given.meta.get("val") if isinstance(given, fx.Node) else given
            if self.sizes.has_term(value):
                return self.sizes.term(value)
            return value if isinstance(value, float) else self.float_formula(given)

        name, *constants = _FLOAT_OPERATIONS[node.target]
        operands = [*map(term, node.args), *constants]
        return None if None in operands else ("float", name, *operands)

    def variables_of(self, node: fx.Node) -> list[int]:
        """Those that its arguments need."""
        return [v for _, term, _ in self.by_node[node].arguments for v in variables_in(term)]

    def program(self, nodes: Iterable[fx.Node]) -> _core.AtenProgram:
        program = _core.AtenProgram()
        for variable in self.sizes.variables:
            program.add_variable(variable.name, variable.least, variable.typical, variable.most)
        self.append(program, nodes)
        return program

    def append(self, program: _core.AtenProgram, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            step = self.by_node[node]
            self.declare(
                program, [*map(self.key, step.operands), *step.results, _UNUSED if step.seeds is None else step.seeds]
            )
            program.add_step(node.name, step.op, step.arguments, step.results, step.plugin_call, step.keep_fp32)

    def declare(self, program: _core.AtenProgram, keys: Iterable[int]) -> None:
        for key in keys:
            if key != _UNUSED:
                program.add_tensor(key, *self.types[key])

    def _key(self, identity: object, value: object) -> int:
        if identity not in self._keys and isinstance(value, torch.SymFloat):
            self._keys[identity] = self.new_key("float64", [])
        if identity not in self._keys:
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                raise NoTermError("it takes or gives something other than dense tensors")
            if dtype_name(value.dtype) not in _DTYPES:
                raise NoTermError(f"isobit does not have the type {dtype_name(value.dtype)}")
            self._keys[identity] = self.new_key(dtype_name(value.dtype), self.sizes.shape(value))
        return self._keys[identity]

    def _term(self, given: Any) -> Term:
        if is_tensor(given):
            return "tensor", self.key(given)
        if is_float(given):
            return self.float_formula(given) or ("number", self.key(given))
        if isinstance(given, fx.Node):
            if not isinstance(given.meta.get("val"), int | torch.SymInt):
                raise NoTermError("an argument is a number that is computed in Python")
            return self.sizes.term(given.meta["val"])
        if isinstance(given, list | tuple):
            return [self._term(item) for item in given]
        if isinstance(given, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return str(given)
        if not isinstance(given, bool | int | float | str | None) or (isinstance(given, int) and given >= 2**63):
            raise NoTermError(f"the argument {given!r} is not supported")
        return given
