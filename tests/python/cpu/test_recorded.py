"""The CPU gives the bits that were recorded on an H100: float32 as it is, 16-bit types in emulation."""

import json

import pytest

import workload
from bits import PRECISIONS, cpu_twin
from record_digests import CASES_BY_NAME, FILE, digest_of_results, digest_of_sources, model_and_runs


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", [*workload.EVERY, *CASES_BY_NAME])
def test_the_cpu_has_the_bits_of_the_h100(name, precision):
    recorded = json.loads(FILE.read_text()) if FILE.exists() else {}
    assert name in recorded, "run tests/python/support/record_digests.py on an H100"
    model, runs = model_and_runs(name)
    assert digest_of_sources(model, runs) == recorded[name]["sources"], "the weights or inputs are not those recorded"
    engine = cpu_twin(model, precision, "ieee" if precision == "model" else "sm_90")
    assert digest_of_results(engine, runs) == recorded[name][precision]
