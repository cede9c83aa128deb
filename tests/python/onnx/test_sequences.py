"""Sequences whose tensors differ in size, and axes that are inputs."""

import io

import numpy as np
import onnx
import pytest
import torch

import isobit
from onnx_text import assert_like_peer, check_matrix, model_of, normal
from torch_modules import Function


def exported(module, inputs):
    """With the first axis of each input open."""
    file, axes = io.BytesIO(), {name: {0: f"{name}_rows"} for name in inputs}
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(
        module, tensors, file, dynamo=False, input_names=list(inputs), dynamic_axes=axes, opset_version=17
    )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [0, 1])
def test_repeat_interleave(axis, target):
    def inputs(*counts):
        return {"x": normal(len(counts), 3) if axis == 0 else normal(2, len(counts)), "counts": np.array(counts)}

    model = exported(Function(lambda x, counts: x.repeat_interleave(counts, axis)), inputs(1, 2, 3))
    assert_like_peer(model, [inputs(2, 0, 5), inputs(1, 1, 1), *[inputs(3, 1, 4, 1, 5)] * (axis == 0)], target)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, target):
    torch.manual_seed(0)
    samples = [
        {"ids": np.arange(count) * 3 % 10, "offsets": np.array(at)} for count, at in [(5, [0, 2]), (9, [0, 1, 6])]
    ]
    assert_like_peer(exported(torch.nn.EmbeddingBag(10, 4, mode=mode).eval(), samples[0]), samples, target)


def prefixes(axis, ending, start="SequenceEmpty()"):
    """A loop appends ever longer parts of x. Their other sizes come from data too, so they might vary."""
    body = f"""none = {start}
        parts = Loop (turns, , none) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {{
            d = Identity(c)  end = Mul(i, step)  stop = Add(end, rest)
            part = Slice(x, zeros, stop)  bent = Tanh(part)  t = SequenceInsert(s, bent) }}>
        {ending}"""
    signature = "(float[a, b, c] x, int64 turns, int64[3] rest, int64 at) => (float[] y)"
    return model_of(signature, body, zeros=[0, 0, 0], step=np.eye(3, dtype=np.int64)[axis])


def turns(count, axis, at=0):
    rest = np.where(np.arange(3) == axis, 0, [3, 2, 4])
    return {"x": normal(3, 4, 5), "turns": np.array(count), "rest": rest, "at": np.array(at)}


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_loop_appends_tensors_of_several_lengths(axis, target):
    joined = prefixes(axis, f"y = ConcatFromSequence <axis = {axis}> (parts)")
    assert_like_peer(joined, [turns(4, axis), turns(2, axis)], target)
    picked = prefixes(axis, "more = SequenceInsert(parts, x)  y = SequenceAt(more, at)", "SequenceConstruct(x)")
    assert_like_peer(picked, [turns(4, axis, at) for at in (0, 1, 3, -1, -2)], target)


def test_sequences_keep_the_contract(target):
    check_matrix(prefixes(1, "y = ConcatFromSequence <axis = 1> (parts)"), [turns(4, 1), turns(2, 1)], target)


@pytest.mark.parametrize("attributes", ["axis = 0", "axis = 1, new_axis = 1"])
def test_tensors_that_do_not_fit_together(attributes):
    engine = isobit.build(prefixes(1, f"y = ConcatFromSequence <{attributes}> (parts)"), target="cpu")
    with pytest.raises(isobit.Error, match="differ in shape"):
        engine.run(turns(3, 1))


@pytest.mark.parametrize("lengths", ["int64[k]", "int64"])
def test_a_split_into_parts_of_several_lengths(lengths, target):
    body = """parts = SplitToSequence <axis = 1> (x, lengths)  y = SequenceAt(parts, at)
              whole = ConcatFromSequence <axis = 1> (parts)  count = SequenceLength(parts)"""
    model = model_of(
        f"(float[2, t, 3] x, {lengths} lengths, int64 at) => (float[] y, float[] whole, int64 count)", body
    )
    given = np.array([2, 4, 1] if "k" in lengths else 3)
    assert_like_peer(model, [{"x": normal(2, 7, 3), "lengths": given, "at": np.array(at)} for at in (0, 1, -1)], target)


def test_a_position_from_data_among_tensors_of_several_shapes(target):
    body = "both = SequenceConstruct(a, b)  y = SequenceAt(both, at)"
    model = model_of("(float[2, 3] a, float[n, 5] b, int64 at) => (float[] y)", body)
    assert_like_peer(model, [{"a": normal(2, 3), "b": normal(4, 5), "at": np.array(at)} for at in (0, 1)], target)


AXES = {
    "y = ReduceSum <keepdims = 0> (x, axes)": [[0, 2], [-1, 1], [3, 0]],
    "y = ReduceMax(x, axes)": [[0], [-1], [2]],
    "y = Unsqueeze(x, axes)": [[0, 5], [2, -3]],
    "y = Squeeze(x, axes)": [[1], [-1]],
    "axis = Squeeze(axes)  y = CumSum(x, axis)": [[0], [-2]],
    "y = Slice(x, ones, threes, axes)": [[0, 2], [-2, 0]],
    "y = Pad(x, pads, , axes)": [[0, 2], [-1, 1]],
}


@pytest.mark.parametrize("body", AXES)
def test_axes_from_an_input(body, target):
    signature = f"(float[n, 1, 4, m] x, int64[{len(AXES[body][0])}] axes) => (float[] y)"
    model = model_of(signature, body, ones=[1, 1], threes=[3, 3], pads=[1, 0, 2, 3])
    samples = [{"x": normal(3, 1, 4, 1), "axes": np.array(axes)} for axes in AXES[body]]
    assert_like_peer(model, samples, target)
    check_matrix(model, samples[:1], target)


@pytest.mark.parametrize("axes", [[0, 0], [1, -2], [0, 3], [-4, 1], [64, 1]])
def test_axes_that_are_repeated_or_out_of_range(axes):
    model = model_of("(float[2, 3, 4] x, int64[2] axes) => (float[] y)", "y = ReduceSum(x, axes)")
    with pytest.raises(isobit.Error, match="its axes are repeated"):
        isobit.build(model, target="cpu").run({"x": normal(2, 3, 4), "axes": np.array(axes)})


def test_axes_from_sizes(target):
    model = model_of("(float[2, 3, 4] x, float[k] like) => (float[] y)", "axis = Shape(like)  y = ReduceMean(x, axis)")
    samples = [{"x": normal(2, 3, 4), "like": normal(k)} for k in range(3)]
    engine = assert_like_peer(model, samples, target)
    check_matrix(model, samples[1:], target, same_fingerprint=False)
    with pytest.raises(isobit.Error, match="its axes are out of range"):
        engine.run({"x": normal(2, 3, 4), "like": normal(3)})
