"""Engine files of every format version keep their bits. Running this file writes the one of the present version."""

import struct
from pathlib import Path

import numpy as np
import pytest
from onnx import AttributeProto, ModelProto, TensorProto, helper, numpy_helper

import isobit
from benchmarks import seeded
from benchmarks.limits import field
from custom_nodes import Graph, plugin

DATA = Path(__file__).parents[1] / "data"
# By format version: the fingerprint, and the digests of the outputs.
RECORDED = {
    1: (
        "6a6e4783a584d033587380439e38ec2d",
        {
            "y": "07fabd3bf93c1d7196a121bc53b488a2",
            "found": "6b86bd66d4b27b16e3f0782dcacf8a3c",
            "relu2_out": "219379dff86a9e7e12ccf7217c52b8a5",
        },
    ),
}

SHIFT = plugin("test::Shift", lambda x, by, table, names, **_: [x * by + int(table[1]) + len(names)], version="first")
INPUTS = {"x": seeded.normal("engine file", (2, 3, 9, 7)), "turns": np.array(2)}


def model():
    """It has each field of the format, and most primitives."""
    g = Graph()
    x = g.input("x", ["batch", 3, 9, "width"])
    x = g.Relu(g.batch_norm(g.Conv(x, g.weights(16, 3, 3, 3, fan_in=27), strides=[2, 2], pads=[1] * 4), 16))
    x = g.Transpose(g.Reshape(g.MaxPool(x, kernel_shape=[2, 2], pads=[0, 0, 1, 1]), [0, 16, -1]), perm=[0, 2, 1])
    scores = g.MatMul(g.linear(x, 16, 16), g.Transpose(x, perm=[0, 2, 1]))
    x = g.MatMul(g.Softmax(g.Mul(scores, 0.25)), x)
    x = g.gelu(g.LayerNormalization(x, g.weights(16, mean=1), g.weights(16)))
    table = numpy_helper.from_array(np.int8([1, 2]))
    x = g.custom("test::Shift", x, by=0.5, table=table, names=["a", "b"], count=1, sizes=[2], reals=[3.0], text="t")

    def subgraph(part, **outputs):
        return part.model(**outputs).graph

    body, then, otherwise = Graph(), Graph(), Graph()
    body.input("turn", [], np.int64)
    going, state = body.input("going", [], bool), body.input("state", ["a", "b", 16])
    x = g.Loop(g.input("turns", [], np.int64), np.array(True), x, body=subgraph(body, on=going, out=body.Sin(state)))
    branches = {"then_branch": subgraph(then, t=then.Neg(x)), "else_branch": subgraph(otherwise, e=otherwise.Abs(x))}
    x = g.If(g.Less("turns", np.array(3)), **branches)
    sums = g.CumSum(g.ReduceMean(x, axes=[1], keepdims=0), np.array(1))
    order = g.ArgMax(sums, axis=1)
    scattered = g.ScatterElements(sums, order, g.Cast(order, to=TensorProto.FLOAT), axis=1)
    found = g.NonZero(g.Greater(g.Concat(scattered, g.Gather(sums, [3, 1], axis=1), axis=1), 5.0))
    return g.model(y=scattered, found=found)


def build():
    shapes = {"x": [(1, 3, 9, 4), (2, 3, 9, 7), (4, 3, 9, 16)]}
    settings = {"precision": "fp16", "keep_fp32": ["ReduceMean"], "calibrate": INPUTS, "outputs": ["relu2_out"]}
    schedule = {"shapes": [shapes, {}], "schedule_seed": 5, "workspace": 1 << 20}
    return isobit.build(model(), emulate="sm_90", plugins=SHIFT, **settings, **schedule)


def facts_of(engine):
    return engine.fingerprint, {name: isobit.digest(y) for name, y in engine.run(INPUTS).items()}


def format_of(file):
    return struct.unpack_from("<I", file, 8)[0]


@pytest.mark.parametrize("version", RECORDED)
def test_a_stored_engine_keeps_its_bits(version, target):
    if target == "cuda" and isobit.gpu_architecture() != "sm_90":
        pytest.skip("the engine has the arithmetic of sm_90")
    file = (DATA / f"engine_format_{version}.isobit").read_bytes()
    assert format_of(file) == version
    assert facts_of(isobit.load(file, target=target, arithmetic="sm_90", plugins=SHIFT)) == RECORDED[version]


def test_the_present_format_is_the_last_recorded():
    """A change to what is written needs a new version, and a new file."""
    file = (DATA / f"engine_format_{max(RECORDED)}.isobit").read_bytes()
    assert isobit.load(file, target="cpu", arithmetic="sm_90", plugins=SHIFT).serialize() == file


def test_every_byte_is_checked():
    file = (DATA / f"engine_format_{max(RECORDED)}.isobit").read_bytes()
    end_of_message = 40 + struct.unpack_from("<Q", file, 16)[0]
    for position in [*range(40), *range(40, end_of_message, 7), *range(end_of_message, len(file), 29)]:
        damaged = bytearray(file)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(isobit.Error, match=r"damaged|not an isobit engine"):
            isobit.load(damaged, target="cpu", threads=1)


@pytest.mark.parametrize("offset", [8, 12])
def test_a_later_version_is_refused(offset):
    file = bytearray((DATA / "engine_format_1.isobit").read_bytes())
    struct.pack_into("<I", file, offset, 99)
    with pytest.raises(isobit.Error, match=r"version 99.*upgrade isobit"):
        isobit.load(file, target="cpu")


def nested_branches(levels):
    """As bytes, since protobuf does not nest so deeply."""
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [2]),
        helper.make_tensor_value_info("c", TensorProto.BOOL, []),
    ]

    def graph(nodes, output, inputs=()):
        return helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info(output, TensorProto.FLOAT, [2])])

    then = AttributeProto(name="then_branch", type=AttributeProto.GRAPH).SerializeToString()
    inner = graph([helper.make_node("Neg", ["x"], ["y0"])], "y0").SerializeToString()
    for level in range(1, levels + 1):
        otherwise = graph([helper.make_node("Abs", ["x"], [f"z{level}"])], f"z{level}")
        node = helper.make_node("If", ["c"], [f"y{level}"], else_branch=otherwise).SerializeToString()
        rest = graph([], f"y{level}", inputs if level == levels else ()).SerializeToString()
        inner = field(1, node + field(5, then + field(6, inner))) + rest
    return ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 17)]).SerializeToString() + field(7, inner)


def test_the_deepest_model_that_builds_also_loads():
    with pytest.raises(isobit.Error, match="64 levels"):
        isobit.build(nested_branches(65), target="cpu")
    engine = isobit.load(isobit.build(nested_branches(64), target="cpu").serialize())
    assert engine.run({"x": np.float32([1, 2]), "c": np.array(True)})["y64"].tolist() == [-1, -2]


if __name__ == "__main__":
    built = build()
    built.save(DATA / f"engine_format_{format_of(built.serialize())}.isobit")
    print(facts_of(built))
