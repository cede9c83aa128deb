"""A language model behind an event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Iterator, Sequence

from isobit.llm import LLM, Piece, Request

# A stream gets the tokens of this time as one event, so that the loop's work does not grow with the model's speed.
_SECONDS_BETWEEN_READS = 0.01


class ServedLanguageModel:
    """One thread runs the steps, and needs the GIL only when a request ends. The event loop reads without waiting."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.fingerprint = llm, llm.fingerprint
        self._open: dict[Request, Exception | None] = {}
        self._to_wait_for: queue.SimpleQueue[tuple[Request, asyncio.AbstractEventLoop]] = queue.SimpleQueue()
        self._stepped, self._steps = asyncio.Event(), -1
        self._timer: asyncio.TimerHandle | None = None
        threading.Thread(target=self._work, name="isobit llm", daemon=True).start()

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """What has not ended with the block is cancelled."""
        loop = asyncio.get_running_loop()
        for request in requests:
            self._open[request] = None
            self._to_wait_for.put((request, loop))
        if self._timer is None:
            self._look()
        try:
            yield
        finally:
            for request in requests:
                request.cancel()
                del self._open[request]

    async def follow(self, requests: Sequence[Request]) -> AsyncIterator[tuple[int, list[Piece], str]]:
        """A request's position, its new pieces, and its reason to end or else "". Call it while they are served."""
        known = dict.fromkeys(range(len(requests)), 0)
        while known:
            stepped = self._stepped
            for position in list(known):
                if failure := self._open[requests[position]]:
                    raise RuntimeError("a step of the model failed") from failure
                pieces, reason = requests[position]._poll(known[position])
                known[position] += len(pieces)
                if reason:
                    del known[position]
                if pieces or reason:
                    yield position, pieces, reason
            if known:
                await stepped.wait()

    def _wake(self) -> None:
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _look(self) -> None:
        if (steps := self.llm.statistics["steps"]) != self._steps:
            self._steps = steps
            self._wake()
        self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_READS, self._look) if self._open else None

    def _end(self, request: Request, failure: Exception | None) -> None:
        if request in self._open:
            self._open[request] = failure
            # Under load the timer is soon enough.
            if failure or self._to_wait_for.empty():
                self._wake()

    def _work(self) -> None:
        while True:
            self._wait_for(*self._to_wait_for.get())

    def _wait_for(self, request: Request, loop: asyncio.AbstractEventLoop) -> None:
        failure = None
        try:
            request._wait()
        except Exception as error:
            failure = error
        if not loop.is_closed():
            loop.call_soon_threadsafe(self._end, request, failure)
