"""`python -m benchmarks.workloads` times isobit.torch beside PyTorch on a GPU, each in one CUDA graph."""

import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks import processes
from benchmarks.measuring import Measurement, Settings
from benchmarks.workloads import models
from benchmarks.workloads.runners import PEERS, RUNNERS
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


def main(
    rows: Annotated[list[str], typer.Argument(help=f"Some of {', '.join(models.ROWS)}; or all.")],
    against: Annotated[
        str, typer.Option("--peers", help="none, or some of eager, compile and onnx.")
    ] = "eager,compile",
    tune: Annotated[str, typer.Option(help="none, fast or full.")] = "fast",
    profile: Annotated[bool, typer.Option(help="Time each of isobit's kernels too.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here as they come.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to prepare at once.")] = _CORES,
) -> None:
    """Time isobit beside PyTorch. The exit status is 1 if a row failed."""
    names = list(models.ROWS) if rows == ["all"] else rows
    runners = ["isobit", *([] if against == "none" else against.split(","))]
    if unknown := (set(names) - set(models.ROWS)) | (set(runners) - set(RUNNERS)):
        raise typer.BadParameter(f"{', '.join(sorted(unknown))} is neither a row nor a peer")
    results: dict[str, dict[str, Measurement]] = {name: {} for name in names}
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            target="cuda",
            emulate=None,
            precision="model",
            tune=tune,
            cache=False,
            exporter="none",
            threads=_CORES,
            samples=15,
            runs=10,
            profile=profile,
            timeout=300,
            folder=Path(folder),
        )
        tasks = {(n, runner): functools.partial(RUNNERS[runner], n, settings) for runner in runners for n in names}
        tasks = {key: task for key, task in tasks.items() if key[1] != "onnx" or key[0] in models.OPEN_AXES}
        for (name, runner), result in processes.as_completed(tasks, jobs):
            failed = isinstance(result, processes.Failure)
            results[name][runner] = {"error": result.reason} if failed else result
            print(
                f"{name}, {runner}: {'FAILED: ' + result.reason if failed else format(result['ms'], '.3f')}", flush=True
            )
            if not failed and "kernels" in result:
                print_profile(result["kernels"], f"Kernels of {name}")
            if json_file:
                json_file.write_text(json.dumps(results, indent=1, default=lambda _sample: None))
    headers = ["row", *(f">{runner}" for runner in runners), ">speed", ">L2 from peer", ">build s"]
    table = [_cells(name, row, runners) for name, row in results.items()]
    print_table(f"{torch.cuda.get_device_name()}: ms a run", headers, table)
    raise typer.Exit(int(any("error" in result for row in results.values() for result in row.values())))


if __name__ == "__main__":
    typer.run(main)
