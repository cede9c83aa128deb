"""What a language model has besides its engine, and the folder in which both are saved."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from isobit._core import Error
from isobit._options import PathLike

ENGINE_FILE, DESCRIPTION_FILE = "engine.isobit", "isobit_llm.json"
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Description:
    vocabulary_size: int
    max_length: int
    end_tokens: list[int]
    dtype: str
    """Of the weights, by PyTorch's name."""
    tokenizer: str | None
    """As the library tokenizers stores it, which loads in a fraction of the time that transformers takes."""
    chat: dict[str, Any] | None = None
    """The tokeniser's chat template and the special tokens that it may name."""

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT} | dataclasses.asdict(self))

    @staticmethod
    def read(path: Path) -> "Description":
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") > _FORMAT:
                raise Error(f"'{path}' is from a later release of isobit; upgrade isobit, or load the model again")
            return Description(**fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"'{path}' cannot be read ({error}); load the model and save it again") from error


def is_saved(path: PathLike) -> bool:
    """Whether `LLM.save` wrote this folder."""
    return Path(path, DESCRIPTION_FILE).is_file()
