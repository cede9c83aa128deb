"""What a run costs the host, and whether buffers that change slow the GPU: `python -m benchmarks.enqueue resnet50`."""

import itertools
import statistics
import time

import torch
import typer

import isobit
from benchmarks import export, zoo
from isobit import _core

_BURST = 20  # few enough that the driver's queue never fills
_LONG_RUN = 400


def measure(engine: isobit.Engine, inputs: zoo.Inputs, sets: int) -> tuple[float, float]:
    """Microseconds on the host to bind every tensor and enqueue, and in all, per run on `sets` buffers in turn."""
    tensors = inputs | engine.run(inputs)
    buffers = [{name: torch.from_numpy(x).cuda() for name, x in tensors.items()} for _ in range(sets)]
    views = itertools.cycle([[(name, _core.Tensor.view(x, True)) for name, x in each.items()] for each in buffers])
    context, stream = engine._engine.create_context(), torch.cuda.Stream()
    handle = stream.cuda_stream
    torch.cuda.synchronize()

    def repeat(runs: int) -> tuple[float, float]:
        start = time.perf_counter()
        for bindings in itertools.islice(views, runs):
            for name, view in bindings:
                context.bind(name, view)
            context.enqueue(handle, True)
        queued = time.perf_counter()
        stream.synchronize()
        return 1e6 * (queued - start) / runs, 1e6 * (time.perf_counter() - start) / runs

    repeat(_LONG_RUN)
    return statistics.median(repeat(_BURST)[0] for _ in range(15)), min(repeat(_LONG_RUN)[1] for _ in range(3))


def main(models: list[str], tune: str = "fast") -> None:
    """Time zoo models in float16 at batch 1, with inputs and outputs that take turns between sets of buffers."""
    print("| model | sets of buffers | µs on the host | µs per run |\n|---|---|---|---|")
    for name in models:
        inputs = zoo.inputs(name, 1)
        shapes = {key: x.shape for key, x in inputs.items()}
        engine = isobit.build(export.onnx_file(name), target="cuda", precision="fp16", shapes=shapes, tune=tune)
        for sets in (1, 2, 64):
            host, whole = measure(engine, inputs, sets)
            print(f"| {name} | {sets} | {host:.1f} | {whole:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
