"""An engine's layers, which are its kernels."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object
from isobit.tensorrt._enums import LayerInformationFormat
from isobit.tensorrt._ports import Ports


def layer_name(kernel: Mapping[str, Any]) -> str:
    return f"{kernel['kind']}: " + " + ".join(node["name"] or node["type"] for node in kernel["fused"])


class EngineInspector(Object):
    """It shows the profile of its `execution_context`, or else the first, at the `opt` shapes."""

    _WITHOUT_EFFECT: ClassVar = {"error_recorder": _reasons.RAISES}
    execution_context: Any = None
    error_recorder = None

    def __init__(self, ports: Ports) -> None:
        self._ports = ports

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        layer = self._layers()[layer_index]
        if format == LayerInformationFormat.JSON:
            return json.dumps(layer)
        return ", ".join(f"{key}: {value}" for key, value in layer.items())

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        layers, bindings = self._layers(), list(self._ports.by_name)
        if format == LayerInformationFormat.JSON:
            return json.dumps({"Layers": layers, "Bindings": bindings})
        return "\n".join(["Layers:", *(layer["Name"] for layer in layers), "", "Bindings:", *bindings, ""])

    def _layers(self) -> list[dict[str, str]]:
        profile = self.execution_context.active_optimization_profile if self.execution_context else 0
        return [
            {
                "Name": layer_name(kernel),
                "LayerType": kernel["kind"],
                "TacticName": kernel["config"],
                "Shape": kernel["shape"],
                "Metadata": "".join(f"[ONNX Layer: {node['name']}]" for node in kernel["fused"]),
            }
            for kernel in self._ports.description["kernels"]
            if kernel["profile"] == profile
        ]
