"""A kernel declares only the functions and the wgmma instructions that it uses, and those must suffice."""

import numpy as np
import pytest

import isobit
from attention_cases import Case
from dumps import dump, parse

UNTUNED = {"target": "sm_90", "tune": "none"}
ARITHMETIC = """
    a = Add(x, z) b = Sub(a, x) c = Mul(b, z) d = Div(c, x) e = Neg(d) f = Abs(e) g = Min(f, z) h = Max(g, x)
    below = Less(h, z) same = Equal(g, x) most = LessOrEqual(f, x) p = And(below, same) q = Or(p, most) r = Xor(q, same)
    picked = Where(r, h, a) wide = Cast <to = 1> (picked) root = Sqrt(wide) y = Cast <to = 3> (root)"""


@pytest.mark.parametrize("dtype", ["float16", "double", "int32"])
def test_arithmetic_needs_no_transcendental_functions(dtype):
    files = dump(parse(f"({dtype}[64] x, {dtype}[64] z) => (y)", ARITHMETIC), **UNTUNED)
    sources = [text for name, text in files.items() if name.endswith(".cu")]
    assert sources
    assert not any("math/ops.hpp" in source for source in sources)


@pytest.mark.parametrize(("depth", "form"), [(32, "wgmma"), (72, "tma"), (256, "tma")])
def test_attention_declares_both_its_products(depth, form):
    engine = isobit.build(Case(300, 300, depth).model(), precision="fp16", **UNTUNED)
    assert any(kernel["config"].startswith(form) for kernel in engine.describe()["kernels"])


def test_a_streamed_product_declares_the_instruction_for_its_rows():
    weights = np.ones((4096, 8192), np.float16)
    weights[0] = weights[:, 0] = 2
    engine = isobit.build(parse("(float16[3,4096] x) => (y)", "y = MatMul(x, w)", w=weights), **UNTUNED)
    assert "streamed" in engine.describe()["kernels"][-1]["config"]
