"""A request that is being served, and what comes of it."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from isobit import _core
from isobit.llm._text import GrowingText

ALL = 2**62


class Piece(NamedTuple):
    text: str
    """It may be empty, and may hold text of earlier tokens."""
    token: int
    logprob: float


@dataclasses.dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    logprobs: list[float] | None
    """The model's own, before temperature and filters. Each is a float32."""
    finish_reason: str
    """"stop", "length", "cancelled", or "refused" with an `error`."""
    prompt_tokens: int
    error: str | None = None


def _expect_numbers(logprobs: list[float]) -> None:
    if math.isnan(sum(logprobs)):
        warnings.warn(
            "the model's logits hold NaN or infinity, so its tokens mean nothing. Check its weights, or load it with a "
            "precision of a wider range than float16's",
            stacklevel=4,
        )


class Request:
    """From `LLM.submit`. Iterating over it gives a `Piece` for each token. It is cancelled when it is dropped."""

    def __init__(self, ticket: _core.Ticket, prompt_tokens: int, text: GrowingText | None) -> None:
        self._ticket, self._prompt_tokens, self._text = ticket, prompt_tokens, text
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._reason = ""
        self._reading = threading.Lock()

    def __iter__(self) -> Iterator[Piece]:
        position = 0
        while True:
            if position == len(self._tokens):
                self._read(position + 1, each=True)
            if position == len(self._tokens):
                return
            yield Piece(self._texts[position], self._tokens[position], self._logprobs[position])
            position += 1

    def result(self) -> Result:
        """Waits for the end."""
        self._read(ALL, each=False)
        return Result("".join(self._texts), [*self._tokens], [*self._logprobs], self._reason, self._prompt_tokens)

    def cancel(self) -> None:
        """From any thread. What has been generated stays."""
        self._ticket.cancel()

    def _wait(self) -> None:
        """Runs steps until the end and reads nothing, so that another thread can `_poll` meanwhile."""
        self._ticket.read(ALL, ALL)

    def _poll(self, known: int) -> tuple[list[Piece], str]:
        """Without waiting: the pieces after the first `known`, and the reason for the end if it has come."""
        self._read(0, each=False)
        return list(map(Piece, self._texts[known:], self._tokens[known:], self._logprobs[known:])), self._reason

    def _read(self, wanted: int, *, each: bool) -> None:
        """With `each` every token gets its own text. Otherwise the last gets all, which is faster."""
        if wanted:
            self._ticket.read(ALL, wanted)  # Other threads may read while this one waits.
        with self._reading:
            if self._reason:
                return
            tokens, logprobs, reason = self._ticket.read(len(self._tokens), 0)
            size = 1 if each else max(len(tokens), 1)
            for first in range(0, len(tokens), size):
                part = tokens[first : first + size]
                is_last = bool(reason) and first + size >= len(tokens)
                self._texts += [""] * (len(part) - 1) + [self._text.add(part, is_last=is_last) if self._text else ""]
                self._logprobs += logprobs[first : first + size]
                self._tokens += part
            if reason and not tokens and self._text and self._texts:  # It was cancelled, perhaps with text held back.
                self._texts[-1] += self._text.add([], is_last=True)
            self._reason = reason
        _expect_numbers(logprobs)
