"""Random operators: their distributions, and what their bits depend on."""

import math

import numpy as np
import pytest
from onnx import parser

import isobit
from bits import assert_same_bits
from onnx_text import check_matrix, model_of, normal

INCREMENT = 0x9E3779B97F4A7C15
NOISY = model_of(
    "(float[n, 3, t] x) => (float[n, 3, t] a, float[n, 3, t] b)", "a = RandomNormalLike(x)  b = RandomNormalLike(x)"
)


def drawn(model, target, inputs=None, seed=None):
    return isobit.build(model, target=target, tune="none").run(inputs or {}, seed=seed)


def split_mix(key, counter):
    z = (key + (counter + 1) * INCREMENT) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_the_bits_are_the_documented_ones(target):
    seed, stream = 2**64 - 5, split_mix(0, 0)
    y = drawn(model_of("() => (float[2, 3] y)", "y = RandomUniform <shape = [2, 3]> ()"), target, seed=seed)["y"]
    for (row, column), value in np.ndenumerate(y):
        word = split_mix(split_mix(seed + row * INCREMENT, stream), column)
        assert value == (word >> 40) / 2**24


def largest_gap(sample, distribution):
    """Kolmogorov and Smirnov's statistic. It passes 1.95 once in a thousand times."""
    ordered = np.sort(sample.astype(np.float64).ravel())
    return np.abs(distribution(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max() * ordered.size**0.5


@pytest.mark.parametrize("dtype", [1, 10, 11])
@pytest.mark.parametrize("shape", [[40000], [200, 200], [20000, 2, 1]])
def test_distributions(dtype, shape, target):
    body = f"""u = RandomUniform <shape = {shape}, dtype = {dtype}, low = -1.0, high = 3.0> ()
               g = RandomNormal <shape = {shape}, dtype = {dtype}, mean = 1.0, scale = 2.0> ()"""
    u, g = drawn(model_of("() => (float[] u, float[] g)", body), target).values()
    assert u.shape == g.shape == tuple(shape)
    assert largest_gap(u, lambda x: (x + 1) / 4) < 1.95
    assert largest_gap(g, np.vectorize(lambda x: (1 + math.erf((x - 1) / 8**0.5)) / 2)) < 1.95
    for a, b in [(u, g), (g[1:], g[:-1]), (u.ravel()[1:], u.ravel()[:-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_bernoulli_and_multinomial(target):
    body = "b = Bernoulli <dtype = 9> (p)  m = Multinomial <sample_size = 20000> (logits)"
    model = model_of("(float[4, 20000] p, float[2, 4] logits) => (bool[] b, int32[] m)", body)
    chances = np.float32([[0, 0.25, 0, 0.75], [0.1, 0.2, 0.7, 0]])
    with np.errstate(divide="ignore"):
        inputs = {"p": np.float32([[0], [0.1], [0.5], [1]]).repeat(20000, 1), "logits": np.log(chances) + 900}
    b, m = drawn(model, target, inputs).values()
    frequencies = np.array([np.bincount(row, minlength=4) for row in m]) / 20000
    np.testing.assert_allclose(b.mean(1), inputs["p"][:, 0], atol=0.01)
    np.testing.assert_allclose(frequencies, chances, atol=0.01)
    assert (b[0].any(), b[3].all(), frequencies[chances == 0].any()) == (False, True, False)


def test_dropout_in_training_mode(target):
    model = model_of("(float[n] x, float r, bool t) => (float[n] y, bool[n] kept)", "y, kept = Dropout(x, r, t)")
    engine, x = isobit.build(model, target=target), normal(20000)
    y, kept = engine.run({"x": x, "r": np.array(0.75, np.float32), "t": np.array(True)}).values()
    assert abs(kept.mean() - 0.25) < 0.01
    assert_same_bits(y, np.where(kept, 4 * x, 0))
    assert_same_bits(engine.run({"x": x, "r": np.array(0.75, np.float32), "t": np.array(False)})["y"], x)


def test_a_sample_keeps_its_noise_anywhere_in_a_batch_and_at_any_length(target):
    engine, on_cpu = isobit.build(NOISY, target=target), isobit.build(NOISY, target="cpu")
    assert [port.name for port in engine.inputs] == ["x"]
    batch = engine.run({"x": normal(3, 3, 9)}, seed=[5, 2**63, 7])["a"]
    for place, seed in enumerate([5, 2**63, 7]):
        assert_same_bits(on_cpu.run({"x": normal(1, 3, 4)}, seed=seed)["a"][0], batch[place, :, :4])
    x = {"x": normal(3, 3, 9)}
    assert_same_bits(engine.run(x, seed=5), engine.run(x, seed=[(5 + i * INCREMENT) % 2**64 for i in range(3)]))
    assert_same_bits(engine.run(x), engine.run(x, seed=np.array(0)))
    everything = [y for seed in (0, 1) for y in engine.run(x, seed=seed).values()]
    assert np.unique(everything).size == np.size(everything)


@pytest.mark.parametrize(
    ("seed", "cause"),
    [([1, 2], "there are 2 seeds"), ([1, 2, 3], "number of seeds"), ([], "no seed"), (-1, "from 0"), (0.5, "integer")],
)
def test_seeds_that_do_not_fit(seed, cause):
    with pytest.raises(isobit.Error, match=cause):
        drawn(NOISY, "cpu", {"x": normal(4, 3, 2)}, seed)


def test_names_and_the_order_of_nodes_do_not_matter():
    other = model_of(
        "(float[n, 3, t] x) => (float[n, 3, t] a, float[n, 3, t] b)",
        "unused = RandomUniformLike(x)  p = RandomNormalLike(x)  b = Identity(p)  a = RandomNormalLike(x)",
    )
    assert_same_bits(drawn(other, "cpu", {"x": normal(2, 3, 4)}), drawn(NOISY, "cpu", {"x": normal(2, 3, 4)}))


def test_each_turn_of_a_loop_and_each_call_of_a_function_draws_anew(target):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[n, 5] x, int64 turns) => (float[t, n, 5] y, float[n, 5] z) {
            y = Loop (turns, ) <body = b (int64 i, bool c) => (bool d, float[n, 5] s) {
                d = Identity(c)  p = local.noise(x)  q = local.noise(x)  s = Sub(p, q) }>
            z = local.noise(x) }
        <domain: "local", opset_import: ["" : 18]> noise (x) => (y) { y = RandomNormalLike <seed = 1.0> (x) }""")
    y, z = drawn(model, target, {"x": normal(2, 5), "turns": np.array(3)}, [8, 9]).values()
    assert np.unique([*y, z]).size == 40
    assert_same_bits(drawn(model, "cpu", {"x": normal(1, 5), "turns": np.array(2)}, 9)["y"], y[:2, 1:])


def test_a_noisy_model_is_calibrated_and_refitted():
    x = {"x": normal(2, 3, 4)}
    engine = isobit.build(NOISY, target="cpu", precision="fp16", calibrate=x)
    assert_same_bits(isobit.refit(engine, NOISY, calibrate=x).run(x, seed=3), drawn(NOISY, "cpu", x, 3))


def test_random_operators_keep_the_contract(target):
    body = """g = RandomNormalLike(x)  u = RandomUniformLike(x)  s = Add(x, g)  y = MatMul(s, w)
              b = Bernoulli(u)  m = Multinomial <sample_size = 3> (x)"""
    model = model_of("(float[n, 20] x) => (float[n, 8] y, float[n, 20] b, int32[n, 3] m)", body, w=normal(20, 8))
    check_matrix(model, [{"x": normal(n, 20)} for n in (3, 1)], target)
