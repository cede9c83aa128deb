"""How a compiled module is called, and which inputs it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit.torch._layout import Layout
from isobit.torch._sizes import Term, evaluate, is_variable

_MOST_REMEMBERED = 1024


@dataclass(frozen=True)
class Port:
    """One leaf of the arguments: a tensor, an integer that may vary, or a value that the trace fixed."""

    name: str
    dtype: torch.dtype | None = None
    shape: list[Term] | None = None
    """Of a tensor; or the one term of an integer."""
    device: torch.device | None = None
    value: Any = None
    is_mutated: bool = False
    layout: Layout = ()
    needs_layout: bool = False
    """Whether another layout would change the values that the module gives, or leaves in its inputs."""

    def layout_lists(self) -> tuple[list[int], list[int]]:
        return [axis for axis, _ in self.layout], [spacing for _, spacing in self.layout]

    def layout_message(self) -> str:
        return (
            f"the strides of input '{self.name}' decide whether the module works on a view or on a copy, and are not "
            "those that it was compiled for. Pass that layout, or compile and save it with an example of this one."
        )


@dataclass
class Signature:
    ports: list[Port]
    ranges: dict[int, tuple[int, int]]
    """By variable."""
    typical: dict[int, int]
    device: torch.device
    in_spec: Any
    out_spec: Any
    parameters: list[str]
    """The names of the arguments that can be passed by position."""
    guards: Callable[..., None] | None
    """The further conditions of the trace. It raises if one fails."""
    _accepted: set[tuple[Any, ...]] = field(default_factory=set)

    def __post_init__(self) -> None:
        args, kwargs = pytree.tree_unflatten([None] * len(self.ports), self.in_spec)
        self._count, self._keywords = len(args), list(kwargs)
        self._is_flat = not kwargs and all(leaf is None for leaf in args)
        self._mutates = any(port.is_mutated for port in self.ports)
        results = pytree.tree_unflatten([None] * self.out_spec.num_leaves, self.out_spec)
        self._returns_leaf = results is None
        self._returns_tuple = type(results) is tuple and all(leaf is None for leaf in results)

    def unflatten(self, results: tuple[Any, ...]) -> Any:
        if self._returns_leaf:
            return results[0]
        return results if self._returns_tuple else pytree.tree_unflatten(results, self.out_spec)

    def takes_only_tensors(self) -> bool:
        return self._is_flat and all(port.dtype is not None for port in self.ports)

    def verify_arguments(self, args: Sequence[Any]) -> None:
        self.verify(self.flatten(args, {}))

    def names(self) -> list[str]:
        """Of the positional arguments, and then of the others."""
        unnamed = (f"input{i}" for i in range(len(self.parameters), self._count))
        return [*self.parameters[: self._count], *unnamed, *self._keywords]

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """An argument may come by position or by name, whichever way it came when it was traced."""
        if self._is_flat and not kwargs and len(args) == self._count:
            return args
        named = dict(zip(self.parameters[self._count :], args[self._count :], strict=False))
        repeated = len(args) > self._count + len(named) or not named.keys().isdisjoint(kwargs)
        named |= kwargs
        positional = [
            *args[: self._count],
            *(named.pop(n) for n in self.parameters[len(args) : self._count] if n in named),
        ]
        try:
            if repeated:
                raise ValueError("there are too many arguments")
            leaves: list[Any] = self.in_spec.flatten_up_to((tuple(positional), named))
        except ValueError as error:
            expected = pytree.tree_unflatten([port.name for port in self.ports], self.in_spec)
            raise Error(
                f"the module was compiled for the arguments {expected[0]} and {expected[1]}, and these differ: {error} "
                "Pass the same structure, or compile for this one."
            ) from None
        return leaves

    def check(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Returns them outside autograd."""
        tracked = self.accept(leaves)
        if self._mutates:
            self._expect_no_alias(leaves)
        return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves] if tracked else leaves

    def takes(self, leaves: Sequence[Any]) -> bool:
        try:
            self.accept(leaves)
        except Error:
            return False
        return True

    def accept(self, leaves: Sequence[Any]) -> bool:
        """As `verify`, but quick for what it has seen. Returns whether one of them requires a gradient."""
        key: Any = ()
        tracked = False
        for x in leaves:
            if isinstance(x, torch.Tensor):
                key += (x.shape, x.dtype, x.device)
                tracked = tracked or x.requires_grad
            else:
                key += (type(x), x if isinstance(x, int | float | str | None) else object())
        if key not in self._accepted:
            self.verify(leaves)
            if len(self._accepted) == _MOST_REMEMBERED:
                self._accepted.clear()
            self._accepted.add(key)
        return tracked

    def verify(self, leaves: Sequence[Any]) -> None:
        """The sizes may be symbolic, and then this adds its conditions to the trace."""
        shapes = [self._sizes(port, leaf) for port, leaf in zip(self.ports, leaves, strict=True)]
        pairs = [
            (port, shape, axis, term)
            for port, shape in zip(self.ports, shapes, strict=True)
            for axis, term in enumerate(port.shape or ())
        ]
        known: dict[int, Any] = {}
        for _, shape, axis, term in pairs:
            if is_variable(term):
                known.setdefault(term[1], shape[axis])
        for port, shape, axis, term in pairs:
            size, wanted = shape[axis], evaluate(term, known.__getitem__)
            least, most = self.ranges[term[1]] if is_variable(term) else (wanted, wanted)
            if size != wanted or size < least or size > most:
                allowed = wanted if size != wanted else f"from {least} to {most}"
                raise Error(
                    f"input '{port.name}' has the shape {tuple(shape)}, and its axis {axis} must be {allowed}. Compile "
                    "with an Input whose min_shape and max_shape include it."
                )
        if self.guards is not None:
            try:
                self.guards(*leaves)
            except AssertionError as error:
                raise Error(
                    f"the trace of the module does not hold here ({error}). Compile for these shapes."
                ) from None

    def _sizes(self, port: Port, leaf: Any) -> Sequence[Any]:
        if port.dtype is not None:
            fits = isinstance(leaf, torch.Tensor) and leaf.dtype == port.dtype and leaf.dim() == len(port.shape or ())
            if not fits:
                found = f"{leaf.dtype} with {leaf.dim()} axes" if isinstance(leaf, torch.Tensor) else repr(leaf)
                raise Error(
                    f"input '{port.name}' is {found}, and the module takes {port.dtype} with {len(port.shape or ())} "
                    "axes. Convert it, or compile for it."
                )
            if leaf.device != port.device:
                raise Error(
                    f"input '{port.name}' is on {leaf.device}, and the module was compiled for {port.device}. Move it, "
                    f"or compile with device='{leaf.device}'."
                )
            return list(leaf.shape)
        if port.shape is not None and isinstance(leaf, int | torch.SymInt):
            return [leaf]
        if port.shape is not None or type(leaf) is not type(port.value) or leaf != port.value:
            wanted = repr(port.value) if port.shape is None else "an integer"
            raise Error(f"input '{port.name}' is {leaf!r}, and the module was compiled for {wanted}. Compile it again.")
        return []

    def _expect_no_alias(self, leaves: Sequence[Any]) -> None:
        spans = [(port, _span(x)) for port, x in zip(self.ports, leaves, strict=True) if port.dtype is not None]
        for port, (start, end) in spans:
            for other, (other_start, other_end) in spans if port.is_mutated else ():
                if other is not port and max(start, other_start) < min(end, other_end):
                    raise Error(
                        f"the module changes its input '{port.name}', which shares memory with '{other.name}'. Pass a "
                        "clone of one of them."
                    )


def _span(x: torch.Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.data_ptr(), x.data_ptr() + (reach * x.element_size() if x.numel() else 0)
