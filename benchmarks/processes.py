"""Runs tasks in processes of their own, so that one that crashes costs only its own result."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Failure:
    reason: str


def share_cores(rows: int) -> None:
    """Sizes the thread pools of later tasks, for that many rows at once."""
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cores // rows)))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, 2 * cores // rows)))
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # there are more threads than cores, so none may spin


def as_completed(tasks: Mapping[_Key, Callable[[], Any]], jobs: int) -> Iterator[tuple[_Key, Any]]:
    """Yields each task's key with its result or a Failure. The tasks must be picklable."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "benchmarks.export"])  # imported once, not by every task
    waiting = list(tasks.items())
    running: dict[Any, tuple[_Key, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                key, task = waiting.pop(0)
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(task, writer))
                process.start()
                writer.close()
                running[reader] = key, process
            for ready in wait(list(running)):
                key, process = running.pop(ready)
                yield key, _result(ready, process)
    finally:
        for _, process in running.values():
            process.kill()


def _work(task: Callable[[], Any], writer: Connection) -> None:
    try:
        writer.send(task())
    except Exception as error:
        writer.send(Failure("".join(traceback.format_exception_only(error)).strip()))


def _result(reader: Any, process: Any) -> Any:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        timed_out = process.exitcode == -signal.SIGALRM
        return Failure("it ran out of time" if timed_out else f"its process ended with status {process.exitcode}")
    finally:
        reader.close()
