"""The host time that a call through isobit.torch adds to the engine's own: `python -m benchmarks.torch_overhead`.

The engine's own is that of `enqueue` on fixed addresses, in a loop in C++. On a GPU, both only queue work:
each sample starts with an empty queue and is too short to fill it.
"""

import statistics
import time
from collections.abc import Callable
from typing import Annotated

import torch
import typer
from torch import nn

import isobit.torch
from isobit import _core

_SAMPLES, _CALLS = 101, 50


class _ThreeInTwoOut(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a * b + c, (a - c).relu()


def _microseconds(calls: Callable[[], object], target: str) -> float:
    if target == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    calls()
    return 1e6 * (time.perf_counter() - start) / _CALLS


def measure(module: nn.Module, inputs: list[torch.Tensor], target: str) -> tuple[float, float]:
    """The medians of the engine's own time and of the module's, in microseconds a call."""
    compiled = isobit.torch.compile(module.eval().to(target), inputs=inputs, threads=1, require_full_compilation=True)
    outputs = torch.utils._pytree.tree_leaves(compiled(*inputs))
    bare = _core.AddressCall(compiled._runtimes()[0].engine)
    bare.add_shapes([x.shape for x in inputs], [x.data_ptr() for x in inputs])
    addresses = [x.data_ptr() for x in (*inputs, *outputs)]

    def through_module() -> None:
        for _ in range(_CALLS):
            compiled(*inputs)

    pairs = [
        (_microseconds(lambda: bare.run(0, addresses, 0, _CALLS), target), _microseconds(through_module, target))
        for _ in range(_SAMPLES)
    ]
    return statistics.median(own for own, _ in pairs), statistics.median(whole for _, whole in pairs)


def main(target: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu") -> None:
    """Print the host time of a call, for a small perceptron and for a module of three inputs and two outputs."""
    x = torch.randn(1, 64, device=target)
    cases = {
        "1 input, 1 output": (nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), [x]),
        "3 inputs, 2 outputs": (_ThreeInTwoOut(), [x, x + 1, x + 2]),
    }
    for name, (module, inputs) in cases.items():
        own, whole = measure(module, inputs, target)
        print(f"{name:22}engine {own:5.1f} µs, module {whole:5.1f} µs, added {whole - own:5.1f} µs", flush=True)


if __name__ == "__main__":
    typer.run(main)
