"""`python -m benchmarks` times isobit beside its peers. Rows are prepared in parallel and measured one at a time."""

import functools
import json
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import isobit
from benchmarks import processes, table, zoo
from benchmarks.runners import PEERS, RUNNERS, TORCH_DTYPES, Settings
from isobit.cli.reports import print_profile

_CORES = len(os.sched_getaffinity(0))


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Or all. By default {', '.join(zoo.CORE)}.")] = None,
    batches: Annotated[str, typer.Option(help="Sizes; large is each model's own.")] = "1,large",
    target: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    precision: Annotated[str | None, typer.Option(help="fp32, fp16 or bf16. fp16 on a GPU, fp32 on the CPU.")] = None,
    peers: Annotated[str | None, typer.Option(help="none, or of eager,compile,onnxruntime,isobit.torch.")] = None,
    emulate: Annotated[str | None, typer.Option(help="sm_90 times the emulation on the CPU.")] = None,
    tune: Annotated[str, typer.Option(help="none, fast or full.")] = "fast",
    cache: Annotated[bool, typer.Option(help="Use isobit's cache. Without it, builds are cold.")] = True,
    dynamic: Annotated[bool, typer.Option(help="Build for batches from 1 to twice the timed one.")] = False,
    exporter: Annotated[str, typer.Option(help="torchscript or dynamo.")] = "torchscript",
    threads: Annotated[int, typer.Option(min=1, help="CPU threads, for isobit and ONNX Runtime alike.")] = _CORES,
    samples: Annotated[int | None, typer.Option(min=1, help="15 on a GPU, 5 on the CPU.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Runs in a sample: 10 on a GPU, 1 on the CPU.")] = None,
    profile: Annotated[bool, typer.Option(help="Time each of isobit's kernels too.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here as they come.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to prepare at once.")] = _CORES,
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

    with tempfile.NamedTemporaryFile() as lock:
        settings = Settings(
            target=target,
            emulate=emulate,
            precision=precision,
            tune=tune,
            cache=cache,
            dynamic=dynamic,
            exporter=exporter,
            threads=threads,
            samples=samples or (15 if on_gpu else 5),
            runs=runs or (10 if on_gpu else 1),
            profile=profile,
            timeout=timeout,
            lock=Path(lock.name),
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
    # Each model is exported by the first task that needs it, so those of different models start first.
    tasks = {
        (name, batch, runner): functools.partial(RUNNERS[runner], name, batch, settings)
        for runner in runners
        for name, batch in sorted(rows, key=lambda row: row[1] != 1)
    }
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, 2 * _CORES // min(jobs, len(tasks)))))
    results: dict[tuple[str, int], dict[str, Any]] = {row: {} for row in rows}
    record: dict[str, Any] = {"hardware": hardware, "settings": vars(settings), "rows": []}
    for (name, batch, runner), result in processes.as_completed(tasks, jobs):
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
