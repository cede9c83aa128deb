"""How isobit and each peer are timed on one row."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peers
from benchmarks.measuring import Measurement, Settings, Turn, time_in_graph
from benchmarks.workloads import models
from benchmarks.workloads.rows import Row
from isobit.cli.reports import kernel_profile


def _prepare(name: str, settings: Settings) -> Row:
    settings.run_beside(uses_gpu=True)
    row = models.build(name, "cuda")
    torch.cuda.synchronize()
    return row


def run_isobit(name: str, settings: Settings) -> Measurement:
    import isobit.torch

    module, inputs = _prepare(name, settings)
    settings.run_beside()
    start = time.perf_counter()
    program = torch.export.export(module, inputs)
    turn = Turn(settings)
    options: dict[str, Any] = {
        "tune": settings.tune,
        "engine_cache_dir": settings.folder / name,
        "progress": turn.progress,
    }
    compiled = isobit.torch.compile(program, require_full_compilation=True, **options)
    result: Measurement = {"build_s": time.perf_counter() - start - turn.waited}
    turn.take()
    result |= time_in_graph(lambda: compiled(*inputs), settings)
    if settings.profile:
        (engine,) = compiled.engines
        given = {port.name: x for port, x in zip(engine.inputs, inputs, strict=True)}
        result["kernels"] = kernel_profile(engine.describe(), engine.time_kernels(given))
    return result


def run_pytorch(compiles: bool, name: str, settings: Settings) -> Measurement:
    module, inputs = _prepare(name, settings)
    torch.backends.cudnn.benchmark = True
    for parameter in module.parameters():
        parameter.data = peers.channels_last(parameter.data)
    if not name.startswith("attention"):
        inputs = tuple(map(peers.channels_last, inputs))
    forward = peers.compiled(module, inputs) if compiles else module
    settings.run_alone()
    return time_in_graph(lambda: forward(*inputs), settings)


RUNNERS: dict[str, Callable[[str, Settings], Measurement]] = {
    "isobit": run_isobit,
    "eager": functools.partial(run_pytorch, False),
    "compile": functools.partial(run_pytorch, True),
}
