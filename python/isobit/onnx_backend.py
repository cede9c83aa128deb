"""ONNX's Backend interface. This module needs the onnx package, which the rest of isobit does not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from isobit._build import build
from isobit._core import Error, StructuralInputsError, gpu_architecture
from isobit._engine import Engine

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    """A prepared model. If an input decides the graph's structure, the engine is built when its value arrives."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        constants = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in constants]
        self._fixed: dict[str, onnx.TensorProto] = {}
        self._structural: set[str] = set()
        self._engine = self._build()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, or in the model's order. The result's elements also have the outputs' names."""
        values = self._by_name(inputs)
        while True:
            fixed = {name: numpy_helper.from_array(values[name], name) for name in sorted(self._structural)}
            if self._engine is not None and fixed == self._fixed:
                break
            self._fixed, self._engine = fixed, None
            self._engine = self._build()
        results = self._engine.run({name: value for name, value in values.items() if name not in fixed}, **kwargs)
        names = [info.name for info in self._model.graph.output]
        outputs: tuple[Any, ...] = namedtupledict("Outputs", names)(*(results[name] for name in names))
        return outputs

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(listed) != len(self._inputs):
                raise Error(f"got {len(listed)} inputs; pass one for each of {self._inputs}")
            inputs = dict(zip(self._inputs, listed, strict=True))
        if missing := [name for name in self._inputs if name not in inputs]:
            raise Error(f"the inputs {missing} are missing; pass one for each of {self._inputs}")
        return {name: np.asarray(value) for name, value in inputs.items()}

    def _build(self) -> Engine | None:
        """None if it has found more structural inputs."""
        model = self._model
        if self._fixed:
            model = onnx.ModelProto()
            model.CopyFrom(self._model)
            model.graph.initializer.extend(self._fixed.values())
        try:
            return build(model, **self._options)
        except StructuralInputsError as error:
            needed = set(error.names) & set(self._inputs) - self._structural
            if not needed:
                raise
            self._structural |= needed
            return None


class _Backend(Backend):
    """Keyword arguments go to `isobit.build`. A device is "CPU", "CUDA" or "CUDA:1"."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        kind, _, number = device.partition(":")
        return _Prepared(model, {"target": kind.lower(), "device": int(number or 0), **kwargs})

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` has one array for each input that the node names. `opset_version` is the newest by default."""
        values = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in values.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), values, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.partition(":")
        return kind == "CPU" or (kind == "CUDA" and gpu_architecture(int(number or 0)) is not None)


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
