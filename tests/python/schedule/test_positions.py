"""What is proved about positions holds: random integer programs of two open sizes, against ONNX Runtime."""

import random

import numpy as np
import onnxruntime
import pytest

import isobit
from bits import assert_same_bits
from dumps import parse

# By name, a column of n, a row of n + m, or a square. They broadcast against each other.
START = """
    ns = Shape(x) n = Squeeze(ns) ms = Shape(z) m = Squeeze(ms) total = Add(n, m)
    own = Range(k0, n, k1) late = Range(m, total, k1) all = Range(k0, total, k1) down = Range(total, k0, k_1)
    c0 = Unsqueeze(own, a1) c1 = Unsqueeze(late, a1) r0 = Unsqueeze(all, a0) r1 = Unsqueeze(down, a0)
    data = Concat<axis = 0>(z, x) r2 = Unsqueeze(data, a0) square = Add(c0, r0)
"""
NUMBERS = {f"k{k}".replace("-", "_"): k for k in (-3, -1, 0, 1, 2, 5)}
CONSTANTS = NUMBERS | {"a0": [0], "a1": [1], "last": [-1], "end": [2**62], "low": -1e30, "nought": 0.0}


def step(rng, name, values):
    """ONNX's text for one more int64 matrix."""
    a, b, c, d = (rng.choice(values) for _ in range(4))
    small = rng.choice([*NUMBERS, "n", "m", "total"])
    b, d = rng.choice([b, small]), rng.choice([d, small])
    test = "@t = " + rng.choice(["Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual"]) + f"({a}, {b})"
    axis = rng.choice("01")
    forms = [
        f"@ = {rng.choice(['Add', 'Sub'])}({a}, {b})",
        f"{test} @ = Cast<to = 7>(@t)",
        f"{test} @ = Where(@t, {c}, {d})",
        f"{test} @u = LessOrEqual({c}, {d}) @v = {rng.choice(['And', 'Or'])}(@t, @u) @ = Cast<to = 7>(@v)",
        f"{test} @u = Where(@t, nought, low) @v = Equal(@u, nought) @ = Cast<to = 7>(@v)",
        f"@ = CumSum({a}, k{axis})",
        f"@ = Gather(data, {rng.choice(['c0', 'c1', 'r0'])})",
        f"@t = Mod({a}, total) @ = Gather({rng.choice(['data', 'all', 'down'])}, @t)",
        f"@t = Expand({a}, whole) @ = Gather<axis = {axis}>(@t, {'all' if axis == '1' else 'own'})",
        # A difference of neighbours, as transformers finds the starts of packed sequences.
        f"@t = Slice({a}, a0, a1, a{axis}) @u = Sub(@t, {small}) @v = Concat<axis = {axis}>(@u, {a}) "
        f"@w = Slice(@v, a1, end, a{axis}) @x = Slice(@v, a0, last, a{axis}) @ = Sub(@w, @x)",
        f"@t = Slice({a}, a0, last, a{axis}) @u = Slice({a}, last, end, a{axis}) @ = Concat<axis = {axis}>(@u, @t)",
    ]
    return rng.choice(forms).replace("@", name)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    rng, values, body = random.Random(seed), ["c0", "c1", "r0", "r1", "r2"], START + "whole = Shape(square) "
    names = [f"v{i}" for i in range(10)]
    for name in names:
        body += step(rng, name, values) + " "
        values.append(name)
    outputs = ", ".join(f"int64[?, ?] {name}" for name in names)
    model = parse(f"(int64[n] x, int64[m] z) => ({outputs})", body, **CONSTANTS)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    shapes = {"x": [[1], [4], [9]], "z": [[0], [3], [9]]}
    engine = isobit.build(model, target="cpu", threads=1, tune="none", shapes=shapes)
    for n, m in [(1, 0), (1, 4), (2, 0), (7, 1), (4, 9)]:
        inputs = {"x": np.arange(n) % 3, "z": 5 - np.arange(m)}
        assert_same_bits(engine.run(inputs), dict(zip(names, session.run(names, inputs), strict=True)))
