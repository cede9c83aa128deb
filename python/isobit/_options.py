"""Turns the keyword arguments of `build` and `load` into the C++ options, or says which one is wrong."""

import enum
import importlib.util
import logging
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from isobit import _core, _plugins, _tensors
from isobit._core import Error

Progress = Callable[[str, int, int], None]
PathLike = str | os.PathLike[str]
Cache = PathLike | Literal[False] | None
Shape = Sequence[int]
Profile = Mapping[str, Shape | Sequence[Shape]]
Sample = Mapping[str, Any]

_Choice = TypeVar("_Choice", bound=enum.Enum)


def choice(argument: str, value: str, choices: type[_Choice]) -> _Choice:
    if not isinstance(value, str) or value not in choices.__members__:
        raise Error(f"{argument}={value!r} is not known; use one of {', '.join(map(repr, choices.__members__))}")
    return choices[value]


def quantize(value: str | None) -> _core.Quantize:
    return _core.Quantize.none if value is None else choice("quantize", value, _core.Quantize)


def integer(argument: str, value: Any, *, bits: int, least: int = 0) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) < 2**bits:
        raise Error(f"{argument} has the value {value!r}; use an integer from {least} to 2**{bits} - 1")
    return operator.index(value)


def text(argument: str, value: object) -> str:
    if not isinstance(value, str | None):
        raise Error(f"{argument} has the value {value!r}; use a string")
    return value or ""


def names(argument: str, value: Iterable[str] | None) -> list[str]:
    if value is None:
        return []
    return [text(argument, name) for name in (value if _is_collection(value) else [value])]


def pairs(argument: str, value: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(value, Mapping | None):
        raise Error(f"{argument} has the value {value!r}; use a dict such as {{'past': 'present'}}")
    return {text(argument, first): text(argument, second) for first, second in (value or {}).items()}


def seeds(seed: int | Iterable[int]) -> list[int]:
    listed = seed if isinstance(seed, Iterable) and getattr(seed, "shape", None) != () else [seed]
    return [integer("seed", each, bits=64) for each in listed]


def profiles(shapes: Profile | Sequence[Profile] | None) -> list[dict[str, _core.ShapeRange]]:
    if shapes is None:
        return []
    listed = shapes if isinstance(shapes, Sequence) else [shapes]
    if not all(isinstance(profile, Mapping) for profile in listed):
        raise Error(f"shapes={shapes!r} names no input; use a dict such as {{'x': (1, 3, 224, 224)}} or a list of them")
    return [{text("shapes", name): _shape_range(name, given) for name, given in p.items()} for p in listed]


def _shape_range(name: str, given: Any) -> _core.ShapeRange:
    parts = list(given) if _is_collection(given) else None
    if parts is not None and not any(map(_is_collection, parts)):
        parts = [parts] * 3
    if parts is None or len(parts) != 3 or not all(map(_is_collection, parts)):
        raise Error(f"shapes[{name!r}] is {given!r}; use one shape, or three: (min, opt, max)")
    least, usual, most = ([integer(f"a size in shapes[{name!r}]", size, bits=63) for size in part] for part in parts)
    return _core.ShapeRange(least, usual, most)


def samples(calibrate: Sample | Iterable[Sample] | None) -> list[dict[str, _core.Tensor]]:
    if calibrate is None:
        return []
    listed = calibrate if _is_collection(calibrate) and not isinstance(calibrate, Mapping) else [calibrate]
    copies = [_sample(position, sample) for position, sample in enumerate(listed)]
    if not copies:
        raise Error("calibrate holds no sample; pass at least one dict of inputs, or None")
    return copies


def _sample(position: int, given: object) -> dict[str, _core.Tensor]:
    if not isinstance(given, Mapping):
        raise Error(f"calibrate, sample {position}: it is of type {type(given).__name__}; pass a dict of inputs")
    sample = {}
    for name, value in given.items():
        try:
            # A generator may fill the same memory again for its next sample.
            sample[text("calibrate", name)] = _tensors.host_copy(value)
        except Error as error:
            raise Error(f"calibrate, sample {position}: input {name!r}: {error}") from None
    return sample


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def set_shared(
    options: _core.BuildOptions | _core.LoadOptions,
    *,
    target: str,
    arithmetic: str | None,
    cache: Cache,
    device: int,
    threads: int | None,
    plugins: _plugins.Plugins = None,
) -> None:
    options.target = text("target", target)
    options.arithmetic = text("arithmetic", arithmetic)
    options.use_cache = cache is not False
    if isinstance(cache, str | os.PathLike):
        options.cache = Path(cache)
    elif cache is not None and cache is not False:
        raise Error(f"cache={cache!r} is not a folder; use a path, None for the user's cache or False for no cache")
    options.device = integer("device", device, bits=31)
    if threads is not None:
        options.threads = integer("threads", threads, bits=31, least=1)
    options.set_plugins(_plugins.handles(plugins, options.device))
    options.nvrtc = installed_nvrtc()


def installed_nvrtc() -> list[Path]:
    """The libraries that the extras cu13 and cu12 install, newest first."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = list(nvidia.submodule_search_locations or []) if nvidia else []
    libraries = ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12")
    return [path for library in libraries for root in roots if (path := Path(root, library)).exists()]


def source(given: object, what: str) -> Path | bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, str | os.PathLike):
        return Path(given)
    raise Error(f"the {what} is of type {type(given).__name__}; pass the path or the bytes of its file")


def report(severity: int, text: str) -> None:
    """Where the core's messages go."""
    level = (logging.DEBUG, logging.INFO, logging.WARNING)[severity]
    if level == logging.WARNING:
        warnings.warn(text, stacklevel=3)
    else:
        logging.getLogger("isobit").log(level, "%s", text)
