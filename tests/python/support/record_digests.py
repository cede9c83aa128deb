"""Records what an H100 computes, for test_recorded.py.

Usage: PYTHONPATH=python:. python tests/python/support/record_digests.py [FILE [NAME...]]

With names, the other models keep what is recorded for them.
"""

import concurrent.futures
import hashlib
import json
import multiprocessing
import os
import sys
from pathlib import Path

from onnx import numpy_helper

import isobit
import workload
from bits import PRECISIONS
from cases import CASES
from paths import DATA

FILE = DATA / "h100_digests.json"
CASES_BY_NAME = {case.name: case for case in CASES}


def model_and_runs(name):
    if name in CASES_BY_NAME:
        return CASES_BY_NAME[name].model(), list(CASES_BY_NAME[name].inputs().values())
    return workload.model(name), [workload.inputs(name, 2 if name in workload.SMALL else 1)]


def _joined(digests):
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def digest_of_sources(model, runs):
    """Of the weights and the inputs. It leaves out names and order, which differ between versions of an exporter."""
    weights = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    arrays = [x for x in weights if x.dtype.kind == "f" and x.size > 1] + [x for run in runs for x in run.values()]
    return _joined(sorted(set(map(isobit.digest, arrays))))


def digest_of_results(engine, runs):
    return _joined(isobit.digest(y) for inputs in runs for y in engine.run(inputs).values())


def _record(name):
    model, runs = model_and_runs(name)
    entry = {"sources": digest_of_sources(model, runs)}
    for precision in PRECISIONS:
        engine = isobit.build(model, target="cuda", precision=precision, tune="none", threads=4)
        entry[precision] = digest_of_results(engine, runs)
    return entry


def main(file, names):
    if isobit.gpu_architecture() != "sm_90" or "ISOBIT_FORCE_GPU_PATH" in os.environ:
        sys.exit("the digests are those of an H100: run this on one, without ISOBIT_FORCE_GPU_PATH")
    entries, failed = json.loads(FILE.read_text()) if names else {}, False
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = {
            name: pool.submit(_record, name) for name in names or (*workload.LARGE, *workload.SMALL, *CASES_BY_NAME)
        }
        for name, future in futures.items():
            if error := future.exception():
                failed = True
                print(f"{name}: FAILED: {error}", flush=True)
            else:
                entries[name] = future.result()
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
    file.write_text(f"{{\n{lines}\n}}\n")
    print(f"recorded {len(entries)} models in {file}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FILE, sys.argv[2:])
