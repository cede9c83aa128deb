"""Times a build with an empty cache, and then one in a fresh process that finds everything in the cache."""

import argparse
import ctypes
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import isobit
from isobit.cli.reports import print_table


def _build(model: Path, options: dict[str, Any]) -> tuple[float, float]:
    if options["target"] in ("cuda", isobit.gpu_architecture()):
        # Any use of the GPU pays for its context once.
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    wall, cpu = time.perf_counter(), time.process_time()
    engine = isobit.build(model, **options)
    times = time.perf_counter() - wall, time.process_time() - cpu
    del engine
    return times


def _in_a_fresh_process(model: Path, options: dict[str, Any]) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_build, (model, options))


def main() -> None:
    from benchmarks import export, zoo  # The fresh processes need no PyTorch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--tune", default="fast")
    parser.add_argument("--threads", type=int)
    options = vars(parser.parse_args())
    rows = []
    for name in options.pop("models"):
        model = export.onnx_file(name)
        shapes = {key: x.shape for key, x in zoo.inputs(name, 1).items()}
        with tempfile.TemporaryDirectory() as cache:
            settings = options | {"shapes": shapes, "cache": cache, "engine_cache_size": 1 << 40}
            seconds = [*_in_a_fresh_process(model, settings), *_in_a_fresh_process(model, settings)]
        rows.append([name, f"{model.stat().st_size / 1e6:.0f}", *(f"{part:.2f}" for part in seconds)])
    headers = ["model", ">MB", ">cold s", ">cold CPU s", ">warm s", ">warm CPU s"]
    print_table(f"Builds, {options['precision']} for {options['target']}", headers, rows)


if __name__ == "__main__":
    main()
