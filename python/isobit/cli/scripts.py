"""Functions in the user's own Python files."""

import contextlib
import functools
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from isobit import Error
from isobit._check.runners import Function
from isobit._check.subject import Arrays, to_array


class ScriptError(Exception):
    """It is no `Error`, from which a check may recover by leaving out inner tensors."""


def runner(place: str) -> Function:
    path, function = _find(place, "run")

    @functools.wraps(function)
    def guarded(model: bytes, inputs: Arrays) -> Any:
        with _failures_of(path):
            return function(model, inputs)

    return guarded


def load_samples(place: str) -> list[Arrays]:
    path, function = _find(place, "load_data")
    copies = []
    with _failures_of(path):
        samples = function()
        for sample in samples if isinstance(samples, Iterable) else ():
            if not isinstance(sample, Mapping):
                raise Error(f"{place} yields a {type(sample).__name__}; yield a dict of inputs for each iteration")
            # A generator may fill the same memory again for its next sample.
            copies.append({name: to_array(name, value).copy() for name, value in sample.items()})
    if not copies:
        raise Error(f"{place} yields no inputs; yield a dict of them for each iteration")
    return copies


def _find(place: str, default: str) -> tuple[str, Callable[..., Any]]:
    """`place` is FILE.py or FILE.py:NAME."""
    path, _, name = (place, "", default) if Path(place).exists() or ":" not in place else place.rpartition(":")
    with _failures_of(path):
        function = runpy.run_path(path).get(name)
    if not callable(function):
        raise Error(f"{path} defines no function {name}; name another as {path}:NAME")
    return path, function


@contextlib.contextmanager
def _failures_of(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:  # the status of a script's own exit would pass for a verdict
        frames = traceback.extract_tb(error.__traceback__)
        own = next((i for i, frame in enumerate(frames) if frame.filename == path), len(frames))
        lines = traceback.format_list(frames[own:]) + traceback.format_exception_only(error)
        raise ScriptError(f"{path} failed; correct the script\n{''.join(lines).rstrip()}") from error
