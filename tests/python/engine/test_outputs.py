"""Outputs that no node of their own computes: inputs, constants, and tensors that are listed twice."""

import numpy as np
import onnx
import pytest

import isobit
import isobit.onnx_backend
import isobit.tensorrt as trt
from bits import assert_same_bits

X = np.float32([1, 2, 3, 4])
EXPECTED = {"x": X, "k": np.float32([5, 6]), "y": -X, "same": -X, "again": X}


def model(outputs):
    declared = ", ".join(f"float[{2 if name == 'k' else 'n'}] {name}" for name in outputs)
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        g (float[n] x) => ({declared}) <float[2] k = {{5, 6}}>
        {{ y = Neg(x)  same = Identity(y)  again = Identity(x) }}""")


@pytest.mark.parametrize("outputs", [[*EXPECTED], ["x"], ["k"], ["y", "x", "y", "x"]])
def test_each_is_written_or_gets_memory_of_its_own(target, outputs):
    engine, expected = isobit.build(model(outputs), target=target, tune="none"), {n: EXPECTED[n] for n in outputs}
    for given in ([], outputs, outputs[:1], outputs[-1:]):
        x, out = X.copy(), {name: np.zeros_like(expected[name]) for name in given}
        results = engine.run({"x": x}, out=out)
        assert_same_bits(results, expected)
        assert all(results[name] is out[name] for name in given)
        for name, y in results.items():
            assert_same_bits(y, expected[name])
            y[...] = 0  # must reach no other output, no input and no later run
        assert_same_bits(x, X)


def test_an_input_may_be_its_own_output_but_no_other(target):
    engine, x = isobit.build(model(["x", "y"]), target=target, tune="none"), X.copy()
    assert_same_bits(engine.run({"x": x}, out={"x": x}), {"x": X, "y": -X})
    with pytest.raises(isobit.Error, match="'y' overlaps"):
        engine.run({"x": x}, out={"y": x})
    with pytest.raises(isobit.Error, match=r"output 'x' has the shape \[4\]"):
        engine.run({"x": x}, out={"x": x[:2]})


def test_the_onnx_backend_gives_one_for_each_that_is_listed():
    outputs = ["y", "x", "y", "k"]
    results = isobit.onnx_backend.prepare(model(outputs), "CPU").run([X])
    assert [y.tolist() for y in results] == [EXPECTED[name].tolist() for name in outputs]


def test_tensorrt_has_one_binding_for_each_name():
    file = isobit.build(model(["y", "k", "y"]), tune="none").serialize()
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(file)
    assert [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)] == ["x", "y", "k"]
