"""Engine files of every format version keep their bits, and together they hold all that the format can."""

import io
import json
import re
import struct

import numpy as np
import pytest
from onnx import AttributeProto, ModelProto, TensorProto, helper

import isobit
import stored_engines
from benchmarks.limits import field
from graphs import Graph
from paths import DATA, ROOT
from stored_engines import SHIFT, facts_of, format_of

RECORDED = json.loads(stored_engines.DIGESTS.read_text())
PRESENT = DATA / "engine_format_2.isobit"
# Canonicalisation replaces the first three, and only scheduling makes a copy.
NEVER_STORED = {"softmax", "layer_norm", "batch_norm", "copy", "update"}

pytestmark = pytest.mark.filterwarnings("ignore:.*by emulating")


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_engine_keeps_its_bits(name, target):
    if target == "cuda" and isobit.gpu_architecture() != "sm_90":
        pytest.skip("some of the engines have the arithmetic of sm_90")
    if target == "cuda" and "sm_80" in name:
        with pytest.raises(isobit.Error, match='arithmetic "sm_80", which the target sm_90 cannot'):
            isobit.load(DATA / name, target=target)
    else:
        assert facts_of(isobit.load(DATA / name, target=target, plugins=SHIFT)) == RECORDED[name]


@pytest.mark.parametrize("name", RECORDED)
def test_saving_a_stored_engine_again_keeps_its_bits(name):
    again = isobit.load(DATA / name, target="cpu", plugins=SHIFT).serialize()
    assert facts_of(isobit.load(again, target="cpu", plugins=SHIFT)) == RECORDED[name]


@pytest.mark.parametrize("name", ["engine_format_1.isobit", PRESENT.name])
def test_a_stored_engine_keeps_its_settings_for_a_refit(name):
    stored = isobit.load(DATA / name, target="cpu", plugins=SHIFT)
    refitted = isobit.refit(stored, stored_engines.fields(), calibrate=stored_engines.SAMPLE)
    assert refitted.serialize() == stored_engines.build_fields().serialize()


def test_a_stored_engine_keeps_its_fingerprint_whatever_its_names():
    stored = isobit.load(DATA / "odd_names_format_1.isobit", target="cpu")
    assert stored.fingerprint == "2a24e88632122fe014906f0b18a7bd2e"
    # The model that it was built from still gives the same names.
    name, g = b'x"\\\n\t\x01\x7f/\xc3\xa9\xe2\x82z\xff\xc0\x80\xed\xa0\x80\xf0\x9f', Graph()
    model = g.model(y=g.Neg(g.input("#" * len(name), ["n"]))).SerializeToString().replace(b"#" * len(name), name)
    assert isobit.build(model, target="cpu").inputs == stored.inputs


@pytest.mark.filterwarnings("ignore:The engine file.s tuning")
def test_stored_gpu_code_does_not_keep_an_engine_from_a_gpu():
    name = "engine_format_1_gpu_code.isobit"
    assert isobit.load(DATA / name, target="sm_90").fingerprint == RECORDED[name]["fingerprint"]


def test_the_present_format_is_the_last_recorded():
    """A change to what is written needs a new version, and new files."""
    assert format_of(PRESENT.read_bytes()) == max(format_of((DATA / name).read_bytes()) for name in RECORDED)
    assert isobit.load(PRESENT, target="cpu", plugins=SHIFT).serialize() == PRESENT.read_bytes()


def varint(stream):
    value = shift = 0
    while (byte := stream.read(1)[0]) & 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift


def kinds_of_factors(size):
    """The numbers are zigzag-coded, which doubles those that are not negative."""
    for _ in range(varint(size) // 2):
        _coefficient = varint(size)
        for _ in range(varint(size) // 2):
            yield (kind := varint(size) // 2)
            if kind == 0:
                _position, _least, _greatest = (varint(size) for _ in range(3))
            else:
                yield from (*kinds_of_factors(size), *kinds_of_factors(size))


def contents(message, kind, schema):
    """The fields of a message and of those within it, and the values of those that choose among alternatives."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(varint(stream), 8)
        value = varint(stream) if wire_type == 0 else stream.read(8 if wire_type == 1 else varint(stream))
        inner, name = schema[kind][number]
        yield (path := f"{kind}.{name}")
        if inner in schema:
            yield from contents(value, inner, schema)
        elif path in ("Node.shape", "Node.exprs"):
            yield from (f"factor {factor}" for factor in kinds_of_factors(io.BytesIO(value)))
        elif path in ("Node.op", "Node.function"):
            yield f"{path} {value.decode()}"
        elif path in ("Node.type", "Attribute.kind", "Engine.precision"):
            yield f"{path} {value // 2 if inner == 'sint64' else value}"


def enumerators(header, name):
    text = re.sub(r"//.*", "", (ROOT / header).read_text())
    return re.findall(r"\w+", re.search(rf"enum class {name} .*?\{{(.*?)\}}", text, re.DOTALL)[1])


def test_the_stored_engines_hold_all_that_the_format_can():
    page = (ROOT / "docs/engine-file.md").read_text()
    schema = {
        kind: {int(number): (inner, name) for inner, name, number in re.findall(r"(\w+) (\w+) = (\d+);", body)}
        for kind, body in re.findall(r"^message (\w+) \{(.*?)^\}", page, re.MULTILINE | re.DOTALL)
    }
    factors = enumerators("src/base/expr.hpp", "Kind")
    quantised_types = re.findall(r"\w+\{kDTypeCount", (ROOT / "src/base/tensor.hpp").read_text())
    alternatives = {
        "Node.op": set(enumerators("src/ir/op.hpp", "Op")) - NEVER_STORED,
        "Node.function": re.findall(r"\bX\((\w+)\)", (ROOT / "src/ir/function.hpp").read_text()),
        "Node.type": range(len(enumerators("include/isobit/tensor.hpp", "DType")) + len(quantised_types)),
        "Engine.precision": range(len(enumerators("include/isobit/isobit.hpp", "Precision"))),
        "Attribute.kind": range(7),
        "factor": [number for number, name in enumerate(factors) if name != "index"],
    }
    possible = {f"{kind}.{name}" for kind, fields in schema.items() for _, name in fields.values()}
    possible |= {f"{path} {value}" for path, values in alternatives.items() for value in values}
    stored = set()
    for file in ((DATA / name).read_bytes() for name in RECORDED):
        stored.update(contents(file[40 : 40 + struct.unpack_from("<Q", file, 16)[0]], "Engine", schema))
    assert stored == possible, "add an engine with what is new to stored_engines.py, and run that file"


def test_every_byte_is_checked():
    file = PRESENT.read_bytes()
    end_of_message = 40 + struct.unpack_from("<Q", file, 16)[0]
    for position in [*range(40), *range(40, end_of_message, 7), *range(end_of_message, len(file), 29)]:
        damaged = bytearray(file)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(isobit.Error, match=r"damaged|not an isobit engine"):
            isobit.load(damaged, target="cpu", threads=1)


@pytest.mark.parametrize("offset", [8, 12])
@pytest.mark.parametrize(("name", "other"), [("engine_format_1.isobit", 2), (PRESENT.name, 1)])
def test_a_version_that_is_damaged_into_another_is_noticed(offset, name, other):
    file = bytearray((DATA / name).read_bytes())
    struct.pack_into("<I", file, offset, other)
    with pytest.raises(isobit.Error, match="damaged"):
        isobit.load(file, target="cpu", plugins=SHIFT)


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
