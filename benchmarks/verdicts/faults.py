"""Faults of the kinds that runtimes have. Each changes one node of an ONNX model, and keeps its tensors' names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Random = np.random.Generator
_COMPUTING = {
    "Add", "AveragePool", "BatchNormalization", "Clip", "Conv", "ConvTranspose", "Div", "Erf", "Exp", "Gemm",
    "GlobalAveragePool", "HardSwish", "InstanceNormalization", "LayerNormalization", "Log", "LogSoftmax", "MatMul",
    "MaxPool", "Mul", "ReduceMean", "Relu", "Resize", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh",
}  # fmt: skip


@dataclasses.dataclass
class Site:
    graph: onnx.GraphProto
    position: int
    value: NDArray[Any]
    """The honest value of the node's output."""

    @property
    def node(self) -> onnx.NodeProto:
        return self.graph.node[self.position]

    def attribute(self, name: str) -> Any:
        return next((attribute for attribute in self.node.attribute if attribute.name == name), None)

    def follow_with(self, operator: str, operand: Any = None, **attributes: Any) -> None:
        """The new node takes over the name of the output."""
        name = self.node.output[0]
        inputs = [f"{name}/before fault {self.position}"]
        self.node.output[0] = inputs[0]
        if operand is not None:
            inputs.append(f"{name}/fault")
            self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand, self.value.dtype), inputs[1]))
        self.position += 1
        self.graph.node.insert(self.position, helper.make_node(operator, inputs, [name], **attributes))


def _shared_bias(site: Site, random: Random) -> None:
    """From a quarter of the type's epsilon up to a tenth of the tensor's size, evenly in the logarithm."""
    size = np.sqrt(np.mean(np.square(site.value, dtype=np.float64)))
    site.follow_with(
        "Add", size * np.exp(random.uniform(np.log(float(np.finfo(site.value.dtype).eps) / 4), np.log(0.1)))
    )


def _dropped_clamp(site: Site, _: Random) -> None:
    site.node.op_type = "Identity"
    del site.node.input[1:]


def _shifted_pad(site: Site, _: Random) -> None:
    pads = site.attribute("pads").ints
    pads[len(pads) // 2 - 1] -= 1
    pads[-1] += 1


def _swapped_axes(site: Site, _: Random) -> None:
    rank = site.value.ndim
    site.follow_with("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])


def _wrong_epsilon(site: Site, random: Random) -> None:
    epsilon = site.attribute("epsilon")
    epsilon.f = random.choice(
        [usual for usual in (1e-3, 1e-4, 1e-5, 1e-6, 1e-12) if not np.isclose(usual / epsilon.f, 1)]
    )


def _unwritten_tile(site: Site, random: Random) -> None:
    written = np.ones(site.value.shape)
    corner = [random.integers(size) for size in site.value.shape]
    written[tuple(corner[:-2])][tuple(slice(i // 8 * 8, i // 8 * 8 + 8) for i in corner[-2:])] = 0
    site.follow_with("Mul", written)


def _float16_used(site: Site, _: Random) -> None:
    site.follow_with("Cast", to=onnx.TensorProto.FLOAT16)
    site.follow_with("Cast", to=onnx.TensorProto.FLOAT)


def _is_padded(site: Site) -> bool:
    pads = site.attribute("pads")
    # A pool's padding must stay shorter than its window.
    return bool(pads and min(pads.ints) > 0 and max(pads.ints) + 1 < min(site.attribute("kernel_shape").ints))


KINDS: dict[str, tuple[Callable[[Site], bool], Callable[[Site, Random], None]]] = {
    "a shared bias": (lambda site: True, _shared_bias),
    "a dropped clamp": (lambda site: site.node.op_type in ("Relu", "Clip"), _dropped_clamp),
    "a shifted pad": (_is_padded, _shifted_pad),
    "swapped axes": (
        lambda site: site.value.ndim > 1 and site.value.shape[-1] == site.value.shape[-2] > 1,
        _swapped_axes,
    ),
    "a wrong epsilon": (lambda site: site.attribute("epsilon") is not None, _wrong_epsilon),
    "one unwritten tile": (lambda site: True, _unwritten_tile),
    "float16 for float32": (lambda site: site.value.dtype == np.float32, _float16_used),
}


def plant(model: onnx.ModelProto, kind: str, values: Mapping[str, NDArray[Any]], random: Random) -> str | None:
    """Changes a random node that `kind` applies to, and returns its output's name. `values` are honest."""
    applies, change = KINDS[kind]
    sites = [
        Site(model.graph, position, values[node.output[0]])
        for position, node in enumerate(model.graph.node)
        if node.op_type in _COMPUTING and node.output[0] in values
    ]
    sites = [site for site in sites if site.value.dtype.kind == "f" and site.value.ndim and applies(site)]
    if not sites:
        return None
    site = sites[random.integers(len(sites))]
    change(site, random)
    return str(site.node.output[0])
