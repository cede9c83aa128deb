"""With check_indices, an index that is out of range is an error, and no bit changes."""

import numpy as np
import pytest
import torch

import isobit
import isobit.torch
from benchmarks import seeded
from bits import assert_same_bits
from dumps import parse

# Each takes the indices i[n] into an axis of 10.
BODIES = {
    "Gather": "y = Gather(table, i)",
    "GatherElements": "c = Unsqueeze(i, one) y = GatherElements(table, c)",
    "GatherND": "c = Unsqueeze(i, one) y = GatherND(table, c)",
    "ScatterElements": "c = Unsqueeze(i, one) u = Cast<to=1>(c) y = ScatterElements(table, c, u)",
    "ScatterND": "c = Unsqueeze(i, one) u = Cast<to=1>(c) y = ScatterND(table, c, u)",
    "in a branch": """y = If(yes) <then_branch = a() => (float[n,1] t) { t = Gather(table, i) },
                                   else_branch = b() => (float[n,1] e) { c = Unsqueeze(i, one) e = Cast<to=1>(c) }>""",
}


def model_of(body):
    constants = {"table": seeded.normal("table", (10, 1)), "one": [1]}
    return parse("(int64[n] i, bool yes) => (y)", body, **constants)


def inputs(*indices):
    return {"i": np.int64(indices), "yes": np.array(True)}


@pytest.mark.parametrize("name", BODIES)
def test_an_index_out_of_range_fails_the_run_and_not_the_engine(name, target):
    model = model_of(BODIES[name])
    plain = isobit.build(model, target=target, tune="none")
    built = isobit.build(model, target=target, tune="none", check_indices=True)
    for engine in (built, isobit.load(built.serialize(), target=target), isobit.refit(built, model)):
        for wrong in (10, -11, 1_000_000, 2**50, 2**63 - 1, -(2**63)):
            with pytest.raises(isobit.Error, match=rf"index = {wrong}:.*out of range for an axis of size 10"):
                engine.run(inputs(3, wrong))
        for right in (inputs(9, -10, 0), inputs()):
            assert_same_bits(engine.run(right)["y"], plain.run(right)["y"])


def test_a_cached_engine_without_the_check_is_not_reused(tmp_path):
    options = {"target": "cpu", "cache": tmp_path, "engine_cache_size": 1 << 20}
    isobit.build(model_of(BODIES["Gather"]), **options).run(inputs(10))
    with pytest.raises(isobit.Error, match="out of range"):
        isobit.build(model_of(BODIES["Gather"]), check_indices=True, **options).run(inputs(10))


def test_a_constant_index_is_checked_against_an_open_size():
    engine = isobit.build(parse("(float[n] x) => (y)", "y = Gather(x, i)", i=4), target="cpu", check_indices=True)
    assert engine.run({"x": np.arange(5, dtype=np.float32)})["y"] == 4
    with pytest.raises(isobit.Error, match=r"n = 4: node .*Gather.*the index 4 is out of range"):
        engine.run({"x": np.arange(4, dtype=np.float32)})


@pytest.mark.parametrize("index", [3, -4, 2**50, 2**63 - 1, -(2**63)])
def test_a_constant_index_outside_a_fixed_size_fails_the_build(index):
    model = parse("(float[3] x) => (y)", "y = Gather(x, i)", i=index)
    with pytest.raises(isobit.Error, match=rf"Gather.*the index {index} is out of range .* size 3\. Correct the index"):
        isobit.build(model, target="cpu", check_indices=True)


def test_a_run_names_the_index_and_the_open_size():
    model = parse("(float[n] x, int64[k] i) => (y)", "y = Gather(x, i)")
    engine = isobit.build(model, target="cpu", check_indices=True)
    with pytest.raises(isobit.Error, match=r"n = 4, index = -5: node .*Gather.*axis of size n"):
        engine.run({"x": np.zeros(4, np.float32), "i": np.int64([3, -5])})
    with pytest.raises(isobit.Error, match=r"n = 0.*out of range"):
        engine.run({"x": np.zeros(0, np.float32), "i": np.int64([0])})
    assert engine.run({"x": np.zeros(0, np.float32), "i": np.int64([])})["y"].size == 0


def test_pytorch_s_embedding_takes_no_negative_index():
    module, tokens = torch.nn.Embedding(10, 4).eval(), torch.tensor([0, 9])
    compiled = isobit.torch.compile(module, inputs=[tokens], min_block_size=1, check_indices=True)
    assert torch.equal(compiled(tokens), module(tokens))
    for wrong in (10, -1):
        with pytest.raises(isobit.Error, match=f"index = {wrong}:"):
            compiled(torch.tensor([0, wrong]))
