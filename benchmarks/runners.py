"""How isobit is timed on one model at one batch size, and the table of all runners."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import isobit
from benchmarks import export, peers, zoo
from benchmarks.measuring import Measurement, Settings, Turn, summary
from isobit.cli.reports import kernel_profile


def _cache_of(name: str, batch: int, settings: Settings) -> Path | None:
    return None if settings.cache else settings.folder / f"{name}-{batch}"


def run_isobit(name: str, batch: int, settings: Settings) -> Measurement:
    build, inputs = _builder(name, (batch,) * 3, settings), zoo.inputs(name, batch)
    turn = Turn(settings)
    start = time.perf_counter()
    engine = build(progress=turn.progress)
    result: Measurement = {"build_s": time.perf_counter() - start - turn.waited}
    turn.take()
    result |= _measure(engine, inputs, settings)
    start = time.perf_counter()
    build()
    return result | {"warm_build_s": time.perf_counter() - start}


def run_dynamic(name: str, batch: int, settings: Settings) -> Measurement:
    """An engine for batches from 1 to twice the timed one."""
    build, inputs = _builder(name, (1, batch, 2 * batch), settings), zoo.inputs(name, batch)
    turn = Turn(settings)
    engine = build(progress=turn.progress)
    turn.take()
    return _measure(engine, inputs, settings)


def run_isobit_torch(name: str, batch: int, settings: Settings) -> Measurement:
    """The engine that isobit.torch builds, timed as the one from ONNX is. torch_overhead.py times the call."""
    import isobit.torch

    inputs = zoo.inputs(name, batch)
    module = zoo.module(name)
    settings.run_beside(uses_gpu=True)
    module.to(settings.target)
    examples = tuple(torch.from_numpy(x).to(settings.target) for x in inputs.values())
    settings.run_beside()
    program = torch.export.export(module, examples)
    turn = Turn(settings)
    (engine,) = isobit.torch.compile(
        program,
        device=settings.target,
        precision="model" if settings.precision == "fp32" else settings.precision,
        require_full_compilation=True,
        emulate=settings.emulate,
        tune=settings.tune,
        threads=settings.threads,
        engine_cache_dir=_cache_of(name, batch, settings),
        progress=turn.progress,
    ).engines
    turn.take()
    return _measure(engine, dict(zip((port.name for port in engine.inputs), inputs.values(), strict=True)), settings)


def _builder(name: str, batches: tuple[int, ...], settings: Settings) -> Callable[..., isobit.Engine]:
    settings.run_beside(uses_gpu=True)
    torch.zeros(1, device=settings.target)  # a new CUDA context would disturb a measurement
    settings.run_beside()
    model, sample = export.onnx_file(name, exporter=settings.exporter), zoo.inputs(name)
    options: dict[str, Any] = {
        "target": settings.target,
        "emulate": settings.emulate,
        "precision": "model" if settings.precision == "fp32" else settings.precision,
        "shapes": {key: [(n, *x.shape[1:]) for n in batches] for key, x in sample.items()},
        "tune": settings.tune,
        "cache": _cache_of(name, batches[1], settings),
        "threads": settings.threads,
    }
    return lambda **more: isobit.build(model, **options, **more)


def _measure(engine: isobit.Engine, inputs: zoo.Inputs, settings: Settings) -> Measurement:
    times = engine.time(inputs, samples=settings.samples, runs=settings.runs)
    (output,) = engine.run(inputs).values()
    description = engine.describe()
    held = description["memory"]["weights"] + description["memory"]["workspace"]
    result = summary(times, output) | {"bytes": held + output.nbytes + sum(x.nbytes for x in inputs.values())}
    if settings.profile:
        result["kernels"] = kernel_profile(description, engine.time_kernels(inputs))
    return result


RUNNERS = {
    "isobit": run_isobit,
    "dynamic": run_dynamic,
    "isobit.torch": run_isobit_torch,
    "onnxruntime": peers.run_onnxruntime,
    "eager": peers.run_eager,
    "compile": peers.run_compiled,
}
PEERS = {"cpu": ("onnxruntime", "dynamic", "isobit.torch"), "cuda": ("eager", "compile", "dynamic", "isobit.torch")}
