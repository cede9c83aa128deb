import numpy as np
import pytest
from onnx import helper

import isobit
from graphs import Graph
from isobit import onnx_backend

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def slice_with_given_steps(name="steps"):
    g = Graph()
    return g.model(y=g.Slice(g.input("x", [2, 3]), [0], [3], [1], g.input(name, [1], np.int64)))


def test_a_structural_input_is_an_error_in_a_plain_build():
    with pytest.raises(isobit.Error, match=r"Slice.*'steps'.*onnx_backend"):
        isobit.build(slice_with_given_steps(), target="cpu")


def test_a_malformed_model_gets_its_place_and_one_remedy():
    g = Graph()
    g.Concat(g.input("x", [2]), "absent.", axis=0, name="y")
    model = helper.make_model(helper.make_graph(g.nodes, "g", g.inputs, [helper.make_empty_tensor_value_info("y")]))
    with pytest.raises(
        isobit.Error, match=r"^node 'concat0' \(Concat\): 'absent.' .*node\. Check the model with [^:]*$"
    ):
        isobit.build(model, target="cpu")


@pytest.mark.parametrize("name", ["steps", 'depends on the inputs ["x"]\n'])
def test_the_backend_builds_again_when_a_structural_input_changes(name):
    prepared = onnx_backend.prepare(slice_with_given_steps(name))
    for step in (1, 2, 1):
        np.testing.assert_array_equal(prepared.run([X, np.array([step])])["y"], X[:, ::step])


def test_a_single_node(target):
    assert onnx_backend.supports_device(target.upper())
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "max"], ["y"]), [X, np.float32(2)], target.upper())
    np.testing.assert_array_equal(y, np.minimum(X, 2))


@pytest.mark.parametrize("inputs", [[X], {"x": X}])
def test_missing_inputs_are_named(inputs):
    with pytest.raises(isobit.Error, match="steps"):
        onnx_backend.run_model(slice_with_given_steps(), inputs)
