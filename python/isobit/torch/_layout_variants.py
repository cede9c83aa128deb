"""For a module that behaves differently when its inputs have other strides.

`x.contiguous().relu_()` changes a row-major x, and leaves a transposed one alone. A trace holds only one of the two.
"""

import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from isobit.torch import _export
from isobit.torch._layout import Layout, layout_of
from isobit.torch._signature import Signature

_compiling = threading.Lock()


class _Flat(nn.Module):
    """Runs a program on its own copy of the frozen weights. It takes and gives the leaves of arguments and results."""

    def __init__(self, program: ExportedProgram, frozen: Iterable[str]) -> None:
        super().__init__()
        with _export.quietly():
            self.module, self._in_spec = program.module(check_guards=False), program.call_spec.in_spec
        for name in frozen:
            path, _, last = name.rpartition(".")
            owner, weight = self.module.get_submodule(path), operator.attrgetter(name)(self.module).detach().clone()
            delattr(owner, last)
            owner.register_buffer(last, weight)

    def forward(self, *inputs: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(inputs, self._in_spec)
        return tuple(pytree.tree_leaves(self.module(*args, **kwargs)))


class LayoutVariants:
    """Compiles the program again at the first call with each further layout of the inputs at `positions`."""

    def __init__(
        self,
        program: ExportedProgram,
        frozen: Iterable[str],
        signature: Signature,
        positions: list[int],
        compile_program: Callable[[ExportedProgram], Any],
    ) -> None:
        self._source, self._compile = _Flat(program, frozen), compile_program
        self._ports, self._positions = signature.ports, positions
        self._traced = tuple(self._ports[position].layout for position in positions)
        self._by_layouts: dict[tuple[Layout, ...], list[Any]] = {}

    def module_for(self, leaves: Sequence[Any]) -> Any:
        """A compiled module that takes and gives leaves; or None, if the first trace holds."""
        layouts = tuple(layout_of(leaves[position]) for position in self._positions)
        if layouts == self._traced:
            return None
        with _compiling:
            modules = self._by_layouts.setdefault(layouts, [])
            if (module := next((module for module in modules if module._signature.takes(leaves)), None)) is None:
                modules.append(module := self._compile_for(leaves))
            return module

    def _compile_for(self, leaves: Sequence[Any]) -> Any:
        names = ", ".join(repr(self._ports[position].name) for position in self._positions)
        warnings.warn(
            f"the strides of {names} decide whether the module works on a view or on a copy, so isobit compiles it "
            "again for those of this call. To avoid that, compile it with examples of this layout.",
            stacklevel=1,
        )
        varying = [[a for a, term in enumerate(port.shape or ()) if not isinstance(term, int)] for port in self._ports]
        with torch.inference_mode(False):
            return self._compile(_export.export_like(self._source, leaves, varying))
