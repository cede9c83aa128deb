"""What the runners share: their settings, the turns that they take, and the form of a result."""

import contextlib
import fcntl
import functools
import signal
import statistics
from collections.abc import Callable, Iterator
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

    @contextlib.contextmanager
    def preparing(self, uses_gpu: bool = False) -> Iterator[None]:
        """Runs beside other preparations, but not beside a measurement that it could disturb."""
        signal.alarm(0)
        fcntl.flock(_lock(self.folder), fcntl.LOCK_SH if uses_gpu or self.target == "cpu" else fcntl.LOCK_UN)
        yield
        fcntl.flock(_lock(self.folder), fcntl.LOCK_UN)

    def run_alone(self) -> None:
        """Until this process prepares again or ends, since freeing its memory and context would disturb the next one.

        The alarm ends it if it hangs.
        """
        fcntl.flock(_lock(self.folder), fcntl.LOCK_EX)
        signal.alarm(self.timeout)


@functools.cache
def _lock(folder: Path) -> TextIO:
    return (folder / "lock").open("a")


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
