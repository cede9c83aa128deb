"""What a wheel holds for other languages: isobit-exec, libisobit.so, its headers and its CMake package."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from isobit import _core, _options
from isobit._core import Error


def prefix() -> Path:
    """The folder with bin, include and lib."""
    folder = Path(_core.__file__).parent
    if not (folder / "lib").is_dir():
        raise Error("this isobit runs from its sources, and has no library; install it with pip, or with cmake")
    return folder


def run_exec() -> NoReturn:
    """Becomes isobit-exec, which finds NVRTC on the library path. That of an extra comes first."""
    folders = [*(str(library.parent) for library in _options.installed_nvrtc()), os.environ.get("LD_LIBRARY_PATH")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}
    os.execve(prefix() / "bin" / "isobit-exec", sys.argv, environment)
