"""What a check found."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from isobit._check import page, text
from isobit._check.text import Record

_VERDICTS = ("rounding", "overflow", "wrong")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`str(report)` is the summary that `isobit check` prints."""

    _model: str | None
    _seed: int | None
    _results: list[Record]
    _comparisons: list[Record]
    _drift: list[Record]
    _by_tolerance: bool
    _validate: bool

    @property
    def verdict(self) -> str | None:
        """The worst of any candidate: "rounding", "overflow" or "wrong". None without a model to judge by."""
        return self._worst().get("verdict")

    @property
    def node(self) -> str | None:
        """For "wrong", the first node that its own inputs do not explain; otherwise the one that contributes most."""
        worst = self._worst()
        if worst.get("culprit") is not None:
            return str(worst["tensors"][worst["culprit"]]["node"]["name"])
        return worst["causes"][0]["node"]["name"] if worst and worst["causes"] and self.verdict != "wrong" else None

    @property
    def keep_fp32(self) -> list[str]:
        """A value for `build` that was tried and helps; empty if there is none."""
        return list((self._worst().get("remedy") or {}).get("keep_fp32", []))

    @property
    def passed(self) -> bool:
        """Whether the verdict is "rounding", or else an explicit tolerance holds; and nothing is missing or drifts."""
        return not self._failures()

    def to_dict(self) -> Record:
        """Everything, as `isobit check --json` prints it. A number that is not finite is None."""
        head = {"verdict": self.verdict, "passed": self.passed, "failures": self._failures(), "node": self.node}
        return dict(_finite(head | self._contents()))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file."""
        Path(path).write_text(page.render(self._described()), encoding="utf-8")

    def __str__(self) -> str:
        return text.summary(self._described())

    def __repr__(self) -> str:
        return f"Report(verdict={self.verdict!r}, node={self.node!r}, passed={self.passed})"

    def __bool__(self) -> bool:
        return self.passed

    def _conclusion(self) -> str:
        return text.conclusion(self._described())

    def _contents(self) -> Record:
        lists = {"results": self._results, "comparisons": self._comparisons, "self_check": self._drift}
        return {"model": self._model, "seed": self._seed, "by_tolerance": self._by_tolerance} | lists

    def _described(self) -> Record:
        return {"verdict": self.verdict, "failures": self._failures(), "worst": self._worst()} | self._contents()

    def _worst(self) -> Record:
        return max(self._results, key=lambda result: _VERDICTS.index(result["verdict"]), default={})

    def _failures(self) -> list[str]:
        outputs = [output for entry in self._comparisons or self._results for output in entry["outputs"]]
        differences = [
            output["difference"] for entry in self._results + self._comparisons for output in entry["outputs"]
        ]
        summaries = [found["actual"] for found in differences if found]
        failed = {
            "verdict": not self._by_tolerance and self.verdict != "rounding",
            "tolerance": self._by_tolerance
            and not all((x["difference"] or {}).get("within_tolerance") for x in outputs),
            "validation": self._validate and any(summary["nans"] + summary["infinities"] for summary in summaries),
            "missing": any(entry["missing"] for entry in self._results + self._comparisons),
            "untested": any(result["outputs"] and all(map(_is_all_nan, result["outputs"])) for result in self._results),
            "drift": any(trial["drifted"] for trial in self._drift),
        }
        return [reason for reason, holds in failed.items() if holds]


def _is_all_nan(output: Record) -> bool:
    found = output["difference"]
    return bool(found and found["expected"]["nans"] == found["elements"] > 0)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
