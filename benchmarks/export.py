"""Exports models to ONNX, once: `python -m benchmarks.export resnet50 bert_base`.

The files are kept in $ISOBIT_ZOO, or else in build/zoo.
"""

import fcntl
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import nn

from benchmarks import zoo

_REVISION = 1  # part of each file's name: raise it when the zoo's weights or the export change
DEFAULT_OPSET = {"torchscript": 17, "dynamo": 18}


def folder() -> Path:
    return Path(os.environ.get("ISOBIT_ZOO") or Path(__file__).parents[1] / "build" / "zoo")


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file `name` in the folder. Of the processes that miss it at once, one writes it."""
    path = folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = path.with_name(f".partial-{name}")
                write(partial)
                partial.replace(path)
    return path


def onnx_file(name: str, batch: int | None = None, exporter: str = "torchscript", opset: int | None = None) -> Path:
    """A zoo model whose output is "y". Without `batch`, the batch size is dynamic."""
    opset = opset or DEFAULT_OPSET[exporter]

    def write(path: Path) -> None:
        # An exporter takes a size of 1 for a constant.
        export(zoo.module(name), zoo.inputs(name, batch or 2), path, batch is None, exporter, opset)

    return cached(f"{name}-{batch or 'dynamic'}-{exporter}{opset}-r{_REVISION}.onnx", write)


def export(module: nn.Module, inputs: zoo.Inputs, path: Path, dynamic: bool, exporter: str, opset: int) -> None:
    """Folds no constants: folded weights differ between machines, and onnxscript has folded them wrongly."""
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": ["y"], "opset_version": opset}
    if exporter == "dynamo":
        shapes = tuple({0: "batch"} for _ in inputs) if dynamic else None
        options |= {"dynamo": True, "optimize": False, "external_data": False, "dynamic_shapes": shapes}
    else:
        axes = {name: {0: "batch"} for name in [*inputs, "y"]} if dynamic else None
        options |= {"dynamo": False, "do_constant_folding": False, "dynamic_axes": axes}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operators have no ONNX form
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            arguments = tuple(map(torch.from_numpy, inputs.values()))
            torch.onnx.export(module, arguments, str(path), verbose=False, **options)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def main(
    models: list[str],
    batch: Annotated[int | None, typer.Option(help="A static batch size; dynamic by default.")] = None,
    exporter: Annotated[str, typer.Option(help="torchscript or dynamo.")] = "torchscript",
    opset: int | None = None,
) -> None:
    """Export zoo models, each with a .npz file of its inputs, and print their paths."""
    for name in models:
        path = onnx_file(name, batch, exporter, opset)
        np.savez(path.with_suffix(".npz"), allow_pickle=False, **zoo.inputs(name, batch or 1))
        print(path, flush=True)


if __name__ == "__main__":
    typer.run(main)
