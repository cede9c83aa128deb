"""Runs PyTorch's custom operators inside engines.

An operator is a plugin of the same name. Its overload and its arguments other than tensors are the attribute "call",
so a saved engine needs only that the operator is defined again.
"""

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from isobit import _core
from isobit._core import Error
from isobit.torch._layout import inverse, storage_order
from isobit.torch._sizes import NoTermError

_VERSION = "1"  # as in src/aten/reader.cpp


def find_operator(name: str) -> Any:
    """From "namespace::name"."""
    namespace, _, own = name.partition("::")
    try:
        return getattr(getattr(torch.ops, namespace), own)
    except AttributeError:
        raise Error(f"the custom operator {name} is not defined; import the module that defines it first") from None


def describe(operator: Any, arguments: list[Any]) -> tuple[str, str, list[fx.Node]]:
    """The plugin's name, its attribute, and its tensors."""
    if operator.namespace == "isobit":
        raise NoTermError("it is compiled already")
    if torch.Tag.nondeterministic_seeded in operator.tags or operator.is_view or not operator._schema.returns:
        raise NoTermError("a plugin must be a function of its arguments that gives new tensors")
    tensors: list[fx.Node] = []

    def encode(given: Any) -> Any:
        if isinstance(given, fx.Node):
            if not isinstance(given.meta.get("val"), torch.Tensor):
                raise NoTermError("a plugin's arguments other than tensors must be fixed")
            tensors.append(given)
            return {"tensor": len(tensors) - 1, "order": storage_order(given.meta["val"])}
        if isinstance(given, list | tuple):
            return [encode(item) for item in given]
        if isinstance(given, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(given).removeprefix("torch.")}
        if isinstance(given, bool | int | float | str | None):
            return given
        raise NoTermError(f"a plugin cannot take the argument {given!r}")

    call = json.dumps({"overload": operator._overloadname, "arguments": encode(arguments)})
    return operator._schema.name, call, tensors


def handles(names: Iterable[str], device: torch.device) -> list[_core.Plugin]:
    def create(name: str) -> _core.Plugin:
        packet = find_operator(name)
        return _core.Plugin.create(name, _VERSION, _no_results, lambda given, _: _Kernel(packet, given, device))

    return [create(name) for name in names]


def _no_results(*_: object) -> Any:
    raise Error("the types of a custom operator's results come from its fake implementation; use isobit.torch")


def _decode(encoded: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(encoded, list):
        return [_decode(item, tensors) for item in encoded]
    if isinstance(encoded, dict):
        if "torch" in encoded:
            return getattr(torch, encoded["torch"])
        # A kernel may count on the layout that it gets in eager PyTorch, such as channels last.
        x, order = tensors[encoded["tensor"]], encoded["order"]
        return x if order == sorted(order) else x.permute(order).contiguous().permute(inverse(order))
    return encoded


class _Kernel:
    """One node's call."""

    def __init__(self, packet: Any, attributes: Mapping[str, Any], device: torch.device) -> None:
        call = json.loads(attributes["call"])
        self._operator, self._arguments = getattr(packet, call["overload"]), call["arguments"]
        self._keywords = [argument.name for argument in self._operator._schema.arguments if argument.kwarg_only]
        self._device = device
        self._compared = False

    def __call__(self, inputs: Sequence[_core.Tensor], outputs: Sequence[_core.Tensor], stream: int) -> None:
        on_gpu = self._device.type == "cuda"
        elsewhere = on_gpu and stream != torch.cuda.current_stream(self._device).cuda_stream
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if elsewhere else contextlib.nullcontext():
            sources, targets = (
                [torch.from_dlpack(tensor.capsule(self._device.index or 0)) for tensor in part]
                for part in (inputs, outputs)
            )
            if self._compared or (on_gpu and torch.cuda.is_current_stream_capturing()):
                self._fill(sources, targets)
            else:
                self._fill_and_compare(sources, targets)
                self._compared = True

    def _results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = _decode(self._arguments, tensors)
        count = len(values) - len(self._keywords)
        with torch.no_grad():
            results = self._operator(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))
        return [results] if isinstance(results, torch.Tensor) else pytree.tree_leaves(results)

    def _fill(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        results = self._results(sources)
        found, promised = ([(x.dtype, tuple(x.shape)) for x in tensors] for tensors in (results, targets))
        if found != promised:
            raise Error(f"{self._operator} gave {found}, and its fake implementation {promised}. Correct one of them.")
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    def _fill_and_compare(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        """With what the operator gives outside an engine, on tensors of PyTorch's own."""
        copies = [source.clone() for source in sources]
        self._fill(sources, targets)
        if not all(map(_same_bits, sources, copies)):
            raise Error(f"{self._operator} changes an input. List that in its mutates_args.")
        for target, eager in zip(targets, self._results(copies), strict=True):
            if _same_bits(target, eager):
                continue
            try:
                torch.testing.assert_close(target, eager, equal_nan=True)
            except AssertionError as error:
                raise Error(
                    f"{self._operator} gives one result inside the engine and another in eager PyTorch: {error}\nIf it "
                    "has state or draws random numbers, name it in torch_executed_ops."
                ) from None
            warnings.warn(
                f"{self._operator} does not give the same bits every time, so nor will the module.", stacklevel=1
            )


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (a, b)))
