"""What published files do that ONNX's rules forbid or leave open, and that ONNX Runtime takes."""

import random

import numpy as np
import pytest
from onnx import helper

import isobit
from bits import assert_same_bits
from graphs import dense, encoder, encoder_inputs
from onnx_text import assert_like_peer, check_matrix, from_peer, model_of, normal


def shuffled(graph):
    nodes = list(graph.node)
    random.Random(0).shuffle(nodes)
    del graph.node[:]
    graph.node.extend(nodes)


def test_nodes_in_any_order():
    model, inputs = encoder(), encoder_inputs([5, 3])
    before = isobit.build(model, target="cpu")
    shuffled(model.graph)
    after = isobit.build(model, target="cpu")
    assert after.fingerprint == before.fingerprint
    assert_same_bits(after.run(inputs), before.run(inputs))


def test_a_subgraph_reads_a_later_node_and_is_out_of_order_itself():
    body = """y = If (c) <then_branch = a () => (float[3] t) { t = Neg(u)  u = Exp(late) },
                          else_branch = b () => (float[3] e) { e = Abs(later) }>
              late = Relu(x)  later = Sin(x)"""
    model = model_of("(bool c, float[3] x) => (float[3] y)", body)
    engine, x = isobit.build(model, target="cpu"), normal(3)
    for c, expected in [(True, -np.exp(x.clip(0))), (False, np.abs(np.sin(x)))]:
        np.testing.assert_allclose(engine.run({"c": np.array(c), "x": x})["y"], expected, 1e-6)


@pytest.mark.parametrize("missing", ["", "com.microsoft"])
def test_a_missing_opset_import(missing):
    model = model_of("(float[2, 3, 4] x) => (float[2, 3, 4] y)", "g = com.microsoft.Gelu(x)  y = Softmax(g)")
    inputs = {"x": normal(2, 3, 4)}
    expected = from_peer(model, inputs)["y"]
    model.opset_import.remove(next(opset for opset in model.opset_import if opset.domain == missing))
    np.testing.assert_allclose(isobit.build(model, target="cpu").run(inputs)["y"], expected, 1e-5)


def cross_attention():
    signature = "(float[batch, seq, 4] x, float[batch, seq, 4] memory, float[batch, seq] bias) => (float[] y)"
    body = """m = Transpose <perm = [0, 2, 1]> (memory)  s = MatMul(x, m)  b = Unsqueeze(bias, one)
              t = Add(s, b)  p = Softmax(t)  y = MatMul(p, memory)"""
    return model_of(signature, body, one=[1])


def attending(queries, keys, batches=(2, 2)):
    return {
        "x": normal(batches[0], queries, 4),
        "memory": normal(batches[1], keys, 4),
        "bias": normal(batches[1], keys),
    }


def test_one_name_on_axes_that_the_graph_does_not_relate(target):
    engine = assert_like_peer(cross_attention(), [attending(1, 7), attending(5, 5), attending(6, 2)], target)
    shapes = [port["shape"] for port in engine.describe()["inputs"]]
    assert shapes == [["batch", "seq", 4], ["batch", "memory[1]", 4], ["batch", "memory[1]"]]


def test_shapes_part_axes_that_the_graph_relates(tmp_path):
    options = {"cache": tmp_path, "engine_cache_size": 1 << 20}
    model = model_of("(float[n, 4] x, float[n, 4] shift) => (float[n, 4] y)", "y = Add(x, shift)")
    inputs = {"x": normal(3, 4), "shift": normal(1, 4)}
    with pytest.raises(isobit.Error, match="shapes that give each its own"):
        isobit.build(model, target="cpu", **options).run(inputs)
    assert_like_peer(model, [inputs], "cpu", shapes={"x": [(2, 4), (3, 4), (9, 4)], "shift": (1, 4)}, **options)


def test_a_profile_of_one_input_still_bounds_its_namesakes():
    engine = isobit.build(cross_attention(), target="cpu", shapes={"x": (2, 5, 4)})
    assert [port.shape for port in engine.inputs] == [(2, 5, 4), (2, 5, 4), (2, 5)]


def test_shapes_give_an_input_its_rank():
    model = model_of("(float[] x) => (float[] y)", "y = Softmax(x)")
    assert_like_peer(model, [{"x": normal(2, 3)}], "cpu", shapes={"x": [(1, 3), (2, 3), (4, 3)]})


@pytest.mark.parametrize("is_listed", [False, True])
def test_an_initializer_is_overridden_on_request(is_listed, target):
    model = dense()
    weights = model.graph.initializer[0]
    if is_listed:
        model.graph.input.insert(0, helper.make_tensor_value_info(weights.name, weights.data_type, weights.dims))
    inputs = {"x": normal(2, 8), weights.name: normal(8, 5)}
    with pytest.raises(isobit.Error, match="overridable"):
        isobit.build(model, target=target).run(inputs)
    engine = isobit.build(model, target=target, overridable=[weights.name])
    assert [port.name for port in engine.inputs] == list(inputs)
    weights.raw_data = inputs[weights.name].tobytes()
    expected = isobit.build(model, target=target).run({"x": inputs["x"]})
    assert_same_bits(engine.run(inputs), expected)
    assert_same_bits(isobit.refit(isobit.load(engine.serialize(), target=target), model).run(inputs), expected)
    with pytest.raises(isobit.Error, match="'v', which is no initializer"):
        isobit.build(model, target=target, overridable=["v"])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_from_sizes(mode, target):
    body = f"""new = Shape(like)  old = Shape(x)  a = Cast <to = 1> (new)  b = Cast <to = 1> (old)  q = Div(a, b)
               tail = Slice(q, two, four)  s = Concat <axis = 0> (ones, tail)  y = Resize <mode = "{mode}"> (x, s)"""
    signature = "(float[1, 2, h, w] x, float[1, 2, p, q] like) => (float[] y)"
    model = model_of(signature, body, opset=10, ones=np.float32([1, 1]), two=[2], four=[4])
    samples = [{"x": normal(1, 2, 4, 8), "like": normal(1, 2, *sizes)} for sizes in [(8, 6), (4, 20), (3, 8)]]
    assert_like_peer(model, samples, target)
    check_matrix(model, samples[:2], target)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_scales_from_an_input_give_the_bits_of_constant_ones(mode, target):
    body = f'y = Resize <mode = "{mode}"> (x, , s)'
    engine = isobit.build(model_of("(float[10, 30] x, float[2] s) => (float[] y)", body), target=target, tune="none")
    x = {"x": normal(10, 30)}
    for scales in np.float32([[0.7, 1], [2, 1 / 3], [(1 + 5**0.5) / 2, (5**0.5 - 1) / 2], [np.pi, 0.0412345]]):
        constant = model_of("(float[10, 30] x) => (float[] y)", body, s=scales)
        assert_same_bits(engine.run(x | {"s": scales}), isobit.build(constant, target="cpu").run(x))
    for wrong in (0, -1, np.nan, np.inf):
        with pytest.raises(isobit.Error, match=r"of scales\[1\]"):
            engine.run(x | {"s": np.float32([1, wrong])})


@pytest.mark.full
def test_a_piper_voice_speaks(target):
    from benchmarks import speech

    path, text, rate = speech.piper("ðə sˈeɪm bˈɪts ˈɛvɹi tˈaɪm.")  # noqa: RUF001
    engine = isobit.build(path, target=target, tune="none")

    calm = text | {"scales": np.float32([0, 1, 0])}
    np.testing.assert_allclose(engine.run(calm)["output"], from_peer(path, calm)["output"], atol=1e-3)

    lively = text | {"scales": np.float32([0.667, 1, 0.8])}
    first, again, other = (engine.run(lively, seed=seed)["output"].ravel() for seed in (1, 1, 2))
    assert_same_bits(again, first)
    assert isobit.digest(other) != isobit.digest(first)
    assert 1 < len(first) / rate < 3
    # Unlike noise, speech has pauses, and most of its power at low frequencies.
    loudness = first[: len(first) // 256 * 256].reshape(-1, 256).std(1)
    power = np.abs(np.fft.rfft(first)) ** 2
    assert loudness.max() > max(0.05, 20 * loudness.min())
    assert power[np.fft.rfftfreq(len(first), 1 / rate) < 2000].sum() > 0.5 * power.sum()
