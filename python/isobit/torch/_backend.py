"""The back end of `torch.compile`.

Dynamo passes weights as arguments, and reuses a graph for every module of one class. Engines hold their weights, so
each graph is compiled when it is first called with a set of them, and refitted when one of those has changed.
"""

import importlib.metadata
import importlib.util
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from isobit.torch import _export, _floats, _pipeline, _settings
from isobit.torch._changes import Watch
from isobit.torch._module import CompiledModule
from isobit.torch._settings import Settings


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    if mode is not None:
        warnings.warn(f"isobit has no use for mode={mode!r} (engines are always tuned CUDA graphs).", stacklevel=1)
    return backend_with(_settings.parse(options or {}))(graph, examples)


def backend_with(settings: Settings) -> Callable[[fx.GraphModule, Sequence[Any]], Any]:
    def isobit(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        _floats.open_float_arguments()
        return _Variants(graph, examples, settings).call

    return isobit


def register() -> None:
    """For a package that is not installed, and so has no entry point; and under the names that scripts have."""
    names = [] if importlib.metadata.entry_points(group="torch_dynamo_backends", name="isobit") else ["isobit"]
    if importlib.util.find_spec("torch_tensorrt") is None:
        names += ["tensorrt", "torch_tensorrt"]
    for name in names:
        torch._dynamo.register_backend(lambda *arguments, **named: backend(*arguments, **named), name=name)


class _Frozen(nn.Module):
    """The graph as a module that owns its weights, and reads sizes from its tensors."""

    def __init__(self, variants: "_Variants", arguments: Sequence[Any]) -> None:
        super().__init__()
        self.graph_module, self._variants = variants.graph, variants
        self._numbers = {position: arguments[position].item() for position in variants.numbers}
        for position, name in variants.weight_names.items():
            self.register_buffer(name, arguments[position].detach())

    def forward(self, *inputs: Any) -> Any:
        variants = self._variants
        values = dict(zip(variants.inputs, inputs, strict=True))
        values |= {position: getattr(self, name) for position, name in variants.weight_names.items()}
        values |= {position: values[tensor].shape[axis] for position, (tensor, axis) in variants.sizes.items()}
        values |= {position: _Number(number) for position, number in self._numbers.items()}
        return self.graph_module(*(values[position] for position in range(len(values))))


@dataclass
class _Number:
    value: float

    def item(self) -> float:
        return self.value


@dataclass
class _Variant:
    module: CompiledModule
    frozen: list[int]
    """The positions of the weights that the graph does not itself change."""
    watch: Watch


class _Variants:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self.graph, self._settings = graph, settings
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in nodes]
        self.weights = [i for i, node in enumerate(nodes) if _is_weight(node, examples[i])]
        self.weight_names = {i: f"weight_{nodes[i].name}" for i in self.weights}
        floats = {i: node for i, node in enumerate(nodes) if _floats.is_float(node) and i not in self.weights}
        self.numbers = [i for i, node in floats.items() if not _floats.can_be_input(node)]
        """The floats that are constants of the engines."""
        self._number_names = [nodes[i].name for i in self.numbers]
        _floats.with_tensor_exponents(graph)
        self._axes = {
            i: {axis: size.node.expr for axis, size in enumerate(value.shape) if _varies(size)}
            for i, value in enumerate(traced)
            if isinstance(value, torch.Tensor) and i not in self.weights
        }
        places = {expr: (i, axis) for i, axes in self._axes.items() for axis, expr in axes.items()}
        self.sizes = {i: places[x.node.expr] for i, x in enumerate(traced) if _varies(x) and x.node.expr in places}
        self.inputs = sorted(set(range(len(nodes))) - {*self.weights, *self.numbers, *self.sizes})
        self._by_weights: dict[tuple[Any, ...], list[_Variant]] = {}
        self._lock = threading.Lock()

    def call(self, *arguments: Any) -> Any:
        if self._settings.dryrun and self._by_weights:
            return self.graph(*arguments)
        key = (*[id(arguments[i]) for i in self.weights], *[arguments[i].item().hex() for i in self.numbers])
        inputs = [arguments[i] for i in self.inputs]
        for variant in self._by_weights.get(key, ()):
            if variant.module._signature.takes(inputs):  # Dynamo's guards may allow more than the second trace's
                if variant.watch.has_changed(arguments):
                    warnings.warn("a weight has changed, so isobit refits its engines, which is slow.", stacklevel=1)
                    self._refit(variant, arguments)
                return variant.module.forward(*inputs)
        with self._lock:
            if any(
                known != key and known[: len(self.weights)] == key[: len(self.weights)] for known in self._by_weights
            ):
                warnings.warn(
                    f"isobit compiles again for each value of {', '.join(self._number_names)}, which is slow. Pass it "
                    "in a tensor; or as an argument, if only arithmetic, comparisons and fills use it.",
                    stacklevel=1,
                )
            module = self._compile(arguments)
            if key not in self._by_weights:
                for position in self.weights:  # its id may come to mean another tensor
                    weakref.finalize(arguments[position], _forget, weakref.ref(self), key)
            variants = self._by_weights.setdefault(key, [])
            if self._settings.dryrun:
                return self.graph(*arguments)
            live = {buffer.data_ptr() for buffer in module.buffers()}
            frozen = [position for position in self.weights if arguments[position].data_ptr() not in live]
            variants.append(_Variant(module, frozen, Watch(arguments, frozen)))
        return module(*inputs)

    def _refit(self, variant: _Variant, arguments: Sequence[Any]) -> None:
        with self._lock:
            variant.module = self._compile(arguments, variant.module)
            variant.watch = Watch(arguments, variant.frozen)

    def _compile(self, arguments: Sequence[Any], old: CompiledModule | None = None) -> Any:
        module, inputs = _Frozen(self, arguments), tuple(arguments[i] for i in self.inputs)
        device = _export.choose_device(module, inputs, None)
        varying = [
            self._axes.get(i, [0] if type(arguments[i]) is int and arguments[i] >= 0 else []) for i in self.inputs
        ]
        program = _export.export_like(module, inputs, varying)
        return _pipeline.compile_program(program, None, [], device, self._settings, old._runtimes() if old else None)


def _forget(owner: "weakref.ref[_Variants]", key: tuple[Any, ...]) -> None:
    if variants := owner():
        variants._by_weights.pop(key, None)


def _varies(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _is_weight(node: fx.Node, example: object) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") is not None
    return isinstance(example, nn.Parameter) or (is_static and "_buffers" in str(node.target))
