"""Every small case, and a quick sample of the random graphs that fuzz.py runs at length, through the matrix."""

import functools

import pytest

import cases
import fuzz
import matrix
import operator_cases
from random_graphs import RandomGraph

every_setting = pytest.mark.parametrize("setting", matrix.FLOAT32_SETTINGS, ids=str)
# Fixed sizes allow kernels that open ones do not.
FIXED = ["fixed_sizes", "every_sample"]
KERNEL_ROWS = {
    "cpu": [[*FIXED, column] for column in ("random_schedule", "random_schedule", "portable_kernels", "avx2_kernels")],
    "cuda": [FIXED, *[[*FIXED, "random_schedule"]] * 3],
}

_kernel_subject = functools.lru_cache(maxsize=1)(cases.Case.subject)
_operator_subject = functools.lru_cache(maxsize=1)(operator_cases.subject)


@every_setting
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_a_kernel_case(case, setting, target):
    rows = matrix.deal(f"{case.name}/{setting}", target) + KERNEL_ROWS[target]
    matrix.check(_kernel_subject(case), setting, target, rows)


@every_setting
@pytest.mark.parametrize("name", operator_cases.CASES)
def test_an_operator_case(name, setting, target):
    matrix.check(_operator_subject(name), setting, target, matrix.deal(f"{name}/{setting}", target))


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph(seed, target):
    fuzz.check(RandomGraph(seed), target)
