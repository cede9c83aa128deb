"""Says whether a mismatch is rounding or a bug, and where."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from isobit import _build, _options
from isobit._check import files, runners, session
from isobit._check.report import Report
from isobit._check.subject import Arrays, Subject, to_array
from isobit._check.tolerances import Tolerances
from isobit._core import Error
from isobit._engine import Engine

__all__ = ["Report", "check"]

Tolerance = float | Mapping[str, float] | None


def check(
    model: Any,
    inputs: Any = None,
    candidate: Any = None,
    *,
    precision: str = "model",
    accumulation: str = "fp32",
    against: Any = None,
    inner: bool = True,
    self_check: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    seed: int = 0,
    progress: _options.Progress | None = None,
    **options: Any,
) -> Report:
    """Judges a result by the model's float64 values and by what honest rounding may make of them.

    Args:
        model: What `build` takes, or a PyTorch module, which stands for its own export.
        inputs: A dict of tensors, or for a module a tensor or a tuple. By default they are generated from `seed`.
        candidate: "isobit", "onnxruntime", an `Engine`, a PyTorch module, a dict of outputs and any inner tensors,
            the path of a file of them, or a function `(model_bytes, inputs) -> outputs`. By default it is `model` if
            that is a module, and otherwise "isobit".
        precision: As in `build`: what isobit or a module is to run in, or what another candidate ran in.
        accumulation: "fp32"; "tf32" if its float32 products may use TF32; "fp16" if its 16-bit ones add in float16;
            "int8", "fp8" or "int4" if it quantised the model, which the option `quantize` implies.
        against: A second candidate. Both are judged, and compared with each other.
        inner: Check node by node where the candidate can show inner tensors.
        self_check: Also test that the candidate keeps its bits across runs, builds, marked outputs and batch sizes.
        atol, rtol: A number, or a dict of them by output. Either makes Polygraphy's rule decide `Report.passed`.
        progress: Called with (stage, done, total). An exception from it ends the check.
        options: Arguments of `build` for isobit's own runs, such as `target` and `keep_fp32`.
    """
    allowed = inspect.signature(_build.build).parameters.keys() - {"model", "outputs"}
    if unknown := sorted(options.keys() - allowed):
        raise Error(f"check has no argument {unknown[0]!r}; see help(isobit.check)")
    if options.get("plugins"):
        raise Error("the float64 reference cannot compute a plugin; check a model that spells it in ONNX operators")
    if isinstance(options.get("calibrate"), Iterator):  # a check builds several times
        options["calibrate"] = [{name: to_array(name, x).copy() for name, x in s.items()} for s in options["calibrate"]]
    tolerances = Tolerances(_by_name(atol), _by_name(rtol))
    settings = session.Settings(precision, accumulation, inner, (), tolerances, False, self_check, options, progress)
    exported_on = None
    if _is_module(model):
        from isobit._check import modules

        exported_on = modules.name_inputs(inputs)
        subject = modules.export(model, exported_on)
        inputs = {name: exported_on[name] for name, *_ in subject.graph.inputs}
        candidate = model if candidate is None else candidate
    else:
        subject = Subject(_build._model_source(model))
    if inputs is not None and not isinstance(inputs, Mapping):
        raise Error(f"inputs is of type {type(inputs).__name__}; pass a dict of tensors by name")
    sample = subject.generate(_options.integer("seed", seed, bits=64)) if inputs is None else subject.conform(inputs)
    chosen = _runners(candidate, subject, settings, exported_on if candidate is model else None)
    if against is not None:
        chosen += _runners(against, subject, settings, exported_on if against is model else None)
    return session.run_all(subject, [sample], with_distinct_names(chosen), settings, seed if inputs is None else None)[
        0
    ]


def with_distinct_names(chosen: list[runners.Runner]) -> list[runners.Runner]:
    names = [runner.name for runner in chosen]
    return [
        dataclasses.replace(runner, name=f"{runner.name} ({i + 1})") if runner.name in names[:i] else runner
        for i, runner in enumerate(chosen)
    ]


def _by_name(tolerance: Tolerance) -> Mapping[str, float]:
    return {} if tolerance is None else tolerance if isinstance(tolerance, Mapping) else {"": tolerance}


def _is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _runners(
    candidate: Any, subject: Subject, settings: session.Settings, exported_on: Arrays | None
) -> list[runners.Runner]:
    name = candidate if isinstance(candidate, str) else None
    if candidate is None or name == "isobit":
        return [runners.of_isobit(settings.precision, settings.build)]
    if name == "onnxruntime":
        return [runners.of_onnxruntime(settings.threads)]
    if isinstance(candidate, Engine):
        return [runners.of_engine(candidate)]
    if _is_module(candidate):
        from isobit._check import modules

        return [modules.runner(candidate, settings.precision, exported_on)]
    if isinstance(candidate, Mapping):
        return [runners.Saved("the candidate", [candidate])]
    if isinstance(candidate, str | os.PathLike) and os.path.exists(candidate):  # noqa: PTH110
        saved = files.read_results([os.fspath(candidate)], subject.graph.outputs)
        return [runners.Saved(name, iterations) for name, iterations in saved.items()]
    if callable(candidate):
        return [runners.of_function(candidate)]
    what = repr(candidate) if isinstance(candidate, str | os.PathLike) else f"of type {type(candidate).__name__}"
    raise Error(
        f'the candidate is {what}; pass "isobit", "onnxruntime", a dict of outputs, a file that exists or a function'
    )
