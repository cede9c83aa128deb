"""com.microsoft.GroupQueryAttention, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import isobit
from benchmarks import seeded
from graphs import Graph

HEADS, SHARED, SIZE = 4, 2, 16


def normal(name, *shape):
    return seeded.normal(name, shape, 1.0)


def model_of(inputs, **attributes):
    g = Graph()
    names = [
        "q",
        "k",
        "v",
        "past_k",
        "past_v",
        "last",
        "total",
        "cos",
        "sin",
        "",
        "",
        "sinks",
        "",
        "",
        "q_norm",
        "k_norm",
    ]
    for name, x in inputs.items():
        g.input(name, [f"{name}{axis}" for axis in range(x.ndim - 1)] + list(x.shape[-1:]), x.dtype)
    operands = [name if name in inputs else "" for name in names]
    while not operands[-1]:
        operands.pop()
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED, "domain": "com.microsoft"}
    g.nodes.append(helper.make_node("GroupQueryAttention", operands, ["y", "keys", "values"], **attributes))
    outputs = [helper.make_empty_tensor_value_info(name) for name in g.nodes[0].output]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(g.nodes, "test", g.inputs, outputs), opset_imports=opsets, ir_version=10)


def inputs_of(tokens, cached, lengths):
    batch = len(lengths)
    return {
        "q": normal("q", batch, tokens, HEADS * SIZE),
        "k": normal("k", batch, tokens, SHARED * SIZE),
        "v": normal("v", batch, tokens, SHARED * SIZE),
        "past_k": normal("past_k", batch, SHARED, cached, SIZE),
        "past_v": normal("past_v", batch, SHARED, cached, SIZE),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"local_window_size": 3, "softcap": 2.0, "scale": 0.4},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"smooth_softmax": 1},
        {"local_window_size": 4},
    ],
    ids=["plain", "window and cap", "rotary", "packed and interleaved", "smooth", "sinks"],
)
@pytest.mark.parametrize(
    ("tokens", "cached", "lengths"),
    [(7, 0, [7, 4]), (1, 6, [7, 3]), (3, 5, [8]), (1, 12, [7, 3])],
    ids=["prompt", "step", "chunk", "step in a long buffer"],
)
def test_like_onnx_runtime(target, attributes, tokens, cached, lengths):
    inputs = inputs_of(tokens, cached, lengths)
    if "do_rotary" in attributes:
        inputs |= {"cos": np.cos(normal("angles", 16, SIZE // 2)), "sin": np.sin(normal("angles", 16, SIZE // 2))}
    if "rotary_interleaved" in attributes:
        inputs["q"] = np.concatenate([inputs["q"], inputs.pop("k"), inputs.pop("v")], -1)
    if attributes.get("local_window_size") == 4:
        inputs["sinks"] = normal("sinks", HEADS)
    model = model_of(inputs, **attributes)
    y, keys, values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    found = isobit.build(model, target=target, tune="none").run(inputs)
    assert found["keys"].shape == keys.shape
    # What lies beyond a sample's length is not defined.
    for sample, length in enumerate(lengths):
        np.testing.assert_allclose(found["y"][sample, :length], y[sample, :length], atol=1e-5)
        np.testing.assert_allclose(found["keys"][sample, :, :length], keys[sample, :, :length], atol=1e-6)
        np.testing.assert_array_equal(found["values"][sample, :, :length], values[sample, :, :length])


def test_norms_of_queries_and_keys(target):
    inputs, scales = inputs_of(3, 5, [8]), {f"{name}_norm": normal(f"{name} scale", SIZE) for name in "qk"}
    found = isobit.build(model_of(inputs | scales, qk_norm_epsilon=0.1), target=target).run(inputs | scales)
    for name in "qk":
        heads = inputs[name].reshape(1, 3, -1, SIZE)
        normed = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + 0.1) * scales[f"{name}_norm"]
        inputs[name] = normed.reshape(1, 3, -1)
    expected = onnxruntime.InferenceSession(model_of(inputs).SerializeToString()).run(["y"], inputs)[0]
    np.testing.assert_allclose(found["y"], expected, atol=1e-5)


def test_what_is_not_supported_is_refused():
    with pytest.raises(isobit.Error, match="windowed"):
        isobit.build(model_of(inputs_of(1, 2, [3]), sliding_window_cache=1), target="cpu")
