"""Reads an ONNX model into a network."""

from pathlib import Path
from typing import ClassVar

from isobit._core import Error
from isobit._options import PathLike
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._enums import OnnxParserFlag
from isobit.tensorrt._layers import ITensor
from isobit.tensorrt._logger import ILogger
from isobit.tensorrt._model import Model
from isobit.tensorrt._network import INetworkDefinition

_ONE_IMPLEMENTATION = "isobit has one implementation of each operator"


class ParserError(Object):
    _UNSUPPORTED: ClassVar = dict.fromkeys(
        ("code", "file", "line", "func", "node", "local_function_stack"), "desc() names the node and the cause"
    )

    def __init__(self, text: str) -> None:
        self._text = text

    def desc(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text


class OnnxParser(Object):
    _WITHOUT_EFFECT: ClassVar = {"flags": _ONE_IMPLEMENTATION}
    _UNSUPPORTED: ClassVar = {
        **dict.fromkeys(
            ("supports_", "num_subgraphs", "is_subgraph", "get_subgraph"),
            "isobit builds a model whole. Call parse, whose errors name what is not supported",
        ),
        **dict.fromkeys(
            ("load_model_proto", "load_initializer", "parse_model_proto", "parse_with_weight"),
            "put the weights in the model or in files beside it, and call parse",
        ),
    }
    flags = 0
    set_builder_config = without_effect(_reasons.NO_DLA)

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger = network, logger
        self._errors: list[ParserError] = []

    def parse(self, model: bytes, path: PathLike | None = None) -> bool:
        """External weights lie beside `path`, or in it if it is a folder. Without it they lie in the working folder."""
        place = Path(path or ".").absolute()
        return self._read(bytes(model), place if place.is_dir() else place.parent)

    def parse_from_file(self, model: PathLike) -> bool:
        return self._read(Path(model).absolute(), Path(model).absolute().parent)

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self._has_no_effect(str(flag), _ONE_IMPLEMENTATION)

    def clear_flag(self, flag: OnnxParserFlag) -> None:
        self._has_no_effect(str(flag), _ONE_IMPLEMENTATION)

    def get_flag(self, flag: OnnxParserFlag) -> bool:
        return False

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        return next((layer.get_output(i) for layer in self._network if layer._node.name == name), None)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _read(self, source: Path | bytes, folder: Path) -> bool:
        if self._network._parsed is not None:
            raise Error("the network already holds a model; create another network for this one")
        try:
            self._network._parsed = Model(source, folder)
        except Error as error:
            self._errors.append(ParserError(str(error)))
            self._logger.log(ILogger.ERROR, str(error))
            return False
        return True
