"""Each small case is accurate, and has one result whatever the schedule, the instruction set or the device."""

import re

import numpy as np
import pytest

import isobit
from bits import EPSILON, PRECISIONS, assert_same_bits, cpu_instruction_sets, cpu_twin, reference
from cases import CASES, Case, cancelling_conv, conv, linear

SEEDS = (1, 2, 3)
# The largest error, in units of the last place of the largest result. Rounding the operands and the result costs a
# 16-bit type about one; float32 also pays for its accumulator, in chains of up to 256 terms.
ALLOWED_ULPS = {"model": 16, "fp16": 4, "bf16": 4}


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def assert_engines_agree(case, expected, candidates):
    for flavour, inputs in case.inputs().items():
        wanted = expected.run(inputs)
        for label, engine in candidates.items():
            assert_same_bits(engine.run(inputs), wanted, f"{label}, {flavour} inputs,")


def schedules(model, seeds, **options):
    plain = {"the plain schedule": isobit.build(model, tune="none", **options)}
    return plain | {f"seed {seed}": isobit.build(model, schedule_seed=seed, **options) for seed in seeds}


def cpu_arithmetics(precision):
    return ["ieee"] if precision == "model" else ["ieee", "sm_90"]


@over([case for case in CASES if not case.cancels])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_cpu_is_accurate(case, precision):
    model, inputs = case.model(), case.inputs()["normal"]
    exact = reference(model, inputs)
    for arithmetic in cpu_arithmetics(precision):
        for name, y in cpu_twin(model, precision, arithmetic).run(inputs).items():
            bound = ALLOWED_ULPS[precision] * EPSILON[precision] * np.abs(exact[name]).max()
            np.testing.assert_allclose(y, exact[name], rtol=0, atol=bound, err_msg=f"{arithmetic}, {name}")


@over(CASES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_cpu_schedules_and_vector_widths_agree(case, precision, monkeypatch):
    model = case.model()
    for arithmetic in cpu_arithmetics(precision):
        emulate = None if arithmetic == "ieee" else arithmetic
        candidates = schedules(model, SEEDS, target="cpu", precision=precision, emulate=emulate)
        with monkeypatch.context() as patch:
            patch.setenv("ISOBIT_CPU_ISA", "portable")
            portable = cpu_twin(model, precision, arithmetic)
            if "avx2" in cpu_instruction_sets():
                patch.setenv("ISOBIT_CPU_ISA", "avx2")
                candidates["AVX2"] = cpu_twin(model, precision, arithmetic)
        assert_engines_agree(case, portable, candidates)


@over(CASES)
def test_float32_on_the_gpu_has_the_bits_of_the_cpu(gpu, case):
    model = case.model()
    assert_engines_agree(case, cpu_twin(model, "model", "ieee"), schedules(model, SEEDS, target=gpu))


@over(CASES)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_tensor_cores_have_the_bits_of_the_emulation(hopper, case, precision):
    model = case.model()
    candidates = schedules(model, SEEDS, target=hopper, precision=precision)
    assert_engines_agree(case, cpu_twin(model, precision, "sm_90"), candidates)


# Each case has the forms, as patterns of a kernel's name, that only sizes like its own allow.
FEW_TILES = [r"wgmma 16x32", r"wgmma 32x64x\d+ in 32x32", r"wgmma 64x64x\d+ in 64x32", r"of [234], .* clusters of 2"]
MANY_TILES = [r"of [234], 2 teams", r"of [234], 1 teams, clusters of 1", r"of [234], .* clusters of 2"]
WGMMA_FORMS = [
    (Case(conv, (1, 40, 13, 11), 72, (3, 3), pad=1), FEW_TILES),
    (Case(conv, (1, 80, 9, 10), 40, (2, 2)), FEW_TILES),
    (Case(conv, (2, 16, 9, 10), 56, (3, 3)), FEW_TILES),
    (Case(cancelling_conv, 36, 3), [r"wgmma 16x32.* of 3,", r"of 2,"]),
    (Case(linear, 75, 1520, 136, "residual"), [*FEW_TILES, r"wgmma 64x128x64 in 64x64"]),
    (Case(conv, (3, 24, 101, 97), 40, (3, 3), pad=1), MANY_TILES),
    (Case(conv, (2, 80, 93, 99), 32, (2, 2)), MANY_TILES),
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


@over(CASES[::3])
def test_ieee_arithmetic_on_the_gpu_has_the_bits_of_the_cpu(gpu, case):
    model = case.model()
    candidates = schedules(model, SEEDS[:1], target=gpu, precision="fp16", arithmetic="ieee")
    assert_engines_agree(case, cpu_twin(model, "fp16", "ieee"), candidates)


@over(CASES)
@pytest.mark.parametrize(
    ("path", "precision", "arithmetic"),
    [("sm_80", "fp16", "sm_90"), ("sm_80", "bf16", "sm_90"), ("sm_75", "fp16", "ieee")],
)
def test_the_kernels_of_other_gpus_when_forced(hopper, case, path, precision, arithmetic, monkeypatch):
    model = case.model()
    expected = cpu_twin(model, precision, arithmetic)
    monkeypatch.setenv("ISOBIT_FORCE_GPU_PATH", path)
    assert_engines_agree(case, expected, schedules(model, SEEDS[:1], target=hopper, precision=precision))


@over([case for case in CASES if case.cancels])
def test_the_cancelling_cases_tell_the_arithmetics_apart(case):
    model, inputs = case.model(), case.inputs()["normal"]
    by_fma, by_tensor_core = (cpu_twin(model, "fp16", arithmetic).run(inputs)["y"] for arithmetic in ("ieee", "sm_90"))
    assert np.mean(by_fma != by_tensor_core) > 0.25
