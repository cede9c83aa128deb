"""Runs several callers' requests as one batch, and gives each the bits that it would have had alone."""

import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import _core
from isobit._core import Error
from isobit._digest import digest
from isobit._engine import Engine
from isobit._serve.padding import Padding

Arrays = dict[str, NDArray[Any]]
_Shapes = dict[str, tuple[int, ...]]

_CHECKED_REQUESTS = 8
_REMEMBERED_SHAPES = 4096


class _Evidence:
    """Different requests whose answers in a batch were those that they got alone."""

    def __init__(self, *, is_needed: bool = True) -> None:
        self.is_needed = is_needed
        self._requests: set[tuple[str, ...]] = set()

    def add(self, request: Arrays) -> None:
        if self.is_needed:
            self._requests.add(tuple(digest(request[name]) for name in sorted(request)))
            self.is_needed = len(self._requests) < _CHECKED_REQUESTS


class Batcher:
    """A request is a dict of arrays whose first axis is the batch. One thread at a time calls `run`."""

    def __init__(self, engine: Engine, padding: Padding | None = None, *, trust_batching: bool = False) -> None:
        self._engine, self._padding = engine, padding
        self._ranks = {tensor.name: len(tensor.shape) for tensor in engine.inputs}
        self._output_shapes = functools.lru_cache(_REMEMBERED_SHAPES)(self._find_output_shapes)
        verdict, node = _core.find_mixing(engine._engine)
        self._of_joining, self._of_padding = _Evidence(is_needed=verdict != "apart"), _Evidence()
        self.joins = True
        self.largest_batch = 0
        """The most requests that one run has served."""
        if not engine.inputs or any(tensor.shape[:1] != (-1,) for tensor in (*engine.inputs, *engine.outputs)):
            self._stop_joining("the first axis of an input or an output is fixed")
        elif verdict == "mixed":
            self._stop_joining(
                "the model mixes the samples of a batch" + (f" in {node!r}" if node else ", or is random")
            )
        elif engine.describe()["data_dependent"]:
            self._stop_joining("the size of an output depends on the inputs' values")
        elif verdict == "undecided" and not trust_batching:
            self._stop_joining(
                "samples cannot be followed through " + (repr(node) if node else "the model"),
                ". If none can affect another, pass --trust-batching, or trust_batching=True for Ray",
            )

    def kind(self, request: object) -> Hashable:
        """Requests of one kind can share a run. None if this one cannot."""
        if not self.joins or not isinstance(request, Mapping):
            return None
        if {name: x.ndim if isinstance(x, np.ndarray) else None for name, x in request.items()} != self._ranks:
            return None
        if len({len(x) for x in request.values()}) != 1:
            return None
        shapes, padding = {name: x.shape for name, x in request.items()}, self._padding
        size_class = padding.size_class(request) if padding else None
        if padding and size_class is not None:
            shapes = {name: padding.shape_at(name, shape, 0) for name, shape in shapes.items()}
        return size_class, frozenset((name, request[name].dtype, shape[1:]) for name, shape in shapes.items())

    def run(self, requests: Sequence[Arrays], seed: int | None = None) -> list[Arrays | Error]:
        """Takes requests of one kind. One that cannot run gets its error, and does not disturb the others."""
        if len(requests) == 1 or not self.joins:
            return [self._run_alone(request, seed) for request in requests]
        try:
            shapes = [self._output_shapes(_signature(request)) for request in requests]
            outputs = self._engine.run(self._joined(requests), seed=seed)
        except Error:
            # The batch may exceed the engine's profile or the memory, or hold a bad request.
            return self._run_halves(requests, seed)
        if any(len(shape) != outputs[name].ndim for own in shapes for name, shape in own.items()):
            return self._run_halves(requests, seed)  # A rank may depend on a size.
        counts = [_samples(request) for request in requests]
        if any(len(output) != sum(counts) for output in outputs.values()):
            self._stop_joining("the model mixes the samples of a batch")
            return self.run(requests, seed)
        answers, start = [], 0
        for own, count in zip(shapes, counts, strict=True):
            rows = slice(start, start := start + count)
            answers.append({name: y[(rows, *map(slice, own[name][1:]))] for name, y in outputs.items()})
        if not self._confirm(requests, answers, seed):
            return [self._run_alone(request, seed) for request in requests]
        self.largest_batch = max(self.largest_batch, len(requests))
        return list(answers)

    def _run_halves(self, requests: Sequence[Arrays], seed: int | None) -> list[Arrays | Error]:
        half = len(requests) // 2
        return self.run(requests[:half], seed) + self.run(requests[half:], seed)

    def _run_alone(self, request: Arrays, seed: int | None) -> Arrays | Error:
        self.largest_batch = max(self.largest_batch, 1)
        try:
            return self._engine.run(request, seed=seed)
        except Error as error:
            return error.with_traceback(None)

    def _find_output_shapes(self, signature: tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...]) -> _Shapes:
        """It raises if the engine does not take these shapes, which a batch of them might hide."""
        return self._engine.output_shapes({name: np.empty(shape, dtype) for name, dtype, shape in signature})

    def _joined(self, requests: Sequence[Arrays]) -> Arrays:
        if (padding := self._padding) and len(lengths := set(map(padding.length, requests))) > 1:
            requests = [{name: padding.pad(name, x, max(lengths)) for name, x in r.items()} for r in requests]
        try:
            return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}
        except ValueError:
            raise Error("these requests were queued while padding was still on") from None

    def _confirm(self, requests: Sequence[Arrays], answers: list[Arrays], seed: int | None) -> bool:
        """Runs requests alone too, while there is neither a proof nor enough evidence that their answers are right."""
        lengths = [self._padding.length(request) if self._padding else 0 for request in requests]
        has_company = sum(_samples(request) > 0 for request in requests) > 1
        for request, answer, length in zip(requests, answers, lengths, strict=True):
            is_padded = length < max(lengths)
            if not self._of_joining.is_needed and not (is_padded and self._of_padding.is_needed):
                continue
            alone = self._run_alone(request, seed)
            if isinstance(alone, Error):
                return False
            if any(digest(y) != digest(answer[name]) for name, y in alone.items()):
                if len(set(lengths)) > 1:
                    self._padding = None
                    warnings.warn(
                        "padding changes the model's results, so only equal lengths share a run", stacklevel=3
                    )
                else:
                    self._stop_joining("the model mixes the samples of a batch")
                return False
            if has_company and _samples(request) > 0:
                self._of_joining.add(request)
                if is_padded:
                    self._of_padding.add(request)
        return True

    def _stop_joining(self, reason: str, remedy: str = "") -> None:
        self.joins = False
        warnings.warn(f"{reason}, so each request runs alone{remedy}", stacklevel=3)


def _samples(request: Arrays) -> int:
    return len(next(iter(request.values())))


def _signature(request: Arrays) -> Hashable:
    return tuple((name, x.dtype, x.shape) for name, x in request.items())
