"""What every object shares: being a context manager, and answering for the settings that isobit lacks."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from isobit._core import Error

_Self = TypeVar("_Self", bound="Object")


class MissingAttributeError(Error, AttributeError):
    """Scripts probe for a version of TensorRT with `hasattr`, so it is both."""


def unknown(owner: str, name: str, known: Iterable[str], remedy: str | None = None) -> MissingAttributeError:
    if remedy:
        return MissingAttributeError(f"{owner}.{name} is not supported: {remedy}")
    public = {word.lower(): word for word in known if not word.startswith("_")}
    nearest = difflib.get_close_matches(name.lower(), public, n=1, cutoff=0)
    hint = f"the nearest is {public[nearest[0]]!r}, and " if nearest else ""
    return MissingAttributeError(f"{owner} has no {name!r} in isobit; {hint}dir() lists what it has")


class Object:
    """A public attribute is declared in its class, or else refused: a misspelt setting must not pass in silence."""

    _WITHOUT_EFFECT: ClassVar[Mapping[str, str]] = {}
    """Why each of these attributes changes nothing."""
    _FIXED: ClassVar[Mapping[str, str]] = {}
    """Why each of these attributes cannot take another value than it has."""
    _UNSUPPORTED: ClassVar[Mapping[str, str]] = {}
    """What to do instead of using an attribute whose name starts with one of these."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Memory is freed with the last reference."""

    def __del__(self) -> None:
        """Scripts call it to free memory early."""

    def __getattr__(self, name: str) -> Any:
        remedy = next((text for start, text in self._UNSUPPORTED.items() if name.startswith(start)), None)
        raise unknown(type(self).__name__, name, dir(type(self)), remedy)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            self.__getattr__(name)
        if name in self._FIXED and value != getattr(self, name):
            raise Error(f"{type(self).__name__}.{name} = {value} is not supported: {self._FIXED[name]}")
        if name in self._WITHOUT_EFFECT:
            self._has_no_effect(name, self._WITHOUT_EFFECT[name])
        super().__setattr__(name, value)

    def _has_no_effect(self, setting: str, reason: str, *, depth: int = 0) -> None:
        self._warn_once(f"{setting} has no effect: {reason}", depth=depth + 1)

    def _warn_once(self, text: str, *, depth: int = 0) -> None:
        """`depth` counts the calls between the user's own and this one."""
        given = self.__dict__.setdefault("_warnings", set())
        if text not in given:
            given.add(text)
            warnings.warn(text, stacklevel=3 + depth)


class _CallWithoutEffect:
    def __init__(self, reason: str, result: object) -> None:
        self._reason, self._result = reason, result

    def __set_name__(self, owner: type, name: str) -> None:
        def method(instance: Object, *arguments: object, **keywords: object) -> object:
            instance._has_no_effect(name, self._reason)
            return self._result

        setattr(owner, name, method)


def without_effect(reason: str, result: object = True) -> Any:
    """A method that takes any arguments, warns once, and returns `result`."""
    return _CallWithoutEffect(reason, result)
