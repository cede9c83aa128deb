"""One runtime with one model, in a process that imports nothing else, so that its peak memory is its own.

`python -m benchmarks.cpu_runner RUNTIME MODEL INPUTS THREADS` answers each line of standard input, which is a number of
seconds to run for, with a line of JSON.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = dict[str, NDArray[Any]]
Run = Callable[[], NDArray[Any]]


def _isobit(model: str, inputs: Inputs, threads: int) -> tuple[str, Run]:
    import isobit

    shapes = {name: x.shape for name, x in inputs.items()}
    engine = isobit.build(model, target="cpu", shapes=shapes, threads=threads)
    return isobit.__version__, lambda: engine.run(inputs)["y"]


def _onnxruntime(model: str, inputs: Inputs, threads: int) -> tuple[str, Run]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", len(next(iter(inputs.values()))))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return onnxruntime.__version__, lambda: session.run(None, inputs)[0]


def _openvino(model: str, inputs: Inputs, threads: int) -> tuple[str, Run]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # without it, OpenVINO reports nothing
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: x.shape for name, x in inputs.items()})
    # It would otherwise compute in bfloat16 where the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    # A pinned thread cannot leave a core that something else is using.
    request = core.compile_model(network, "CPU", settings | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return openvino.__version__.partition("-")[0], lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[
        0
    ]


RUNTIMES = {"isobit": _isobit, "onnxruntime": _onnxruntime, "openvino": _openvino}


def _median_milliseconds(run: Run, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def _wait_until_idle() -> None:
    """Threads that still spin would take a core from the next runtime."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def _peak_mebibytes() -> float:
    """getrusage would count the parent's peak too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def main(runtime: str, model: str, inputs: str, threads: str) -> None:
    version, run = RUNTIMES[runtime](model, dict(np.load(inputs)), int(threads))
    output = run().ravel()
    sample = output[:: max(1, output.size // 1000)].tolist()
    del output
    _wait_until_idle()
    print(json.dumps({"version": version, "sample": sample}), flush=True)
    for line in sys.stdin:
        milliseconds = _median_milliseconds(run, float(line))
        _wait_until_idle()
        print(json.dumps({"ms": milliseconds, "mib": _peak_mebibytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
