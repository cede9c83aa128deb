"""Each canonical pass, from a model as text to the graph that ISOBIT_DUMP shows after it.

EXPECTTEST_ACCEPT=1 rewrites the expected texts.
"""

import numpy as np
from expecttest import assert_expected_inline

from dumps import after, parse


def filled(value, *shape):
    return np.full(shape, value, np.float32)


def test_fold_scalars_computes_single_numbers_and_keeps_broadcasts():
    model = parse(
        "(float[1000] x) => (y)", "e = Expand(two, n) c = Mul(e, three) y = Add(x, c)", two=2.0, three=3.0, n=[1000]
    )
    assert_expected_inline(
        after("fold_scalars", model),
        """\
%0 = input position=0 : float32 [1000]
%1 = constant 6 : float32 [1]
%2 = broadcast %1 : float32 [1000]
%3 = add %0 %2 : float32 [1000]
y = %3
""",
    )


def test_fold_scalars_leaves_a_number_that_comes_from_a_size():
    model = parse("(float[4] x) => (y)", "n = Size(x) c = Cast<to=1>(n) r = Sqrt(c) y = Div(x, r)")
    assert_expected_inline(
        after("fold_scalars", model),
        """\
%0 = input position=0 : float32 [4]
%1 = constant 4 : int64 []
%2 = cast %1 : float32 []
%3 = sqrt %2 : float32 []
%4 = reshape %3 : float32 [1]
%5 = broadcast %4 : float32 [4]
%6 = div %0 %5 : float32 [4]
y = %6
""",
    )


def test_fold_scalars_fixes_a_size_that_is_measured_on_a_constant():
    body = "e = Exp(power) c = Cast<to=7>(e) y = Slice(x, zero, c)"
    model = parse("(float[9] x) => (y)", body, power=filled(1.7, 1), zero=[0])
    assert after("fold_scalars", model).splitlines()[-2].endswith(": float32 [5]")


GELU = "a = Div(x, root) e = Erf(a) gate = Add(e, one) h = Mul(x, half) y = Mul(h, gate)"


def test_patterns_finds_gelu_and_computes_its_gate_on_the_side():
    model = parse("(float x) => (y, gate)", GELU, root=2**0.5, one=1.0, half=0.5)
    assert_expected_inline(
        after("patterns", model),
        """\
%0 = input position=0 : float32 []
%1 = constant 1.4142135381698608 : float32 []
%2 = div %0 %1 : float32 []
%3 = erf %2 : float32 []
%4 = constant 1 : float32 []
%5 = add %3 %4 : float32 []
%6 = gelu %0 : float32 []
y = %6
gate = %5
""",
    )


def test_patterns_leaves_a_near_miss_of_gelu_alone():
    model = parse("(float x) => (y)", GELU, root=1.41, one=1.0, half=0.5)
    assert after("patterns", model) == after("fold_scalars", model)


def test_patterns_finds_a_layer_norm_over_an_open_axis_with_its_scale():
    body = """m = ReduceMean(x) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q) s = Add(v, epsilon) d = Sqrt(s)
              n = Div(c, d) y = Mul(n, scale)"""
    model = parse("(float[n] x) => (y)", body, epsilon=0.25, scale=filled(2, 8))
    assert_expected_inline(
        after("patterns", model),
        """\
%0 = input position=0 : float32 [n]
%1 = constant : float32 [8]
%2 = broadcast %0 : float32 [8]
%3 = layer_norm %2 %1 epsilon=0.25 axes=[0] : float32 [8]
y = %3
""",
    )


def test_patterns_finds_attention_with_its_scale_and_bias():
    body = "t = Transpose(x) s = MatMul(x, t) d = Div(s, four) a = Add(d, bias) p = Softmax(a) y = MatMul(p, x)"
    model = parse("(float[4,16] x, float[4,4] bias) => (y)", body, four=4.0)
    assert_expected_inline(
        after("patterns", model),
        """\
%0 = input position=0 : float32 [4, 16]
%1 = input position=1 : float32 [4, 4]
%2 = attention %0 %0 %0 %1 scale=0.25 nan_guard=false key_block=0 : float32 [4, 16]
y = %2
""",
    )


def test_fold_weights_moves_a_batch_norm_into_the_weights():
    vectors = {name: filled(value, 1) for name, value in {"scale": 10, "shift": 7, "mean": 1, "variance": 4}.items()}
    body = "p = MatMul(x, w) y = BatchNormalization<epsilon=0.0>(p, scale, shift, mean, variance)"
    model = parse("(float[1,1] x) => (y)", body, w=filled(3, 1, 1), **vectors)
    assert_expected_inline(
        after("fold_weights", model),
        """\
%0 = input position=0 : float32 [1, 1]
%1 = constant 2 : float32 [1]
%2 = constant 15 : float32 [1, 1]
%3 = matmul %0 %2 summation=fma : float32 [1, 1]
%4 = reshape %1 : float32 [1, 1]
%5 = add %3 %4 : float32 [1, 1]
y = %5
""",
    )


def test_orders_follow_from_the_filters_alone():
    body = """patches = Conv<strides=[2], auto_pad="SAME_UPPER">(x, f) rows = Conv(x, f)
              taps = Conv<dilations=[2]>(x, f) thin = Conv<group=2>(x, g)"""
    model = parse("(float[1,2,n] x) => (patches, rows, taps, thin)", body, f=filled(1, 2, 2, 2), g=filled(1, 2, 1, 2))
    convolutions = [line.partition(" [")[0] for line in after("orders", model).splitlines() if "conv" in line]
    assert_expected_inline(
        "\n".join(convolutions),
        """\
%4 = conv %3 %2 summation=fma groups=1 strides=[2] dilations=[1] terms=patches
%6 = conv %3 %2 summation=fma groups=1 strides=[1] dilations=[1] terms=filter_rows
%8 = conv %3 %2 summation=fma groups=1 strides=[1] dilations=[2] terms=taps
%12 = conv %3 %11 summation=fma groups=2 strides=[1] dilations=[1] terms=thin_groups""",
    )


def test_precision_rounds_a_product_after_its_bias_and_keeps_a_large_constant_wide():
    constants = {"w": filled(3, 1, 1), "b": filled(2, 1, 1), "large": filled(1e9, 1, 1)}
    model = parse("(float[1,1] x) => (y)", "p = MatMul(x, w) a = Add(p, b) y = Sub(a, large)", **constants)
    assert_expected_inline(
        after("precision", model, precision="fp16"),
        """\
%0 = input position=0 : float32 [1, 1]
%1 = constant 3 : float32 [1, 1]
%2 = cast %0 : float16 [1, 1]
%3 = cast %1 : float16 [1, 1]
%4 = matmul %2 %3 summation=fma : float32 [1, 1]
%5 = constant 2 : float32 [1, 1]
%6 = add %4 %5 : float16 [1, 1]
%7 = constant 1000000000 : float32 [1, 1]
%8 = sub %6 %7 : float32 [1, 1]
y = %8
""",
    )


def test_precision_does_not_round_an_input_s_integers():
    model = parse("(int64[5,1] n) => (y)", "c = Cast<to=1>(n) y = MatMul(c, w)", w=filled(3, 1, 2))
    assert_expected_inline(
        after("precision", model, precision="fp16"),
        """\
%0 = input position=0 : int64 [5, 1]
%1 = cast %0 : float32 [5, 1]
%2 = constant : float32 [1, 2]
%3 = matmul %1 %2 summation=fma : float32 [5, 2]
y = %3
""",
    )


def test_normalisations_are_float32_inside():
    assert_expected_inline(
        after("normalisations", parse("(float16[5] x) => (y)", "y = Softmax(x)")),
        """\
%0 = input position=0 : float16 [5]
%1 = reduce.max %0 axes=[0] : float32 [1]
%2 = broadcast %1 : float32 [5]
%3 = sub %0 %2 : float32 [5]
%4 = exp %3 : float32 [5]
%5 = constant 1 : float32 []
%6 = reduce.add %4 axes=[0] : float32 [1]
%7 = reshape %5 : float32 [1]
%8 = div %7 %6 : float32 [1]
%9 = broadcast %8 : float32 [5]
%10 = mul %4 %9 : float16 [5]
y = %10
""",
    )


def test_fold_constants_computes_what_the_precision_had_to_see():
    model = parse("(float[4] x) => (y)", "n = Size(x) c = Cast<to=1>(n) r = Sqrt(c) y = Div(x, r)")
    assert_expected_inline(
        after("fold_constants", model),
        """\
%0 = input position=0 : float32 [4]
%1 = constant 2 : float32 []
%2 = reshape %1 : float32 [1]
%3 = broadcast %2 : float32 [4]
%4 = div %0 %3 : float32 [4]
y = %4
""",
    )


def test_narrow_computes_what_a_profile_fixes():
    model = parse("(float[n] x) => (y)", "n = Size(x) c = Cast<to=1>(n) r = Sqrt(c) y = Div(x, r)")
    assert_expected_inline(
        after("narrow", model, shapes={"x": (9,)}),
        """\
%0 = input position=0 : float32 [9]
%1 = constant 3 : float32 []
%2 = reshape %1 : float32 [1]
%3 = broadcast %2 : float32 [9]
%4 = div %0 %3 : float32 [9]
y = %4
""",
    )


def test_arithmetic_sums_only_halves_on_tensor_cores():
    model = parse("(float16[2,2] x) => (y)", "p = MatMul(x, x) w = Cast<to=1>(p) y = MatMul(w, w)")
    assert after("arithmetic", model) == after("narrow", model)
    assert_expected_inline(
        after("arithmetic", model, emulate="sm_90"),
        """\
%0 = input position=0 : float16 [2, 2]
%1 = matmul %0 %0 summation=tensor_core : float32 [2, 2]
%2 = cast %1 : float16 [2, 2]
%3 = cast %2 : float32 [2, 2]
%4 = matmul %3 %3 summation=fma : float32 [2, 2]
y = %4
""",
    )


def test_arithmetic_makes_patches_a_matmul():
    model = parse("(float[1,3,7] x) => (y)", "y = Conv<strides=[4], pads=[1,0]>(x, f)", f=filled(1, 5, 3, 4))
    assert_expected_inline(
        after("arithmetic", model),
        """\
%0 = input position=0 : float32 [1, 3, 7]
%1 = constant : float32 [5, 3, 4]
%2 = permute %0 order=[0, 2, 1] : float32 [1, 7, 3]
%3 = constant 0 : float32 []
%4 = pad %2 %3 [0, 1, 0] : float32 [1, 8, 3]
%5 = reshape %4 : float32 [1, 2, 4, 3]
%6 = permute %5 order=[0, 1, 3, 2] : float32 [1, 2, 3, 4]
%7 = reshape %6 : float32 [1, 2, 12]
%8 = reshape %1 : float32 [5, 12]
%9 = permute %8 order=[1, 0] : float32 [12, 5]
%10 = matmul %7 %9 summation=fma : float32 [1, 2, 5]
%11 = permute %10 order=[0, 2, 1] : float32 [1, 5, 2]
y = %11
""",
    )
