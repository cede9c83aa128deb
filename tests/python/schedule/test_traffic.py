"""What a GPU's plan reads and writes, for patterns that once moved far more than they need."""

import math
import re

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits
from cases import conv, group_norm, resize, rotated_heads
from dumps import dump, parse

ON_HOPPER = {"target": "sm_90", "precision": "fp16", "tune": "none"}


def kernels_of(model, **options):
    return isobit.build(model, **ON_HOPPER, **options).describe()["kernels"]


def test_a_group_norm_finds_its_moments_in_one_pass():
    shape = (1, 64, 16, 96)
    reductions = [k["bytes"] for k in kernels_of(group_norm(shape, 8)) if k["kind"] == "reduction"]
    assert len(reductions) == 2
    assert sum(reductions) < 1.25 * 2 * math.prod(shape)


def test_a_long_strided_sum_is_shared_among_many_threads():
    lengths = [
        int(k["shape"].split("x")[-1]) for k in kernels_of(group_norm((1, 16, 9000), 16)) if k["kind"] == "reduction"
    ]
    assert max(lengths) == 256


def test_an_rms_norm_reads_the_narrow_tensor():
    body = "h = MatMul(x, w) n = RMSNormalization(h, g) y = MatMul(n, w)"
    weights = {"w": seeded.normal("w", (64, 64)).astype(np.float16), "g": seeded.normal("g", (64,)).astype(np.float16)}
    kernels = kernels_of(parse("(float16[512,64] x) => (y)", body, opset=23, **weights))
    assert [k["kind"] for k in kernels] == ["contraction", "reduction", "contraction"]
    assert max(k["bytes"] for k in kernels) < 1.1 * 2 * 2 * 512 * 64


def test_groups_run_on_tiles_that_they_fill():
    assert kernels_of(conv((8, 64, 28, 28), 64, (3, 3), pad=1, group=16))[-1]["kind"] == "pointwise"
    assert "strips" in kernels_of(conv((8, 96, 28, 28), 96, (3, 3), pad=1, group=3))[-1]["config"]


def test_a_resized_image_is_gathered_in_vectors_of_channels():
    source = "".join(
        text for name, text in dump(resize((1, 64, 16, 16), 2), **ON_HOPPER).items() if "pointwise" in name
    )
    assert re.search(r"if \(i\d == 0\) g\d+ = Packed<\w+, [248]>::load\(.*\+ Index\(v", source)


def test_a_transposed_convolution_writes_vectors_into_a_concatenation():
    body = """
        skip = Conv(large, a) wide = ConvTranspose <strides = [2, 2]> (small, b, bias)
        both = Concat <axis = 1> (wide, skip) y = Conv(both, c)"""
    shapes = {"a": (32, 32, 1, 1), "b": (64, 32, 2, 2), "bias": (32,), "c": (32, 64, 1, 1)}
    weights = {name: seeded.normal(name, shape) for name, shape in shapes.items()}
    files = dump(parse("(float[1,32,16,16] large, float[1,64,8,8] small) => (y)", body, **weights), **ON_HOPPER)
    (widening,) = (text for name, text in files.items() if "_64x128_over_64" in name)
    assert re.findall(r"(Packed<.*>)::store", widening) == ["Packed<F16, 8>"]
    assert files["plan.txt"].count("pointwise") == 2  # for the inputs


def test_normalised_heads_share_a_product_and_are_rotated_by_their_norms():
    kinds = [k["kind"] for k in kernels_of(rotated_heads(40, 64))]
    assert kinds == ["pointwise", "contraction", "reduction", "reduction"]


def last_token_of_a_layer(length, outputs="y"):
    body = """
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        mixed = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 2> (q, k, v)
        sum = Add(mixed, x) normal = LayerNormalization(sum, gain)
        all = MatMul(normal, wo) y = Gather <axis = 1> (all, last)"""
    weights = {name: seeded.normal(name, (32, 32)) for name in ("wq", "wk", "wv", "wo")}
    signature = f"(float[2,{length},32] x) => ({outputs})"
    return parse(signature, body, 23, gain=seeded.normal("gain", (32,)), last=np.array(-1), **weights)


@pytest.mark.parametrize("length", [150, "length"])
def test_products_skip_the_rows_that_nothing_reads(length, target):
    inputs = {"x": seeded.normal("x", (2, 150, 32))}
    shapes = {"x": [(2, 1, 32), (2, 150, 32), (2, 300, 32)]} if length == "length" else None
    models = [last_token_of_a_layer(length, outputs) for outputs in ("y", "y, all")]
    engines = [isobit.build(model, target=target, precision="fp16", shapes=shapes) for model in models]
    few, all_rows = (sum(kernel["flops"] for kernel in engine.describe()["kernels"]) for engine in engines)
    assert few < all_rows / 4
    assert_same_bits(engines[1].run(inputs), engines[0].run(inputs))


@pytest.mark.parametrize(
    "reader",
    ["row = Squeeze(place) y = Gather(all, row)", "end = Add(place, one) y = Slice(all, zero, end)"],
    ids=["start", "size"],
)
def test_rows_that_are_chosen_after_their_product_are_computed(reader, target):
    body = f"""
        all = MatMul(x, w)
        found = NonZero(mask) count = Shape <start = 1> (found) place = Min(count, three) {reader}"""
    constants = {"w": seeded.normal("w", (8, 8)), "zero": [0], "one": [1], "three": [3]}
    models = [parse(f"(float[20,8] x, bool[5] mask) => ({outputs})", body, **constants) for outputs in ("y", "y, all")]
    few, all_rows = (isobit.build(model, target=target) for model in models)
    for count in (2, 0, 5):
        inputs = {"x": seeded.normal("x", (20, 8)), "mask": np.arange(5) < count}
        assert_same_bits(all_rows.run(inputs), few.run(inputs))


def test_a_bias_from_arithmetic_on_constants_hides_no_key():
    """As Swin's shifted windows do, it compares the regions that two tokens lie in."""
    body = """
        t = Transpose(regions) across = Reshape(t, row) down = Reshape(t, column) apart = Sub(across, down)
        same = Equal(apart, zero) bias = Where(same, apart, far) y = Attention(q, q, q, bias)"""
    constants = {
        "row": np.array([1, 400]),
        "column": np.array([400, 1]),
        "zero": np.float32(0),
        "far": np.float32(-100),
    }
    model = parse(
        "(float[1,2,400,32] q) => (y)", body, 23, regions=seeded.normal("regions", (20, 20)).round(), **constants
    )
    (source,) = (text for name, text in dump(model, **ON_HOPPER).items() if "attention" in name)
    assert "kHides = 0" in source
    assert "/ 20" not in source


@pytest.mark.parametrize(("rows", "quantize"), [(70, None), (70, "int4"), (5, "int4")])
def test_a_gate_joins_the_product_of_its_half(target, rows, quantize):
    body = """
        p = MatMul(x, w) both = Add(p, bias) value, gate = Split <axis = -1, num_outputs = 2> (both)
        open = Gelu(gate) y = Mul(value, open)"""
    weights = {"w": seeded.normal("w", (32, 80)), "bias": seeded.normal("bias", (80,))}
    models = [parse(f"(float[{rows},32] x) => ({outputs})", body, **weights) for outputs in ("y", "y, both")]
    kinds = [kernel["kind"] for kernel in kernels_of(models[0], quantize=quantize)]
    assert kinds == ["pointwise", "contraction", "contraction"]
    inputs, options = {"x": seeded.normal("x", (rows, 32))}, {"precision": "fp16", "quantize": quantize}
    split, whole = (isobit.build(model, target=target, **options).run(inputs) for model in models)
    assert_same_bits(whole, split)


def test_suppression_reads_a_detectors_scores_where_they_lie():
    body = "by_class = Transpose <perm = [0, 2, 1]> (scores) y = NonMaxSuppression(boxes, by_class, most)"
    model = parse("(float[2,500,4] boxes, float[2,500,3] scores) => (y)", body, most=np.array([30]))
    before, _ = dump(model, **ON_HOPPER)["plan.txt"].split("suppress [")
    assert before.count("pointwise") == 1  # for the corners
