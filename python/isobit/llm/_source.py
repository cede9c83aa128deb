"""Models and tokenisers from transformers. That and PyTorch take seconds to import, so this waits until it must."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Any

from isobit import _core
from isobit._core import Error
from isobit.llm._description import DESCRIPTION_FILE, Description

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


def expect_installed(*packages: str) -> None:
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise Error(f"isobit.llm needs {' and '.join(missing)} for this; install 'isobit[llm]'")


def identity_of(name: str) -> str | None:
    """A text that changes with the model's files and with the code that reads them; None if they cannot be found."""
    expect_installed("torch", "transformers")
    if Path(name).is_dir():
        stats = {str(path): path.stat() for path in sorted(Path(name).resolve().iterdir()) if path.is_file()}
        files = str({path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()})
    else:
        import huggingface_hub

        try:
            files = str(huggingface_hub.hf_hub_download(name, "config.json"))  # The path names the revision.
        except (OSError, ValueError):
            return None
    return " ".join([files, *map(importlib.metadata.version, ("torch", "transformers"))])


def expect_no_checkpoint(folder: Path) -> None:
    """Beside a compiled model, new weights would be ignored."""
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise Error(
            f"'{folder}' holds a checkpoint of transformers, and cannot hold a compiled model too; save that in a "
            f"folder of its own, and leave no {DESCRIPTION_FILE} here"
        )


def find_tokenizer(source: Any) -> Any:
    """The one that lies with the model, or None."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else source.name_or_path
    if not name or (Path(name).is_dir() and not any(any(Path(name).glob(files)) for files in _TOKENIZER_FILES)):
        return None
    expect_installed("transformers")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        return None


def trace(source: Any, dtype: str | None, max_length: int | None) -> tuple[_core.AtenProgram, Description]:
    """`source` is a name, a folder or a model. The description has no tokeniser."""
    expect_installed("torch", "transformers")
    import transformers

    from isobit.llm import _export

    if isinstance(source, str | os.PathLike):
        if os.fspath(source).startswith((".", "/", "~")) and not Path(source).is_dir():
            raise Error(f"there is no folder '{source}'; check the path, or pass a Hugging Face name")
        try:
            source = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype or "auto")
        except (OSError, ValueError) as error:
            raise Error(f"transformers cannot load '{source}' as a causal language model: {error}") from error
    if not isinstance(source, transformers.PreTrainedModel):
        raise Error(f"the model is of type {type(source).__name__}; pass a name, a folder or a transformers model")
    return _export.trace(source, dtype, max_length)
