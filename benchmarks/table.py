"""The benchmark's table: isobit beside the peers that were measured, and beside those recorded on an H100."""

import csv
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isobit.cli.reports import print_table

Results = Mapping[tuple[str, int], Mapping[str, Mapping[str, Any]]]
"""Measurements by model and batch size, then by runner. One that failed has no "ms"."""


def recorded_on_h100() -> dict[tuple[str, int], dict[str, dict[str, float]]]:
    lines = Path(__file__).with_name("h100_baselines.csv").read_text().splitlines()
    return {
        (row["model"], int(row["batch"])): {f"recorded {peer}": {"ms": float(row[peer])} for peer in ("eager", "best")}
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
    }


def print_results(title: str, results: Results) -> None:
    peers = sorted({runner for row in results.values() for runner in row} - {"isobit"})
    rows = []
    for (model, batch), row in results.items():
        cells = [f"{_time(row, peer)} {_ratio_text(_speed_up(row, peer))}" for peer in peers]
        build = row["isobit"].get("build_s")
        rows.append([model, batch, _time(row, "isobit"), *cells, _distance(row), f"{build:.1f}" if build else ""])
    for label, is_one in (("1", True), ("large", False)):
        group = [row for (_, batch), row in results.items() if (batch == 1) == is_one]
        ratios = [[ratio for row in group if (ratio := _speed_up(row, peer))] for peer in peers]
        if any(ratios):
            means = [_ratio_text(statistics.geometric_mean(r) if r else None) for r in ratios]
            rows.append(["geometric mean", label, "", *means, "", ""])
    headers = ["model", ">batch", ">isobit", *(f">{peer}" for peer in peers), ">L2 from peer", ">build s"]
    print_table(f"{title}: ms a run (the peer's time over isobit's)", headers, rows)


def _time(row: Mapping[str, Mapping[str, Any]], runner: str) -> str:
    if runner not in row:
        return ""
    return f"{row[runner]['ms']:.3f}" if "ms" in row[runner] else "failed"


def _speed_up(row: Mapping[str, Mapping[str, Any]], peer: str) -> float | None:
    return row[peer]["ms"] / row["isobit"]["ms"] if "ms" in row.get(peer, {}) and "ms" in row["isobit"] else None


def _ratio_text(ratio: float | None) -> str:
    return f"({ratio:.2f}x)" if ratio else ""


def _distance(row: Mapping[str, Mapping[str, Any]]) -> str:
    """The relative distance between isobit's output and that of the farthest peer."""
    ours = row["isobit"].get("sample")
    theirs = [m["sample"] for runner, m in row.items() if runner != "isobit" and "sample" in m]
    if ours is None or not theirs:
        return ""
    return f"{np.max([np.linalg.norm(ours - other) / np.linalg.norm(other) for other in theirs]):.1e}"
