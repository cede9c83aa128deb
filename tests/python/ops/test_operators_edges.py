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


@pytest.mark.parametrize(("opset", "expected"), [(6, [[-2, -2], [-3, -3]]), (7, [[-2, -3], [-2, -3]])])
def test_slopes_run_along_the_channels_before_opset_7(opset, expected, target):
    g = Graph(opset)
    y = g.PRelu(g.input("x", [1, 2, 2]), np.float32([2, 3]))
    assert_same_bits(run(g, y, {"x": np.full((1, 2, 2), -1, np.float32)}, target), np.float32([expected]))


def attend(opset, mask, target, *, dynamic=False):
    """All scores are 0, so the result is the mean of the visible ones among the values 1, 2, 4 and 9."""
    g = Graph(opset)
    shape = [f"m{axis}" for axis in range(mask.ndim)] if dynamic else mask.shape
    keys, values = np.zeros((1, 1, 4, 1), np.float32), np.float32([1, 2, 4, 9]).reshape(1, 1, 4, 1)
    y = g.Attention(keys[:, :, :2], keys, values, g.input("mask", shape, mask.dtype))
    return run(g, y, {"mask": mask}, target).ravel()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("opset", "mask", "expected"),
    [
        (23, np.array([[True], [False]]), [4, 0]),
        (23, np.zeros((2, 1), np.float32), [4, 4]),
        (24, np.zeros((2, 1), np.float32), [1, 1]),
        (24, np.ones((2, 2), bool), [1.5, 1.5]),
        (24, np.array(True), [4, 4]),
    ],
)
def test_a_short_mask_broadcasts_in_opset_23_and_is_padded_later(opset, mask, expected, dynamic, target):
    assert_same_bits(attend(opset, mask, target, dynamic=dynamic), np.float32(expected))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("opset", "length", "cause"), [(23, 2, "broadcast"), (23, 5, "broadcast"), (24, 5, "longer")])
def test_a_mask_that_does_not_fit_the_keys(opset, length, cause, dynamic, target):
    with pytest.raises(isobit.Error, match=cause):
        attend(opset, np.ones((2, length), bool), target, dynamic=dynamic)


@pytest.mark.parametrize("keys", [2, 4])
def test_unidirectional_attention_needs_a_key_for_each_query(keys, target):
    text = """g (float[1, m, 8] q, float[1, n, 8] k) => (float[1, m, 8] y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 1, unidirectional = 1> (q, k, k) }"""
    engine = isobit.build(parsed(text), target=target, tune="none")
    with pytest.raises(isobit.Error, match="one new key for each"):
        engine.run({"q": np.ones((1, 3, 8), np.float32), "k": np.ones((1, keys, 8), np.float32)})


def test_small_float16_scales_do_not_vanish(target):
    g = Graph(21)
    scale, zero = np.float16(2**-13), np.uint8(0)
    y = g.QLinearMatMul(
        g.input("x", [1, 4], np.uint8), scale, zero, np.full((4, 1), 128, np.uint8), scale, zero, scale, zero
    )
    assert_same_bits(run(g, y, {"x": np.full((1, 4), 128, np.uint8)}, target), np.uint8([[8]]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_large_odd_power_keeps_the_sign(dtype, target):
    g = Graph(dtype=dtype)
    exponents = np.array([3, 2**24 + 1, 2**24 + 2, 2**53 + 1, -(2**53) - 1])
    y = g.Pow(g.input("x", [3, 1]), g.input("n", [5], np.int64))
    expected = np.array([[-1, -1, 1, -1, -1], [1] * 5, [-8, -np.inf, np.inf, -np.inf, -0.0]], dtype)
    assert_same_bits(run(g, y, {"x": np.array([[-1], [1], [-2]], dtype), "n": exponents}, target), expected)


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
def test_the_last_of_a_dynamic_number_of_parts_may_be_shorter(columns, target):
    text = "g (float[a, b] x) => (int64 y) <int64 two = {2}> { s = SplitToSequence(x, two)  y = SequenceLength(s) }"
    engine = isobit.build(parsed(text), target=target, tune="none")
    assert engine.run({"x": np.zeros((4, columns), np.float32)})["y"] == 2
    assert engine.run({"x": np.zeros((5, columns), np.float32)})["y"] == 3
