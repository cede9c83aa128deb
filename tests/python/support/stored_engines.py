"""The models of the engine files in tests/data. Running this file writes those that are missing, and records them."""

import functools
import json
import struct

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import isobit
import paged_cases
from benchmarks import seeded
from custom_nodes import Graph, plugin
from paths import DATA

DIGESTS = DATA / "engine_digests.json"

SHIFT = plugin("test::Shift", lambda x, by, table, names, **_: [x * by + int(table[1]) + len(names)], version="first")
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
EDGES = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, 1e-6, 1e-40, 300, -7e4])
SAMPLE = {"x": seeded.normal("engine file", (2, 3, 9, 7)), "turns": np.array(2)}
INPUTS = SAMPLE | {
    "reals": np.concatenate([EDGES, seeded.normal("reals", (245,), 3)]),
    "whole": seeded.integers("whole", (64,), -300, 300),
    "rows": seeded.normal("rows", (5, 300)),
    "column": seeded.normal("column", (5, 1)),
    "image": seeded.normal("image", (2, 3, 12, 10)),
    "tokens": seeded.normal("tokens", (2, 70, 16)),
}


def subgraph(part, **outputs):
    return part.model(**outputs).graph


def fields():
    """Each setting of a build, control flow, a plugin with each kind of attribute, and a size from data."""
    g = Graph()
    x = g.input("x", ["batch", 3, 9, "width"])
    x = g.Relu(g.batch_norm(g.Conv(x, g.weights(16, 3, 3, 3, fan_in=27), strides=[2, 2], pads=[1] * 4), 16))
    x = g.Transpose(g.Reshape(g.MaxPool(x, kernel_shape=[2, 2], pads=[0, 0, 1, 1]), [0, 16, -1]), perm=[0, 2, 1])
    scores = g.MatMul(g.linear(x, 16, 16), g.Transpose(x, perm=[0, 2, 1]))
    x = g.MatMul(g.Softmax(g.Mul(scores, 0.25)), x)
    x = g.gelu(g.LayerNormalization(x, g.weights(16, mean=1), g.weights(16)))
    table = numpy_helper.from_array(np.int8([1, 2]))
    x = g.custom("test::Shift", x, by=0.5, table=table, names=["a", "b"], count=1, sizes=[2], reals=[3.0], text="t")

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


def build_fields():
    shapes = {"x": [(1, 3, 9, 4), (2, 3, 9, 7), (4, 3, 9, 16)]}
    settings = {"precision": "fp16", "keep_fp32": ["ReduceMean"], "calibrate": SAMPLE, "outputs": ["relu2_out"]}
    schedule = {"shapes": [shapes, {}], "schedule_seed": 5, "workspace": 1 << 20}
    return isobit.build(fields(), emulate="sm_90", plugins=SHIFT, **settings, **schedule)


def functions():
    """The scalar functions in each element type."""
    g = Graph(opset=26)
    reals, whole = g.input("reals", [256]), g.input("whole", [64], np.int64)
    outputs = {}
    for dtype in map(np.dtype, FLOATS + INTEGERS):
        element, is_integer = helper.np_dtype_to_tensor_dtype(dtype), dtype.kind in "iu"
        a = g.Cast(whole if is_integer else reals, to=element)
        b = g.Slice(a, [-1], [-1000], [0], [-1])
        results = [g.node(name, a, b) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")]
        results += [g.Neg(a), g.Abs(a), g.Mod(a, b, fmod=1), g.Where(g.Less(a, b), a, b)]
        if is_integer:
            results += [g.node(name, a, b) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")]
            results += [g.BitShift(a, g.BitwiseAnd(b, dtype.type(7)), direction=side) for side in ("LEFT", "RIGHT")]
            results += [g.Cast(reals, to=element)]
        else:
            names = "Exp Tanh Sigmoid Erf Gelu Swish Sqrt Floor Ceil Round Expm1 Log Log1p Sin Cos Atan"
            results += [*(g.node(name, a) for name in names.split()), g.Gelu(a, approximate="tanh")]
        outputs[dtype.name] = g.Concat(*results, axis=0)
    tests = g.IsNaN(reals), g.Equal(reals, 0.0), g.LessOrEqual(reals, 0.5), g.Cast(whole, to=TensorProto.BOOL)
    return g.model(**outputs, bool=g.Concat(*tests, axis=0), bits=g.BitCast(whole, to=TensorProto.UINT64))


def primitives():
    """Each way to reduce, scan, scatter and sort, and each kind of size."""
    g = Graph(opset=26)
    rows, column = g.input("rows", ["count", "width"]), g.input("column", ["some", 1])
    values, largest = g.custom("::TopK", rows, [3], results=2)
    _, least = g.custom("::TopK", g.Round(rows), [9], largest=0, results=2)
    outputs = {"sorted": g.Concat(largest, least, axis=1)}
    near_one = g.Add(g.Mul(rows, 0.125), 1.0)
    reduced = [g.node(f"Reduce{name}", near_one, [1]) for name in ("Sum", "Prod", "Min", "Max")]
    outputs["reduced"] = g.Concat(*reduced, axis=1)
    outputs["total"] = g.ReduceSum(rows)
    outputs["scanned"] = g.Concat(*(g.node(name, near_one, np.array(1)) for name in ("CumSum", "CumProd")), axis=1)
    places = g.Mod(largest, np.array(2))
    ways = ("none", "add", "mul", "min", "max")
    outputs["scattered"] = g.Concat(
        *(g.ScatterElements(rows, places, values, axis=1, reduction=x) for x in ways), axis=1
    )
    outputs["sizes"] = g.Cast(g.Shape(g.Slice(rows, [2], [200], [1], [3])), to=TensorProto.FLOAT)
    outputs["broadcast"] = g.Pad(g.Add(rows, column), [0, 2, 1, -1], 1.5)
    image = g.input("image", [2, 3, 12, 10])
    outputs["pooled"] = g.AveragePool(image, kernel_shape=[3, 2], strides=[2, 1], dilations=[1, 2])
    boxes = g.Mul(g.Abs(g.Slice(rows, [0, 0], [2, 5])), np.float32([0, 2, 2, 9, 9]))
    outputs["regions"] = g.MaxRoiPool(image, boxes, pooled_shape=[2, 2])
    return g.model(**outputs)


def algorithms():
    """Scans over several tiles, suppression, pooled regions, and both kinds of transform."""
    g = Graph()
    rows, image = g.input("rows", ["count", 300]), g.input("image", [2, 3, 12, 10])
    long = g.Reshape(g.Tile(rows, [1, 4]), [-1])
    outputs = {f"scanned{back}": g.CumSum(long, np.array(0), reverse=back) for back in (0, 1)}
    boxes, scores = g.Reshape(rows, [1, -1, 4]), g.Reshape(g.Slice(long, [0], [750]), [1, 2, -1])
    outputs["kept"] = g.NonMaxSuppression(boxes, scores, [40], np.float32([0.25]), np.float32([0.5]))
    regions = g.Mul(g.Abs(g.Slice(rows, [0, 0], [2, 4])), np.float32([2, 2, 9, 9]))
    for mode in ("avg", "max"):
        outputs[mode] = g.RoiAlign(image, regions, [1, 0], output_height=2, output_width=3, mode=mode)
    signal = g.Reshape(rows, [0, -1, 2])
    return g.model(**outputs, forward=g.DFT(signal, np.array(128)), inverse=g.DFT(signal, inverse=1))


def products():
    """Each order of sums in docs/numerics.md, with more terms than one block has."""
    g = Graph()
    image, tokens = g.input("image", ["batch", 3, 12, 10]), g.input("tokens", ["batch", "length", 16])

    def conv(x, inputs, outputs, size, group=1, **geometry):
        filters = g.weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size)
        return g.Conv(x, filters, g.weights(outputs), group=group, **geometry)

    stem = conv(image, 3, 20, 3, strides=[2, 2], pads=[1] * 4)
    outputs = {
        "stem": stem,
        "patches": conv(image, 3, 4, 2, strides=[2, 2]),
        "dilated": conv(stem, 20, 2, 4, dilations=[2, 1], pads=[2, 0, 1, 1]),
        "groups": conv(stem, 20, 2, 2, group=2),
        "depthwise": conv(stem, 20, 20, 2, group=20),
        "linear": g.linear(g.input("rows", ["count", 300]), 300, 2),
    }
    keys = g.Transpose(g.Sin(tokens), perm=[0, 2, 1])
    scores = g.Mul(g.MatMul(tokens, keys), 0.25)
    by_key = g.Slice(keys, [0], [1], [1])
    # The bias of a query is -inf where its first element is negative, so its row needs the guard.
    by_query = g.Log(g.Relu(g.Slice(tokens, [0], [1], [2])))
    weights = g.Softmax(g.Add(g.Add(scores, by_key), by_query))
    outputs["attention"] = g.MatMul(g.Softmax(scores), tokens)
    outputs["guarded"] = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), tokens)
    outputs["normalised"] = g.LayerNormalization(tokens, g.weights(16, mean=1), g.weights(16))
    return g.model(**outputs)


def loops():
    """Recurrent layers, and loops that collect with and without a condition. They meet their inputs out of order."""
    g = Graph()
    tokens = g.input("tokens", ["steps", 70, 16])
    outputs = {}
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        weights = g.weights(2, 2 * gates, 16, fan_in=16), g.weights(2, 2 * gates, 2, fan_in=2)
        outputs[name] = g.node(name, tokens, *weights, hidden_size=2, direction="bidirectional")
    body = Graph()
    body.input("turn", [], np.int64)
    going, state = body.input("going", [], bool), body.input("state", [5, 1])
    results = {"on": going, "next": body.Sin(state), "each": body.Mul(state, "column")}
    operands = g.input("turns", [], np.int64), np.array(True), g.input("column", [5, 1])
    outputs["last"], outputs["collected"] = g.custom("::Loop", *operands, body=subgraph(body, **results), results=2)
    results["on"] = body.Less("turn", np.int64(0))
    _, outputs["stopped"] = g.custom("::Loop", *operands, body=subgraph(body, **results), results=2)
    return g.model(**outputs)


def build_patches():
    """Only the profile shows that the first has no padding. The second has some."""
    g = Graph()
    image = g.input("image", [2, 3, "height", "width"])
    same = functools.partial(g.Conv, image, auto_pad="SAME_UPPER")
    model = g.model(
        even=same(g.weights(4, 3, 2, 2), strides=[2, 2]), padded=same(g.weights(4, 3, 4, 4), strides=[4, 4])
    )
    return on_cpu(model, shapes={"image": INPUTS["image"].shape})


def build_variants():
    """Its two variants share a weight, and it has seeds and an initializer as inputs."""
    g = Graph()
    rows = g.MatMul(g.input("rows", ["count", 300]), g.weights(300, 2, fan_in=300))
    g.constants.append(numpy_helper.from_array(np.float32([[0]] * 5), "column"))
    noise = g.Add(g.RandomNormalLike(rows), g.RandomUniformLike("column"))
    return on_cpu(g.model(y=g.Squeeze(rows), noise=noise), overridable=["column"])


def quantised():
    """A product of each kind that `quantize` makes, once the setting is given."""
    g = Graph()
    image = g.input("image", list(INPUTS["image"].shape))
    features = g.Relu(g.Conv(image, g.weights(16, 3, 3, 3, fan_in=27), g.weights(16), pads=[1] * 4))
    tokens = g.linear(g.input("tokens", list(INPUTS["tokens"].shape)), 16, 160)
    return g.model(pooled=g.GlobalAveragePool(features), y=g.linear(g.Relu(tokens), 160, 4))


def build_quantised(quantize, **options):
    calibrate = {name: INPUTS[name] for name in ("image", "tokens")}
    return on_cpu(quantised(), quantize=quantize, calibrate=calibrate, **options)


def build_paged():
    """Its caches are state."""
    case = paged_cases.PagedCase("bfloat16", 4, 2, 16, ((0, 70), (0, 3)), window=40)
    model, inputs = case.model(), case.inputs()
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in inputs.items() if name not in paged_cases.STATE
    )
    return on_cpu(
        model, emulate="sm_90", state=paged_cases.STATE, shapes={x: inputs[x].shape for x in paged_cases.STATE}
    )


def gpu_code():
    g = Graph()
    return g.model(y=g.Relu(g.input("reals", [256])))


on_cpu = functools.partial(isobit.build, target="cpu")
# By what follows the format's version in the file's name.
BUILDS = {
    "": build_fields,
    "_functions": lambda: on_cpu(functions()),
    "_primitives": lambda: on_cpu(primitives()),
    "_algorithms": lambda: on_cpu(algorithms()),
    "_float32": lambda: on_cpu(products()),
    "_fp16_ieee": lambda: on_cpu(products(), precision="fp16"),
    "_fp16_sm_90": lambda: on_cpu(products(), precision="fp16", emulate="sm_90"),
    "_bf16_sm_90": lambda: on_cpu(products(), precision="bf16", emulate="sm_90"),
    "_loops": lambda: on_cpu(loops(), precision="fp16", emulate="sm_90"),
    "_int8": lambda: build_quantised("int8"),
    "_fp8_tf32_sm_90": lambda: build_quantised("fp8", precision="tf32", emulate="sm_90"),
    "_int4_sm_80": lambda: build_quantised("int4", precision="fp16", emulate="sm_80"),
    "_patches": build_patches,
    "_variants": build_variants,
    "_paged": build_paged,
    "_gpu_code": lambda: isobit.build(gpu_code(), target="sm_90", tune="none"),
}


def facts_of(engine):
    outputs = engine.run({name: INPUTS[name] for name, *_ in engine.inputs})
    return {"fingerprint": engine.fingerprint} | {name: isobit.digest(y) for name, y in outputs.items()}


def format_of(file):
    return struct.unpack_from("<I", file, 8)[0]


if __name__ == "__main__":
    recorded = json.loads(DIGESTS.read_text())
    for suffix, build in BUILDS.items():
        engine = build()
        file = engine.serialize()
        path = DATA / f"engine_format_{format_of(file)}{suffix}.isobit"
        if not path.exists():
            path.write_bytes(file)
            recorded[path.name] = facts_of(engine if engine.target == "cpu" else isobit.load(file, target="cpu"))
    DIGESTS.write_text(json.dumps(recorded, indent=1) + "\n")
