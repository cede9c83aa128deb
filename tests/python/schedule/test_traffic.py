"""What a GPU's plan reads and writes, for patterns that once moved far more than they need."""

import math
import re

import numpy as np

import isobit
from benchmarks import seeded
from cases import conv, group_norm, resize, rotated_heads
from dumps import dump, parse

ON_HOPPER = {"target": "sm_90", "precision": "fp16", "tune": "none"}


def kernels_of(model):
    return isobit.build(model, **ON_HOPPER).describe()["kernels"]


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
    assert any("+ Index(v" in line and ", 1>" not in line for line in source.splitlines())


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
