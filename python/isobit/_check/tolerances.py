"""Tolerances that the user sets, with Polygraphy's meaning."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from isobit import _core, _options
from isobit._check.subject import to_tensors
from isobit._core import Error

DEFAULT = 1e-5


@dataclasses.dataclass(frozen=True)
class Tolerances:
    """Each is by tensor name, and the name "" stands for all the others."""

    atol: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rtol: Mapping[str, float] = dataclasses.field(default_factory=dict)
    statistic: Mapping[str, str] = dataclasses.field(default_factory=dict)
    quantile: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, most in (("atol", float("inf")), ("rtol", float("inf")), ("quantile", 1)):
            for value in getattr(self, name).values():
                if not isinstance(value, int | float) or not 0 <= value <= most:
                    raise Error(f"{name} has the value {value!r}; use a number from 0 to {most}")
        for statistic in self.statistic.values():
            _options.choice("the statistic", statistic, _core.Statistic)

    def __bool__(self) -> bool:
        return bool(self.atol or self.rtol)

    def names(self) -> set[str]:
        return {*self.atol, *self.rtol, *self.statistic, *self.quantile} - {""}

    def of(self, name: str) -> dict[str, Any]:
        defaults = {"atol": DEFAULT, "rtol": DEFAULT, "statistic": "elemwise", "quantile": 0.99}
        return {key: getattr(self, key).get(name, getattr(self, key).get("", value)) for key, value in defaults.items()}


def difference(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """None if the shapes differ."""
    if actual.shape != expected.shape:
        return None
    limits = tolerance or Tolerances().of("")
    first, second = to_tensors({"actual": actual, "expected": expected}).values()
    return _core.difference(
        first, second, limits["atol"], limits["rtol"], _core.Statistic[limits["statistic"]], limits["quantile"]
    )
