"""`python -m benchmarks.workloads` times isobit.torch beside PyTorch on a GPU, each in one CUDA graph."""

import functools
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from benchmarks import processes
from benchmarks.measuring import Measurement, Settings
from benchmarks.workloads import models
from benchmarks.workloads.runners import PEERS, RUNNERS, run_pytorch
from isobit.cli.reports import print_profile, print_table

_CORES = len(os.sched_getaffinity(0))


def _cells(name: str, row: dict[str, Measurement], runners: list[str]) -> list[str]:
    times = ["" if r not in row else f"{row[r]['ms']:.3f}" if "ms" in row[r] else "failed" for r in runners]
    ours, theirs = row["isobit"], [row[peer] for peer in PEERS if "ms" in row.get(peer, {})]
    if "ms" not in ours:
        return [name, *times, "", "", ""]
    best = min(theirs, key=lambda peer: peer["ms"], default=None)
    speed = f"{best['ms'] / ours['ms']:.2f}" if best else ""
    distance = f"{np.linalg.norm(ours['sample'] - best['sample']) / np.linalg.norm(best['sample']):.1e}" if best else ""
    return [name, *times, speed, distance, f"{ours['build_s']:.0f}"]


def _measure(
    names: list[str], runners: list[str], settings: Settings, jobs: int
) -> Iterator[tuple[str, str, Measurement]]:
    peers = [runner for runner in runners if runner in PEERS]
    # torch.compile takes longest, so it starts first.
    tasks: dict[tuple[str, str], Callable[[], Any]] = {
        (name, "peers"): functools.partial(run_pytorch, peers, name, settings) for name in names if peers
    }
    for runner, name in itertools.product(RUNNERS, names):
        if runner in runners and (runner != "onnx" or name in models.OPEN_AXES):
            tasks[name, runner] = functools.partial(RUNNERS[runner], name, settings)
    for (name, task), result in processes.as_completed(tasks, jobs):
        for runner in peers if task == "peers" else [task]:
            if isinstance(result, processes.Failure):
                yield name, runner, {"error": result.reason}
            else:
                yield name, runner, result[runner] if task == "peers" else result


def main(
    rows: Annotated[list[str], typer.Argument(help=f"Some of {', '.join(models.ROWS)}; or all.")],
    against: Annotated[
        str, typer.Option("--peers", help="none, or some of eager, compile and onnx.")
    ] = "eager,compile",
    tune: Annotated[str, typer.Option(help="none, fast or full.")] = "fast",
    samples: Annotated[int, typer.Option(min=1, help="Of 10 runs each.")] = 15,
    profile: Annotated[bool, typer.Option(help="Time each of isobit's kernels too.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here as they come.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to prepare at once.")] = _CORES,
) -> None:
    """Time isobit beside PyTorch. The exit status is 1 if a row failed."""
    names = list(models.ROWS) if rows == ["all"] else rows
    runners = ["isobit", *([] if against == "none" else against.split(","))]
    if unknown := (set(names) - set(models.ROWS)) | (set(runners) - {*RUNNERS, *PEERS}):
        raise typer.BadParameter(f"{', '.join(sorted(unknown))} is neither a row nor a peer")
    results: dict[str, dict[str, Measurement]] = {name: {} for name in names}
    processes.share_cores(min(jobs, len(names)))
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            target="cuda",
            emulate=None,
            precision="model",
            tune=tune,
            cache=False,
            exporter="none",
            threads=_CORES,
            samples=samples,
            runs=10,
            profile=profile,
            timeout=300,
            folder=Path(folder),
        )
        for name, runner, result in _measure(names, runners, settings, jobs):
            results[name][runner] = result
            outcome = f"{result['ms']:.3f}" if "ms" in result else f"FAILED: {result['error']}"
            print(f"{name}, {runner}: {outcome}", flush=True)
            if "kernels" in result:
                print_profile(result["kernels"], f"Kernels of {name}")
            if json_file:
                json_file.write_text(json.dumps(results, indent=1, default=lambda _sample: None))
    headers = ["row", *(f">{runner}" for runner in runners), ">speed", ">L2 from peer", ">build s"]
    table = [_cells(name, row, runners) for name, row in results.items()]
    print_table(f"{torch.cuda.get_device_name()}: ms a run", headers, table)
    raise typer.Exit(int(any("error" in result for row in results.values() for result in row.values())))


if __name__ == "__main__":
    typer.run(main)
