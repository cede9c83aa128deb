"""Sums of 8-bit integers are exact in every kernel."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import isobit
from bits import assert_same_bits, cpu_instruction_sets, reference
from graphs import Graph
from quantised_models import integers

TYPES = list(itertools.product((np.uint8, np.int8), repeat=2))


def engines(model, target, monkeypatch):
    """On each of the CPU's instruction sets, or each of a GPU's paths."""
    if target == "cpu":
        variable, paths = "ISOBIT_CPU_ISA", cpu_instruction_sets()
    else:
        variable, paths = "ISOBIT_FORCE_GPU_PATH", ["", "", "", "sm_80", "sm_75"]
    for seed, path in enumerate(paths):
        monkeypatch.setenv(variable, path)
        yield isobit.build(model, target=target, tune="none", schedule_seed=seed or None, threads=2)


def exact_conv(x, filters, stride, pad, dilation, group):
    spatial = range(2, x.ndim)
    x = np.pad(x, [(0, 0), (0, 0), *[(pad, pad) for _ in spatial]])
    reach = [(size - 1) * dilation + 1 for size in filters.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, spatial)
    windows = windows[(..., *[slice(None, None, stride)] * len(reach), *[slice(None, None, dilation)] * len(reach))]
    summed = [1, *range(x.ndim, windows.ndim)], [1, *spatial]
    parts = map(np.tensordot, np.split(windows, group, 1), np.split(filters, group), [summed] * group)
    return np.moveaxis(np.concatenate(list(parts), -1), -1, 1)


@pytest.mark.parametrize(
    ("shape", "types"),
    list(
        zip(
            [(1, 1, 1), (7, 3, 5), (13, 33, 70), (130, 128, 256), (65, 1100, 40), (300, 96, 129), (2, 640, 1000)],
            itertools.cycle(TYPES),
            strict=False,
        )
    ),
    ids=str,
)
def test_a_matmul(shape, types, target, monkeypatch):
    rows, terms, columns = shape
    a, b = integers("a", (rows, terms), types[0]), integers("b", (terms, columns), types[1])
    a_zero, b_zero = integers("a0", (), types[0]), integers("b0", (columns,), types[1])
    g = Graph()
    x = g.input("x", a.shape, a.dtype)
    model = g.model(plain=g.MatMulInteger(x, b), centred=g.MatMulInteger(x, b, a_zero, b_zero))
    wide_a, wide_b = a.astype(np.int32), b.astype(np.int32)
    wanted = {"plain": wide_a @ wide_b, "centred": (wide_a - a_zero) @ (wide_b - b_zero)}
    assert_same_bits(reference(model, {"x": a}), wanted)
    for engine in engines(model, target, monkeypatch):
        assert_same_bits(engine.run({"x": a}), wanted)


@pytest.mark.parametrize("types", TYPES, ids=str)
def test_no_step_saturates(types, target, monkeypatch):
    """Two of these products overflow 16 bits, and their total is no float32."""
    ends = [np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype) for dtype in types]
    inputs = {"a": np.tile(ends[0][:, None], (3, 1, 2051)), "b": np.tile(ends[1], (3, 2051, 9))}
    g = Graph()
    model = g.model(y=g.MatMulInteger(*(g.input(name, ["n", *x.shape[1:]], x.dtype) for name, x in inputs.items())))
    for engine in engines(model, target, monkeypatch):
        assert_same_bits(engine.run(inputs)["y"], inputs["a"].astype(np.int32) @ inputs["b"].astype(np.int32))


CONVOLUTIONS = [
    # input, filters, stride, padding, dilation
    ((2, 3, 33, 31), (32, 3, 7, 7), 2, 3, 1),
    ((2, 64, 14, 14), (96, 64, 3, 3), 1, 1, 1),
    ((1, 200, 9, 7), (40, 200, 3, 3), 2, 1, 1),
    ((3, 24, 8, 9), (16, 24, 3, 2), 1, 2, 2),
    ((1, 5, 11, 9), (7, 5, 3, 3), 1, 1, 1),
    ((2, 3, 16, 12), (24, 3, 4, 4), 4, 0, 1),
    ((2, 48, 7, 7), (48, 16, 3, 3), 1, 1, 1),
    ((2, 20, 9, 9), (20, 1, 3, 3), 2, 1, 1),
    ((1, 12, 6, 6), (18, 4, 3, 3), 1, 1, 1),
    ((2, 32, 50), (33, 32, 5), 1, 2, 1),
    ((1, 16, 4, 5, 6), (8, 16, 3, 3, 3), 1, 1, 1),
    ((2, 64, 8, 8), (128, 64, 1, 1), 2, 0, 1),
]


@pytest.mark.parametrize(("case", "types"), list(zip(CONVOLUTIONS, itertools.cycle(TYPES), strict=False)), ids=str)
def test_a_convolution(case, types, target, monkeypatch):
    x, filters = integers("x", case[0], types[0]), integers("w", case[1], types[1])
    zero, filter_zero = integers("x0", (), types[0]), integers("w0", (), types[1])
    (stride, pad, dilation), axes, group = case[2:], x.ndim - 2, x.shape[1] // filters.shape[1]
    window = {"strides": [stride] * axes, "pads": [pad] * 2 * axes, "dilations": [dilation] * axes, "group": group}
    g = Graph()
    image = g.input("x", ["batch", *x.shape[1:]], x.dtype)
    model = g.model(
        plain=g.ConvInteger(image, filters, **window),
        centred=g.ConvInteger(image, filters, zero, filter_zero, **window),
    )
    wide_x, wide_filters = x.astype(np.int32), filters.astype(np.int32)
    wanted = {
        "plain": exact_conv(wide_x, wide_filters, *case[2:], group),
        "centred": exact_conv(wide_x - zero, wide_filters - filter_zero, *case[2:], group),
    }
    for engine in engines(model, target, monkeypatch):
        assert_same_bits(engine.run({"x": x}), wanted)


@pytest.mark.parametrize("zero_shape", [(), (13, 1)], ids=["one zero point", "one for each row"])
def test_centred_sums_are_rounded_once_to_floats(zero_shape, target, monkeypatch):
    """As in dynamic quantisation. The sums pass 2^24 before their zero point brings them back."""
    inputs = {"x": integers("a", (13, 2051), np.uint8) | 128, "zero": np.full(zero_shape, 190, np.uint8)}
    b = integers("b", (2051, 300), np.int8) & 127
    g = Graph()
    x, zero = (g.input(name, value.shape, np.uint8) for name, value in inputs.items())
    model = g.model(y=g.Cast(g.MatMulInteger(x, b, zero), to=TensorProto.FLOAT))
    wanted = (inputs["x"].astype(np.int32) - 190) @ b.astype(np.int32)
    for engine in engines(model, target, monkeypatch):
        assert_same_bits(engine.run(inputs)["y"], wanted.astype(np.float32))


@pytest.mark.parametrize(("size", "kernel"), [(1, "wgmma+weights"), (3, "strips+weights")])
def test_hopper_keeps_small_weights_in_shared_memory(size, kernel, target):
    x, filters = integers("x", (11, 80, 61, 59), np.uint8), integers("w", (168, 80, size, size), np.int8)
    g = Graph()
    sums = g.ConvInteger(g.input("x", x.shape, x.dtype), filters, pads=[size // 2] * 4)
    model = g.model(y=g.Tanh(g.Mul(g.Cast(sums, to=TensorProto.FLOAT), 1e-6)))
    kernels = isobit.build(model, target="sm_90", tune="none").describe()["kernels"]
    assert any(each["config"].startswith(kernel) for each in kernels), kernels
    if target == "cuda":
        found, wanted = (isobit.build(model, target=where, tune="none").run({"x": x}) for where in ("cuda", "cpu"))
        assert_same_bits(found, wanted)


def test_a_zero_point_must_not_vary_along_the_sum():
    g = Graph()
    model = g.model(y=g.MatMulInteger(g.input("x", [2, 3], np.uint8), np.ones((3, 4), np.int8), np.ones((1, 3), "u1")))
    with pytest.raises(isobit.Error, match="zero point varies along an axis that is summed"):
        isobit.build(model, target="cpu")
