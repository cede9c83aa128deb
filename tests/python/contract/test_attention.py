"""What docs/numerics.md promises of attention and its masks."""

import time

import numpy as np
import pytest

import isobit
from attention_cases import ARITHMETICS, CASES, LOWEST, Case, poisoned
from benchmarks import seeded
from bits import assert_same_bits, relative_error
from dumps import parse
from graphs import Graph

each_arithmetic = pytest.mark.parametrize("arithmetic", ARITHMETICS)
# About twice what rounding the weights and the result costs.
ERRORS = {"float32": 2e-6, "ieee fp16": 6e-4, "sm_90 fp16": 6e-4, "sm_90 bf16": 5e-3}


def build(case, arithmetic, **options):
    return isobit.build(case.model(), target="cpu", **ARITHMETICS[arithmetic], **options)


def run(case, arithmetic, inputs=None, **options):
    return build(case, arithmetic, **options).run(inputs or case.inputs())["y"]


@each_arithmetic
@pytest.mark.parametrize("name", CASES)
def test_one_kernel_is_near_float64(name, arithmetic):
    case = CASES[name]
    engine, inputs = build(case, arithmetic), case.inputs()
    kinds = [kernel["kind"] for kernel in engine.describe()["kernels"]]
    assert (kinds.count("attention"), kinds.count("contraction")) == (1, 0)
    assert relative_error(engine.run(inputs)["y"], case.exact(inputs)) < ERRORS[arithmetic]


@each_arithmetic
@pytest.mark.parametrize("name", ["narrow heads", "window", "lowest float", "dense", "one query"])
def test_open_sizes_and_schedules_change_no_bit(name, arithmetic):
    case = CASES[name]
    expected = run(case, arithmetic)
    for seed in (1, 2):
        assert_same_bits(run(case.but(is_open=not case.is_open), arithmetic, schedule_seed=seed), expected)


@each_arithmetic
@pytest.mark.parametrize("fill", [None, -np.inf, LOWEST])
@pytest.mark.parametrize("depth", [16, 40])
def test_masked_keys_change_no_bit_whatever_they_hold(arithmetic, fill, depth):
    case = Case(queries=150, keys=200, depth=depth, heads=1, causal=True, padding=(70, 20), fill=fill)
    engine, inputs = build(case, arithmetic), case.inputs()
    clean, dirty = engine.run(inputs)["y"], engine.run(poisoned(case, inputs))["y"]
    # The first 20 queries of sample 0 see no key, and its last three see the poisoned values.
    assert_same_bits(dirty[0, :, 20:-3], clean[0, :, 20:-3])
    assert_same_bits(dirty[1], clean[1])
    assert_same_bits(dirty[0, :, -3:, 3:], clean[0, :, -3:, 3:])
    assert not np.isfinite(dirty[0, :, -3:, :3]).any()


@each_arithmetic
@pytest.mark.parametrize(("keys", "window", "fill"), [(300, None, None), (500, 150, LOWEST), (2300, None, None)])
def test_padding_before_a_sequence_changes_no_bit(arithmetic, keys, window, fill):
    case = Case(queries=6, keys=keys, depth=40, causal=True, window=window, padding=(0, 0), fill=fill, is_open=True)
    engine, inputs = build(case, arithmetic), case.inputs()
    expected = engine.run(inputs)["y"]
    for count in (3, 200):
        padded = {name: np.pad(inputs[name], [(0, 0), (0, 0), (count, 0), (0, 0)], "edge") for name in "kv"}
        padded["mask"] = np.pad(inputs["mask"], [(0, 0), (count, 0)])
        assert_same_bits(engine.run(inputs | padded)["y"], expected)


@each_arithmetic
@pytest.mark.parametrize("window", [None, 300])
def test_tokens_may_come_one_at_a_time(arithmetic, window):
    """The queries lie on both sides of a segment's end."""
    case = Case(queries=8, keys=2060, depth=40, heads=1, causal=True, window=window, padding=(9, 0))
    inputs = case.inputs()
    together = run(case, arithmetic, inputs)
    for query in (0, 7):
        keys = case.keys - case.queries + query + 1
        step = {name: inputs[name][:, :, :keys] for name in "kv"}
        step |= {"q": inputs["q"][:, :, query : query + 1], "mask": inputs["mask"][:, :keys]}
        assert_same_bits(run(case.but(queries=1, keys=keys), arithmetic, step), together[:, :, query : query + 1])


@each_arithmetic
def test_the_form_of_a_mask_changes_no_bit(arithmetic):
    case = Case(queries=100, keys=600, depth=40, heads=1, causal=True, window=130)
    expected = run(case, arithmetic)
    # The last form hides nothing, so no block is skipped.
    for other in case.but(dense=True), case.but(fill=LOWEST), case.but(dense=True, fill=-1e4):
        assert_same_bits(run(other, arithmetic), expected)
    full = Case(queries=20, depth=40)
    assert_same_bits(run(full.but(dense=True), arithmetic), run(full, arithmetic))


@each_arithmetic
def test_a_visible_nan_is_not_hidden(arithmetic):
    case = Case(queries=5, keys=20, padding=(20, 4))
    inputs = case.inputs()
    inputs["k"][1, 0, 3, 0] = np.nan
    y = run(case, arithmetic, inputs)
    assert (y[0] == 0).all()
    assert np.isnan(y[1]).all()


@each_arithmetic
@pytest.mark.parametrize(("guarded", "fill"), [(False, -np.inf), (True, -np.inf), (False, LOWEST)])
def test_a_row_without_a_visible_key_has_the_result_of_the_graph(arithmetic, guarded, fill):
    g = Graph()
    q, v, mask = g.input("q", [1, 2, 8]), g.input("v", [1, 200, 8]), g.input("mask", [2, 200], bool)
    weights = g.Softmax(g.Where(mask, g.MatMul(q, g.Transpose(v, perm=[0, 2, 1])), fill))
    model = g.model(y=g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights) if guarded else weights, v))
    values = np.linspace(1, 2, 1600, dtype=np.float32).reshape(1, 200, 8)
    inputs = {"q": values[:, :2], "v": values, "mask": np.arange(200) < np.array([[0], [1]])}
    y = isobit.build(model, target="cpu", **ARITHMETICS[arithmetic]).run(inputs)["y"][0]
    empty = values[0].mean(0) if fill == LOWEST else np.full(8, 0 if guarded else np.nan)
    np.testing.assert_allclose(y, [empty, values[0, 0]], rtol=ERRORS[arithmetic])


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("fill", [None, LOWEST])
@pytest.mark.parametrize("is_open", [False, True])
def test_memory_is_linear_in_the_length(target, precision, fill, is_open):
    case = Case(32768, 32768, 16, heads=8, causal=True, window=512, padding=(0, 0), fill=fill, is_open=is_open)
    shapes = {"q": (2, 8, 32768, 16), "k": (2, 1, 32768, 16), "v": (2, 1, 32768, 16), "mask": (2, 32768)}
    engine = isobit.build(case.model(), target=target, precision=precision, shapes=shapes, tune="none")
    memory = engine.describe()["memory"]
    # Room for the operands in float32 and in 16 bits, but not for copies of the shared heads.
    assert memory["weights"] + memory["workspace"] < 7 * 2 * 10 * 32768 * 16


@pytest.mark.parametrize("arithmetic", ["float32", "sm_90 fp16"])
def test_masked_blocks_are_skipped(arithmetic):
    case = Case(queries=64, keys=8192, depth=64, heads=1, causal=True, dense=True)
    if arithmetic == "float32":
        case = case.but(queries=512, heads=4)
    engine = build(case, arithmetic, threads=1)

    def seconds(inputs):
        start = time.process_time()
        engine.run(inputs)
        return time.process_time() - start

    full, banded = case.inputs(), case.but(window=64).inputs()
    assert min(seconds(banded) for _ in range(3)) < 0.5 * seconds(full)


@pytest.mark.parametrize("seed", [None, *range(6)])
@pytest.mark.parametrize("name", CASES)
def test_the_gpu_has_the_bits_of_the_cpu(hopper, name, seed):
    """Each seed picks another variant of the kernel."""
    case = CASES[name]
    options = {"precision": {None: "fp16", 0: "model", 1: "bf16", 2: "bf16"}.get(seed, "fp16")}
    on_gpu = isobit.build(case.model(), target=hopper, tune="none", schedule_seed=seed, **options)
    on_cpu = isobit.build(case.model(), target="cpu", emulate="sm_90", **options)
    for inputs in case.inputs(), poisoned(case, case.inputs()):
        assert_same_bits(on_gpu.run(inputs), on_cpu.run(inputs), str(on_gpu.describe()["kernels"]))


@each_arithmetic
@pytest.mark.parametrize("rows", [1, 150])
def test_a_mask_whose_rows_are_open_gives_the_bits_of_a_fixed_one(arithmetic, rows):
    inputs = {name: seeded.normal(name, (1, 2, 150, 16)) for name in "qkv"}
    inputs["mask"] = np.tile(np.arange(150) >= 37, (1, 1, rows, 1))

    def result(declared):
        ports = ", ".join(f"float[1,2,150,16] {name}" for name in "qkv")
        model = parse(f"({ports}, bool[1,1,{declared},150] mask) => (y)", "y = Attention(q, k, v, mask)", opset=23)
        return isobit.build(model, target="cpu", **ARITHMETICS[arithmetic]).run(inputs)

    assert_same_bits(result("rows"), result(rows))


def test_the_float32_values_of_torchscript_s_float16_attention_are_fused():
    body = """
        keys = Transpose <perm = [0, 2, 1]> (k) narrow = MatMul(q, keys) scores = Cast <to = 1> (narrow)
        weights = Softmax(scores) values = Cast <to = 1> (v) y = MatMul(weights, values)"""
    inputs = {name: seeded.normal(name, (2, 150, 16), 0.5).astype(np.float16) for name in "qkv"}
    model = parse(f"({', '.join(f'float16[2,150,16] {name}' for name in inputs)}) => (y)", body)
    engine = isobit.build(model, target="cpu", emulate="sm_90")
    assert [kernel["kind"] for kernel in engine.describe()["kernels"]] == ["attention"]
    q, k, v = (x.astype(np.float64) for x in inputs.values())
    weights = np.exp(q @ k.transpose(0, 2, 1))
    assert relative_error(engine.run(inputs)["y"], weights / weights.sum(-1, keepdims=True) @ v) < ERRORS["sm_90 fp16"]


@pytest.mark.parametrize(
    ("ports", "body", "message"),
    [
        ("float[1,3,8,4] q, float[1,2,8,4] k", "y = Attention(q, k, k)", "2 shared heads do not divide the 3"),
        ("float[1,10,4] x, float[10] s", "y = GroupNormalization <num_groups = 3> (x, s, s)", "3 groups do not divide"),
    ],
)
def test_counts_that_do_not_divide_are_named(ports, body, message):
    with pytest.raises(isobit.Error, match=message):
        isobit.build(parse(f"({ports}) => (y)", body, opset=23), target="cpu")
