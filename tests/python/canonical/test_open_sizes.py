"""Patterns and precision follow from what an operation is, not from what is known of its sizes."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
import transformers

import isobit
from benchmarks import seeded
from bits import assert_same_bits, reference, relative_error
from dumps import parse


def with_sizes(model, inputs, kind):
    """The same nodes, with each open size as it is, fixed, or without a name."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    for port in model.graph.input:
        for dimension, size in zip(port.type.tensor_type.shape.dim, inputs[port.name].shape, strict=True):
            if dimension.dim_param and kind == "fixed":
                dimension.dim_value = size
            elif kind == "nameless":
                dimension.ClearField("dim_param")
    return model


def assert_one_result(model, inputs, attentions):
    results = []
    for kind in ("named", "fixed", "nameless"):
        engine = isobit.build(with_sizes(model, inputs, kind), emulate="sm_90", precision="fp16", threads=1)
        assert [kernel["kind"] for kernel in engine.describe()["kernels"]].count("attention") == attentions, kind
        results.append(engine.run(inputs))
        assert_same_bits(results[-1], results[0], kind)
    for name, exact in reference(model, inputs).items():
        assert relative_error(results[0][name], exact) < 5e-3


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        return self.model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True).logits


def step_inputs(length):
    cache = {name: seeded.normal(name, (2, 2, 5, 16)) for name in ("keys", "values")}
    return {"tokens": seeded.integers("tokens", (2, length), 0, 99), "mask": np.ones((2, 5 + length), np.int64)} | cache


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_an_exported_decoder_with_a_cache_gets_an_attention_kernel(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    module = Step(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)).eval()
    past = {0: "batch", 2: "past"}
    axes = {"tokens": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "total"}, "keys": past, "values": past}
    arguments, file = tuple(map(torch.from_numpy, step_inputs(3).values())), io.BytesIO()
    torch.onnx.export(module, arguments, file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    for length in (1, 3):
        assert_one_result(onnx.load_from_string(file.getvalue()), step_inputs(length), attentions=1)


ATTENTIONS = {
    "a mask that repeats the scores": ((1, 3, 16), (1, 5, 16), (4, 3, 5), (4, 5, 16), "a = Add(s, m) p = Softmax(a)"),
    "one key for several values": ((2, 3, 16), (2, 1, 16), (2, 3, 5), (2, 5, 16), "a = Add(s, m) p = Softmax(a)"),
    "one query for several rows": ((2, 1, 16), (2, 5, 16), (2, 3, 5), (2, 5, 16), "a = Add(s, m) p = Softmax(a)"),
    "weights for several values": ((1, 3, 16), (1, 5, 16), (1, 3, 5), (4, 5, 16), "a = Add(s, m) p = Softmax(a)"),
    "rows that are regrouped": (
        *((2, 6, 16), (2, 5, 16), (2, 6, 5), (2, 5, 16)),
        """a = Add(s, m) n = Shape(a) last = Shape<start=2>(a) split = Concat<axis=0>(three, last)
           r = Reshape(a, split) w = Softmax(r) p = Reshape(w, n)""",
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_views_between_the_products_of_an_attention(name):
    *shapes, middle = ATTENTIONS[name]
    signature = "(float[a,b,16] q, float[c,d,16] k, float[e,f,g] m, float[h,i,16] v) => (y)"
    body = f"t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) {middle} y = MatMul(p, v)"
    inputs = {port: seeded.normal(port, shape, 0.5) for port, shape in zip("qkmv", shapes, strict=True)}
    assert_one_result(parse(signature, body, three=[-1, 3]), inputs, attentions=1)


IDLE_AT_THESE_SIZES = {
    "a slice to beyond the end": "g = Slice(s, zero, far, last)",
    "a reversed axis of one": "g = Slice(s, last, before, zero, last)",
    "the only row": "g = Gather(s, zero)",
    "an empty part": "e = Slice(s, far, huge, last) g = Concat<axis=2>(s, e)",
    "an empty split": "n = Shape<start=2>(x) parts = Concat<axis=0>(n, zero) g, e = Split<axis=2>(s, parts)",
    "padding to a size": "n = Shape<start=2>(x) d = Sub(forty, n) p = Concat<axis=0>(zero, d) g = Pad(s, p, , last)",
    "one tile": "n = Shape<end=1>(x) r = Concat<axis=0>(n, n, n) g = Tile(s, r)",
    "a fixed shape": "g = Reshape(s, whole)",
    "an expansion": "g = Expand(s, whole)",
}


@pytest.mark.parametrize("name", IDLE_AT_THESE_SIZES)
@pytest.mark.parametrize(
    "pattern",
    [
        "s = Sigmoid(x) {} y = Mul(x, g)",
        "s = MatMul(x, weights) {} y = Add(g, bias)",
        "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) {} w = Softmax(g) y = MatMul(w, x)",
    ],
    ids=["silu", "bias", "attention"],
)
def test_an_operator_that_does_nothing_at_fixed_sizes(pattern, name):
    numbers = {"zero": 0, "last": -1, "before": -9, "forty": 40, "far": 512, "huge": 1024}
    constants = {key: [value] for key, value in numbers.items()} | {"whole": [1, 40, 40]}
    constants |= {"weights": seeded.normal("w", (40, 40)), "bias": seeded.normal("b", (40,))}
    model = parse("(float[a,b,c] x) => (y)", pattern.format(IDLE_AT_THESE_SIZES[name]), **constants)
    inputs = {"x": seeded.normal("x", (1, 40, 40), 0.3)}
    for options in ({}, {"precision": "fp16", "emulate": "sm_90"}):
        fixed = isobit.build(with_sizes(model, inputs, "fixed"), target="cpu", **options)
        assert_same_bits(isobit.build(model, target="cpu", **options).run(inputs), fixed.run(inputs))


def test_a_layer_norm_of_an_expanded_tensor():
    body = """n = Shape(z) e = Expand(x, n) m = ReduceMean(e, last) c = Sub(e, m) s = Mul(c, c) v = ReduceMean(s, last)
        a = Add(v, epsilon) r = Sqrt(a) y = Div(c, r)"""
    model = parse("(float[a,b] x, float[c,d] z) => (y)", body, last=[1], epsilon=0.125)
    assert_one_result(model, {name: seeded.normal(name, (4, 64)) for name in "xz"}, attentions=0)


def test_extra_outputs_do_not_decide_which_axes_are_one():
    body = "a = Shape(u) e = Expand(x, a) b = Shape(z) y = Expand(e, b)"
    model = parse("(float[m] u, float[n] x, float[n] z) => (y)", body)
    assert len({isobit.build(model, target="cpu", outputs=more).fingerprint for more in (None, ["e"])}) == 1


def test_a_mask_of_keys_need_not_be_known_to_have_their_length():
    signature = "(float[a,2,b,16] q, float[a,2,c,16] k, bool[a,1,1,d] m) => (y)"
    body = """t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) n = Shape<start=2>(s) b = Slice(table, starts, n, axes)
        e = Add(s, b) h = Where(m, e, hidden) p = Softmax(h) y = MatMul(p, k)"""
    model = parse(signature, body, table=seeded.normal("t", (1, 2, 99, 99)), starts=[0, 0], axes=[2, 3], hidden=-np.inf)
    inputs = {"q": seeded.normal("q", (1, 2, 9, 16)), "k": seeded.normal("k", (1, 2, 70, 16))}
    assert_one_result(model, inputs | {"m": np.arange(70).reshape(1, 1, 1, -1) > 2}, attentions=1)


OPEN_HEADS = {
    "the operator": "y = Attention<is_causal=1, softcap=4.0>(q, k, v, m)",
    "a scale from the length": """t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) n = Shape<start=2, end=3>(k)
        c = Cast<to=1>(n) d = Div(s, c) a = Where(m, d, hidden) p = Softmax(a) y = MatMul(p, v)""",
}


@pytest.mark.parametrize("options", [{"arithmetic": "ieee"}, {"precision": "fp16"}], ids=["float32", "tensor cores"])
@pytest.mark.parametrize("name", OPEN_HEADS)
def test_open_heads_and_scales_give_the_bits_of_fixed_ones(name, options, target):
    signature = "(float[1,2,s,d] q, float[1,2,t,d] k, float[1,2,t,e] v, bool[1,1,1,t] m) => (y)"
    model = parse(signature, OPEN_HEADS[name], opset=23, hidden=-np.inf)
    on_cpu = {"target": "cpu", "emulate": "sm_90" if "precision" in options else None} | options
    engine = isobit.build(model, **(on_cpu if target == "cpu" else options | {"target": target, "tune": "none"}))
    if engine.arithmetic not in ("ieee", "sm_90"):
        pytest.skip("only the tensor cores of sm_90 are emulated")
    for depth, width in [(5, 32), (33, 8), (64, 128), (129, 16), (16, 513)]:
        shapes = {"q": (1, 2, 140, depth), "k": (1, 2, 140, depth), "v": (1, 2, 140, width)}
        inputs = {port: seeded.normal(port, shape) for port, shape in shapes.items()}
        inputs["m"] = np.arange(140).reshape(1, 1, 1, -1) % 7 > 1
        fixed = isobit.build(with_sizes(model, inputs, "fixed"), **on_cpu).run(inputs)
        assert relative_error(fixed["y"], reference(model, inputs)["y"]) < 5e-3
        assert_same_bits(engine.run(inputs), fixed, f"heads of {depth} and {width}")


def test_a_profile_that_fixes_the_heads_leaves_one_kernel(caplog):
    model = parse("(float[1,2,s,d] x) => (y)", "y = Attention(x, x, x)", opset=23)
    with caplog.at_level("INFO", "isobit"):
        profiled = isobit.build(model, target="cpu", shapes={"x": [(1, 2, n, 64) for n in (1, 9, 99)]})
        assert [kernel["kind"] for kernel in profiled.describe()["kernels"]] == ["attention"]
        assert "heads is open" not in caplog.text
        isobit.build(model, target="cpu")
        assert "heads is open" in caplog.text


POSITIONS = (
    "n = Shape<start=1, end=2>(x) c = Squeeze(n) r = Range(zero, c, one) u = Unsqueeze(r, last) i = Cast<to=1>(u)"
)
TERMS = {
    "positions": "t = Mul(i, small)",
    "a mask that is all zeros for one token": "t = Mul(i, large) ",
    "a size": "f = Cast<to=1>(c) t = Log(f)",
    "a part of a table": "part = Slice(table, start, n) t = Exp(part)",
}


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("name", TERMS)
def test_what_is_computed_from_sizes_has_one_precision(name, length):
    constants = {"zero": 0, "one": 1, "last": [1], "start": [0], "small": 0.37, "large": -1e9, "bound": -3.0}
    weights = {"w": seeded.normal("w", (8, 8)), "table": seeded.normal("table", (16, 8))}
    body = f"{POSITIONS} {TERMS[name]} h = MatMul(x, w) s = Sub(h, t) m = Max(s, bound) y = Tanh(m)"
    model = parse("(float[2,length,8] x) => (y)", body, **constants, **weights)
    assert_one_result(model, {"x": seeded.normal("x", (2, length, 8), 0.3)}, attentions=0)


@pytest.mark.parametrize("options", [{}, {"emulate": "sm_90", "precision": "fp16"}], ids=["float32", "tensor cores"])
@pytest.mark.parametrize("equation", ["bds,bds->b", "bds,cds->bc", "dbs,dcs->cb"])
def test_zeros_after_any_summed_axis_of_an_einsum_change_nothing(equation, options):
    engine = isobit.build(
        parse("(float[a,b,c] x) => (y)", f'y = Einsum<equation="{equation}">(x, x)'), target="cpu", **options
    )
    x = seeded.normal("x", (9, 10, 37))
    padding = [(0, 3 if label in "ds" else 0) for label in equation[:3]]
    assert_same_bits(engine.run({"x": np.pad(x, padding)}), engine.run({"x": x}))
