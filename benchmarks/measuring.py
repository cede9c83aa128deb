"""What the runners share: their settings, the turns that they take, and the form of a result."""

import fcntl
import functools
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
Measurement = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    target: str
    emulate: str | None
    precision: str
    tune: str
    cache: bool
    exporter: str
    threads: int
    samples: int
    runs: int
    profile: bool
    timeout: int
    folder: Path
    """Empty at the start, and shared by all rows."""

    def run_beside(self, uses_gpu: bool = False) -> None:
        """From now on, runs beside other preparations, but not beside a measurement that it could disturb."""
        signal.alarm(0)
        fcntl.flock(_lock(self.folder), fcntl.LOCK_SH if uses_gpu or self.target == "cpu" else fcntl.LOCK_UN)

    def run_alone(self) -> None:
        """From now on, which includes freeing this process's GPU memory. The alarm ends the process if it hangs."""
        fcntl.flock(_lock(self.folder), fcntl.LOCK_EX)
        signal.alarm(self.timeout)


@functools.cache
def _lock(folder: Path) -> TextIO:
    return (folder / "lock").open("a")


class Turn:
    """A build's use of the GPU: beside others while it reads, none while it compiles, and alone once it tunes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._taken = False
        self.waited = 0.0
        settings.run_beside(uses_gpu=True)

    def take(self) -> None:
        if not self._taken:
            self._wait(self._settings.run_alone)
            self._taken = True

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage == "tuning" or self._settings.target == "cpu":
            self.take()
        elif stage == "compiling kernels" and not self._taken:
            self._wait(lambda: self._settings.run_beside(uses_gpu=done == total))

    def _wait(self, lock: Callable[[], None]) -> None:
        start = time.perf_counter()
        lock()
        self.waited += time.perf_counter() - start


def time_in_graph(forward: Callable[[], torch.Tensor], settings: Settings) -> Measurement:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            forward()
        with torch.cuda.graph(graph, stream=stream):
            output = forward()
    times = []
    for _ in range(1 + settings.samples):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(settings.runs):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / settings.runs)
    return summary(times[1:], output.float().cpu().numpy())


def summary(times: list[float], output: Any) -> Measurement:
    """A sample of the output goes along, so that the table shows a result that is fast but wrong."""
    picked = np.linspace(0, output.size - 1, min(output.size, 4096), dtype=np.int64)
    return {"ms": statistics.median(times), "sample": output.ravel()[picked].astype(np.float64)}
