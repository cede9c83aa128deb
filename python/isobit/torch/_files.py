"""Writes PyTorch's own files."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from isobit._core import Error
from isobit.torch import _export


def write_atomically(module: ExportedProgram | torch.jit.ScriptModule, path: Path) -> None:
    write = torch.export.save if isinstance(module, ExportedProgram) else torch.jit._serialization.save
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".isobit-") as folder:
            partial = Path(folder, "module")
            with _export.quietly(), partial.open("wb") as file:
                write(module, file)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            partial.replace(path)
    except OSError as error:
        raise Error(f"'{path}' cannot be written ({error.strerror}); choose another path") from error
