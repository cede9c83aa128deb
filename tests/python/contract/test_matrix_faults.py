"""The smallest model for each kind of fault that random graphs have shown."""

import numpy as np
import pytest

import isobit
import matrix
from benchmarks import seeded
from bits import assert_same_bits
from dumps import parse

CONSTANTS = {
    "w": seeded.normal("w", (8, 8), 0.3),
    "table": seeded.normal("table", (20,)),
    "zero": np.int64(0),
    "one": np.int64(1),
    "origin": np.int64([0]),
    "third": 1 / 3,
}
SIZES = "shape = Shape(x) rows = Gather(shape, zero) width = Shape<start=1>(x) p = MatMul(x, w)"
LOOP = "body = b (i, go, v) => (again, u) { again = Identity(go) m = MatMul(v, w) u = Add(m, bias) }"
# Each follows SIZES. x is [rows, 8], with both axes open.
MODELS = {
    "a branch on a size": """c = Greater(rows, one)
        r = If<then_branch = t () => (a) { a = Mul(p, third) }, else_branch = e () => (b) { b = Neg(p) }>(c)
        y = Mul(r, third)""",
    "a bias after a branch": """c = Greater(rows, one)
        r = If<then_branch = t () => (a) { a = MatMul(p, w) }, else_branch = e () => (b) { b = Neg(p) }>(c)
        y = Add(r, third)""",
    "a loop that collects a sequence": """empty = SequenceEmpty()
        last, all = Loop<body = b (i, go, v, s) => (again, u, t) {
            again = Identity(go) m = Mul(v, third) u = MatMul(m, w) t = SequenceInsert(s, u) }>(rows, "", p, empty)
        joined = ConcatFromSequence<axis=0>(all) y = Mul(joined, third)""",
    "a loop that reads part of a table": f'bias = Slice(table, origin, width) y = Loop<{LOOP}>(rows, "", p)',
    "a loop that reads positions": f"""count = Squeeze(width) at = Range(zero, count, one) bias = Cast<to=1>(at)
        y = Loop<{LOOP}>(rows, "", p)""",
    "a power by a size": "e = Cast<to=1>(rows) y = Pow(x, e)",
    "a first power by a size": "n = Min(rows, one) e = Cast<to=1>(n) r = Pow(p, e) y = Mul(r, third)",
    "a resize to the same size": """wanted = Constant<value_ints=[3, 8]>()
        r = Resize<mode="linear">(p, "", "", wanted) y = Mul(r, third)""",
}


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_fixed_sizes_give_the_bits_of_open_ones(name, precision, target):
    model = parse("(float[rows, width] x) => (y)", f"{SIZES} {MODELS[name]}", **CONSTANTS)
    subject = matrix.Subject(name, model, [matrix.Sample("normal", {"x": seeded.normal("x", (3, 8))})], [])
    matrix.check(subject, matrix.Setting(precision, tensor_cores=False), target, [["fixed_sizes"]])


def test_a_branch_with_a_known_condition_is_still_inlined():
    model = parse("(float[3, 8] x) => (y)", f"{SIZES} {MODELS['a branch on a size']}", **CONSTANTS)
    assert len(isobit.build(model, target="cpu", precision="fp16").describe()["kernels"]) <= 2


def test_a_scale_of_open_size_may_be_one_number(target):
    model = parse("(int8[2, 3] x, float[n] scale) => (y)", "y = DequantizeLinear(x, scale)")
    x, engine = np.int8([[1, 2, 3], [4, 5, 6]]), isobit.build(model, target=target, tune="none")
    for scale in np.float32([0.5]), np.float32([0.5, 2, 3]):
        assert_same_bits(engine.run({"x": x, "scale": scale})["y"], x * scale)


def test_padding_keeps_the_zeros_of_a_reversed_scan(target):
    engine = isobit.build(parse("(float[n] x) => (y)", "y = CumSum<reverse=1>(x, zero)", **CONSTANTS), target=target)
    short, long = (engine.run({"x": np.float32(x)})["y"] for x in ([1, -0.0], [1, -0.0, 0]))
    assert_same_bits(long[:2], short)


def test_padding_changes_no_einsum_with_part_of_a_table(target):
    text = 'n = Shape<start=2>(x) part = Slice(cube, origin, n, axis) y = Einsum<equation="bds,dsz->bz">(x, part)'
    cube, x = seeded.normal("cube", (30, 20, 4)), seeded.normal("x", (2, 30, 17))
    model = parse("(float[2, 30, n] x) => (y)", text, cube=cube, axis=np.int64([1]), **CONSTANTS)
    longer = matrix.padded_sample({"x": np.pad(x, [(0, 0), (0, 0), (0, 3)])}, ["y"])
    subject = matrix.Subject("einsum", model, [matrix.Sample("normal", {"x": x}), longer], [])
    matrix.check(subject, matrix.Setting("model", tensor_cores=False), target, [["fixed_sizes"]] * 4)


def test_packing_weights_changes_no_layout_that_an_operand_relies_on():
    """The keys take the layout of one of their two parts, and a random schedule may copy the second's weights."""
    model = parse(
        "(float[2, 7, 8] x, float[2, 8, 5] past) => (y)",
        """q = MatMul(x, w) new = MatMul(x, other)
        sums = CumSum(past, last) old = Transpose<perm=[0, 2, 1]>(sums)
        k = Concat<axis=1>(old, new) kt = Transpose<perm=[0, 2, 1]>(k)
        scores = MatMul(q, kt) weights = Softmax(scores) y = MatMul(weights, k)""",
        other=seeded.normal("other", (8, 8), 0.3),
        last=np.int64(2),
        **CONSTANTS,
    )
    inputs = {"x": seeded.normal("x", (2, 7, 8)), "past": seeded.normal("past", (2, 8, 5), 0.3)}
    expected = isobit.build(model, target="cpu").run(inputs)
    for seed in range(100):
        assert_same_bits(isobit.build(model, target="cpu", schedule_seed=seed).run(inputs), expected, f"seed {seed}")
