"""The self-check: whether a runner keeps its own bits across runs, builds, marked outputs and batch sizes."""

from typing import Any

import numpy as np

from isobit import _core
from isobit._check.runners import Live
from isobit._check.subject import Arrays, Subject, to_tensors
from isobit._check.tolerances import difference
from isobit._digest import digest

_BATCH = 4


def self_check(subject: Subject, runner: Live, sample: Arrays, threads: int) -> list[dict[str, Any]]:
    execute = runner.prepare(subject, [], 0)
    first = runner.call(execute, sample)

    def trial(change: str, outputs: Arrays | None, skipped: str = "") -> dict[str, Any]:
        drifted = {name: y for name, y in first.items() if outputs and digest(outputs[name]) != digest(y)}
        found = [difference(outputs[name], y) for name, y in drifted.items() if outputs]
        largest = max((x["absolute"]["largest"] if x else np.inf for x in found), default=0.0)
        return {
            "runner": runner.name,
            "change": change,
            "drifted": list(drifted),
            "largest": largest,
            "skipped": skipped,
        }

    trials = [trial("a second run", runner.call(execute, sample))]
    trials += [trial(f"build {build + 1}", runner.call(runner.prepare(subject, [], build), sample)) for build in (1, 2)]
    if runner.can_show:
        trials.append(trial("marked outputs", runner.call(runner.prepare(subject, subject.graph.tensors, 0), sample)))
    else:
        trials.append(trial("marked outputs", None, "it shows no inner tensors"))
    trials.append(trial("a larger batch", *_in_larger_batch(subject, runner, execute, sample, threads)))
    return trials


def _in_larger_batch(
    subject: Subject, runner: Live, execute: Any, sample: Arrays, threads: int
) -> tuple[Arrays | None, str]:
    """The sample's outputs when it comes last in a batch, or why there are none."""
    axes = [shape[0] if shape else 0 for _, _, shape, _ in subject.graph.inputs]
    if not axes or not all(isinstance(axis, str) for axis in axes):
        return None, "the model's batch size is fixed"
    batch = {
        name: np.concatenate([-x if x.dtype.kind == "f" else x] * (_BATCH - 1) + [x]) for name, x in sample.items()
    }

    def last(outputs: Arrays) -> Arrays:
        return {name: y[len(y) - len(y) // _BATCH :] if y.ndim else y for name, y in outputs.items()}

    def truth(inputs: Arrays) -> Arrays:
        found = _core.Checker(subject.graph, to_tensors(inputs), threads).truth(
            _core.Precision.model, _core.Accumulation.fp32
        )
        return {name: y.numpy() for name, y in found.items()}

    alone, among_others = truth(sample), last(truth(batch))
    if any(digest(y) != digest(among_others[name]) for name, y in alone.items()):
        return None, "the model mixes its samples"
    return last(runner.call(execute, batch)), ""
