"""`python -m benchmarks.cpu` prints the CPU's table for docs/benchmarks.md: float32 at batch 1, beside its peers.

Each runtime has a process of its own. They take turns, so that a change in the machine's speed affects all alike.
"""

import contextlib
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks import export, held_out, zoo

NAMES = {"isobit": "isobit", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_CORES = len(os.sched_getaffinity(0))
# Float32 results are within 1e-4 of each other. A peer that fell back to bfloat16 would not be.
_LARGEST_DISTANCE = 1e-3


@dataclass
class Result:
    version: str
    sample: list[float]
    times: list[float] = field(default_factory=list)
    mebibytes: float = 0

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.times)


Row = dict[str, Result]
"""By runtime."""


def _answer(process: subprocess.Popen[str], question: float | None = None) -> Any:
    assert process.stdin is not None
    assert process.stdout is not None
    if question is not None:
        print(question, file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"{process.args!r} ended with status {process.wait()}")
    return json.loads(line)


def measure(model: str, runtimes: list[str], threads: int, turns: int, seconds: float) -> Row:
    with contextlib.ExitStack() as stack:
        is_in_zoo = model in zoo.MODELS
        file = export.onnx_file(model) if is_in_zoo else held_out.onnx_file(model)
        inputs = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "inputs.npz"
        np.savez(inputs, allow_pickle=False, **(zoo if is_in_zoo else held_out).inputs(model))
        arguments = [str(file), str(inputs), str(threads)]
        processes = {
            runtime: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.cpu_runner", runtime, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                )
            )
            for runtime in runtimes
        }
        row = {runtime: Result(**_answer(process)) for runtime, process in processes.items()}
        for turn in range(turns):
            for runtime in np.roll(runtimes, turn):
                answer = _answer(processes[runtime], seconds)
                row[runtime].times.append(answer["ms"])
                row[runtime].mebibytes = answer["mib"]
    ours = np.array(row["isobit"].sample)
    for runtime, result in row.items():
        distance = np.linalg.norm(result.sample - ours) / np.linalg.norm(ours)
        if not distance <= _LARGEST_DISTANCE:
            raise SystemExit(f"{model}: the output of {NAMES[runtime]} is {distance:.1e} from isobit's, relatively")
    return row


def speed(row: Row) -> float:
    """The faster peer's time over isobit's. Times of one round are compared, as the machine was then most alike."""
    ours = np.array(row["isobit"].times)
    return min(float(np.median(result.times / ours)) for name, result in row.items() if name != "isobit")


def _cells(row: Row) -> list[str]:
    times = [result.milliseconds for result in row.values()]
    return [f"{ms:,.0f}" if ms >= 100 else f"{ms:#.3g}" for ms in times] + [f"{speed(row):.2f}"]


def markdown(rows: dict[str, dict[int, Row]]) -> str:
    """Takes the rows by model and then by number of threads."""
    columns = next(iter(rows.values()))
    names = [NAMES[runtime] for runtime in next(iter(columns.values()))]
    header, means = ["model"], ["geometric mean"]
    for threads in columns:
        header += [f"isobit, {threads} thread{'s' * (threads > 1)}", *names[1:], "speed"]
        means += [*[""] * len(names), f"{statistics.geometric_mean(speed(row[threads]) for row in rows.values()):.2f}"]
    lines = [[*header, "isobit, MiB", *names[1:]]]
    for model, by_threads in rows.items():
        results = zip(*(row.values() for row in by_threads.values()), strict=True)
        peaks = [f"{max(result.mebibytes for result in of_runtime):,.0f}" for of_runtime in results]
        lines.append([model, *(cell for row in by_threads.values() for cell in _cells(row)), *peaks])
    lines.append(means + [""] * len(names))
    text = ["| " + " | ".join(line) + " |" for line in lines]
    return "\n".join([text[0], "|---" * len(lines[0]) + "|", *text[1:]])


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Names, or zoo (the default), or held_out.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="Once for each count; 1 and all by default.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="onnxruntime or openvino; both by default.")] = None,
    turns: Annotated[int, typer.Option(min=1, help="Of each runtime. The table has their median.")] = 21,
    seconds: Annotated[float, typer.Option(min=0, help="The least length of a turn.")] = 0.1,
) -> None:
    """Time float32 models at batch 1 beside ONNX Runtime and OpenVINO, and print a table in Markdown."""
    peers = peer or list(NAMES)[1:]
    for name in peers:
        if name not in list(NAMES)[1:]:
            raise typer.BadParameter(f"{name!r} is not onnxruntime or openvino")
        if importlib.util.find_spec(name) is None:
            raise typer.BadParameter(f"{name} is not installed. Run `pip install --group peers`, or choose with --peer")
    choices = {"zoo": zoo.BENCHMARKED, "held_out": tuple(held_out.MODELS)}
    choices |= {name: (name,) for name in zoo.MODELS | held_out.MODELS}
    for name in models or []:
        if name not in choices:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(choices)}")
    rows: dict[str, dict[int, Row]] = {}
    for model in (model for name in models or ["zoo"] for model in choices[name]):
        for count in threads or sorted({1, _CORES}):
            row = rows.setdefault(model, {})[count] = measure(model, ["isobit", *peers], count, turns, seconds)
            print(f"{model}, {count} threads: {' | '.join(_cells(row))}", file=sys.stderr, flush=True)
    versions = ", ".join(f"{NAMES[runtime]} {result.version}" for runtime, result in row.items())
    print(f"{_processor()}, {_CORES} cores; {versions}\n\n{markdown(rows)}")


if __name__ == "__main__":
    typer.run(main)
