"""What a GPU engine asks of the driver, counted by one that needs no GPU."""

import json
import sys

import pytest

import graphs
import isobit
import native

SCRIPT = """
import ctypes, json, sys
driver = ctypes.CDLL(sys.argv[1])
driver.bytes_held.restype = driver.most_bytes_held.restype = ctypes.c_size_t
import isobit, numpy as np

engine = isobit.load(sys.argv[2], target="cuda", strict=True, cache=False)
built = driver.bytes_held()
for batch in json.loads(sys.argv[3]):
    engine.run({"x": np.zeros((batch, 2), np.float32)})
print(json.dumps(engine.describe()["memory"] | {"built": built, "runs": driver.most_bytes_held() - built}))
"""
ROW = 4 * 8192
"""The bytes of the one inner tensor, for each sample."""
PORTS = 8192
"""More than the copies of the inputs and outputs take."""


@pytest.fixture
def count(tmp_path):
    g = graphs.Graph()
    inner = g.Relu(g.MatMul(g.input("x", ["n", 2]), g.weights(2, ROW // 4)))
    model, file = g.model(y=g.MatMul(inner, g.weights(ROW // 4, 2))), tmp_path / "wide.isobit"
    driver = native.built(native.COUNTING_DRIVER)

    def count(batches, **options):
        isobit.build(model, target="sm_90", **options).save(file)
        return json.loads(native.run(sys.executable, "-c", SCRIPT, driver, file, json.dumps(batches)).stdout)

    return count


def test_an_engine_takes_the_memory_that_it_describes(count):
    memory = count([65, 65], shapes={"x": [65, 2]})
    assert memory["weights"] <= memory["built"] <= memory["weights"] + 1024
    assert 65 * ROW <= memory["workspace"] <= memory["runs"] <= memory["workspace"] + PORTS


@pytest.mark.parametrize("batches", [[65], [3, 10, 33, 50, 65, 2]])
def test_the_workspace_limit_bounds_what_the_driver_hands_out(count, batches):
    assert 65 * ROW <= count(batches, workspace=66 * ROW)["runs"] <= 66 * ROW + PORTS
