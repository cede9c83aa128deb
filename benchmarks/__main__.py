"""`python -m benchmarks` times isobit beside its peers. Rows are prepared in parallel and measured one at a time."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import isobit
from benchmarks import export, processes, table, zoo
from benchmarks.measuring import TORCH_DTYPES, Settings
from benchmarks.runners import PEERS, RUNNERS
from isobit.cli.reports import print_profile

_CORES = len(os.sched_getaffinity(0))


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Or all. By default {', '.join(zoo.CORE)}.")] = None,
    batches: Annotated[str, typer.Option(help="Sizes; large is each model's own.")] = "1,large",
    target: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    precision: Annotated[str | None, typer.Option(help="fp32, fp16 or bf16. fp16 on a GPU, fp32 on the CPU.")] = None,
    peers: Annotated[str | None, typer.Option(help=f"none, or some of {PEERS}.")] = None,
    emulate: Annotated[str | None, typer.Option(help="sm_90 times the emulation on the CPU.")] = None,
    tune: Annotated[str, typer.Option(help="none, fast or full.")] = "fast",
    cache: Annotated[bool, typer.Option(help="Use your cache. Without it, each row starts an empty one.")] = True,
    exporter: Annotated[str, typer.Option(help="torchscript or dynamo.")] = "torchscript",
    threads: Annotated[int, typer.Option(min=1, help="CPU threads, for isobit and ONNX Runtime alike.")] = _CORES,
    samples: Annotated[int | None, typer.Option(min=1, help="15 on a GPU, 5 on the CPU.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Runs in a sample: 10 on a GPU, 1 on the CPU.")] = None,
    profile: Annotated[bool, typer.Option(help="Time each of isobit's kernels too.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here as they come.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to prepare at once. A quarter as many are built.")] = _CORES,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that one row may tune and measure for.")] = 300,
) -> None:
    """Time isobit beside its peers. The exit status is 1 if a row failed."""
    if target == "auto":
        target = "cuda" if isobit.gpu_architecture() and not emulate else "cpu"
    on_gpu = _checked([target], PEERS) == ["cuda"]
    precision = _checked([precision or ("fp16" if on_gpu or emulate else "fp32")], TORCH_DTYPES)[0]
    names = zoo.BENCHMARKED if models == ["all"] else _checked(models or list(zoo.CORE), zoo.MODELS)
    chosen = [] if peers == "none" else _checked((peers or PEERS[target][0]).split(","), PEERS[target])
    rows = [(name, _batch(name, text)) for name in names for text in batches.split(",")]
    hardware = torch.cuda.get_device_name() if on_gpu else f"{_cpu_name()}, {threads} threads"

    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            target=target,
            emulate=emulate,
            precision=precision,
            tune=tune,
            cache=cache,
            exporter=exporter,
            threads=threads,
            samples=samples or (15 if on_gpu else 5),
            runs=runs or (10 if on_gpu else 1),
            profile=profile,
            timeout=timeout,
            folder=Path(folder),
        )
        results = _measure(rows, ["isobit", *chosen], settings, jobs, json_file, hardware)
    failed = any("error" in measurement for row in results.values() for measurement in row.values())
    if "H100" in hardware and precision == "fp16":
        recorded = table.recorded_on_h100()
        results = {key: row | recorded.get(key, {}) for key, row in results.items()}
    table.print_results(f"{hardware}, {precision}", results)
    raise typer.Exit(int(failed))


def _measure(
    rows: list[tuple[str, int]], runners: list[str], settings: Settings, jobs: int, file: Path | None, hardware: str
) -> dict[tuple[str, int], dict[str, Any]]:
    processes.share_cores(min(jobs, len(rows)))
    results: dict[tuple[str, int], dict[str, Any]] = {row: {} for row in rows}
    record: dict[str, Any] = {"hardware": hardware, "settings": vars(settings), "rows": []}
    for (name, batch, runner), result in _run(rows, runners, settings, jobs):
        measurement: dict[str, Any] = {"error": result.reason} if isinstance(result, processes.Failure) else result
        results[name, batch][runner] = measurement
        outcome = f"{measurement['ms']:.4f} ms" if "ms" in measurement else f"FAILED: {measurement['error']}"
        print(f"{name}, batch {batch}, {runner}: {outcome}", flush=True)
        if "kernels" in measurement:
            print_profile(measurement["kernels"], f"Kernels of {name}, batch {batch}")
        plain = {key: value for key, value in measurement.items() if key != "sample"}
        record["rows"].append({"model": name, "batch": batch, "runner": runner} | plain)
        if file:
            file.write_text(json.dumps(record, indent=1, default=str))
    return results


def _run(
    rows: list[tuple[str, int]], runners: list[str], settings: Settings, jobs: int
) -> Iterator[tuple[tuple[str, int, str], Any]]:
    def tasks(chosen: list[str]) -> dict[tuple[str, int, str], Callable[[], Any]]:
        return {(*row, runner): functools.partial(RUNNERS[runner], *row, settings) for runner in chosen for row in rows}

    # An export that fails does so again in its rows, which report it.
    exports = {name: functools.partial(export.onnx_file, name, exporter=settings.exporter) for name, _ in rows}
    list(processes.as_completed(exports, jobs))
    # A build keeps about four cores busy, and these two report times on the host.
    builds = [runner for runner in runners if runner in ("isobit", "dynamic")]
    yield from processes.as_completed(tasks(builds), max(1, jobs // 4))
    yield from processes.as_completed(tasks([runner for runner in runners if runner not in builds]), jobs)


def _checked(names: list[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}")
    return names


def _batch(model: str, text: str) -> int:
    if text == "large":
        return zoo.MODELS[model].large_batch
    if not text.isdecimal() or int(text) == 0:
        raise typer.BadParameter(f"{text!r} is not a batch size; write a positive number, or large")
    return int(text)


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")


if __name__ == "__main__":
    typer.run(main)
