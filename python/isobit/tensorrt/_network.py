"""A network is an ONNX model that the parser has read."""

from collections.abc import Iterable
from pathlib import Path

from isobit import _core
from isobit._core import Error
from isobit._options import PathLike
from isobit.tensorrt._base import Object
from isobit.tensorrt._enums import DATA_TYPES, DataType, NetworkDefinitionCreationFlag, OnnxParserFlag
from isobit.tensorrt._logger import ILogger
from isobit.tensorrt._values import Dims

_NO_LAYERS = (
    "isobit builds whole models, not networks layer by layer. Export the model to ONNX and read it with OnnxParser, "
    "or compile a PyTorch module with isobit.torch.compile"
)
_NO_EDITS = (
    "a parsed network has no layers to change. isobit.build takes outputs= to return inner tensors, and keep_fp32= to "
    "leave nodes in float32"
)


def stamp_of(model: Path | bytes) -> tuple[int, ...] | None:
    """What changes with a model's file, which the builder reads again."""
    if isinstance(model, bytes) or not model.exists():
        return None
    status = model.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class ITensor(Object):
    """An input or an output. Only the open sizes of its shape can be changed."""

    _UNSUPPORTED = dict.fromkeys(
        ("allowed_formats", "dynamic_range", "set_dynamic_range"), "inputs and outputs are row-major, in their own type"
    )

    def __init__(self, info: _core.TensorInfo) -> None:
        self._info, self._shape = info, info.shape

    @property
    def name(self) -> str:
        return self._info.name

    @name.setter
    def name(self, name: str) -> None:
        if name != self.name:
            raise Error(f"{self.name!r} cannot be renamed to {name!r}; rename it in the ONNX model")

    @property
    def dtype(self) -> DataType:
        return DATA_TYPES[self._info.dtype]

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        if dtype != self.dtype:
            raise Error(f"{self.name!r} keeps the type {self._info.dtype}; add a Cast to the ONNX model to change it")

    @property
    def shape(self) -> Dims:
        return Dims(self._shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        declared, wanted = Dims(self._info.shape), Dims(shape)
        if len(wanted) != len(declared) or any(a not in (-1, b) for a, b in zip(declared, wanted, strict=True)):
            raise Error(
                f"{self.name!r} is {declared} in the model, and cannot be {wanted}; export it with dynamic axes"
            )
        self._shape = wanted

    @property
    def is_shape_tensor(self) -> bool:
        """No tensor needs to be on the host."""
        return False


class INetworkDefinition(Object):
    _UNSUPPORTED = {"add_": _NO_LAYERS} | dict.fromkeys(("get_layer", "unmark_output", "remove_tensor"), _NO_EDITS)
    name = ""
    has_implicit_batch_dimension = False

    def __init__(self, flags: int) -> None:
        self._flags = flags
        self._model: Path | bytes | None = None
        self._folder: Path | None = None
        self._stamp: tuple[int, ...] | None = None
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._nodes = 0

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def num_layers(self) -> int:
        return self._nodes

    def get_input(self, index: int) -> ITensor:
        return self._inputs[index]

    def get_output(self, index: int) -> ITensor:
        return self._outputs[index]

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self._flags >> int(flag) & 1)

    def mark_output(self, tensor: ITensor) -> None:
        if tensor not in self._outputs:
            raise Error(f"mark_output is not supported: {_NO_EDITS}")


class ParserError(Object):
    def __init__(self, text: str) -> None:
        self._text = text

    def desc(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text


class OnnxParser(Object):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger = network, logger
        self._errors: list[ParserError] = []

    def parse(self, model: bytes, path: PathLike | None = None) -> bool:
        """`path` only says where external weights lie: beside it, or in it if it is a folder."""
        if not path:
            return self._read(bytes(model))
        place = Path(path).absolute()
        return self._read(bytes(model), place if place.is_dir() else place.parent)

    def parse_from_file(self, model: PathLike) -> bool:
        return self._read(Path(model).absolute())

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self._has_no_effect(str(flag), "isobit has one implementation of each operator")

    def _read(self, model: Path | bytes, folder: Path | None = None) -> bool:
        network = self._network
        if network._model is not None:
            raise Error("the network already holds a model; create another network for this one")
        try:
            inputs, outputs, network._nodes = _core.read_ports(model, folder) if folder else _core.read_ports(model)
        except Error as error:
            self._errors.append(ParserError(str(error)))
            self._logger.log(ILogger.ERROR, str(error))
            return False
        network._model, network._folder, network._stamp = model, folder, stamp_of(model)
        network._inputs, network._outputs = list(map(ITensor, inputs)), list(map(ITensor, outputs))
        return True
