"""Runs several callers' requests as one batch, and gives each the bits that it would have had alone."""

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
        ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
        parts = {name: np.split(output, ends[:-1]) for name, output in outputs.items()}
        answers = [{name: pieces[index] for name, pieces in parts.items()} for index in range(len(requests))]
        if any(len(output) != ends[-1] for output in outputs.values()) or not self._verify(requests, answers):
            warnings.warn("the model mixes the samples of a batch, so each request runs alone", stacklevel=2)
            self._joins = False
            return self._run_alike(requests)
        self.largest_batch = max(self.largest_batch, len(requests))
        return [*answers]

    def _run_alone(self, request: Arrays) -> Arrays | Error:
        self.largest_batch = max(self.largest_batch, 1)
        try:
            return self._engine.run(request)
        except Error as error:
            return error

    def _verify(self, requests: list[Arrays], answers: list[Arrays]) -> bool:
        """Runs each request alone too, up to the first batch whose requests differ."""
        if self._verified:
            return True
        for request, answer in zip(requests, answers, strict=True):
            alone = self._run_alone(request)
            if isinstance(alone, Error) or _digests(alone) != _digests(answer):
                return False
        self._verified = any(_digests(request) != _digests(requests[0]) for request in requests)
        return True


def _kind(request: object) -> Hashable:
    """Requests of one kind can be joined. None if this one cannot."""
    if not isinstance(request, Mapping) or not all(isinstance(x, np.ndarray) and x.ndim for x in request.values()):
        return None
    if len({len(x) for x in request.values()}) != 1:
        return None
    return frozenset((name, x.dtype, x.shape[1:]) for name, x in request.items())


def _digests(arrays: Arrays) -> dict[str, str]:
    return {name: digest(array) for name, array in arrays.items()}
