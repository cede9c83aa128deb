import numpy as np
import pytest
from onnx import helper

import isobit
from graphs import Graph
from isobit import onnx_backend

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def sum_over_given_axes():
    g = Graph()
    return g.model(y=g.ReduceSum(g.input("x", [2, 3]), g.input("axes", [1], np.int64), keepdims=0))


def test_a_structural_input_is_an_error_in_a_plain_build():
    with pytest.raises(isobit.Error, match=r"ReduceSum.*'axes'.*initializer"):
        isobit.build(sum_over_given_axes(), target="cpu")


def test_the_backend_builds_again_when_a_structural_input_changes():
    prepared = onnx_backend.prepare(sum_over_given_axes())
    for axis in (0, 1, 0):
        np.testing.assert_array_equal(prepared.run([X, np.array([axis])])["y"], X.sum(axis))


def test_a_single_node(target):
    assert onnx_backend.supports_device(target.upper())
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "max"], ["y"]), [X, np.float32(2)], target.upper())
    np.testing.assert_array_equal(y, np.minimum(X, 2))


@pytest.mark.parametrize("inputs", [[X], {"x": X}])
def test_missing_inputs_are_named(inputs):
    with pytest.raises(isobit.Error, match="axes"):
        onnx_backend.run_model(sum_over_given_axes(), inputs)
