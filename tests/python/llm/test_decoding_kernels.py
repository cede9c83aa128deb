"""What the plan of a decoding step gets: streamed weights, shared heads as queries, and joined updates."""

import ml_dtypes
import numpy as np
import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits
from graphs import Graph
from onnx_text import model_of

STATE = {"keys": "new_keys", "values": "new_values"}


def residual_layer(terms, columns):
    g = Graph(dtype=np.float16)
    x, skipped = g.input("x", ["rows", terms]), g.input("skipped", ["rows", columns])
    return g.model(y=g.Add(g.linear(x, terms, columns), skipped))


def build_streamed(model, target, rows, terms, columns):
    shapes = {"x": [(1, terms), (rows, terms), (rows, terms)], "skipped": [(1, columns), *[(rows, columns)] * 2]}
    for seed in range(200):
        engine = isobit.build(model, target=target, shapes=shapes, schedule_seed=seed)
        if any("streamed" in kernel["config"] for kernel in engine.describe()["kernels"]):
            return engine
    raise AssertionError("no schedule streams the weights")


# A stage beyond the terms; half a group of columns; a ring that wraps; two tiles of rows; several tiles for a block.
@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [(3, 64, 8), (8, 4160, 72), (13, 576, 104), (24, 1088, 40), (50, 2112, 40), (32, 192, 9000)],
)
def test_streamed_weights_give_the_bits_of_the_emulation(hopper, rows, terms, columns):
    model = residual_layer(terms, columns)
    engine, twin = build_streamed(model, hopper, rows, terms, columns), isobit.build(model, emulate="sm_90")
    for count in (rows, 1):
        inputs = {"x": seeded.normal("x", (count, terms)), "skipped": seeded.normal("skipped", (count, columns))}
        inputs = {name: x.astype(np.float16) for name, x in inputs.items()}
        assert_same_bits(engine.run(inputs), twin.run(inputs))


def large_layer():
    g = Graph(dtype=np.float16)
    weights = np.tile(seeded.normal("w", (4096, 7), 1 / 64).astype(np.float16), (1, 1000))
    return g.model(y=g.MatMul(g.input("x", [4, 4096]), weights))


def test_weights_that_outgrow_the_cache_are_streamed():
    (kernel,) = isobit.build(large_layer(), target="sm_90", cache=False).describe()["kernels"]
    assert kernel["config"].startswith("streamed 8x64")


def test_weights_that_only_the_gpu_holds_are_saved(gpu):
    engine, inputs = isobit.build(large_layer(), target=gpu), {"x": seeded.normal("x", (4, 4096)).astype(np.float16)}
    loaded = isobit.load(engine.serialize(), target=gpu)
    assert loaded.fingerprint == engine.fingerprint
    assert_same_bits(loaded.run(inputs), engine.run(inputs))


def decoding_step(mask_heads):
    """Caches of [batch, shared heads, keys, size] for 6 heads, which get a token at `place`."""
    cache, token = "bfloat16[3, 2, 200, 64]", "bfloat16[3, 2, 1, 64]"
    return model_of(
        f"""(bfloat16[3, 6, 1, 64] q, {token} k, {token} v, int64[3, 2, 1, 3] place, bool[3, {mask_heads}, 1, 200] mask,
             {cache} keys, {cache} values) => (bfloat16[3, 6, 1, 64] y, {cache} new_keys, {cache} new_values)""",
        """turned = Neg(q)
           new_keys = ScatterND(keys, place, k)
           new_values = ScatterND(values, place, v)
           y = Attention(turned, new_keys, new_values, mask)""",
        opset=23,
    )


@pytest.mark.parametrize(("mask_heads", "shape"), [(1, "6x3x64"), (6, "18x1x64")])
def test_heads_that_share_their_keys_and_mask_are_one_tile(mask_heads, shape, target):
    model = decoding_step(mask_heads)
    sizes = {"q": (6, 1), "k": (2, 1), "v": (2, 1), "keys": (2, 200), "values": (2, 200)}
    inputs = {name: seeded.normal(name, (3, *size, 64)).astype(ml_dtypes.bfloat16) for name, size in sizes.items()}
    inputs["place"] = np.array([[[[sample, head, 199]] for head in range(2)] for sample in range(3)])
    inputs["mask"] = seeded.normal("mask", (3, mask_heads, 1, 200)) > -1
    inputs["mask"][0, :, :, :30] = False
    engine = isobit.build(model, target=target, state=STATE)
    (attention,) = (kernel for kernel in engine.describe()["kernels"] if kernel["kind"] == "attention")
    assert attention["shape"].startswith(shape)

    emulate = None if engine.arithmetic == "ieee" else engine.arithmetic
    apart = inputs | {"mask": np.broadcast_to(inputs["mask"], (3, 6, 1, 200)).copy()}
    expected = isobit.build(decoding_step(6), target="cpu", emulate=emulate).run(apart)
    engine.context.write_state({name: inputs.pop(name) for name in STATE})
    assert_same_bits(engine.run(inputs)["y"], expected["y"])
    assert_same_bits(engine.context.read_state(), {name: expected[new] for name, new in STATE.items()})


def test_keys_and_values_are_stored_by_one_kernel():
    kernels = isobit.build(decoding_step(1), target="sm_90", state=STATE).describe()["kernels"]
    assert max(sum(node["type"] == "ScatterND" for node in kernel["fused"]) for kernel in kernels) == 2
