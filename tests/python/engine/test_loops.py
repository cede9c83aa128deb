"""Loops: what they carry and collect at any number of turns, and how much work a turn takes."""

import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits, cpu_twin, reference, relative_error
from dumps import after, parse

# The first turn, both parities, and the ends of the parts in which a GPU launches turns.
TURNS = [3, 0, 1, 2, 128, 129, 600, 256, 5]
SUMS = """last, all = Scan <num_scan_inputs = 1, body = b (float[3] s, float[3] row) => (t, out) {
    t = Add(s, row)  out = Identity(t) }> (start, x)"""


def loop_of(engine):
    (config,) = [kernel["config"] for kernel in engine.describe()["kernels"] if kernel["kind"] == "control"]
    return config


def test_a_scan_collects_every_turn(target):
    engine = isobit.build(parse("(float[3] start, float[n,3] x) => (last, all)", SUMS), target=target, tune="none")
    assert not engine.describe()["data_dependent"]
    for turns in TURNS:
        for seed in range(3):
            rows = seeded.normal(f"rows {seed}", (turns + 1, 3))
            sums = np.cumsum(rows, 0)
            assert_same_bits(engine.run({"start": rows[0], "x": rows[1:]}), {"last": sums[-1], "all": sums[1:]})


def counting(more):
    body = f"""last, all = Loop <body = b (int64 i, bool c, int64[3] s) => (more, t, out) {{
        t = Add(s, i)  out = Cast <to = 3> (t)  more = {more} }}> (n, go, start)"""
    return parse("(int64 n, bool go, int64 stop, int64[3] start) => (last, all)", body)


@pytest.mark.parametrize("more", ["Identity(c)", "Less(i, stop)"])
def test_a_loop_collects_as_many_turns_as_its_inputs_say(target, more):
    engine, start = isobit.build(counting(more), target=target, tune="none"), np.arange(3)
    assert (loop_of(engine) == "on the host") == ("stop" in more)
    for limit, go in [*((turns, True) for turns in TURNS), (-4, True), (7, False)]:
        turns = min(max(limit, 0) * go, 301 if "stop" in more else limit**2)
        sums = np.cumsum([start, *(np.full(3, i) for i in range(turns))], 0)
        inputs = {"n": np.array(limit), "go": np.array(go), "stop": np.array(300), "start": start}
        expected = {"last": sums[-1], "all": sums[1:].astype(np.int8)}
        assert_same_bits(engine.run(inputs), expected)
        assert_same_bits(reference(counting(more), inputs), expected)


def test_carried_tensors_may_trade_places_or_stay(target):
    body = """p, q, r, all = Loop <body = b (int64 i, bool c, float[5] u, float[5] v, float[5] w) => (c, v, s, w, u) {
        s = Add(u, v) }> (n, "", x, y, x)"""
    engine = isobit.build(
        parse("(int64 n, float[5] x, float[5] y) => (p, q, r, all)", body), target=target, tune="none"
    )
    x, y = terms = list(seeded.normal("terms", (2, 5)))
    for turns in range(6):
        expected = {"p": terms[-2], "q": terms[-1], "r": x, "all": np.array(terms)[:-2]}
        assert_same_bits(engine.run({"n": np.array(turns), "x": x, "y": y}), expected)
        terms.append(terms[-2] + terms[-1])


def test_a_lookup_by_the_turn_wraps_and_clamps_like_any_other(target):
    body = """all = Loop <body = b (int64 i, bool c) => (c, row) {
        j = Sub(i, six)  row = Gather(x, j) }> (twelve, "")"""
    x = seeded.normal("table", (4, 8))
    for rows in (4, "n"):
        model = parse(f"(float[{rows},8] x) => (all)", body, six=np.int64(6), twelve=np.int64(12))
        y = isobit.build(model, target=target, tune="none").run({"x": x})["all"]
        assert_same_bits(y, x[[0, 0, 0, 1, 2, 3, 0, 1, 2, 3, 3, 3]])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_lookup_may_hash_the_turn(target, dtype):
    body = f"""all = Loop <body = b (int64 i, bool c) => (c, row) {{
        narrow = Cast <to = {6 if dtype == np.int32 else 7}> (i)  scaled = Mul(narrow, factor)
        twice = Mul(scaled, factor)  j = Div(twice, quarter)  row = Gather(x, j) }}> (n, "")"""
    factor, quarter = dtype(np.iinfo(dtype).max // 7 * 3), dtype(np.iinfo(dtype).max // 4 + 1)
    model = parse("(int64 n, float[4,8] x) => (all)", body, factor=factor, quarter=quarter)
    x, hashes = seeded.normal("table", (4, 8)), np.arange(20, dtype=dtype) * factor * factor
    y = isobit.build(model, target=target, tune="none").run({"n": np.array(20), "x": x})["all"]
    assert_same_bits(y, x[(hashes - np.fmod(hashes, quarter)) // quarter])


def multiplying(more, state="Tanh(sum)"):
    """The body's product needs `w` packed, and its other product does not change."""
    body = f"""last = Loop <body = b (int64 i, bool c, float[?,24] s) => (more, t) {{
        square = MatMul(w, w)  bias = ReduceMax(square)  product = MatMul(s, w)  sum = Add(product, bias)
        t = {state}  more = {more} }}> (n, go, x)"""
    return parse("(int64 n, float[k,24] x, float[24,24] w) => (last)", body, go=np.array(True), many=np.int64(99))


MULTIPLYING = [("Identity(c)",), ("Less(i, many)",), ("Identity(c)", "Concat <axis = 0> (s, sum)")]


@pytest.mark.parametrize("form", MULTIPLYING)
def test_what_no_turn_changes_is_computed_once_in_each_run(target, form):
    model = multiplying(*form)
    once, each_turn = after("plan", model).split("{")[1].split("in each turn:")
    assert (once.count("contraction"), each_turn.count("contraction")) == (1, 1)
    assert "float32 [576]" in once
    engine = isobit.build(model, target=target, tune="none")
    for seed, (turns, rows) in enumerate([(4, 2), (4, 2), (1, 3), (9, 1)]):
        x, w = seeded.normal(f"x {seed}", (rows, 24)), seeded.normal(f"w {seed}", (24, 24)) / 8
        inputs = {"n": np.array(turns), "x": x, "w": w}
        assert relative_error(engine.run(inputs)["last"], reference(model, inputs)["last"]) < 1e-5


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_counted_loop_has_the_bits_of_one_with_a_condition(target, precision):
    inputs = {"n": np.array(5), "x": seeded.normal("x", (3, 24)), "w": seeded.normal("w", (24, 24)) / 8}
    counted, conditional = (
        isobit.build(multiplying(*form), target=target, precision=precision, tune="none") for form in MULTIPLYING[:2]
    )
    assert_same_bits(counted.run(inputs), conditional.run(inputs))


def recurrent(operator, sizes="t,b", lengths=""):
    gates = 32 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    shapes = {"w": (2, gates, 8), "r": (2, gates, 32), "biases": (2, 2 * gates)}
    reset = ", linear_before_reset = 1" if operator == "GRU" else ""
    return parse(
        f"(float[{sizes},8] x, int32[{sizes.split(',')[1]}] lengths) => (y, h)",
        f'y, h = {operator} <hidden_size = 32, direction = "bidirectional"{reset}> (x, w, r, biases, "{lengths}")',
        **{name: seeded.normal(name, shape) / 4 for name, shape in shapes.items()},
    )


@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize(("operator", "kernels"), [("RNN", 1), ("GRU", 2), ("LSTM", 2)])
def test_a_turn_of_a_recurrent_layer_takes_both_directions_in_few_kernels(operator, kernels, precision, lengths):
    model = recurrent(operator, lengths=lengths)
    engine = isobit.build(model, target="cpu", emulate="sm_90", precision=precision, shapes={"x": [7, 3, 8]})
    assert loop_of(engine) == f"turns: 7, kernels in each: {kernels}"


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_long_recurrent_layer_has_the_same_bits_at_fixed_and_open_lengths(target, precision):
    inputs = {"x": seeded.normal("x", (150, 3, 8)), "lengths": np.int32([150, 1, 77])}
    fixed, open_ = (recurrent("LSTM", sizes, "lengths") for sizes in ("150,3", "t,b"))
    profile = {"x": ([1, 1, 8], [20, 2, 8], [200, 4, 8])}
    options = {"target": target, "precision": precision, "tune": "none"}
    engines = [
        isobit.build(fixed, **options),
        isobit.build(open_, **options),
        isobit.build(open_, shapes=profile, **options),
    ]
    expected = cpu_twin(fixed, precision, engines[0].arithmetic).run(inputs)
    for engine in engines * 2:
        assert_same_bits(engine.run(inputs), expected)


def test_a_turn_reads_the_inputs_of_both_directions_in_one_load():
    body = after("plan", recurrent("RNN")).split("{")[1].split("}")[0]
    assert "choose" not in body
    assert "min(" not in body


def test_the_weights_of_a_body_count_as_weights():
    model = recurrent("LSTM")
    stored = sum(len(weight.raw_data) for weight in model.graph.initializer if weight.name != "biases")
    assert stored <= isobit.build(model, target="cpu").describe()["memory"]["weights"] < 1.2 * stored


def test_a_calibration_sees_every_turn_of_a_loop_that_collects():
    body = """all = Scan <num_scan_inputs = 1, body = b (float[1,4] row) => (out) {
        large = MatMul(row, w)  out = Mul(large, small) }> (x)"""
    model = parse("(float[n,1,4] x) => (all)", body, w=np.full((4, 4), 1000, np.float32), small=0.5)
    x = np.float32([1, 100, 1])[:, None, None].repeat(4, 2)
    assert np.isinf(isobit.build(model, target="cpu", precision="fp16").run({"x": x})["all"]).any()
    engine = isobit.build(model, target="cpu", precision="fp16", calibrate=[{"x": x}])
    assert_same_bits(engine.run({"x": x})["all"], x * 2000)
