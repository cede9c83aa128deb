"""A quick sample of what fuzz.py runs at length."""

import pytest

import fuzz


@pytest.mark.parametrize("seed", [*range(100), 7556, 17642])  # the last two spell SiLU by chance
def test_a_random_graph(target, seed):
    fuzz.check(seed, target)
