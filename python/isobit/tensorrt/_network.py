"""A network is an ONNX model that the parser has read."""

import functools
from collections.abc import Iterator
from typing import ClassVar

from isobit._core import Error
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._enums import NetworkDefinitionCreationFlag
from isobit.tensorrt._layers import ILayer, ITensor
from isobit.tensorrt._model import Model


class INetworkDefinition(Object):
    _WITHOUT_EFFECT: ClassVar = {"error_recorder": _reasons.RAISES}
    _UNSUPPORTED: ClassVar = {
        "add_": _reasons.NO_LAYERS,
        "remove_tensor": _reasons.NO_LAYERS,
        "builder": "keep the Builder that created the network",
        **dict.fromkeys(("mark_output_for", "unmark_output_for"), "put a Shape node in the model, and mark its output"),
        **dict.fromkeys(
            ("mark_debug", "unmark_debug", "is_debug", "mark_unfused", "unmark_unfused"), _reasons.NO_DEBUG_TENSORS
        ),
    }
    name = ""
    has_implicit_batch_dimension = False
    has_explicit_precision = False
    error_recorder = None
    set_weights_name = without_effect(_reasons.REFIT)
    mark_weights_refittable = without_effect(_reasons.REFIT)
    unmark_weights_refittable = without_effect(_reasons.REFIT)
    are_weights_marked_refittable = without_effect(_reasons.REFIT)

    def __init__(self, flags: int) -> None:
        self._flags = flags
        self._parsed: Model | None = None
        self._tensors: dict[str, ITensor] = {}

    @property
    def _model(self) -> Model:
        if self._parsed is None:
            raise Error("the network holds no model; parse one with OnnxParser, and if that fails see its get_error(0)")
        return self._parsed

    def _tensor(self, name: str) -> ITensor:
        if name not in self._tensors:
            self._tensors[name] = ITensor(self._model, name)
        return self._tensors[name]

    @functools.cached_property
    def _layers(self) -> list[ILayer]:
        return [
            ILayer(
                node,
                [self._tensor(x) if x else None for x in node.inputs],
                [self._tensor(y) for y in node.outputs if y],
            )
            for node in self._model.outline.layers
        ]

    @property
    def num_inputs(self) -> int:
        return len(self._parsed.inputs) if self._parsed else 0

    @property
    def num_outputs(self) -> int:
        return len(self._parsed.outputs) if self._parsed else 0

    @property
    def num_layers(self) -> int:
        return len(self._layers) if self._parsed else 0

    def get_input(self, index: int) -> ITensor:
        return self._tensor(list(self._model.inputs)[index])

    def get_output(self, index: int) -> ITensor:
        return self._tensor(self._model.outputs[index])

    def get_layer(self, index: int) -> ILayer:
        return self._layers[index]

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._layers if self._parsed else ())

    def __len__(self) -> int:
        return self.num_layers

    def __bool__(self) -> bool:
        return True

    @property
    def flags(self) -> int:
        return self._flags

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self._flags >> int(flag) & 1)

    def mark_output(self, tensor: ITensor) -> None:
        if not self._own(tensor).is_network_output:
            self._model.outputs.append(tensor._name)

    def unmark_output(self, tensor: ITensor) -> None:
        self._model.outputs[:] = [name for name in self._model.outputs if name != self._own(tensor)._name]

    def _own(self, tensor: ITensor) -> ITensor:
        if not isinstance(tensor, ITensor) or tensor._model is not self._model:
            raise Error(f"{tensor!r} is not a tensor of this network; take one from a layer's get_output")
        return tensor
