"""Bad input gives an isobit.Error that names the cause and the remedy: never a crash, never a number."""

import contextlib
import os
import random
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphs
import isobit

X = np.ones((2, 8), np.float32)
REMEDY = re.compile(r"[;.]\s+\w+ \S")  # a message states its cause, then its remedy in a clause or sentence of its own


@contextlib.contextmanager
def refused(*causes):
    with pytest.raises(isobit.Error) as caught:
        yield
    for cause in causes:
        assert cause in str(caught.value)
    assert REMEDY.search(str(caught.value)), f"no remedy in: {caught.value}"


def test_every_unknown_operator_is_listed_at_once():
    g = graphs.Graph()
    y = g.Quux(g.Relu(g.Frobnicate(g.input("x", [2]))))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(g.nodes, "unknown", g.inputs, [onnx.helper.make_empty_tensor_value_info(y)]),
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    with refused("Frobnicate", "Quux"):
        isobit.build(model, target="cpu")


def test_a_node_with_operands_that_do_not_fit_is_named():
    g = graphs.Graph()
    with pytest.raises(isobit.Error, match="matmul0"):
        isobit.build(g.model(y=g.MatMul(g.input("x", [2, 3]), g.weights(4, 5))), target="cpu")


@pytest.mark.parametrize("open_file", [isobit.build, isobit.load])
@pytest.mark.parametrize("content", [None, b"", b"neither a model nor an engine"], ids=["missing", "empty", "text"])
def test_a_file_that_is_something_else(open_file, content, tmp_path):
    path = tmp_path / "suspect.bin"
    if content is not None:
        path.write_bytes(content)
    with refused("suspect.bin"):
        open_file(path, target="cpu")


def test_a_model_and_an_engine_are_not_taken_for_each_other():
    with refused("engine"):
        isobit.load(graphs.dense().SerializeToString(), target="cpu")
    with refused("ONNX"):
        isobit.build(isobit.build(graphs.dense(), target="cpu").serialize(), target="cpu")


def test_a_truncated_model():
    whole = graphs.dense().SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(isobit.Error):
            isobit.build(whole[:length], target="cpu")


def test_a_model_with_damaged_bytes_is_refused_or_runs():
    """ONNX has no checksum, so some damage leaves a valid model."""
    whole = graphs.dense().SerializeToString()
    generator, refusals = random.Random(0), 0
    for position in [*range(len(whole))] * 3:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << generator.randrange(8)
        try:
            isobit.build(damaged, target="cpu", tune="none").run({"x": X})
        except isobit.Error:
            refusals += 1
    assert refusals > len(whole) / 2


def test_missing_external_data(tmp_path):
    onnx.save(graphs.dense(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "weights.bin").unlink()
    with refused("weights.bin"):
        isobit.build(tmp_path / "m.onnx", target="cpu")


def test_any_damage_to_an_engine_is_refused(target):
    whole = isobit.build(graphs.dense(), target=target).serialize()
    for position in [*range(64), *range(64, len(whole), 1 + len(whole) // 300), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[position] ^= 0x10
        for damaged in (flipped, whole[:position]):
            with refused("engine"):
                isobit.load(damaged, target=target)


@pytest.fixture
def engine(target):
    return isobit.build(graphs.dense(), target=target, shapes={"x": [(2, 8), (3, 8), (4, 8)]})


@pytest.mark.parametrize(
    ("inputs", "causes"),
    [
        ({}, ["'x'"]),
        ({"x": X.astype(np.float64)}, ["'x'", "float64", "float32"]),
        ({"x": X.astype(np.complex64)}, ["'x'", "complex64"]),
        ({"x": X.tolist()}, ["'x'", "list"]),
        ({"x": np.ones((5, 8), np.float32)}, ["'x'", "[5, 8]", "[4, 8]"]),
        ({"x": np.ones((1, 8), np.float32)}, ["'x'", "[1, 8]", "[2, 8]"]),
        ({"x": np.ones((2, 9), np.float32)}, ["'x'", "[2, 9]"]),
        ({"x": np.ones(8, np.float32)}, ["'x'", "[8]"]),
        (X, ["dict", "'x'"]),
    ],
    ids=["missing", "type", "odd type", "list", "above", "below", "fixed size", "rank", "no dict"],
)
def test_bad_inputs(engine, inputs, causes):
    expected = engine.run({"x": X})["y"]
    with refused(*causes):
        engine.run(inputs)
    np.testing.assert_array_equal(engine.run({"x": X})["y"], expected)


def test_unknown_names_are_answered_with_the_known_ones(engine):
    with pytest.raises(isobit.Error, match=r"no input 'y'.*'x'"):
        engine.run({"x": X, "y": np.empty((2, 5), np.float32)})
    with pytest.raises(isobit.Error, match=r"no output 'z'.*'y'"):
        engine.run({"x": X}, out={"z": np.empty((2, 5), np.float32)})


@pytest.mark.parametrize(
    "y",
    [
        np.zeros((1, 5), np.float32),
        np.zeros((2, 5), np.float16),
        np.zeros((2, 10), np.float32)[:, ::2],
        np.zeros((2, 5), ">f4"),
        np.frombuffer(bytes(40), np.float32).reshape(2, 5),
    ],
    ids=["shape", "type", "strided", "byte-swapped", "read-only"],
)
def test_bad_outputs(engine, y):
    with refused("'y'"):
        engine.run({"x": X}, out={"y": y})
    assert not y.any()


def test_an_output_that_overlaps_an_input(engine):
    x = X.copy()
    with refused("'y'", "overlap"):
        engine.run({"x": x}, out={"y": x.reshape(-1)[4:14].reshape(2, 5)})


def test_inputs_that_disagree_on_a_shared_size(target):
    inputs = graphs.encoder_inputs([5, 3])
    with refused("mask", "length"):
        isobit.build(graphs.encoder(), target=target, tune="none").run(inputs | {"mask": inputs["mask"][:, :4]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "tpu"}, "tpu"),
        ({"target": "sm_12"}, "sm_12"),
        ({"target": None}, "target"),
        ({"precision": "fp8"}, "fp8"),
        ({"tune": "hard"}, "hard"),
        ({"emulate": "sm_70"}, "sm_70"),
        ({"arithmetic": "exact"}, "exact"),
        ({"outputs": ["nowhere"]}, "nowhere"),
        ({"precision": "fp16", "keep_fp32": ["nothing"]}, "nothing"),
        ({"shapes": {"z": (1, 8)}}, "'z'"),
        ({"shapes": {"x": (1, 9)}}, "'x'"),
        ({"shapes": {"x": (1, 8, 1)}}, "'x'"),
        ({"shapes": {"x": (-1, 8)}}, "'x'"),
        ({"shapes": {"x": [(4, 8), (2, 8), (3, 8)]}}, "'x'"),
        ({"shapes": {"x": [(1, 8), (2, 8)]}}, "'x'"),
        ({"shapes": (1, 8)}, "shapes"),
        ({"threads": 0}, "threads"),
        ({"schedule_seed": -1}, "schedule_seed"),
        ({"cache": 3}, "cache"),
    ],
    ids=str,
)
def test_bad_options(options, cause):
    with refused(cause):
        isobit.build(graphs.dense(), **({"target": "cpu"} | options))


def doubling_loop(g, turns, state):
    b = graphs.Graph()
    b.input("turn", [], np.int64)
    going, half = b.input("going", [], bool), b.input("half", ["n"])
    return g.Loop(turns, np.array(True), state, body=b.model(on=going, whole=b.Concat(half, half, axis=0)).graph)


def test_loops_share_the_workspace_whatever_ran_before(target):
    g = graphs.Graph()
    x = g.input("x", ["m"])
    sums = {name: g.ReduceSum(doubling_loop(g, g.input(f"{name}_turns", [], np.int64), x)) for name in "ab"}
    engine = isobit.build(g.model(**sums), target=target, tune="none", workspace=1 << 20)

    def run(a, b):
        outputs = engine.run({"x": np.ones(1, np.float32), "a_turns": np.array(a), "b_turns": np.array(b)})
        return outputs["a"].item(), outputs["b"].item()

    # 17 turns hold three quarters of the limit.
    assert run(17, 1) == (2**17, 2)
    assert run(1, 17) == (2, 2**17)
    for turns in [(17, 17), (25, 0)]:
        with refused("workspace is 1048576"):
            run(*turns)
    assert run(17, 1) == (2**17, 2)


def test_a_workspace_that_is_too_small(target):
    with refused("workspace"):
        isobit.build(graphs.convnet(), target=target, shapes={"x": (4, 3, 33, 31)}, workspace=100)


def test_an_engine_cannot_be_saved_in_a_missing_folder(tmp_path):
    with refused("absent"):
        isobit.build(graphs.dense(), target="cpu").save(tmp_path / "absent" / "engine.isobit")


@pytest.mark.parametrize(
    "call",
    ["isobit.build(model, target='cuda')", "isobit.build(model, target='sm_90').run({'x': numpy.ones((1, 8), 'f')})"],
    ids=["build", "run"],
)
def test_without_a_driver_or_a_gpu(call):
    """In a process of its own, from which a machine that has a GPU hides it."""
    script = f"""
import graphs, isobit, numpy
model = graphs.dense()
assert isobit.build(model).target == "cpu"
try:
    {call}
except isobit.Error as error:
    print(error)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    message = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert re.search("driver|GPU", message)
    assert "cpu" in message
