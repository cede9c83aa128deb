"""How isobit and each peer are timed on one model at one batch size."""

import contextlib
import fcntl
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import isobit
from benchmarks import export, zoo
from isobit.cli.reports import kernel_profile

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
Measurement = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    target: str
    emulate: str | None
    precision: str
    tune: str
    cache: bool
    dynamic: bool
    exporter: str
    threads: int
    samples: int
    runs: int
    profile: bool
    timeout: int
    lock: Path

    @contextlib.contextmanager
    def preparing(self, uses_gpu: bool = False) -> Iterator[None]:
        """Runs beside other preparations, but not beside a measurement that it could disturb."""
        with self.lock.open("a") as file:
            if uses_gpu or self.target == "cpu":
                fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Runs alone. The alarm ends this process if it hangs, which frees the lock."""
        with self.lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            signal.alarm(self.timeout)
            yield
            signal.alarm(0)


def run_isobit(name: str, batch: int, settings: Settings) -> Measurement:
    with settings.preparing():
        model, inputs = export.onnx_file(name, exporter=settings.exporter), zoo.inputs(name, batch)
    batches = (1, batch, 2 * batch) if settings.dynamic else (batch,) * 3
    with settings.measuring():  # the tuner measures too
        start = time.perf_counter()
        engine = isobit.build(
            model,
            target=settings.target,
            emulate=settings.emulate,
            precision="model" if settings.precision == "fp32" else settings.precision,
            shapes={key: [(n, *x.shape[1:]) for n in batches] for key, x in inputs.items()},
            tune=settings.tune,
            cache=None if settings.cache else False,
            threads=settings.threads,
        )
        result: Measurement = {"build_s": time.perf_counter() - start}
        result |= _summary(engine.time(inputs, samples=settings.samples, runs=settings.runs), engine.run(inputs)["y"])
        if settings.profile:
            result["kernels"] = kernel_profile(engine.describe(), engine.time_kernels(inputs))
    return result


def run_isobit_torch(name: str, batch: int, settings: Settings) -> Measurement:
    """The engine that isobit.torch builds, timed as the one from ONNX is. torch_overhead.py times the call."""
    import isobit.torch

    with settings.preparing(uses_gpu=True):
        module = zoo.module(name).to(settings.target)
        inputs = [torch.from_numpy(x).to(settings.target) for x in zoo.inputs(name, batch).values()]
        ranges = [
            isobit.torch.Input(
                min_shape=(1, *x.shape[1:]), opt_shape=x.shape, max_shape=(2 * batch, *x.shape[1:]), dtype=x.dtype
            )
            for x in inputs
        ]
        source = module if settings.dynamic else torch.export.export(module, tuple(inputs))
    with settings.measuring():
        start = time.perf_counter()
        compiled = isobit.torch.compile(
            source,
            inputs=ranges if settings.dynamic else inputs,
            enabled_precisions={TORCH_DTYPES[settings.precision]},
            require_full_compilation=True,
            emulate=settings.emulate,
            tune=settings.tune,
            threads=settings.threads,
        )
        result: Measurement = {"build_s": time.perf_counter() - start}
        (engine,) = compiled.engines
        named = {port.name: x for port, x in zip(engine.inputs, inputs, strict=True)}
        times = engine.time(named, samples=settings.samples, runs=settings.runs)
        result |= _summary(times, compiled(*inputs).cpu().numpy())
        if settings.profile:
            result["kernels"] = kernel_profile(engine.describe(), engine.time_kernels(named))
    return result


def run_onnxruntime(name: str, batch: int, settings: Settings) -> Measurement:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    with settings.preparing():
        model, inputs = export.onnx_file(name, exporter=settings.exporter), zoo.inputs(name, batch)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.threads
        if not settings.dynamic:
            options.add_free_dimension_override_by_name("batch", batch)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with settings.measuring():
        output = session.run(None, inputs)[0]
        times = []
        for _ in range(settings.samples):
            start = time.perf_counter()
            for _ in range(settings.runs):
                session.run(None, inputs)
            times.append(1e3 * (time.perf_counter() - start) / settings.runs)
    return _summary(times, output)


def run_eager(name: str, batch: int, settings: Settings) -> Measurement:
    from torch.fx.experimental.optimization import fuse

    module = zoo.module(name)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules()):
        with contextlib.suppress(torch.fx.proxy.TraceError, TypeError):  # torch.fx cannot trace every model
            module = fuse(module)
    with settings.preparing(uses_gpu=True):
        inputs = _move_to_gpu(module, zoo.inputs(name, batch), settings.precision)
    with settings.measuring():
        return _time_in_graph(lambda: module(*inputs), settings)


def run_compiled(name: str, batch: int, settings: Settings) -> Measurement:
    module = zoo.module(name)
    with settings.preparing(uses_gpu=True), torch.no_grad():
        inputs = _move_to_gpu(module, zoo.inputs(name, batch), settings.precision)
        from torch._inductor import config

        config.freezing = True
        config.compile_threads = 1  # the other rows use the other cores
        compiled = torch.compile(module, dynamic=False)
        compiled(*inputs)
    with settings.measuring():
        return _time_in_graph(lambda: compiled(*inputs), settings)


def _move_to_gpu(module: torch.nn.Module, inputs: zoo.Inputs, precision: str) -> list[torch.Tensor]:
    def move(x: torch.Tensor) -> torch.Tensor:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
        return x.to("cuda", TORCH_DTYPES[precision] if x.is_floating_point() else x.dtype, memory_format=layout)

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module.to("cuda", TORCH_DTYPES[precision])
    for parameter in module.parameters():
        parameter.data = move(parameter.data)
    return [move(torch.from_numpy(x)) for x in inputs.values()]


def _time_in_graph(forward: Callable[[], torch.Tensor], settings: Settings) -> Measurement:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            forward()
        with torch.cuda.graph(graph, stream=stream):
            output = forward()
    times = []
    for _ in range(1 + settings.samples):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(settings.runs):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / settings.runs)
    return _summary(times[1:], output.float().cpu().numpy())


def _summary(times: list[float], output: Any) -> Measurement:
    """A sample of the output goes along, so that the table shows a result that is fast but wrong."""
    picked = np.linspace(0, output.size - 1, min(output.size, 4096), dtype=np.int64)
    return {"ms": statistics.median(times), "sample": output.ravel()[picked].astype(np.float64)}


RUNNERS = {"isobit": run_isobit, "onnxruntime": run_onnxruntime, "eager": run_eager, "compile": run_compiled}
RUNNERS["isobit.torch"] = run_isobit_torch
PEERS = {"cpu": ("onnxruntime", "isobit.torch"), "cuda": ("eager", "compile", "isobit.torch")}
