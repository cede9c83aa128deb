"""Turns the results of `python -m benchmarks --json` on an H100 into the tables and the chart of the docs."""

import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import table, zoo

Row = dict[str, dict[str, Any]]
"""Measurements by runner."""


def main(
    results: list[Path], chart: Annotated[Path | None, typer.Option(help="Draw the speed-ups here.")] = None
) -> None:
    """Print Markdown tables. Later files add to earlier ones."""
    rows: dict[tuple[str, int], Row] = table.recorded_on_h100()
    for path in results:
        for measured in json.loads(path.read_text())["rows"]:
            rows[measured["model"], measured["batch"]][measured["runner"]] = measured
    pairs = {name: (rows[name, 1], rows[name, zoo.MODELS[name].large_batch]) for name in zoo.BENCHMARKED}

    def ms(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['ms']:.3f}"

    def over_static(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['ms'] / row['isobit']['ms'] - 1:+.0%}"

    def mib(runner: str) -> Callable[[Row], str]:
        return lambda row: f"{row[runner]['bytes'] / 2**20:,.0f}"

    speed = {"isobit": ms("isobit"), "eager": ms("eager"), "compile": ms("compile"), "recorded": ms("recorded best")}
    _print(pairs, speed | {"speed-up": lambda row: f"{_speed_up(row):.2f}"})
    means = (statistics.geometric_mean(map(_speed_up, column)) for column in zip(*pairs.values(), strict=True))
    print("Geometric means: {:.2f} and {:.2f}\n".format(*means))
    from_torch = [row["isobit.torch"]["ms"] / row["isobit"]["ms"] - 1 for pair in pairs.values() for row in pair]
    print(f"Through isobit.torch: {min(from_torch):+.0%} to {max(from_torch):+.0%}\n")
    _print(
        pairs,
        {
            "dynamic": over_static("dynamic"),
            "MiB": mib("isobit"),
            "eager MiB": mib("eager"),
            "cold, s": lambda row: f"{row['isobit']['build_s']:.0f}",
            "warm, s": lambda row: f"{row['isobit']['warm_build_s']:.2f}",
        },
    )
    if chart:
        _draw(pairs, chart)


def _speed_up(row: Row) -> float:
    return min(row[peer]["ms"] for peer in ("eager", "compile", "recorded best")) / row["isobit"]["ms"]


def _print(pairs: dict[str, tuple[Row, Row]], columns: dict[str, Callable[[Row], str]]) -> None:
    def line(cells: Iterable[object]) -> None:
        print("|", " | ".join(map(str, cells)), "|")

    line(["model, batch 1", *columns, "large batch", *columns])
    print("|---" * (2 + 2 * len(columns)) + "|")
    for name, pair in pairs.items():
        one, large = ([cell(row) for cell in columns.values()] for row in pair)
        line([name, *one, zoo.MODELS[name].large_batch, *large])
    print()


def _draw(pairs: dict[str, tuple[Row, Row]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isobit", "font.size": 10})
    figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharex=True, sharey=True, layout="constrained")
    for side, (panel, title) in enumerate(zip(panels, ("Batch 1", "Large batch"), strict=True)):
        bars = panel.barh(list(pairs), [_speed_up(pair[side]) for pair in pairs.values()], color="#3a6ea5", height=0.7)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#222222", linewidth=1, linestyle="--")
        panel.set_title(title, loc="left")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12, y=0.02)
    panels[0].invert_yaxis()
    figure.supxlabel("The fastest peer's time over isobit's, on an H100 in float16", size=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
