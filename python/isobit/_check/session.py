"""Runs each runner on each set of inputs, has the results judged, and compares them with each other."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isobit import _core, _options
from isobit._check import drift, runners, text
from isobit._check.report import Report
from isobit._check.runners import Run, Runner
from isobit._check.subject import Arrays, Subject, to_tensors
from isobit._check.tolerances import Tolerances, difference
from isobit._core import Error
from isobit._options import Progress

_WORTHWHILE = 0.7  # of the error: what a keep_fp32 may leave and still be suggested


@dataclasses.dataclass
class Settings:
    precision: str = "model"
    accumulation: str = "fp32"
    inner: bool = True
    marked: Sequence[str] = ()
    """Inner tensors that are compared and saved like outputs."""
    tolerances: Tolerances = dataclasses.field(default_factory=Tolerances)
    validate: bool = False
    self_check: bool = False
    build: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments of `isobit.build`."""
    progress: Progress | None = None
    announce: Callable[[text.Record, text.Style], None] | None = None
    """Gets each result before the next runner starts."""

    def __post_init__(self) -> None:
        _options.choice("precision", self.precision, _core.Precision)
        if self.accumulation == "fp32" and (quantize := _options.quantize(self.build.get("quantize"))).value:
            self.accumulation = quantize.name
        _options.choice("accumulation", self.accumulation, _core.Accumulation)

    @property
    def threads(self) -> int:
        return _options.integer("threads", self.build.get("threads") or 0, bits=31)

    def declared_for(self, runner: Runner) -> tuple[str, str]:
        """Its precision and accumulation. What a runner knows of itself goes before the settings."""
        quantize = runner.quantize if isinstance(runner, runners.Live) else "none"
        accumulation = self.accumulation if quantize == "none" else quantize
        return runner.precision or self.precision, accumulation


class Judge:
    """One model on one set of inputs."""

    def __init__(self, subject: Subject, sample: Arrays, settings: Settings) -> None:
        self.subject, self.sample, self.settings = subject, sample, settings
        self._checker = _core.Checker(subject.graph, to_tensors(sample), settings.threads)

    def findings(
        self, run: Run, precision: str, accumulation: str | None = None, *, brief: bool = False
    ) -> dict[str, Any]:
        tensors = to_tensors(run.outputs), to_tensors(run.shown)
        return self._checker.check(*tensors, *self._numerics(precision, accumulation), brief, self.settings.progress)

    def truth(self, precision: str, accumulation: str | None = None) -> Arrays:
        return {name: y.numpy() for name, y in self._checker.truth(*self._numerics(precision, accumulation)).items()}

    def result(self, runner: Runner, run: Run) -> dict[str, Any]:
        if not run.outputs.keys() & set(self.subject.graph.outputs) and not run.shown:
            raise Error(
                f"{runner.name} has none of the model's outputs; use its names: {', '.join(self.subject.graph.outputs)}"
            )
        precision, accumulation = self.settings.declared_for(runner)
        result = {"runner": runner.name, "precision": precision, "accumulation": accumulation}
        found = self.findings(run, precision, accumulation)
        truth = self.truth(precision, accumulation)
        for output in found["outputs"]:
            output |= compared(
                output["name"], run.outputs[output["name"]], truth[output["name"]], self.settings.tolerances
            )
        explanation = found["explanation"] and {key: value.name for key, value in found["explanation"].items()}
        missing = [name for name in self.subject.graph.outputs if name not in run.outputs]
        remedies = found.pop("remedies")
        remedy = self._try_remedies(remedies, precision) if remedies and precision in ("fp16", "bf16") else None
        return result | found | {"explanation": explanation, "missing": missing, "remedy": remedy}

    def _numerics(self, precision: str, accumulation: str | None) -> tuple[_core.Precision, _core.Accumulation]:
        accumulation = accumulation or self.settings.accumulation
        if precision == "tf32" and accumulation in ("fp32", "tf32"):
            return _core.Precision.model, _core.Accumulation.tf32
        return _core.Precision[precision], _core.Accumulation[accumulation]

    def _try_remedies(self, remedies: Sequence[list[str]], precision: str) -> dict[str, Any]:
        """The first keep_fp32 that helps isobit's own result. It is empty if none does."""
        kept = _options.names("keep_fp32", self.settings.build.get("keep_fp32"))

        def attempt(names: list[str]) -> tuple[str, float]:
            runner = runners.of_isobit(precision, {**self.settings.build, "keep_fp32": kept + names, "tune": "none"})
            run = next(runner.runs(self.subject, [self.sample], ()))
            found = self.findings(run, *self.settings.declared_for(runner), brief=True)
            return found["verdict"], max(output["judgement"]["error"] for output in found["outputs"])

        verdict_before, before = attempt([])
        for names in remedies:
            verdict, after = attempt(names)
            if verdict == "rounding" and (verdict_before != "rounding" or after < _WORTHWHILE * before):
                return {"keep_fp32": kept + names, "verdict_before": verdict_before, "before": before, "after": after}
        return {"keep_fp32": [], "verdict_before": verdict_before, "before": before, "after": before}


def compared(name: str, actual: Any, expected: Any, tolerances: Tolerances) -> dict[str, Any]:
    tolerance = tolerances.of(name)
    shapes = {"shape": list(actual.shape), "expected_shape": list(expected.shape)}
    return {
        "name": name,
        "dtype": actual.dtype.name,
        **shapes,
        "tolerance": tolerance,
        "difference": difference(actual, expected, tolerance),
    }


def run_all(
    subject: Subject | None, samples: Sequence[Arrays], chosen: Sequence[Runner], settings: Settings, seed: int | None
) -> tuple[Report, dict[str, list[Arrays]]]:
    """The report, and each runner's outputs and marked tensors. Without a model, saved results are only compared."""
    shown = (subject.graph.tensors if settings.inner else settings.marked) if subject else ()
    results, comparisons = [], []
    visible: dict[str, list[Arrays]] = {runner.name: [] for runner in chosen}
    streams = [runner.runs(subject, samples, shown) for runner in chosen]  # type: ignore[arg-type]
    style = text.Style(len(samples) > 1, bool(settings.tolerances) and len(chosen) == 1)
    for iteration, sample in enumerate(samples):
        judge = Judge(subject, sample, settings) if subject else None
        for runner, stream in zip(chosen, streams, strict=True):
            if settings.progress:
                settings.progress(f"running {runner.name}", iteration, len(samples))
            run = next(stream)
            marked = {name: run.shown[name] for name in (*run.outputs, *settings.marked) if name in run.shown}
            visible[runner.name].append(marked if settings.marked and marked else run.outputs)
            if unknown := sorted(settings.tolerances.names() - {*(subject.graph.tensors if subject else run.outputs)}):
                raise Error(
                    f"a tolerance names {unknown[0]!r}, which is no output; use one of {', '.join(run.outputs)}"
                )
            if judge:
                results.append({"iteration": iteration} | judge.result(runner, run))
                if settings.announce:
                    settings.announce(results[-1], style)
        for first, second in itertools.pairwise(visible):
            a, b = visible[first][-1], visible[second][-1]
            outputs = [compared(name, a[name], b[name], settings.tolerances) for name in a if name in b]
            if not outputs:
                raise Error(f"{first} and {second} have no tensor in common; compare results of the same model")
            missing = [] if subject else sorted(a.keys() ^ b.keys())
            comparisons.append(
                {"iteration": iteration, "runners": [first, second], "outputs": outputs, "missing": missing}
            )
    trials = []
    if settings.self_check:
        live = [runner for runner in chosen if isinstance(runner, runners.Live)]
        if not subject or not live:
            raise Error("a self-check runs the model again, which saved outputs cannot; choose a runner")
        trials = [trial for runner in live for trial in drift.self_check(subject, runner, samples[0], settings.threads)]
    by_tolerance = bool(settings.tolerances) or subject is None
    report = Report(
        subject.name if subject else None, seed, results, comparisons, trials, by_tolerance, settings.validate
    )
    return report, visible
