"""A report as one HTML page. Its charts are inline SVG, and it has no script."""

import dataclasses
import importlib.resources
import math
from collections.abc import Iterable, Sequence

from isobit._check import text
from isobit._check.text import Record

_LEAST_SCORE, _MOST_SCORE = 0.01, 1e4
_FIRST_DECADE, _FIRST_OCTAVE = -12, -5  # of the histograms that src/check counts
_ELEMENT_LIMIT = 14


@dataclasses.dataclass(frozen=True)
class _LogAxis:
    """Whole decades, from the bottom of a chart (1) to its top (0)."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float]) -> "_LogAxis":
        exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
        high = math.floor(max(exponents)) + 1
        return cls(max(math.floor(min(exponents)), high - 10), high)

    def place(self, value: float) -> float:
        exponent = math.log10(value) if value > 0 else self.low
        return 1 - (min(max(exponent, self.low), self.high) - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self.place(10.0**k), _power(k)) for k in range(self.low, self.high + 1, 1 + (self.high - self.low) // 7)
        ]


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -3 < exponent < 4 else f"1e{exponent}"


def _along_the_graph(result: Record) -> Record:
    """The tensors that have an error, in order, with their places in both charts."""
    outputs = {output["name"]: output["judgement"] for output in result["outputs"]}
    points = []
    for tensor in result["tensors"]:
        own, whole = tensor["judgement"], outputs.get(tensor["name"])
        error = whole["error"] if whole else tensor["accumulated_error"]
        expected = tensor["accumulated_expected_error"]
        if expected or whole or (own and own["score"]):
            points.append({"label": text.label(tensor["node"]), "own": own, "error": error, "expected": expected})
    scores = _LogAxis.around(
        [_LEAST_SCORE, 1, *(min(max(p["own"]["score"], _LEAST_SCORE), _MOST_SCORE) for p in points if p["own"])]
    )
    errors = _LogAxis.around(value for p in points for value in (p["error"] or 0, p["expected"]))
    for position, point in enumerate(points):
        point["x"] = (position + 0.5) / len(points)
    culprit = next((p for p in points if p["own"] and p["own"]["verdict"] == result["verdict"] != "rounding"), None)
    return {"points": points, "scores": scores, "errors": errors, "culprit": culprit}


def _short(count: int) -> str:
    return str(count) if count < 1e3 else f"{count / 1e3:.0f}k" if count < 1e6 else f"{count / 1e6:.0f}M"


def _bars(counts: Sequence[int], labels: Sequence[str], first_bad: int | None = None, least: int = 6) -> list[Record]:
    """From the first bin that has a count to the last. Heights are logarithmic, so that one outlier shows."""
    used = [i for i, count in enumerate(counts) if count] + ([first_bad] if first_bad else [])
    if not used:
        return []
    last = min(max(max(used), min(used) + least - 1), len(counts) - 1)
    tallest = math.log10(max(counts)) + 0.5
    return [
        {
            "count": counts[i],
            "short": _short(counts[i]),
            "label": labels[i],
            "height": (math.log10(counts[i]) + 0.5) / tallest if counts[i] else 0,
            "bad": first_bad is not None and i >= first_bad,
        }
        for i in range(min(*used, last - least + 1), last + 1)
    ]


def _difference_bars(counts: Sequence[int]) -> list[Record]:
    return _bars(counts, ["0", *(_power(_FIRST_DECADE + i) for i in range(1, len(counts)))])


def _deviation_bars(counts: Sequence[int]) -> list[Record]:
    octaves = range(_FIRST_OCTAVE + 1, _FIRST_OCTAVE + len(counts))
    labels = ["0", *(f"1/{2**-k}" if k < 0 else f"{2**k}" if k < 10 else f"{2 ** (k - 10)}k" for k in octaves)]
    return _bars(counts, labels, math.ceil(math.log2(_ELEMENT_LIMIT)) - _FIRST_OCTAVE)


def _shade(deviations: float) -> int:
    return sum(deviations > edge for edge in (0, 0.5, 1, 2, 4, _ELEMENT_LIMIT, 10 * _ELEMENT_LIMIT))


def render(report: Record) -> str:
    import jinja2  # only a page is worth its time to load

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    helpers = {"along": _along_the_graph, "difference_bars": _difference_bars, "deviation_bars": _deviation_bars}
    return template.render(report=report, text=text, shade=_shade, element_limit=_ELEMENT_LIMIT, **helpers)
