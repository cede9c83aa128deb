"""Each pass of scheduling, from a model as text to what ISOBIT_DUMP shows after it.

EXPECTTEST_ACCEPT=1 rewrites the expected texts.
"""

import re

import numpy as np
import pytest
from expecttest import assert_expected_inline

import isobit
from benchmarks import seeded
from dumps import after, dump, parse


def test_repeats_become_broadcasts():
    mask = np.tile([True, False, True], (4, 1))
    model = parse("(float[4,3] x, float[4,3] z) => (y)", "y = Where(mask, x, z)", mask=mask)
    assert_expected_inline(
        after("repeats", model),
        """\
%0 = input position=0 : float32 [4, 3]
%1 = input position=1 : float32 [4, 3]
%2 = constant : bool [1, 3]
%3 = broadcast %2 : bool [4, 3]
%4 = select %3 %0 %1 : float32 [4, 3]
y = %4
""",
    )


def test_siblings_share_one_product():
    weights = {name: seeded.normal(name, (4, 8)) for name in ("a", "b")}
    body = "p = MatMul(x, a) q = MatMul(x, b) t = Transpose(q) y = MatMul(p, t)"
    assert_expected_inline(
        after("siblings", parse("(float[2,4] x) => (y)", body, **weights)),
        """\
%0 = input position=0 : float32 [2, 4]
%1 = constant : float32 [4, 8]
%2 = constant : float32 [4, 8]
%3 = concat %1 %2 axis=1 : float32 [4, 16]
%4 = matmul %0 %3 summation=fma : float32 [2, 16]
%5 = slice %4 steps=[1, 1] [0, 0] : float32 [2, 8]
%6 = slice %4 steps=[1, 1] [0, 8] : float32 [2, 8]
%7 = permute %6 order=[1, 0] : float32 [8, 2]
%8 = matmul %5 %7 summation=fma : float32 [2, 2]
y = %8
""",
    )


def test_a_sibling_without_a_bias_gets_one():
    weights = {name: seeded.normal(name, (4, 8)) for name in ("a", "b")} | {"c": seeded.normal("c", (8,))}
    body = "m = MatMul(x, a) p = Add(m, c) q = MatMul(x, b) t = Transpose(q) y = MatMul(p, t)"
    text = after("siblings", parse("(float[2,4] x) => (y)", body, **weights), precision="fp16")
    assert re.findall(r"= add .* : (.*)", text) == ["float16 [2, 16]"]


def test_a_lookup_by_positions_becomes_a_view():
    body = "s = Shape(x) n = Squeeze(s) r = Range(zero, n, one) g = Gather(x, r) y = Neg(g)"
    assert_expected_inline(
        after("positions", parse("(float[n] x) => (y)", body, zero=0, one=1)),
        """\
%0 = input position=0 : float32 [n]
%1 = neg %0 : float32 [n]
y = %1
""",
    )


def test_scramble_stores_a_tensor_in_another_order():
    model = parse("(float[2,3] x) => (y)", "a = Neg(x) y = Exp(a)")
    texts = {after("scramble", model, schedule_seed=seed) for seed in range(40)}
    assert_expected_inline(
        min(text for text in texts if "permute" in text),
        """\
%0 = input position=0 : float32 [2, 3]
%1 = neg %0 : float32 [2, 3]
%2 = copy %1 row_alignment=1 : float32 [2, 3]
%3 = exp %2 : float32 [2, 3]
%4 = permute %3 order=[1, 0] : float32 [3, 2]
%5 = copy %4 row_alignment=1 : float32 [3, 2]
%6 = permute %5 order=[1, 0] : float32 [2, 3]
y = %6
""",
    )


def test_untangle_stores_a_tensor_inside_a_long_chain_of_views():
    body = " ".join(f"t{i} = Transpose(x{i}) x{i + 1} = Reshape(t{i}, shape)" for i in range(8))
    text = after("untangle", parse("(float[5,7] x0) => (x8)", body, shape=[5, 7]))
    pair = ["permute", "reshape"]
    assert re.findall(r"= (\w+)", text) == ["input", *pair * 2, "permute", "copy", "reshape", *pair * 5]


TRANSPOSED_PRODUCT = parse("(float[4,2] x) => (y)", "t = Transpose(x) y = MatMul(t, w)", w=seeded.normal("w", (4, 3)))


def test_operands_get_adjacent_channels_and_packed_weights():
    assert_expected_inline(
        after("operands", TRANSPOSED_PRODUCT, target="sm_90"),
        """\
%0 = input position=0 : float32 [4, 2]
%1 = permute %0 order=[1, 0] : float32 [2, 4]
%2 = constant : float32 [4, 3]
%3 = reshape %1 : float32 [1, 2, 4]
%4 = copy %3 row_alignment=1 : float32 [1, 2, 4]
%5 = reshape %2 : float32 [1, 4, 3]
%6 = permute %5 order=[0, 2, 1] : float32 [1, 3, 4]
%7 = reshape %6 : float32 [1, 3, 1, 4]
%8 = constant 0 : float32 []
%9 = pad %7 %8 [0, 0, 0, 0] : float32 [1, 64, 1, 4]
%10 = reshape %9 : float32 [1, 1, 64, 1, 4]
%11 = permute %10 order=[0, 1, 3, 4, 2] : float32 [1, 1, 1, 4, 64]
%12 = copy %11 row_alignment=1 : float32 [1, 1, 1, 4, 64]
%13 = permute %12 order=[0, 1, 4, 2, 3] : float32 [1, 1, 64, 1, 4]
%14 = reshape %13 : float32 [1, 64, 1, 4]
%15 = slice %14 steps=[1, 1, 1, 1] [0, 0, 0, 0] : float32 [1, 3, 1, 4]
%16 = reshape %15 : float32 [1, 3, 4]
%17 = permute %16 order=[0, 2, 1] : float32 [1, 4, 3]
%18 = matmul %4 %17 summation=fma : float32 [1, 2, 3]
%19 = reshape %18 : float32 [2, 3]
y = %19
""",
    )


def test_pack_computes_the_packed_weights():
    assert_expected_inline(
        after("pack", TRANSPOSED_PRODUCT, target="sm_90"),
        """\
%0 = input position=0 : float32 [4, 2]
%1 = permute %0 order=[1, 0] : float32 [2, 4]
%2 = reshape %1 : float32 [1, 2, 4]
%3 = copy %2 row_alignment=1 : float32 [1, 2, 4]
%4 = constant : float32 [1, 1, 1, 4, 64]
%5 = permute %4 order=[0, 1, 4, 2, 3] : float32 [1, 1, 64, 1, 4]
%6 = reshape %5 : float32 [1, 64, 1, 4]
%7 = slice %6 steps=[1, 1, 1, 1] [0, 0, 0, 0] : float32 [1, 3, 1, 4]
%8 = reshape %7 : float32 [1, 3, 4]
%9 = permute %8 order=[0, 2, 1] : float32 [1, 4, 3]
%10 = matmul %3 %9 summation=fma : float32 [1, 2, 3]
%11 = reshape %10 : float32 [2, 3]
y = %11
""",
    )


def test_the_plan_fuses_views_and_maps_into_a_reduction():
    model = parse("(float[n,8] x) => (y)", "t = Transpose(x) e = Exp(t) y = ReduceSum(e, axes)", axes=[0])
    assert_expected_inline(
        after("plan", model),
        """\
b0 = input : float32 [8*n]
b1 = output : float32 [n]
reduction [n, 8] on b1 b0
  %0 = load b0[8*i0 + i1] : float32
  %1 = exp %0 : float32
  %2 = reduce.add %1 : float32
  %3 = store b1[i0] %2 : float32
""",
    )


def test_a_dump_has_every_pass_and_each_kernel_under_its_name():
    files = dump(TRANSPOSED_PRODUCT, target="sm_90", schedule_seed=2)
    assert_expected_inline(
        "\n".join(files),
        """\
model.txt
fold_scalars.txt
patterns.txt
quantised.txt
orders.txt
fold_weights.txt
precision.txt
edges.txt
normalisations.txt
fold_constants.txt
narrow.txt
arithmetic.txt
repeats.txt
unread_rows.txt
carried_casts.txt
scatters.txt
scramble.txt
untangle.txt
operands.txt
pack.txt
plan.txt
isobit_pointwise_2x4.cu
isobit_product_fma_2x3_over_4.cu""",
    )
    for name, text in files.items():
        assert name.endswith(".txt") or f" {name.removesuffix('.cu')}(" in text


def test_a_warm_build_is_dumped_too_in_a_folder_of_its_own(tmp_path, monkeypatch):
    options = {"target": "cpu", "cache": tmp_path / "cache", "engine_cache_size": 1 << 20}
    isobit.build(TRANSPOSED_PRODUCT, **options)
    monkeypatch.setenv("ISOBIT_DUMP", str(tmp_path / "new" / "dump"))
    for _ in range(2):
        isobit.build(TRANSPOSED_PRODUCT, **options)
    assert sorted(path.parent.name for path in tmp_path.glob("new/dump/*/*-patterns.txt")) == ["0", "1"]


def test_a_dump_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ISOBIT_DUMP", str(tmp_path / "file"))
    with pytest.raises(isobit.Error, match=r"ISOBIT_DUMP.*Name another folder"):
        isobit.build(TRANSPOSED_PRODUCT, target="cpu")
