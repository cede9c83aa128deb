"""Tensors that a context keeps between runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import isobit
from bits import assert_same_bits
from onnx_text import model_of, normal

STATE = {"past": "present"}
TOTAL = model_of(
    "(float[n, 3] x, float[n, 3] past) => (float[n, 3] y, float[n, 3] present)", "present = Add(past, x)  y = Neg(past)"
)
GROWING = model_of(
    "(float[n, 2] past, float[m, 2] x) => (float[k, 2] present, float[1, 1] y)",
    "present = Concat <axis = 0> (past, x)  y = ReduceSum(present)",
)
PORTS = "(float[2, 3, 9, 8] past, int64[n, 1] at, float[{}] x) => (float[2, 3, 9, 8] present, float[2, 3, 9, 8] y)"
# By name: the shape of x after its first axis, the way to `present`, and whether that can stay in place.
CACHES = {
    "rows": ((3, 9, 8), "present = ScatterND(past, at, x)", True),
    "inner axis": (
        (2, 3, 8),
        """a = Transpose <perm = [2, 0, 1, 3]> (past)  s = Sin(x)  b = ScatterND(a, at, s)
           present = Transpose <perm = [1, 2, 0, 3]> (b)""",
        True,
    ),
    "last axis, twice": (
        (2, 3, 9),
        """a = Transpose <perm = [3, 0, 1, 2]> (past)  b = ScatterND(a, at, x)  other = Neg(at)  s = Sin(x)
           c = ScatterND(b, other, s)  present = Transpose <perm = [1, 2, 3, 0]> (c)""",
        True,
    ),
    "old value read": ((3, 9, 8), "m = ReduceMax(past)  s = Add(x, m)  present = ScatterND(past, at, s)", False),
    "added": ((3, 9, 8), 'present = ScatterND <reduction = "add"> (past, at, x)', False),
    "rearranged": (
        (2, 3, 8),
        "a = Transpose <perm = [2, 0, 1, 3]> (past)  b = ScatterND(a, at, x)  s = Shape(past)  present = Reshape(b, s)",
        False,
    ),
}


def cache_model(name):
    sizes, body, _ = CACHES[name]
    return model_of(PORTS.format(", ".join(map(str, ("n", *sizes)))), body + "  y = Exp(present)")


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("variation", ["open", "bounded", "random"])
def test_a_state_has_the_bits_of_passing_it_by_hand(name, variation, target):
    sizes, _, in_place = CACHES[name]
    options = {"bounded": {"shapes": {"at": ((0, 1), (2, 1), (20, 1))}}, "random": {"schedule_seed": 3}}
    engine = isobit.build(cache_model(name), target=target, state=STATE, tune="none", **options.get(variation, {}))
    assert engine.describe()["state"] == [{"input": "past", "output": "present", "in_place": in_place}]
    plain, past = isobit.build(cache_model(name), target="cpu"), np.zeros((2, 3, 9, 8), np.float32)
    # Places repeat, count from the end, and lie outside.
    for at in ([1], [0, -1, 0, 7, 0], [], [9, -10, 3, 1, 1, -2, 2**40]):
        inputs = {"at": np.int64(at).reshape(-1, 1), "x": normal(len(at), *sizes)}
        expected = plain.run(inputs | {"past": past})
        past = expected.pop("present")
        assert_same_bits(engine.run(inputs), expected)
        assert_same_bits(engine.context.read_state()["past"], past)


def test_contexts_are_apart_and_can_be_reset_and_copied(target):
    engine = isobit.build(TOTAL, target=target, state=STATE)
    assert [[port.name for port in ports] for ports in (engine.inputs, engine.outputs)] == [["x"], ["y"]]
    assert engine.states == (("past", "float32", (-1, 3)),)
    x = normal(2, 3)
    first = engine.create_context()
    assert not first.run({"x": x})["y"].any()
    second = first.copy()
    first.run({"x": x})
    assert_same_bits(first.read_state()["past"], x + x)
    assert_same_bits(second.run({"x": x * 4})["y"], -x)
    assert engine.context.read_state()["past"].shape == (0, 3)

    with pytest.raises(isobit.Error, match="in another place"):
        first.run({"x": normal(5, 3)})
    first.reset()
    first.run({"x": normal(5, 3)})
    assert_same_bits(first.read_state()["past"], normal(5, 3))
    first.write_state({"past": x})
    assert_same_bits(first.run({"x": x})["y"], -x)


def test_each_thread_has_the_state_of_its_own_runs(target):
    engine, x = isobit.build(TOTAL, target=target, state=STATE), normal(2, 3)
    engine.run({"x": x})
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(engine.run, {"x": x}).result()["y"].any()
    assert_same_bits(engine.run({"x": x})["y"], -x)


def test_a_state_may_grow_and_survives_saving_and_refitting_as_a_setting(target):
    built = isobit.build(GROWING, target=target, state=STATE)
    for engine in (built, isobit.load(built.serialize(), target=target), isobit.refit(built, GROWING)):
        parts = [normal(count, 2) for count in (3, 1, 0, 40, 2)]
        for part in parts:
            engine.run({"x": part})
        assert_same_bits(engine.context.read_state()["past"], np.concatenate(parts))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"last": "present"}, "no input of the model.*past, x"),
        ({"past": "next"}, "no output of the model"),
        ({"past": "y"}, "one type and shape"),
        ({"past": "present", "x": "present"}, "twice"),
        (["past"], "use a dict"),
    ],
)
def test_pairs_that_do_not_fit(state, message):
    with pytest.raises(isobit.Error, match=message):
        isobit.build(GROWING, target="cpu", state=state)


def test_misuse_leaves_the_state_alone():
    engine, x = isobit.build(TOTAL, target="cpu", state=STATE), normal(2, 3)
    engine.run({"x": x})
    with pytest.raises(isobit.Error, match="write_state"):
        engine.run({"x": x, "past": x})
    with pytest.raises(isobit.Error, match="no state 'x'"):
        engine.context.write_state({"x": x})
    with pytest.raises(isobit.Error, match="float64"):
        engine.context.write_state({"past": x.astype(np.float64)})
    assert_same_bits(engine.context.read_state()["past"], x)
