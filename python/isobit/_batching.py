"""Runs several callers' requests as one batch, and gives each the bits that it would have had alone."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._core import Error
from isobit._digest import digest
from isobit._engine import Engine

Arrays = dict[str, NDArray[Any]]


class Batcher:
    """A request is a dict of arrays whose first axis is the batch. One thread uses a batcher at a time."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._joins = all(tensor.shape[:1] == (-1,) for tensor in (*engine.inputs, *engine.outputs))
        self._verified = False
        self._shortest_alone = math.inf
        self.largest_batch = 0
        """The most requests that one run has served."""
        if not self._joins:
            warnings.warn("the first axis of an input or an output is fixed, so each request runs alone", stacklevel=2)

    def run(self, requests: Sequence[Arrays]) -> list[Arrays | Error]:
        """A request that cannot run gets its error, and does not disturb the others."""
        groups: dict[Hashable, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(_kind(request) or index, []).append(index)
        answers: dict[int, Arrays | Error] = {}
        for indices in groups.values():
            answers.update(zip(indices, self._run_alike([requests[index] for index in indices]), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _run_alike(self, requests: list[Arrays]) -> list[Arrays | Error]:
        if len(requests) == 1 or not self._joins:
            return [self._run_alone(request) for request in requests]
        try:
            outputs = self._engine.run({name: np.concatenate([r[name] for r in requests]) for name in requests[0]})
        except Error:
            # The batch may exceed the engine's profile or the memory, or hold a bad request.
            half = len(requests) // 2
            return self._run_alike(requests[:half]) + self._run_alike(requests[half:])
        ends = np.cumsum([_length(request) for request in requests])
        parts = {name: np.split(output, ends[:-1]) for name, output in outputs.items()}
        answers = [{name: pieces[index] for name, pieces in parts.items()} for index in range(len(requests))]
        has_all_samples = all(len(output) == ends[-1] for output in outputs.values())
        confirmed = self._confirm(requests, answers) if has_all_samples else None
        if confirmed is None:
            warnings.warn("the model mixes the samples of a batch, so each request runs alone", stacklevel=2)
            self._joins = False
            return self._run_alike(requests)
        self.largest_batch = max(self.largest_batch, len(requests))
        return confirmed

    def _run_alone(self, request: Arrays) -> Arrays | Error:
        self.largest_batch = max(self.largest_batch, 1)
        try:
            return self._engine.run(request)
        except Error as error:
            return error

    def _confirm(self, requests: list[Arrays], answers: list[Arrays]) -> list[Arrays | Error] | None:
        """The answers that the requests get alone, or None if the batch gave others.

        They are run alone until two with different samples have agreed. So is one that may be below the profile.
        """
        confirmed: list[Arrays | Error] = []
        agreed: list[dict[str, str]] = []
        for request, answer in zip(requests, answers, strict=True):
            if self._verified and _length(request) >= self._shortest_alone:
                confirmed.append(answer)
                continue
            confirmed.append(alone := self._run_alone(request))
            if isinstance(alone, Error):
                continue
            if _digests(alone) != _digests(answer):
                return None
            self._shortest_alone = min(self._shortest_alone, _length(request))
            if _length(request) > 0:
                agreed.append(_digests(request))
        self._verified |= any(digests != agreed[0] for digests in agreed)
        return confirmed


def _length(request: Arrays) -> int:
    return len(next(iter(request.values())))


def _kind(request: object) -> Hashable:
    """Requests of one kind can be joined. None if this one cannot."""
    if not isinstance(request, Mapping) or not all(isinstance(x, np.ndarray) and x.ndim for x in request.values()):
        return None
    if len({len(x) for x in request.values()}) != 1:
        return None
    return frozenset((name, x.dtype, x.shape[1:]) for name, x in request.items())


def _digests(arrays: Arrays) -> dict[str, str]:
    return {name: digest(array) for name, array in arrays.items()}
