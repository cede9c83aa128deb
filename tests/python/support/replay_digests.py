"""Holds a build for another processor to the digests that were recorded on an H100. `make test-aarch64` runs it.

Usage: PYTHONPATH=python:. python tests/python/support/replay_digests.py COMMAND...
The command starts isobit_replay.
"""

import concurrent.futures
import io
import json
import math
import os
import subprocess
import sys
import tempfile

import numpy as np

import workload
from bits import PRECISIONS, cpu_twin
from record_digests import CASES_BY_NAME, FILE, digest_of_results, model_and_runs


class Replay:
    """Does all the runs at once, and then hands out their outputs as an engine would."""

    def __init__(self, command, model, precision, runs):
        self.ports = cpu_twin(model, "model", "ieee")
        arrays = (inputs[port.name] for inputs in runs for port in self.ports.inputs)
        data = b"".join(np.array(x.shape, np.int64).tobytes() + x.tobytes() for x in arrays)
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            file.write(model.SerializeToString())
            file.flush()
            result = subprocess.run([*command, file.name, precision], input=data, stdout=subprocess.PIPE, check=True)
        self.stream = io.BytesIO(result.stdout)

    def run(self, _inputs):
        return {
            name: self._read(self._read([len(shape)], np.int64), dtype) for name, dtype, shape in self.ports.outputs
        }

    def _read(self, shape, dtype):
        return np.frombuffer(self.stream.read(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def main(command):
    recorded = json.loads(FILE.read_text())
    sources = {name: model_and_runs(name) for name in (*workload.SMALL, *CASES_BY_NAME)}
    checks = [(name, precision) for precision in PRECISIONS for name in sources]

    def holds(name, precision):
        model, runs = sources[name]
        same = digest_of_results(Replay(command, model, precision, runs), runs) == recorded[name][precision]
        print(f"{name}, {precision}: {'same' if same else 'DIFFERENT'}", flush=True)
        return same

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        held = sum(pool.map(holds, *zip(*checks, strict=True)))
    print(f"{held} of {len(checks)} digests are the H100's")
    sys.exit(int(held < len(checks)))


if __name__ == "__main__":
    main(sys.argv[1:])
