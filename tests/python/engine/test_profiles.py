"""Each profile has a plan of its own, with memory for all its shapes and the weights in common."""

import numpy as np
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits


def layers():
    g = graphs.Graph()
    return g.model(y=g.Softmax(g.linear(g.Relu(g.linear(g.input("x", ["n", 256]), 256, 512)), 512, 256)))


def rows(*counts):
    return {"x": [(count, 256) for count in counts]}


def kernels_of(engine, profile):
    return [(k["kind"], k["shape"], k["config"]) for k in engine.describe()["kernels"] if k["profile"] == profile]


@pytest.mark.parametrize("processor", ["cpu", "sm_90"])
def test_each_profile_gets_the_kernels_of_an_engine_for_it_alone_and_no_more_weights(processor):
    profiles = [rows(1, 1, 1), rows(2, 4096, 8192)]
    first, second, both = (
        isobit.build(layers(), target=processor, precision="fp16", shapes=shapes, tune="none")
        for shapes in (*profiles, profiles)
    )
    for engine in (both, isobit.load(both.serialize(), target=processor, strict=True)):
        assert kernels_of(engine, 0) == kernels_of(first, 0) != kernels_of(engine, 1) == kernels_of(second, 0)
        assert engine.inputs[0].shape == engine.outputs[0].shape == (-1, 256)
        assert engine.describe()["memory"]["weights"] == first.describe()["memory"]["weights"]
        assert engine.describe()["memory"]["reserved"] == second.describe()["memory"]["reserved"] > 8192 * 512 * 2


def test_a_run_takes_the_profile_with_the_nearest_opt(target):
    profiles = [rows(1, 1, 64), rows(1, 32, 64), rows(100, 100, 100), {}]
    engine = isobit.build(layers(), target=target, shapes=profiles, tune="none")
    plain = isobit.build(layers(), target=target, tune="none")
    for count, profile in [(1, 0), (64, 1), (4, 0), (100, 2), (8, 1), (101, 3), (0, 3), (1, 0)]:
        inputs = {"x": seeded.normal("x", (count, 256))}
        assert_same_bits(engine.run(inputs), plain.run(inputs))
        timed = zip(engine.describe()["kernels"], engine.time_kernels(inputs), strict=True)
        assert count == 0 or {kernel["profile"] for kernel, time in timed if time > 0} == {profile}


def test_a_profile_that_the_model_refuses_spoils_no_other(target):
    g = graphs.Graph()
    model = g.model(y=g.Reshape(g.input("x", ["n"]), [-1, 2]))
    engine = isobit.build(model, target=target, shapes=[{"x": (3,)}, {"x": (4,)}], tune="none")
    assert engine.run({"x": np.ones(4, np.float32)})["y"].shape == (2, 2)
    with pytest.raises(isobit.Error, match="n = 3"):
        engine.run({"x": np.ones(3, np.float32)})


@pytest.mark.parametrize("workspace", [None, 24 << 10])
@pytest.mark.parametrize("shapes", [None, {"x": [(0, 8), (1, 8), (64, 8)]}, {"x": [(0, 8), (1, 8), (1 << 39, 8)]}])
def test_tensors_that_shrink_as_the_input_grows(target, shapes, workspace):
    """The table's rest is largest at the least size, and the scores midway. Empty kernels come and go, too."""
    g, table = graphs.Graph(), seeded.normal("table", (64, 8))
    x = g.input("x", ["n", 8])
    rest = g.MatMul(g.Slice(table, g.Shape(x, end=1), [64], [0]), g.weights(8, 8))
    model = g.model(y=g.MatMul(g.Relu(g.MatMul(x, g.Transpose(rest))), rest), rest=g.ReduceSum(rest, [0]))
    if workspace and shapes and shapes["x"][2][0] > 64:
        shapes = [{"x": (64, 8)}, {}]  # a limit refuses vast bounds, so these stay open
    engine = isobit.build(model, target=target, shapes=shapes, workspace=workspace, tune="none")
    for n in (64, 64, 60, 32, 1, 0, 0, 0, 33, 64, 2, 40, 40, 0, 64, 7):
        inputs = {"x": seeded.normal("x", (n, 8))}
        fresh = isobit.build(model, target="cpu", shapes={"x": (n, 8)})
        assert_same_bits(engine.run(inputs), fresh.run(inputs), f"at {n}")
