"""How each peer is timed on one model at one batch size."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks import export, zoo
from benchmarks.measuring import TORCH_DTYPES, Measurement, Settings, summary, time_in_graph


def run_onnxruntime(name: str, batch: int, settings: Settings) -> Measurement:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings.run_beside()
    model, inputs = export.onnx_file(name, exporter=settings.exporter), zoo.inputs(name, batch)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    settings.run_alone()
    output = session.run(None, inputs)[0]
    times = []
    for _ in range(settings.samples):
        start = time.perf_counter()
        for _ in range(settings.runs):
            session.run(None, inputs)
        times.append(1e3 * (time.perf_counter() - start) / settings.runs)
    return summary(times, output)


def run_eager(name: str, batch: int, settings: Settings) -> Measurement:
    from torch.fx.experimental.optimization import fuse

    module = zoo.module(name)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules()):
        with contextlib.suppress(torch.fx.proxy.TraceError, TypeError):  # torch.fx cannot trace every model
            module = fuse(module)

    def measure(is_channels_last: bool) -> Measurement:
        settings.run_beside(uses_gpu=True)
        inputs = _move_to_gpu(module, zoo.inputs(name, batch), settings.precision, is_channels_last)
        settings.run_alone()
        return _measure(module, inputs, settings)

    # Without tensor cores, cuDNN may be faster with channels first.
    layouts = [True, False] if settings.precision == "fp32" else [True]
    return min(map(measure, layouts), key=lambda measurement: measurement["ms"])


def run_compiled(name: str, batch: int, settings: Settings) -> Measurement:
    module = zoo.module(name)
    settings.run_beside(uses_gpu=True)
    inputs = _move_to_gpu(module, zoo.inputs(name, batch), settings.precision, is_channels_last=True)
    forward = compiled(module, inputs)
    settings.run_alone()
    return _measure(forward, inputs, settings)


def compiled(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """By torch.compile, frozen and static."""
    from torch._inductor import config

    config.freezing = True
    forward = torch.compile(module, dynamic=False)
    with torch.no_grad():
        forward(*inputs)
    return forward


def channels_last(x: torch.Tensor) -> torch.Tensor:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=layouts.get(x.ndim, torch.contiguous_format))


def _move_to_gpu(
    module: torch.nn.Module, inputs: zoo.Inputs, precision: str, is_channels_last: bool
) -> list[torch.Tensor]:
    def move(x: torch.Tensor) -> torch.Tensor:
        dtype = TORCH_DTYPES[precision] if x.is_floating_point() else x.dtype
        x = x.to("cuda", dtype)
        return channels_last(x) if is_channels_last else x.contiguous()

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module.to("cuda", TORCH_DTYPES[precision])
    for parameter in module.parameters():
        parameter.data = move(parameter.data)
    return [move(torch.from_numpy(x)) for x in inputs.values()]


def _measure(module: Callable[..., torch.Tensor], inputs: list[torch.Tensor], settings: Settings) -> Measurement:
    """The memory is that of a plain call after cuDNN's trials, which like isobit takes and returns float32."""
    with torch.no_grad():
        module(*inputs)
        given = [x.float() for x in inputs if x.is_floating_point()]
        torch.cuda.reset_peak_memory_stats()
        module(*inputs).float()
        del given
    return {"bytes": torch.cuda.max_memory_allocated()} | time_in_graph(lambda: module(*inputs), settings)
