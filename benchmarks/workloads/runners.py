"""How isobit and each peer are timed on one row."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import isobit
import isobit.torch
from benchmarks import peers
from benchmarks.measuring import Measurement, Settings, Turn, time_in_graph
from benchmarks.workloads import models
from benchmarks.workloads.rows import Call, Row
from isobit.cli.reports import kernel_profile

_BOUNDS: tuple[Callable[[int], int], ...] = (lambda _: 1, lambda n: n, lambda n: 2 * n)


def _prepare(name: str, settings: Settings) -> Row:
    settings.run_beside(uses_gpu=True)
    row = models.build(name, "cuda")
    torch.cuda.empty_cache()  # of the float32 weights, which all rows together have no room for
    return row


def run_isobit(name: str, settings: Settings) -> Measurement:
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
    (engine,) = compiled.engines
    return result | time_in_graph(lambda: compiled(*inputs), settings) | _profile(engine, inputs, settings)


def export_open(name: str, row: Row, path: Path) -> dict[str, list[list[int]]]:
    """Writes a row as PyTorch's exporter does by default. Returns `shapes` that reach twice each open size.

    The row must be on the CPU: on a GPU, an RMS norm is traced to an operator that has no ONNX form.
    """
    module, inputs = row
    names, open_axes = [f"x{i}" for i in range(len(inputs))], models.OPEN_AXES[name]
    # An exporter takes a size of 1 for a constant.
    examples = tuple(torch.cat([x, x]) if len(x) == 1 else x for x in inputs)
    shapes = (open_axes,) if isinstance(module, Call) else open_axes
    torch.onnx.export(module, examples, path, input_names=names, dynamic_shapes=shapes, verbose=False)
    return {
        key: [[bound(n) if axis in axes else n for axis, n in enumerate(x.shape)] for bound in _BOUNDS]
        for key, x, axes in zip(names, inputs, open_axes, strict=True)
    }


def run_onnx(name: str, settings: Settings) -> Measurement:
    (module, inputs), path = _prepare(name, settings), settings.folder / f"{name}.onnx"
    on_host = module.cpu(), tuple(x.cpu() for x in inputs)
    torch.cuda.empty_cache()
    settings.run_beside()
    shapes = export_open(name, on_host, path)
    given = dict(zip(shapes, inputs, strict=True))
    turn = Turn(settings)
    cache = settings.folder / f"{name}-onnx"
    engine = isobit.build(path, target="cuda", shapes=shapes, tune=settings.tune, cache=cache, progress=turn.progress)
    turn.take()
    results = {key: torch.from_dlpack(y) for key, y in engine.run(given).items()}

    def forward() -> torch.Tensor:
        engine.run(given, out=results)
        return results[engine.outputs[0].name]

    return time_in_graph(forward, settings) | _profile(engine, inputs, settings)


def _profile(engine: isobit.Engine, inputs: tuple[torch.Tensor, ...], settings: Settings) -> Measurement:
    if not settings.profile:
        return {}
    given = {port.name: x for port, x in zip(engine.inputs, inputs, strict=True)}
    return {"kernels": kernel_profile(engine.describe(), engine.time_kernels(given))}


def run_pytorch(chosen: list[str], name: str, settings: Settings) -> dict[str, Measurement]:
    """The peers share a process, and so cuDNN's search for each convolution."""
    module, inputs = _prepare(name, settings)
    torch.backends.cudnn.benchmark = True
    for parameter in module.parameters():
        parameter.data = peers.channels_last(parameter.data)
    if not name.startswith("attention"):
        inputs = tuple(map(peers.channels_last, inputs))
    forwards = {peer: peers.compiled(module, inputs) if peer == "compile" else module for peer in chosen}
    settings.run_alone()
    return {peer: time_in_graph(functools.partial(forward, *inputs), settings) for peer, forward in forwards.items()}


RUNNERS: dict[str, Callable[[str, Settings], Measurement]] = {
    "isobit": run_isobit,
    "onnx": run_onnx,
}
PEERS = ("eager", "compile")
