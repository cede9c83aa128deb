"""Throughput and latency of `isobit serve`: `python -m benchmarks.server_load MODEL.onnx`."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import isobit
from benchmarks import serving_client
from benchmarks.serving_client import closed_loop, metric
from isobit._serve.batching import Arrays

_DIFFERENT_REQUESTS = 64


def requests_for(engine: isobit.Engine, mask: str | None, lengths: tuple[int, int]) -> list[Arrays]:
    """Of one sample each. With a mask, the open axes after the first take lengths from all over the range."""
    requests = []
    for seed, length in enumerate(np.linspace(*lengths, _DIFFERENT_REQUESTS, dtype=int)):
        request = {}
        for x in engine.inputs:
            shape = [size if size >= 0 else length if axis else 1 for axis, size in enumerate(x.shape)]
            values = np.random.default_rng(seed).random(shape) * 2
            request[x.name] = (np.ones(shape) if x.name == mask else values).astype(x.dtype)
        requests.append(request)
    return requests


def measure(
    engine: isobit.Engine, requests: Sequence[Arrays], flags: Sequence[str], loads: list[int], count: int
) -> None:
    """Prints a table. Every answer is compared with that of its request run alone, in this process."""
    exchanges = [
        (serving_client.inference("model", request), b"".join(y.tobytes() for y in engine.run(request).values()))
        for request in requests
    ]
    alone = []
    for request in [*requests] * 3:
        start = time.perf_counter()
        engine.run(request)
        alone.append(time.perf_counter() - start)
    print(f"engine.run alone: {1e3 * statistics.median(alone):.3f} ms on {engine.target}")
    print("| clients | requests a second | p50, ms | p90 | p99 | requests in a run | server's CPU, ms each | MiB |")
    with tempfile.TemporaryDirectory() as folder:
        engine.save(file := Path(folder, "model.isobit"))
        with serving_client.running(file, "--target", "cpu" if engine.target == "cpu" else "cuda", *flags) as server:
            names = "isobit_batch_requests_count", "process_cpu_seconds_total", "process_resident_memory_bytes"
            for clients in loads:
                closed_loop(server.port, exchanges, clients, 4 * len(exchanges))
                before, start = [metric(server.port, name) for name in names], time.perf_counter()
                seconds = closed_loop(server.port, exchanges, clients, count)
                rate = count / (time.perf_counter() - start)
                runs, cpu, memory = (metric(server.port, name) for name in names)
                latencies = " | ".join(f"{1e3 * p:.2f}" for p in np.percentile(seconds, [50, 90, 99]))
                print(
                    f"| {clients} | {rate:.0f} | {latencies} | {count / (runs - before[0]):.1f} | "
                    f"{1e3 * (cpu - before[1]) / count:.2f} | {before[2] / 2**20:.1f} to {memory / 2**20:.1f} |",
                    flush=True,
                )


def main(
    model: Path,
    target: str = "auto",
    precision: str = "model",
    threads: int | None = None,
    clients: Annotated[list[int] | None, typer.Option(help="1, 8 and 64 by default.")] = None,
    requests: int = 5000,
    pad_mask: str | None = None,
    lengths: tuple[int, int] = (8, 128),
) -> None:
    """Serve a model, and load it with clients that each wait for their answer."""
    engine = isobit.build(model, target=target, precision=precision, threads=threads)
    flags = [*(["--pad-mask", pad_mask] if pad_mask else []), *(["--threads", str(threads)] if threads else [])]
    measure(engine, requests_for(engine, pad_mask, lengths), flags, clients or [1, 8, 64], requests)


if __name__ == "__main__":
    typer.run(main)
