"""Attention beside PyTorch's fastest back end, on the same GPU: `python -m benchmarks.attention`."""

import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import onnx
import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import isobit

_TOKENS, _MODEL_WIDTH = 16384, 2048
_BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_SAMPLES, _SAMPLE_MS, _REST_SECONDS = 15, 5.0, 0.1


@dataclass(frozen=True)
class Problem:
    length: int
    head: int
    causal: bool

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return max(_TOKENS // self.length, 1), _MODEL_WIDTH // self.head, self.length, self.head

    def build(self, tune: str) -> isobit.Engine:
        tensor = f"bfloat16{list(self.shape)}"
        model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
            attention ({tensor} q, {tensor} k, {tensor} v) => ({tensor} y) {{
                y = Attention <is_causal = {int(self.causal)}> (q, k, v) }}""")
        return isobit.build(model, target="cuda", tune=tune)


def _milliseconds(forward: Callable[[], object]) -> float:
    """The median time in a CUDA graph. Each contestant starts on a rested card, since a busy one slows down."""
    forward()
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    with torch.cuda.graph(graph):
        forward()

    def sample(runs: int) -> float:
        events[0].record()
        for _ in range(runs):
            graph.replay()
        events[1].record()
        events[1].synchronize()
        return float(events[0].elapsed_time(events[1])) / runs

    runs = max(round(_SAMPLE_MS / sample(2)), 1)
    time.sleep(_REST_SECONDS)
    return statistics.median(sample(runs) for _ in range(_SAMPLES))


def compare(problem: Problem, engine: isobit.Engine) -> tuple[float, float]:
    """isobit's time, and the best of PyTorch's."""
    q, k, v, y = torch.randn((4, *problem.shape), device="cuda", dtype=torch.bfloat16)
    peer = functools.partial(scaled_dot_product_attention, q, k, v, is_causal=problem.causal)
    own = _milliseconds(lambda: engine.run({"q": q, "k": k, "v": v}, out={"y": y}))
    torch.testing.assert_close(y, peer(), atol=2e-2, rtol=2e-2)
    times = []
    for back_end in _BACK_ENDS:
        with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
            try:
                peer()
            except RuntimeError:
                continue  # It does not take this problem.
            times.append(_milliseconds(peer))
    return own, min(times)


def main(
    heads: Annotated[list[int] | None, typer.Option("--head")] = None,
    lengths: Annotated[list[int] | None, typer.Option("--length")] = None,
    tune: str = "none",
) -> None:
    """Print isobit's milliseconds in bfloat16, and in brackets its speed over that of PyTorch's fastest back end."""
    columns = list(itertools.product((False, True), heads or [40, 64, 128, 256]))
    rows = [[Problem(n, head, causal) for causal, head in columns] for n in lengths or [512 << i for i in range(6)]]
    problems = list(itertools.chain(*rows))
    # A build that tunes needs the GPU to itself.
    with ThreadPoolExecutor(None if tune == "none" else 1) as pool:
        engines = dict(zip(problems, pool.map(lambda problem: problem.build(tune), problems), strict=True))
    print("| length |", " | ".join(f"{'causal' if causal else 'full'}, {head}" for causal, head in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row in rows:
        times = [compare(problem, engines.pop(problem)) for problem in row]
        cells = " | ".join(f"{own:.3f} ({peer / own:.2f})" for own, peer in times)
        print(f"| {row[0].length:,} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
