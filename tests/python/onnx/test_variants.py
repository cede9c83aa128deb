"""Models whose structure depends on sizes."""

import numpy as np
import pytest

import isobit
from bits import assert_same_bits
from onnx_text import assert_like_peer, check_matrix, model_of, normal

SQUEEZE_FIRST = """
    n = Shape <end = 1> (h)  single = Equal(n, one)
    s = If (single) <then_branch = a () => (float[] t) { t = Squeeze(h, zero) },
                     else_branch = b () => (float[] e) { e = Identity(h) }>"""
INTEGERS = {"zero": [0], "one": [1]}
BATCHES = [{"x": normal(n, 128)} for n in (3, 1, 2, 1)]


def squeezed_product():
    """As PyTorch exports `(x @ w).squeeze(0).relu()`."""
    body = f"h = MatMul(x, w) {SQUEEZE_FIRST} y = Relu(s)"
    return model_of("(float[n, 128] x) => (float[] y)", body, w=normal(128, 128) / 11, **INTEGERS)


def variants_of(engine):
    return len({kernel["variant"] for kernel in engine.describe()["kernels"]})


def test_a_branch_changes_the_rank_of_an_output(target):
    engine = assert_like_peer(squeezed_product(), BATCHES, target)
    assert engine.outputs[0].shape == (-1, 128)
    assert [engine.output_shapes(x)["y"] for x in BATCHES[:2]] == [(3, 128), (128,)]
    y = np.empty(128, np.float32)
    assert_same_bits(engine.run(BATCHES[1], out={"y": y})["y"], engine.run(BATCHES[1])["y"])
    with pytest.raises(isobit.Error, match=r"has the shape \[3, 128\]"):
        engine.run(BATCHES[0], out={"y": y})


def test_variants_keep_the_contract(target):
    check_matrix(squeezed_product(), BATCHES[:2], target, same_fingerprint=False)


def test_variants_share_their_weights():
    both = isobit.build(squeezed_product(), target="cpu")
    one = isobit.build(squeezed_product(), target="cpu", shapes={"x": (1, 128)})
    assert (variants_of(both), variants_of(one), one.outputs[0].shape) == (2, 1, (128,))
    assert both.describe()["memory"]["weights"] == one.describe()["memory"]["weights"]
    assert len(both.serialize()) < 1.1 * len(one.serialize())


def test_variants_are_cached_refitted_and_calibrated(tmp_path):
    options = {"target": "cpu", "cache": tmp_path, "engine_cache_size": 1 << 20, "precision": "fp16"}
    isobit.build(squeezed_product(), shapes={"x": (1, 128)}, **options)
    first = isobit.build(squeezed_product(), **options)
    calibrated = isobit.build(squeezed_product(), calibrate=BATCHES, **options)
    for engine in (isobit.build(squeezed_product(), **options), isobit.refit(first, squeezed_product()), calibrated):
        for inputs in BATCHES:
            assert_same_bits(engine.run(inputs), first.run(inputs))


@pytest.mark.parametrize("inputs", BATCHES[:2])
def test_a_check_takes_the_variant_of_its_inputs(inputs):
    assert isobit.check(squeezed_product(), inputs).passed


def test_a_squeeze_without_axes(target):
    model = model_of("(float[n, 1, t, 4] x) => (float[] y)", "s = Squeeze(x)  y = Softmax <axis = 0> (s)")
    samples = [{"x": normal(n, 1, t, 4)} for n in (2, 1, 0) for t in (1, 5)]
    assert variants_of(assert_like_peer(model, samples, target)) == 4


def test_sizes_past_the_last_variant_need_shapes():
    model = model_of("(float[a, b, c, d, e] x) => (float[] y)", "s = Squeeze(x)  y = Neg(s)")
    ones = {"x": normal(1, 1, 1, 1, 1)}
    engine = assert_like_peer(model, [{"x": normal(2, 3, 1, 2, 2)}], "cpu")
    with pytest.raises(isobit.Error, match=r"no variant.*shapes"):
        engine.run(ones)
    assert_like_peer(model, [ones], "cpu", shapes={"x": (1, 1, 1, 1, 1)})


def two_rates():
    """Like Silero VAD: each rate needs a length for which its convolution leaves one position."""

    def side(name, length):
        return f"""{name} () => (float[] {name}) {{
            c{name} = Conv <strides = [{length}]> (x, w{length})  h = Transpose <perm = [2, 0, 1]> (c{name})
            {SQUEEZE_FIRST} {name} = Transpose <perm = [1, 0]> (s) }}"""

    body = f"y = If (high) <then_branch = {side('p', 8)}, else_branch = {side('q', 4)}>"
    signature = "(float[batch, 1, length] x, bool high) => (float[3, batch] y)"
    return model_of(signature, body, w8=normal(3, 1, 8), w4=normal(3, 1, 4), **INTEGERS)


def test_only_the_ranks_that_fit_the_model_are_built(target):
    samples = [{"x": normal(2, 1, 8), "high": np.array(True)}, {"x": normal(1, 1, 4), "high": np.array(False)}]
    engine = isobit.build(two_rates(), target=target, tune="none")
    assert variants_of(engine) == 1
    for inputs, w in zip(samples, (normal(3, 1, 8), normal(3, 1, 4)), strict=True):
        np.testing.assert_allclose(engine.run(inputs)["y"], w[:, 0] @ inputs["x"][:, 0].T, atol=1e-5)
    fixed = isobit.build(two_rates(), target=target, tune="none", shapes={"x": (2, 1, 8)})
    assert_same_bits(fixed.run(samples[0]), engine.run(samples[0]))
    for refusing in (engine, fixed):
        with pytest.raises(isobit.Error, match="choose a branch"):
            refusing.run(samples[0] | {"high": np.array(False)})


def test_a_rank_that_depends_on_data_is_that_of_large_sizes():
    model = model_of("(bool[n] x) => (int64[] y)", "found = NonZero(x)  y = Squeeze(found)")
    engine = assert_like_peer(model, [{"x": np.array([True, False, True])}], "cpu")
    with pytest.raises(isobit.Error, match="Squeeze without axes"):
        engine.run({"x": np.array([True, False])})


def test_shapes_fix_a_filter_that_is_an_input(target):
    model = model_of("(float[n, 2, 9, 9] x, float[3, 2, k, k] w) => (float[n, 3, h, h] y)", "y = Conv(x, w)")
    samples = [{"x": normal(2, 2, 9, 9), "w": normal(3, 2, k, k)} for k in (3, 5)]
    engine = assert_like_peer(model, samples, target, shapes=[{"w": x["w"].shape} for x in samples])
    assert engine.outputs[0].shape == (-1, 3, -1, -1)
    assert_same_bits(isobit.load(engine.serialize(), target=target).run(samples[1]), engine.run(samples[1]))
    with pytest.raises(isobit.Error, match="shapes"):
        isobit.build(model, target=target, precision="fp16")


@pytest.mark.parametrize(
    ("attributes", "channels", "groups"),
    [
        ("pads = [1, 0, 2, 1], dilations = [2, 1]", 40, 1),
        ('strides = [2, 3], auto_pad = "SAME_LOWER"', 3, 1),
        ('strides = [2, 3], auto_pad = "SAME_UPPER"', 9, 1),
        ("group = 2", 60, 2),
        ("group = 4", 4, 4),
    ],
)
def test_an_open_filter_in_float32_has_the_bits_of_a_fixed_one(attributes, channels, groups, target):
    signature = "(float[n, c, h, v] x, float[o, i, p, q] w, float[o] b) => (float[] y)"
    model = model_of(signature, f"y = Conv <{attributes}> (x, w, b)")
    filters = [(4, channels // groups, *taps) for taps in [(2, 3), (4, 3), (1, 1)]]
    samples = [{"x": normal(2, channels, 9, 8), "w": normal(*shape) / 8, "b": normal(4)} for shape in filters]
    engine = assert_like_peer(model, samples, target)
    for inputs in samples:
        fixed = isobit.build(model, target="cpu", shapes={name: x.shape for name, x in inputs.items()})
        assert_same_bits(engine.run(inputs), fixed.run(inputs))


@pytest.mark.parametrize("shape", ["o, 2, 3, 3", "2, i, 3, 3", "2, 2, p, q"])
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_an_open_filter_that_is_refused_is_not_called_damaged(operator, shape):
    model = model_of(f"(float[1, 2, 9, 9] x, float[{shape}] w) => (float[] y)", f"y = {operator} (x, w)")
    with pytest.raises(isobit.Error, match=rf"{operator}.*Build with shapes that fix it\.$"):
        isobit.build(model, target="cpu", precision="fp16")


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_kernel_shape_fixes_a_filter_that_is_an_input(operator, target):
    body = f"y = {operator} <kernel_shape = [3, 2]> (x, w)"
    model = model_of("(float[n, 2, 9, 9] x, float[2, 2, a, b] w) => (float[] y)", body)
    engine = assert_like_peer(model, [{"x": normal(2, 2, 9, 9), "w": normal(2, 2, 3, 2)}], target)
    with pytest.raises(isobit.Error, match="kernel_shape"):
        engine.run({"x": normal(2, 2, 9, 9), "w": normal(2, 2, 2, 3)})


def test_shapes_fix_a_step_that_comes_from_a_size(target):
    body = "step = Shape(like)  y = Slice(x, zero, end, last, step)"
    model = model_of("(float[2, 3, 4] x, float[k] like) => (float[] y)", body, zero=[0], end=[4], last=[2])
    assert_like_peer(model, [{"x": normal(2, 3, 4), "like": normal(2)}], target, shapes={"like": (2,)})
