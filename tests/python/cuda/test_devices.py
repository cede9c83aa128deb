"""Whole models have the CPU's bits on a GPU, and compile for GPUs that are not there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import isobit
import workload
from bits import PRECISIONS, assert_same_bits, cpu_twin

ARCHITECTURES = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_120")


def assert_gpu_has_the_bits_of(arithmetic, name, precision, /, **options):
    model, inputs = workload.model(name), workload.inputs(name, 3 if name in workload.SMALL else 1)
    engine = isobit.build(model, target="cuda", precision=precision, shapes=workload.shapes_of(inputs), **options)
    assert_same_bits(engine.run(inputs), cpu_twin(model, precision, arithmetic).run(inputs))


@pytest.mark.parametrize("name", workload.EVERY)
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_ieee_arithmetic_is_the_same_everywhere(gpu, name, precision):
    assert_gpu_has_the_bits_of("ieee", name, precision, arithmetic=None if precision == "model" else "ieee")


@pytest.mark.parametrize("name", workload.EVERY)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_emulation_has_the_bits_of_hopper(hopper, name, precision):
    assert_gpu_has_the_bits_of("sm_90", name, precision)


@pytest.mark.parametrize("name", workload.EVERY)
@pytest.mark.parametrize(("path", "arithmetic"), [("sm_80", "sm_90"), ("sm_75", "ieee")])
def test_the_paths_of_other_gpus_when_forced(hopper, name, path, arithmetic, monkeypatch):
    monkeypatch.setenv("ISOBIT_FORCE_GPU_PATH", path)
    assert_gpu_has_the_bits_of(arithmetic, name, "fp16")


@pytest.mark.parametrize("name", ["convnet", "encoder"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile_without_their_gpu(name, precision, architecture):
    model = workload.model(name)
    engine = isobit.build(model, target=architecture, precision=precision, cache=False)
    assert engine.target == architecture
    assert b"\x7fELF" in engine.serialize()
    if precision != "model":
        assert engine.arithmetic == ("ieee" if architecture == "sm_75" else architecture)


def test_an_engine_built_without_a_gpu_loads_on_one_without_compiling(gpu):
    model, inputs = workload.model("convnet"), workload.inputs("convnet", 2)
    file = isobit.build(model, target=isobit.gpu_architecture(), precision="fp16").serialize()
    expected = isobit.build(model, target=gpu, precision="fp16").run(inputs)
    assert_same_bits(isobit.load(file, target=gpu, strict=True, cache=False).run(inputs), expected)


@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("name", ["convnet", "encoder"])
@pytest.mark.parametrize(("path", "precision"), [("", "model"), ("", "fp16"), ("sm_80", "fp16")])
def test_compute_sanitizer_is_clean(hopper, tool, name, path, precision):
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        pytest.skip("compute-sanitizer is not installed")
    script = f"""
import isobit, workload
model, inputs = workload.model({name!r}), workload.inputs({name!r}, 3)
for seed in (None, 1, 2):
    isobit.build(model, target="cuda", precision={precision!r}, tune="none", schedule_seed=seed).run(inputs)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    if path:
        environment["ISOBIT_FORCE_GPU_PATH"] = path
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[:4000]
