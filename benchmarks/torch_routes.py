"""Times the zoo through isobit.torch and through ONNX, in turns: `python -m benchmarks.torch_routes [MODELS]`.

Taking turns, and the least of several samples, shows a difference of a few percent on a machine that is not quiet.
"""

import functools
import time
from typing import Annotated

import torch
import typer

import isobit
import isobit.torch
from benchmarks import export, zoo

_SECONDS = 0.2
_SAMPLES = 7


def measure(name: str, batch: int) -> list[float]:
    """The milliseconds of CPU time that a float32 run on one thread takes, by ONNX and by isobit.torch."""
    inputs = zoo.inputs(name, batch)
    tensors = [torch.from_numpy(x) for x in inputs.values()]
    shapes = {key: x.shape for key, x in inputs.items()}
    engine = isobit.build(export.onnx_file(name), target="cpu", shapes=shapes, threads=1, cache=False)
    compiled = isobit.torch.compile(zoo.module(name), inputs=tensors, require_full_compilation=True, threads=1)
    runs = (functools.partial(engine.run, inputs), functools.partial(compiled, *tensors))
    least = [float("inf")] * 2
    for _ in range(_SAMPLES):
        for route, run in enumerate(runs):
            end = time.process_time() + _SECONDS
            while (start := time.process_time()) < end:
                run()
                least[route] = min(least[route], 1e3 * (time.process_time() - start))
    return least


def main(models: Annotated[list[str] | None, typer.Argument(help="All by default.")] = None, batch: int = 1) -> None:
    """Print both times on the CPU. On a GPU, use `python -m benchmarks --peers isobit.torch`."""
    for name in models or zoo.BENCHMARKED:
        onnx, own = measure(name, batch)
        print(f"{name:18}ONNX {onnx:9.2f} ms, isobit.torch {own:9.2f} ms, ratio {own / onnx:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
