"""TF32, the emulation of each architecture, and the probe that holds a GPU to it."""

import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import cases
import graphs
import isobit
import matrix
import quantised_models as models
from benchmarks import seeded
from bits import assert_same_bits, reference, relative_error
from isobit.cli.commands import app

# Of 16-bit products: the block, and the bits that are kept below its largest exponent.
RULES = {"sm_80": (8, 24), "sm_86": (8, 24), "sm_89": (8, 24), "sm_90": (16, 25), "sm_100": (16, 25)}
TF32 = matrix.Setting("tf32", tensor_cores=True)


def by_the_rule(a, b, block, bits):
    """A sum of products of normal numbers, in exact fractions."""

    def exponent(x):
        return math.frexp(x)[1] - 1

    def truncated(x, unit):
        return math.trunc(x / Fraction(2) ** unit) * Fraction(2) ** unit

    total = Fraction(0)
    for first in range(0, len(a), block):
        pairs = [(float(x), float(y)) for x, y in zip(a[first:], b[first : first + block], strict=False)]
        top = max([exponent(x) + exponent(y) for x, y in pairs] + [exponent(total)] * bool(total))
        total = sum(truncated(term, top - bits) for term in [total, *(Fraction(x) * Fraction(y) for x, y in pairs)])
        total = truncated(total, exponent(total) - 23)
    return np.float32(total)


def operands(terms):
    """Exact in float16 and in TF32, and far from subnormal."""
    a, b = (seeded.normal(key, (6, terms)) for key in "ab")
    return ((x + np.copysign(np.float32(0.01), x)).astype(np.float16).astype(np.float32) for x in (a, b))


def product_of(b):
    """The constant keeps the float32 sum from being rounded, in a 16-bit precision."""
    g = graphs.Graph()
    return g.model(y=g.Add(g.MatMul(g.input("x", ["rows", len(b)]), b), -0.0))


@pytest.mark.parametrize("architecture", RULES)
def test_tf32_follows_the_rule(architecture):
    (a, b), (block, bits) = operands(44), RULES[architecture]
    engine = isobit.build(product_of(b.T), emulate=architecture, precision="tf32")
    wanted = [[by_the_rule(row, column, block // 2, bits) for column in b] for row in a]
    assert_same_bits(engine.run({"x": a})["y"], np.float32(wanted))


def test_tf32_rounds_its_operands_to_the_nearest_even(target):
    x = np.float32([[1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-23, -1 - 2**-11 + 2**-23] * 4])
    wanted = np.float32([[1, 1 + 2**-9, 1 + 2**-10, -1] * 4])
    options = {"target": target, "precision": "tf32", "emulate": "sm_90" if target == "cpu" else None}
    if target == "cuda" and isobit.gpu_architecture() == "sm_75":
        pytest.skip("sm_75 has no TF32")
    for seed in (None, 1, 2, 3):
        engine = isobit.build(product_of(np.eye(16, dtype=np.float32)), schedule_seed=seed, tune="none", **options)
        assert_same_bits(engine.run({"x": x})["y"], wanted)


def test_tf32_is_float32_without_tensor_cores_and_where_it_is_kept():
    model, inputs = graphs.convnet(), models.images(2)
    exact = isobit.build(model, target="cpu").run(inputs)
    assert_same_bits(isobit.build(model, target="cpu", precision="tf32").run(inputs), exact)
    assert_same_bits(
        isobit.build(model, emulate="sm_90", precision="tf32", keep_fp32=["Conv", "Gemm"]).run(inputs), exact
    )
    rounded = isobit.build(model, emulate="sm_90", precision="tf32").run(inputs)["y"]
    assert 1e-5 < relative_error(rounded, reference(model, inputs)["y"]) < 1e-3


@pytest.mark.parametrize("name", ["convnet", "encoder"])
def test_tf32_keeps_the_contract(name, target):
    inputs = models.images(2) if name == "convnet" else graphs.encoder_inputs([9, 5])
    subject = models.subject(name, getattr(graphs, name)(), [inputs, models.odd_values(inputs)])
    matrix.check(subject, TF32, target, matrix.deal(name, target))


def _extreme_floats(key, shape):
    """Each row has a range of its own. There are ties of TF32, subnormals, infinities and NaN."""
    centres, widths = (np.resize(x, (shape[0], 1)) for x in ([0, 0, -66, -74, 62, -128, 0], [1, 4, 12, 30]))
    x = np.ldexp(seeded.normal(key, shape), np.int32(centres + widths * seeded.uniform(f"{key} e", shape, -1, 1)))
    bits = x.view(np.uint32)
    bits.flat[::11] = bits.flat[::11] & 0xFFFFE000 | 0x1000
    bits[range(5), range(5)] = 0x7F800001, 0x7F800000, 0x7F7FFFFF, 0xFFFFFFFF, 0x007FFFFF
    return x


def _extreme_float8(key, shape):
    tops = np.resize([8, 24, 64, 127], (shape[0], 1))
    codes = seeded.integers(key, shape, 0, 127) % tops | seeded.integers(f"{key} s", shape, 0, 2) << 7
    return codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)


@pytest.mark.filterwarnings("ignore:the engine keeps its bits by emulating")
@pytest.mark.parametrize(("kind", "terms"), [("tf32", 8), ("tf32", 72), ("float8", 32), ("float8", 400)])
def test_the_cpu_replays_a_gpu_on_extreme_values(kind, terms, target):
    """The shorter sums are single instructions."""
    g = graphs.Graph(opset=21)
    values = _extreme_floats if kind == "tf32" else _extreme_float8
    a, b = values("a", (96, terms)).astype(np.float32), values("b", (64, terms)).T.copy()
    x = g.input("x", a.shape)
    if kind == "float8":
        parameters = g.constant(1.0), g.constant(np.zeros((), b.dtype))
        x, b = (g.DequantizeLinear(codes, *parameters) for codes in (g.QuantizeLinear(x, *parameters), g.constant(b)))
    model, options = g.model(y=g.MatMul(x, b)), {"precision": "tf32", "tune": "none"}
    options |= {"target": target, "emulate": "sm_90" if target == "cpu" else None}
    engines = [isobit.build(model, schedule_seed=seed, **options) for seed in (None, 1, 2, 3)]
    replayed = isobit.load(engines[0].serialize(), target="cpu").run({"x": a})
    for engine in engines:
        assert_same_bits(engine.run({"x": a}), replayed)


def test_check_judges_tf32():
    report = isobit.check(graphs.convnet(), models.images(1), precision="tf32", emulate="sm_90")
    assert report.passed, report


def test_architectures_with_one_rule_give_the_same_bits():
    case = cases.Case(cases.attention, 1, 2, 70, 70, 64, "guarded")
    model, inputs = case.model(), case.inputs()["normal"]
    results = {name: isobit.build(model, emulate=name, precision="fp16").run(inputs)["y"] for name in RULES}
    assert len({(RULES[name], isobit.digest(y)) for name, y in results.items()}) == 2
    assert 0 < relative_error(results["sm_80"], results["sm_90"].astype(np.float64)) < 1e-3


def test_an_engine_keeps_its_arithmetic_where_the_rule_is_the_same():
    def stored(architecture, **options):
        return isobit.build(models.perceptron(32, 8), emulate=architecture, precision="fp16", **options).serialize()

    assert isobit.load(stored("sm_90"), target="sm_100").arithmetic == "sm_90"
    assert isobit.load(stored("sm_80"), target="sm_89").arithmetic == "sm_80"
    for engine, target in ((stored("sm_90"), "sm_89"), (stored("sm_90", quantize="fp8"), "sm_100")):
        with pytest.raises(isobit.Error, match=f'Pass arithmetic="{target}" to accept other bits'):
            isobit.load(engine, target=target)


@pytest.mark.filterwarnings("ignore:The engine file's tuning")
def test_an_integer_engine_belongs_to_no_architecture():
    engine = isobit.build(models.perceptron(32, 8), target="sm_90", quantize="int8", tune="none")
    for target in ("cpu", "sm_75", "sm_120"):
        assert isobit.load(engine.serialize(), target=target).fingerprint == engine.fingerprint


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)["findings"]


def test_doctor_replays_recordings(tmp_path):
    a, b = operands(16)
    arrays = {}
    for architecture, rule in RULES.items():
        sums = np.float32([by_the_rule(*pair, *rule) for pair in zip(a, b, strict=True)])
        arrays |= {f"card.{architecture}.float16.{k}": x for k, x in zip("abcd", (a, b, sums * 0, sums), strict=True)}
    np.savez(tmp_path / "good.npz", **arrays)
    status, findings = doctor("--recordings", tmp_path / "good.npz")
    assert (status, findings["all"]) == (0, "30 of 30")
    arrays["card.sm_86.float16.d"][2] *= 1 + 2**-23
    np.savez(tmp_path / "bad.npz", **arrays)
    status, findings = doctor("--recordings", tmp_path / "bad.npz")
    assert (status, findings["card.sm_86.float16"]) == (1, "5 of 6")
    np.savez(tmp_path / "other.npz", x=a)
    with pytest.raises(isobit.Error, match="holds no recordings"):
        doctor("--recordings", tmp_path / "other.npz")


def test_doctor_finds_this_machine_healthy(target):
    status, findings = doctor()
    assert status == 0, findings
    assert target == "cpu" or findings["a model in int8"] == "has the CPU's bits"
