"""Kernels that the matrix does not reach: rare forms of wgmma, and those of other GPUs."""

import re

import numpy as np
import pytest

import isobit
from bits import assert_same_bits, cpu_twin
from cases import CASES, Case, cancelling_conv, conv, linear


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


# Each case has the forms, as patterns of a kernel's name, that only sizes like its own allow.
FEW_TILES = [r"wgmma 16x32", r"wgmma 32x64x\d+ in 32x32", r"wgmma 64x64x\d+ in 64x32", r"of [234], .* clusters of 2"]
MANY_TILES = [r"of [234], 2 teams", r"of [234], 1 teams, clusters of 1", r"of [234], .* clusters of 2"]
STRIPS = [r"strips 64x32x\d+ in 64x32", r"strips.* 2 teams", r"strips.* clusters of 2"]
WGMMA_FORMS = [
    (Case(conv, (1, 40, 13, 11), 72, (3, 3), pad=1), FEW_TILES),
    (Case(conv, (1, 80, 9, 10), 40, (2, 2)), FEW_TILES),
    (Case(conv, (2, 16, 9, 10), 56, (3, 3)), FEW_TILES),
    (Case(cancelling_conv, 36, 3), [r"wgmma 16x32.* of 3,", r"of 2,"]),
    (Case(linear, 75, 1520, 136, "residual"), [*FEW_TILES, r"wgmma 64x128x64 in 64x64"]),
    (Case(conv, (3, 24, 101, 97), 40, (3, 3), pad=1), MANY_TILES),
    (Case(conv, (2, 80, 93, 99), 32, (2, 2)), MANY_TILES),
    (Case(conv, (3, 12, 61, 57), 24, (3, 3), pad=1), STRIPS),
    (Case(conv, (2, 32, 9, 20, 31), 32, (3, 3, 3), pad=1), STRIPS),
    (Case(conv, (2, 72, 70, 67), 40, (2, 3), stride=(2, 1), dilation=(1, 3), pad=(0, 1, 2, 4)), STRIPS[:1]),
    (Case(conv, (5, 64, 3001), 32, (5,), pad=2), STRIPS[:1]),
    (Case(conv, (3, 72, 9, 14), 72, (3, 3), pad=1, group=3), ["wgmma", "strips"]),
    (Case(conv, (3, 96, 50), 96, (12,), pad=6, group=2), ["wgmma", "strips"]),
    (Case(conv, (5, 24, 171, 165), 40, (2, 2)), [r"wgmma\+weights", r"strips\+weights"]),
    (Case(linear, 300, 2048, 3400), [r"\bmma", "clusters of 1", "clusters of 2"]),  # in bands, the last one narrower
]


@pytest.mark.parametrize(("case", "forms"), WGMMA_FORMS, ids=[case.name for case, _ in WGMMA_FORMS])
def test_random_schedules_until_each_form_of_wgmma_has_run(hopper, case, forms):
    model, inputs = case.model(), case.inputs()["normal"]
    expected = cpu_twin(model, "fp16", "sm_90").run(inputs)
    for seed in range(400):
        engine = isobit.build(model, target=hopper, precision="fp16", schedule_seed=seed)
        names = " ".join(kernel["config"] for kernel in engine.describe()["kernels"])
        assert_same_bits(engine.run(inputs), expected, names)
        forms = [form for form in forms if not re.search(form, names)]
        if not forms:
            break
    assert not forms


@over(CASES)
@pytest.mark.parametrize(
    ("path", "precision", "arithmetic"),
    [("sm_80", "fp16", "sm_90"), ("sm_80", "bf16", "sm_90"), ("sm_75", "fp16", "ieee")],
)
def test_the_kernels_of_other_gpus_when_forced(hopper, case, path, precision, arithmetic, monkeypatch):
    model = case.model()
    expected = cpu_twin(model, precision, arithmetic)
    monkeypatch.setenv("ISOBIT_FORCE_GPU_PATH", path)
    for seed in (None, 1):
        engine = isobit.build(model, target=hopper, precision=precision, tune="none", schedule_seed=seed)
        for flavour, inputs in case.inputs().items():
            assert_same_bits(engine.run(inputs), expected.run(inputs), f"seed {seed}, {flavour} inputs,")


@over([case for case in CASES if case.cancels])
def test_the_cancelling_cases_tell_the_arithmetics_apart(case):
    model, inputs = case.model(), case.inputs()["normal"]
    by_fma, by_tensor_core = (cpu_twin(model, "fp16", arithmetic).run(inputs)["y"] for arithmetic in ("ieee", "sm_90"))
    assert np.mean(by_fma != by_tensor_core) > 0.25
