"""The requests that wait for an engine, and the thread that runs them in batches."""

import asyncio
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from isobit import _core
from isobit._serve.batching import Arrays, Batcher


@dataclasses.dataclass(eq=False)
class _Job:
    inputs: Arrays
    seed: int | None
    kind: Hashable
    arrival: float
    answer: "asyncio.Future[Arrays]"


class BatchQueue:
    """One event loop submits. The oldest request runs next, with as many of its kind as are waiting."""

    def __init__(self, batcher: Batcher, max_batch_size: int, wait_s: float) -> None:
        self.batcher, self.max_batch_size, self._wait_s = batcher, max_batch_size, wait_s
        self.on_batch: Callable[[int], None] = lambda size: None
        self._waiting: dict[_Job, None] = {}
        self._changed = threading.Condition(threading.Lock())
        # One thread needs one workspace, and leaves the event loop free to gather the next batch.
        threading.Thread(target=self._work, name="isobit engine", daemon=True).start()

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, inputs: Arrays, seed: int | None = None) -> "asyncio.Future[Arrays]":
        """A future that is ended from outside gives up its place. A run that nobody awaits any more ends."""
        kind = self.batcher.kind(inputs)
        job = _Job(inputs, seed, kind and (kind, seed), time.monotonic(), asyncio.get_running_loop().create_future())
        job.answer.add_done_callback(lambda _: self._withdraw(job))
        with self._changed:
            self._waiting[job] = None
            self._changed.notify()
        return job.answer

    def _withdraw(self, job: _Job) -> None:
        with self._changed:
            self._waiting.pop(job, None)

    def _take(self) -> list[_Job]:
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._waiting)
                oldest = next(iter(self._waiting))
                alike = (job for job in self._waiting if job.kind == oldest.kind)
                room = self.max_batch_size if oldest.kind and self.batcher.joins else 1
                jobs = list(itertools.islice(alike, room))
                patience = oldest.arrival + self._wait_s - time.monotonic()
                if len(jobs) == room or patience <= 0:
                    break
                self._changed.wait(patience)
            for job in jobs:
                del self._waiting[job]
            return jobs

    def _work(self) -> None:
        while True:
            self._run(self._take())

    def _run(self, jobs: list[_Job]) -> None:
        def expect_a_client() -> None:
            if all(job.answer.done() for job in jobs):
                raise ConnectionError

        answers: Sequence[Arrays | Exception]
        try:
            answers = _core.call_interruptibly(
                lambda: self.batcher.run([job.inputs for job in jobs], jobs[0].seed), expect_a_client
            )
        except Exception as error:  # such as MemoryError, which must not end the thread
            answers = [error] * len(jobs)
        self.on_batch(len(jobs))
        loop = jobs[0].answer.get_loop()
        if not loop.is_closed():
            loop.call_soon_threadsafe(_deliver, jobs, answers)


def _deliver(jobs: list[_Job], answers: Sequence[Arrays | Exception]) -> None:
    for job, answer in zip(jobs, answers, strict=True):
        if job.answer.done():
            continue
        if isinstance(answer, Exception):
            job.answer.set_exception(answer)
        else:
            job.answer.set_result(answer)
