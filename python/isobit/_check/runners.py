"""Whatever gives a model's results: isobit, ONNX Runtime, a function, or a file."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isobit import _build, _options
from isobit._check.subject import Arrays, Subject, optional, to_array
from isobit._core import Error
from isobit._engine import Engine

Execute = Callable[[Arrays], Mapping[str, Any]]
Function = Callable[[bytes, Arrays], Mapping[str, Any]]
"""Runs the bytes of an ONNX model on inputs, and returns all its outputs by name."""


@dataclasses.dataclass(frozen=True)
class Run:
    outputs: Arrays
    shown: Arrays
    """Outputs and inner tensors from one run, which need not be that of `outputs`."""


@dataclasses.dataclass(frozen=True)
class Live:
    name: str
    prepare: Callable[[Subject, Sequence[str], int], Execute]
    """From a model, the inner tensors to return too, and the number of the build: 0, or more for fresh ones."""
    precision: str | None = None
    """None if it is the user's to declare."""
    can_show: bool = True
    quantize: str = "none"
    """The setting that it is known to have been built with."""

    def runs(self, subject: Subject, samples: Sequence[Arrays], shown: Sequence[str]) -> Iterator[Run]:
        plain = self.prepare(subject, [], 0)
        showing, shows = None, bool(shown) and self.can_show
        for sample in samples:
            outputs, inner = self.call(plain, sample), {}
            try:
                if shows:
                    showing = showing or self.prepare(subject, shown, 0)
                    inner = self.call(showing, sample)
            except Error as error:
                shows = False
                warnings.warn(f"only the outputs of {self.name} are checked; with inner tensors, {error}", stacklevel=1)
            yield Run(outputs, inner)

    def call(self, execute: Execute, sample: Arrays) -> Arrays:
        results = execute({name: x.copy() for name, x in sample.items()})
        if not isinstance(results, Mapping):
            raise Error(f"{self.name} returned a {type(results).__name__}; return a dict of the outputs by name")
        return {name: to_array(name, value).copy() for name, value in results.items()}


@dataclasses.dataclass(frozen=True)
class Saved:
    name: str
    iterations: Sequence[Mapping[str, Any]]
    precision: str | None = None

    def runs(self, subject: Subject | None, samples: Sequence[Arrays], shown: Sequence[str]) -> Iterator[Run]:
        if len(self.iterations) < len(samples):
            raise Error(
                f"{self.name} holds {len(self.iterations)} iterations for {len(samples)} sets of inputs; "
                "use as many of each"
            )
        for tensors in self.iterations[: len(samples)]:
            arrays = {name: to_array(name, value) for name, value in tensors.items()}
            own = subject.graph.outputs if subject else list(arrays)
            inner = {name: arrays[name] for name in shown if name in arrays}
            yield Run({name: arrays[name] for name in own if name in arrays}, inner if inner.keys() - set(own) else {})


Runner = Live | Saved


def of_isobit(precision: str, options: Mapping[str, Any]) -> Live:
    def prepare(subject: Subject, shown: Sequence[str], build: int) -> Execute:
        changes: dict[str, Any] = {"schedule_seed": build, "cache": False} if build else {}
        if shown:
            changes = {"outputs": shown, "tune": "none"}
        return _build.build(subject.source, precision=precision, **{**options, **changes}).run

    return Live("isobit", prepare, precision, quantize=_options.quantize(options.get("quantize")).name)


def of_engine(engine: Engine) -> Live:
    settings = engine.describe()
    return Live("isobit", lambda *_: engine.run, settings["precision"], can_show=False, quantize=settings["quantize"])


def of_function(function: Function) -> Live:
    def prepare(subject: Subject, shown: Sequence[str], _: int) -> Execute:
        model = subject.proto(shown).SerializeToString()
        return lambda inputs: function(model, inputs)

    return Live(getattr(function, "__name__", type(function).__name__), prepare)


def of_onnxruntime(threads: int | None = None, providers: Sequence[str] = ("cpu",)) -> Live:
    """It runs a model in the model's own types."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = optional("onnxruntime", "the runner onnxruntime")
    chosen = [_provider(wanted, runtime.get_available_providers()) for wanted in providers]

    def prepare(subject: Subject, shown: Sequence[str], _: int) -> Execute:
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
        if isinstance(subject.source, Path):
            folder = str(subject.source.resolve().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        model = subject.proto(shown, weights=False).SerializeToString() if shown else subject.source
        with _failures_of("ONNX Runtime"):
            session = runtime.InferenceSession(model, options, providers=chosen)

        def execute(inputs: Arrays) -> Arrays:
            with _failures_of("ONNX Runtime"):
                return dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs), strict=True))

        return execute

    return Live("onnxruntime", prepare, "model")


def _provider(wanted: str, available: Sequence[str]) -> str:
    for provider in available:
        if wanted.lower() in provider.lower():
            return provider
    raise Error(f"ONNX Runtime has no provider like {wanted!r}; use one of {', '.join(available)}")


@contextlib.contextmanager
def _failures_of(runner: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no common base
        raise Error(f"{runner} cannot run the model ({str(error).strip()}); check it with another runner") from error
