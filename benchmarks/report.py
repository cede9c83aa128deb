"""Turns the `--json` results of `benchmarks` and `benchmarks.workloads` on an H100 into the docs' tables and chart."""

import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import table, zoo
from benchmarks.workloads import held_out

Row = dict[str, dict[str, Any]]
"""Measurements by runner."""
Columns = dict[str, Callable[[Row], str]]
_PEERS = ("eager", "compile", "recorded eager", "recorded best")


def main(
    results: list[Path],
    workloads: Annotated[list[Path] | None, typer.Option(help="Results of benchmarks.workloads.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the speed-ups here.")] = None,
) -> None:
    """Print Markdown tables, with the columns that were measured. Later files add to earlier ones."""
    rows: dict[tuple[str, int], Row] = table.recorded_on_h100()
    for path in results:
        for measured in json.loads(path.read_text())["rows"]:
            rows[measured["model"], measured["batch"]][measured["runner"]] = measured
    panels = {
        "Zoo, batch 1": {name: rows[name, 1] for name in zoo.BENCHMARKED},
        "Zoo, large batch": {name: rows[name, zoo.MODELS[name].large_batch] for name in zoo.BENCHMARKED},
    }
    _print_zoo(*panels.values())
    others: dict[str, Row] = {}
    for path in workloads or []:
        for name, row in json.loads(path.read_text()).items():
            others.setdefault(name, {}).update({runner: found for runner, found in row.items() if "ms" in found})
    for title, is_held_out in ("Workloads", False), ("Held-out workloads", True):
        if group := {name: row for name, row in others.items() if (name in held_out.ROWS) == is_held_out}:
            panels[title] = group
            columns = _times("isobit", *_PEERS[:2]) | {"speed-up": _speed_up_text}
            _print(["row", *columns], ([name, *_cells(row, columns)] for name, row in group.items()))
    for title, group in panels.items():
        print(f"{title}: a geometric mean of {_mean(group):.2f}")
    if chart:
        _draw(panels, chart)


def _print_zoo(small: dict[str, Row], large: dict[str, Row]) -> None:
    def over_static(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['ms'] / row['isobit']['ms'] - 1:+.0%}"

    def mib(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['bytes'] / 2**20:,.0f}"

    measured = set.intersection(*(set(row) for row in (*small.values(), *large.values())))
    tables = [_times("isobit", *(peer for peer in _PEERS if peer in measured)) | {"speed-up": _speed_up_text}]
    if measured >= {"dynamic", "isobit.torch", "eager"}:
        routes = {"dynamic": over_static("dynamic"), "isobit.torch": over_static("isobit.torch")}
        tables.append(routes | {"MiB": mib("isobit"), "eager MiB": mib("eager")})
    for columns in tables:
        lines = (
            [name, *_cells(small[name], columns), zoo.MODELS[name].large_batch, *_cells(large[name], columns)]
            for name in small
        )
        _print(["model, batch 1", *columns, "large batch", *columns], lines)


def _times(*runners: str) -> Columns:
    def cell(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['ms']:.3f}" if runner in row else ""

    return {runner: cell(runner) for runner in runners}


def _cells(row: Row, columns: Columns) -> list[str]:
    return [cell(row) for cell in columns.values()]


def _speed_up(row: Row) -> float:
    return min(row[peer]["ms"] for peer in _PEERS if peer in row) / row["isobit"]["ms"]


def _speed_up_text(row: Row) -> str:
    return f"{_speed_up(row):.2f}"


def _mean(rows: dict[str, Row]) -> float:
    return statistics.geometric_mean(map(_speed_up, rows.values()))


def _print(headers: list[str], lines: Iterable[list[Any]]) -> None:
    print("|", " | ".join(headers), "|")
    print("|---" * len(headers) + "|")
    for line in lines:
        print("|", " | ".join(map(str, line)), "|")
    print()


def _draw(panels: dict[str, dict[str, Row]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isobit", "font.size": 10})
    heights = [len(rows) for rows in panels.values()]
    heights = [max(heights[first : first + 2]) for first in range(0, len(heights), 2)]
    size = 9, 0.22 * sum(heights) + 1.2
    figure, axes = plt.subplots(len(heights), 2, figsize=size, sharex=True, height_ratios=heights, layout="constrained")
    for panel, (title, rows) in zip(axes.flat, panels.items(), strict=False):
        speeds = [_speed_up(row) for row in rows.values()]
        bars = panel.barh(list(rows), speeds, color=["#3a6ea5" if x >= 1 else "#c0392b" for x in speeds], height=0.7)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#222222", linewidth=1, linestyle="--")
        panel.set_title(f"{title}: mean {_mean(rows):.2f}", loc="left")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12, y=0.02)
        panel.invert_yaxis()
    figure.supxlabel("The fastest peer's time over isobit's, on an H100 in 16 bits", size=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
