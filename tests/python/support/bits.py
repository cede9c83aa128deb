"""Comparisons of results."""

from pathlib import Path

import numpy as np

import isobit
from isobit import _core

EPSILON = {"model": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
PRECISIONS = tuple(EPSILON)


def assert_same_bits(actual, expected, note=""):
    """Takes two arrays, or two dicts of which the first may have more entries."""
    if isinstance(expected, dict):
        for name in expected:
            assert_same_bits(actual[name], expected[name], f"{note} output {name!r}")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    if actual.tobytes() != expected.tobytes() and isobit.digest(actual) != isobit.digest(expected):
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        differs = ((actual != expected) | (np.signbit(a) != np.signbit(b))) & ~(np.isnan(a) & np.isnan(b))
        first = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(f"{note}: {differs.sum()} of {a.size} differ; at {first}, {a[first]} is not {b[first]}")


def relative_error(actual, exact):
    assert actual.shape == exact.shape
    return float(np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact))


def reference(model, inputs):
    """The outputs of the float64 interpreter."""
    return _core.reference(model.SerializeToString(), inputs)


def schedule_of(engine):
    return str([(kernel["kind"], kernel["config"], kernel["fused"]) for kernel in engine.describe()["kernels"]])


def cpu_twin(model, precision, arithmetic):
    """The CPU engine, with the plain schedule, that must give the bits of `arithmetic`."""
    emulate = None if arithmetic == "ieee" else arithmetic
    return isobit.build(model, target="cpu", emulate=emulate, precision=precision, tune="none")


def cpu_instruction_sets():
    """The values of ISOBIT_CPU_ISA that this machine can run."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"portable": set(), "avx2": {"avx2", "fma", "f16c"}, "avx512": {"avx512f", "avx512bw", "avx512vl"}}
    needs["avx512vnni"] = needs["avx512"] | {"avx512_vnni"}
    return [name for name, wanted in needs.items() if wanted <= flags]
