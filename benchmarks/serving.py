"""What a shape that was never seen costs, and runs on several streams: `python -m benchmarks.serving resnet50`."""

import random
import statistics
import time

import torch
import typer

import isobit
from benchmarks import export, zoo
from isobit import _core

BATCHES = (1, 16, 64)
_Tensors = dict[str, torch.Tensor]


def _on_gpu(engine: isobit.Engine, inputs: zoo.Inputs) -> _Tensors:
    tensors = {name: torch.from_numpy(x).cuda() for name, x in (inputs | engine.run(inputs)).items()}
    torch.cuda.synchronize()
    return tensors


def _bind(context: _core.Context, tensors: _Tensors, batch: int) -> None:
    for name, x in tensors.items():
        context.bind(name, _core.Tensor.view(x[:batch], True))


def new_shapes(engine: isobit.Engine, inputs: zoo.Inputs) -> list[float]:
    """For each batch size, the microseconds by which its first two runs together exceed two later ones.

    `inputs` have the largest batch. Each run is timed on the host, from queueing it until it is done.
    """
    tensors, context, stream = _on_gpu(engine, inputs), engine._engine.create_context(), torch.cuda.Stream()
    least, usual, most = BATCHES

    def extra(batch: int) -> float:
        _bind(context, tensors, batch)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            context.enqueue(stream.cuda_stream, True)
            context.synchronize()
            times.append(1e6 * (time.perf_counter() - start))
        return times[0] + times[1] - 2 * statistics.median(times[2:])

    extra(usual)
    batches = [batch for batch in range(least, most + 1) if batch != usual]
    random.Random(0).shuffle(batches)
    return [extra(batch) for batch in batches]


def on_streams(engine: isobit.Engine, inputs: zoo.Inputs, count: int) -> float:
    """Microseconds per run at batch 1, when one thread keeps `count` streams busy."""
    rounds = 200
    lanes = [(engine._engine.create_context(), torch.cuda.Stream()) for _ in range(count)]
    for context, _ in lanes:
        _bind(context, _on_gpu(engine, inputs), 1)

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            for context, stream in lanes:
                context.enqueue(stream.cuda_stream, True)
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / rounds / count

    return min(sample() for _ in range(3))


def main(models: list[str], tune: str = "fast") -> None:
    """Time zoo models in float16."""
    print("| model | new shape, median µs | worst | one stream, µs a run | four streams |\n|---|---|---|---|---|")
    for name in models:
        one, file = zoo.inputs(name, 1), export.onnx_file(name)
        fixed, varying = (
            isobit.build(file, target="cuda", precision="fp16", shapes=shapes, tune=tune)
            for shapes in (
                {key: x.shape for key, x in one.items()},
                {key: [(batch, *x.shape[1:]) for batch in BATCHES] for key, x in one.items()},
            )
        )
        extras = new_shapes(varying, zoo.inputs(name, BATCHES[-1]))
        figures = statistics.median(extras), max(extras), on_streams(fixed, one, 1), on_streams(fixed, one, 4)
        print(f"| {name} | " + " | ".join(f"{figure:.0f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    typer.run(main)
