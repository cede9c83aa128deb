"""Corners for which ONNX Runtime is no peer: it lacks them, or runs what isobit refuses."""

import numpy as np
import pytest
from onnx import parser

import isobit
from bits import assert_same_bits
from graphs import Graph


def run(g, output, inputs, target):
    return isobit.build(g.model(y=output), target=target, tune="none").run(inputs)["y"]


def parsed(text):
    return parser.parse_model('<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>\n' + text)


PREFIX = """more = Identity(c)  zero = Constant <value_ints = [0]> ()  one = Constant <value_ints = [1]> ()
    end = Gather(ends, i)  prefix = Slice(x, zero, end, one)"""
COLLECTING_LOOPS = {
    "sequence": f"""empty = SequenceEmpty()
        all = Loop (n, "", empty) <body = b (int64 i, bool c, seq(float) s) => (bool more, seq(float) t) {{
            {PREFIX}  t = SequenceInsert(s, prefix) }}>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
    "scan output": f'y = Loop (n, "") <body = b (int64 i, bool c) => (bool more, float[?, ?] prefix) {{ {PREFIX} }}>',
}


@pytest.mark.parametrize("form", COLLECTING_LOOPS)
def test_a_loop_collects_only_tensors_of_one_shape(form, target):
    """Lengths of 1, 3 and 2 have as many elements as three times the last."""
    text = f"g (int64 n, int64[3, 1] ends, float[2, 4] x) => (float[?, ?, ?] y) {{ {COLLECTING_LOOPS[form]} }}"
    engine = isobit.build(parsed(text), target=target, tune="none")
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    inputs = {"n": np.array(3), "x": x}
    assert_same_bits(engine.run(inputs | {"ends": np.full((3, 1), 2)})["y"], np.stack([x[:, :2]] * 3))
    with pytest.raises(isobit.Error, match="differ in shape"):
        engine.run(inputs | {"ends": np.array([[1], [3], [2]])})


@pytest.mark.parametrize("columns", [0, 2])
def test_a_dynamic_number_of_parts_needs_parts_of_one_size(columns, target):
    text = "g (float[a, b] x) => (int64 y) <int64 two = {2}> { s = SplitToSequence(x, two)  y = SequenceLength(s) }"
    engine = isobit.build(parsed(text), target=target, tune="none")
    assert engine.run({"x": np.zeros((4, columns), np.float32)})["y"] == 2
    with pytest.raises(isobit.Error, match="the last part is shorter"):
        engine.run({"x": np.zeros((3, columns), np.float32)})
