import numpy as np
import pytest

import isobit
from bits import EPSILON, assert_same_bits, reference, relative_error
from paged_cases import CASES, STATE, PagedCase


def twin_of(engine):
    return {"target": "cpu", "emulate": None if engine.arithmetic == "ieee" else engine.arithmetic}


def settings_for(target):
    if target == "cpu":
        return [{}, {"emulate": "sm_90"}]
    return [{"arithmetic": "ieee"}, *[{}] * (isobit.gpu_architecture() == "sm_90")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_has_the_bits_of_ordinary_attention(case, target):
    inputs = case.inputs()
    # Few tokens get another kernel on a GPU.
    profiles = [None, {"q": inputs["q"].shape}]
    for options in settings_for(target)[: 1 if case.type == "float" else 2]:
        engines = [isobit.build(case.model(), target=target, shapes=each, **options) for each in profiles]
        expected = case.by_ordinary_attention(**twin_of(engines[0]))
        assert np.isfinite(expected.astype(np.float32)).all()
        for engine in engines:
            assert_same_bits(engine.run(inputs)["y"], expected, str(options))


def test_it_agrees_with_the_reference(target):
    case = PagedCase("float", 4, 2, 8, ((0, 5), (20, 3), (9, 1)), window=12, cap=2.0)
    found = isobit.build(case.model(), target=target).run(case.inputs())["y"]
    assert relative_error(found, reference(case.model(), case.inputs())["y"]) < 8 * EPSILON["model"]


def test_a_later_token_that_is_not_finite_leaves_the_earlier_alone(target):
    case = PagedCase("bfloat16", 4, 1, 64, ((30, 80),))
    inputs = case.inputs()
    for options in settings_for(target):
        engine = isobit.build(case.model(), target=target, **options)
        spoilt = inputs["v"].copy()
        spoilt[41] = np.inf
        found = engine.run(inputs | {"v": spoilt})["y"]
        assert_same_bits(found[:41], engine.run(inputs)["y"][:41])
        assert not np.isfinite(found[41:].astype(np.float32)).any()


def test_the_caches_are_updated_in_place(target):
    case, inputs = CASES[0], CASES[0].inputs()
    expected = isobit.build(case.model(), target=target).run(inputs)
    engine = isobit.build(case.model(), target=target, state=STATE)
    assert [pair["in_place"] for pair in engine.describe()["state"]] == [True, True]
    engine.context.write_state({name: inputs.pop(name) for name in STATE})
    assert_same_bits(engine.run(inputs)["y"], expected["y"])
    assert_same_bits(engine.context.read_state(), {name: expected[new] for name, new in STATE.items()})


def test_tables_that_make_no_sense_give_the_same_everywhere(target):
    case = PagedCase("float", 2, 1, 8, ((3, 9), (20, 4), (0, 3)))
    inputs, random = case.inputs(), np.random.default_rng(1)
    inputs |= {name: np.nan_to_num(inputs[name], nan=0.5) for name in STATE}
    engine = isobit.build(case.model(), target=target)
    for limit in (5, 40, 2**31):
        wild = {x: random.integers(-limit, limit, inputs[x].shape, np.int32) for x in ("starts", "pasts", "table")}
        found, exact = engine.run(inputs | wild), reference(case.model(), inputs | wild)
        assert all(relative_error(found[name], exact[name]) < 8 * EPSILON["model"] for name in exact)


@pytest.mark.parametrize(("architecture", "tokens", "count"), [("sm_75", 2, 1), ("sm_86", 100, 1), ("sm_90", 2, 2)])
def test_its_gpu_kernels_compile(architecture, tokens, count):
    engine = isobit.build(CASES[0].model(), target=architecture, shapes={"q": (tokens, 512)}, state=STATE)
    assert [kernel["kind"] for kernel in engine.describe()["kernels"]].count("paged_attention") == count
