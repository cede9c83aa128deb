"""The tensors and the layers of a network. A layer is a node of the ONNX model."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from isobit import _core
from isobit._core import Error
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._enums import DATA_TYPES, NUMPY_NAMES, DataType, LayerType, TensorFormat, TensorLocation
from isobit.tensorrt._model import Model
from isobit.tensorrt._values import Dims

_OPERATORS = {
    LayerType.ACTIVATION: "Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign "
    "Tanh ThresholdedRelu",
    LayerType.CAST: "Cast CastLike",
    LayerType.CONCATENATION: "Concat",
    LayerType.CONSTANT: "Constant",
    LayerType.CONVOLUTION: "Conv",
    LayerType.CUMULATIVE: "CumSum",
    LayerType.DECONVOLUTION: "ConvTranspose",
    LayerType.DEQUANTIZE: "DequantizeLinear",
    LayerType.EINSUM: "Einsum",
    LayerType.ELEMENTWISE: "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub "
    "Sum Xor",
    LayerType.FILL: "ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range",
    LayerType.GATHER: "Gather GatherElements GatherND",
    LayerType.GRID_SAMPLE: "GridSample",
    LayerType.IDENTITY: "Dropout Identity",
    LayerType.LRN: "LRN",
    LayerType.MATRIX_MULTIPLY: "Gemm MatMul",
    LayerType.NMS: "NonMaxSuppression",
    LayerType.NON_ZERO: "NonZero",
    LayerType.NORMALIZATION: "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization",
    LayerType.ONE_HOT: "OneHot",
    LayerType.PARAMETRIC_RELU: "PRelu",
    LayerType.POOLING: "AveragePool LpPool MaxPool",
    LayerType.QUANTIZE: "QuantizeLinear",
    LayerType.REDUCE: "GlobalAveragePool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
    LayerType.RESIZE: "Resize Upsample",
    LayerType.REVERSE_SEQUENCE: "ReverseSequence",
    LayerType.SCALE: "BatchNormalization",
    LayerType.SCATTER: "Scatter ScatterElements ScatterND",
    LayerType.SELECT: "Where",
    LayerType.SHAPE: "Shape Size",
    LayerType.SHUFFLE: "DepthToSpace Flatten Reshape SpaceToDepth Transpose",
    LayerType.SLICE: "Expand Pad Slice Split Tile",
    LayerType.SOFTMAX: "LogSoftmax Softmax",
    LayerType.SQUEEZE: "Squeeze",
    LayerType.TOPK: "ArgMax ArgMin TopK",
    LayerType.UNARY: "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Not "
    "Reciprocal Round Sign Sin Sinh Sqrt Tan",
    LayerType.UNSQUEEZE: "Unsqueeze",
}
_LAYER_TYPES = {operator: kind for kind, operators in _OPERATORS.items() for operator in operators.split()}
_ROW_MAJOR = 1 << int(TensorFormat.LINEAR)


class ITensor(Object):
    """A name or a type takes effect if the tensor is an input or an output. Only an input's shape can be set."""

    _FIXED: ClassVar = {
        "location": "every tensor lies where the engine runs",
        "broadcast_across_batch": _reasons.EXPLICIT_BATCH,
        "dynamic_range": _reasons.OWN_SCALES,
    }
    _UNSUPPORTED: ClassVar = {"set_dynamic_range": _reasons.OWN_SCALES, "get_dimension_name": "read the ONNX model"}
    location = TensorLocation.DEVICE
    broadcast_across_batch = False
    dynamic_range = None
    reset_dynamic_range = without_effect("no tensor has a range")
    set_dimension_name = without_effect("isobit finds out which sizes are equal")

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name

    @property
    def name(self) -> str:
        return self._model.names.get(self._name, self._name)

    @name.setter
    def name(self, name: str) -> None:
        self._model.names[self._name] = name

    @property
    def dtype(self) -> DataType:
        return DATA_TYPES[self._model.dtype_of(self._name)]

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._model.types[self._name] = NUMPY_NAMES[dtype]

    @property
    def shape(self) -> Dims:
        return Dims(self._model.shape_of(self._name))

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if self.is_network_input:
            self._model.set_input_shape(self._name, list(Dims(shape)))
        elif Dims(shape) != self.shape:
            raise Error(f"the shape of {self.name!r} follows from those of the inputs; set one of those")

    @property
    def allowed_formats(self) -> int:
        return _ROW_MAJOR

    @allowed_formats.setter
    def allowed_formats(self, mask: int) -> None:
        if not mask & _ROW_MAJOR:
            raise Error(
                f"{self.name!r} is always row-major; allow TensorFormat.LINEAR, or put a Transpose in the model"
            )

    @property
    def is_network_input(self) -> bool:
        return self._name in self._model.inputs

    @property
    def is_network_output(self) -> bool:
        return self._name in self._model.outputs

    @property
    def is_shape_tensor(self) -> bool:
        """No tensor needs to be on the host."""
        return False

    @property
    def is_execution_tensor(self) -> bool:
        return True


class ILayer(Object):
    """Float32 as its precision, or as the type of an output, keeps it out of 16 bits and of quantisation."""

    _UNSUPPORTED: ClassVar = {"set_input": _reasons.NO_LAYERS, "num_ranks": _reasons.ONE_GPU}
    name = ""
    metadata = ""

    def __init__(self, node: _core.Layer, inputs: Sequence[ITensor | None], outputs: Sequence[ITensor]) -> None:
        self._node, self._inputs, self._outputs = node, inputs, outputs
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}
        self.name, self.metadata = node.name, f"[ONNX Layer: {node.name}]"

    @property
    def type(self) -> LayerType:
        """PLUGIN, if TensorRT has no single layer for the node."""
        return _LAYER_TYPES.get(self._node.type, LayerType.PLUGIN)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index]

    def get_output(self, index: int) -> ITensor:
        return self._outputs[index]

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: DataType) -> None:
        self._precision = DataType(precision)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = DataType(dtype)

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index) or self._outputs[index].dtype

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)

    def _asked_types(self) -> set[DataType]:
        inner = [y.dtype for y in self._outputs if y._name in y._model.types and not y.is_network_output]
        return {*self._output_types.values(), *inner, *([self._precision] if self._precision else [])}

    def __dir__(self) -> list[str]:
        """Tools list a layer's own attributes by what it has more than ILayer."""
        return dir(ILayer)
