"""Small models for what ONNX's node tests leave out: dynamic sizes, other opsets, and combinations of attributes.

A case takes a `Case`, declares inputs whose sizes are numbers or the names in `SIZES`, and returns its outputs.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, parser

import isobit
from bits import reference, relative_error
from graphs import Graph
from matrix import Sample, Subject, padded, padded_sample

SIZES = [{"n": 2, "h": 7, "w": 10}, {"n": 1, "h": 4, "w": 5}]
END = 2**63 - 1
CASES = {}
HALF_ERRORS = {"fp16": 2**-8, "bf16": 2**-5}


class Entry(NamedTuple):
    function: Callable
    opset: int
    discrete: bool
    paddable: str


class Case(Graph):
    def __init__(self, opset, sizes, dynamic):
        super().__init__(opset)
        self.sizes, self.dynamic, self.values = sizes, dynamic, {}

    def x(self, *shape, low=-2, high=2, dtype=np.float32):
        """A new input with uniform values."""
        name, sizes = f"x{len(self.values)}", [self.sizes.get(size, size) for size in shape]
        random = np.random.default_rng(len(self.values))
        values = random.uniform(low, high, sizes) if np.dtype(dtype).kind == "f" else random.integers(low, high, sizes)
        self.values[name] = np.asarray(values).astype(dtype)
        return self.input(name, shape if self.dynamic else sizes, dtype)

    def image(self, channels=4, **options):
        return self.x("n", channels, "h", "w", **options)

    def size(self, x, axis):
        return self.Gather(self.Shape(x), [axis])

    def several(self, count, operator, *operands, **attributes):
        """A node with `count` outputs."""
        first = self.node(operator, *operands, **attributes)
        self.nodes[-1].output.extend(f"{first}{i}" for i in range(1, count))
        return list(self.nodes[-1].output)

    def fused(self, count, operator, *operands, **attributes):
        return self.several(count, operator, *operands, domain="com.microsoft", **attributes)


def make(name, sizes, dynamic):
    """The model and its inputs."""
    opset = CASES[name].opset
    g = Case(opset, sizes, dynamic)
    outputs = CASES[name].function(g)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    nodes = g.nodes + [helper.make_node("Identity", [x], [f"y{i}"]) for i, x in enumerate(outputs)]
    results = [helper.make_empty_tensor_value_info(f"y{i}") for i in range(len(outputs))]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, name, g.inputs, results, g.constants), opset_imports=opsets, ir_version=10
    ), g.values


def assert_close(actual, expected):
    """At the model's own precision."""
    for name, y in expected.items():
        assert actual[name].shape == y.shape, name
        if y.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], y, rtol=1e-4, atol=2e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], y, err_msg=name)


def _judge(exact, discrete, precision, tensors, _first):
    if precision == "model":
        assert_close(tensors, exact)
    elif not discrete:
        for name, y in exact.items():
            assert not y.any() or relative_error(tensors[name], y) < HALF_ERRORS[precision], name


def subject(name):
    model, entry, samples = make(name, SIZES[0], dynamic=True)[0], CASES[name], []
    for sizes in SIZES:
        inputs = make(name, sizes, dynamic=True)[1]
        samples.append(Sample(str(sizes), inputs, functools.partial(_judge, reference(model, inputs), entry.discrete)))
    if entry.paddable:
        _, longer = make(name, SIZES[0] | {axis: SIZES[0][axis] + 9 for axis in entry.paddable}, dynamic=True)
        inputs = padded(samples[0].inputs, {key: x.shape for key, x in longer.items()}, lambda *_: 0)
        samples.append(padded_sample(inputs, [port.name for port in model.graph.output]))
    tensors = isobit.build(model, target="cpu", outputs="all", threads=1).outputs
    return Subject(name, model, samples, [tensor.name for tensor in tensors[len(model.graph.output) :]])


def case(opset=19, *, discrete=False, paddable=""):
    """In a `discrete` case, rounding the inputs to 16 bits may change the outputs by any amount.

    Zeros at the end of the `paddable` axes have no weight.
    """

    def register(function):
        CASES[function.__name__] = Entry(function, opset, discrete, paddable)
        return function

    return register


def floats(*values):
    return np.array(values, np.float32)


@case()
def slices(g):
    x = g.image()
    ranges = [(1, END, 1), (-3, END, 1), (0, -1, 2), (-1, -END, -1), (8, 2, -3), (6, 100, 1), (5, 2, 1), (-100, 3, 2)]
    return [g.Slice(x, [start], [end], [3], [step]) for start, end, step in ranges]


@case()
def shape_arithmetic(g):
    x = g.image()
    h, w = g.size(x, 2), g.size(x, 3)
    wanted = g.Concat([-1], h, [1], axis=0)
    expanded = g.Expand(g.x(3, 1, 2), g.Where(g.Equal(wanted, [-1]), [1], wanted))
    half = g.Cast(g.Floor(g.Mul(g.Cast(w, to=TensorProto.FLOAT), 0.5)), to=TensorProto.INT64)
    return [
        expanded,
        g.Reshape(x, g.Concat([0], [-1], g.Mul(h, w), axis=0)),
        g.Slice(x, g.Sub(h, w), g.Sub(w, g.Mod(w, [3])), [3]),
        g.Tile(x, g.Concat([1], half, [1, 2], axis=0)),
        g.Range(g.Squeeze(w), 1, -2),
        g.ConstantOfShape(g.Div(g.Sub(w, h), [2])),
        *g.several(2, "Split", x, axis=2, num_outputs=2),
    ]


@case()
def sizes_from_data(g):
    x, two = g.image(), g.x(1, low=2, high=3, dtype=np.int64)
    return [
        g.Reshape(x, g.Concat(g.Sub(two, two), two, g.Sub([1], two), axis=0)),
        g.Slice(x, g.Neg(two), g.Mul(two, [2**61]), [2]),
        g.Pad(x, g.Concat(two, g.Neg(two), axis=0), "", [3]),
    ]


@case()
def slice_assignments(g):
    x = g.image()
    samples = g.Reshape(g.Range(0, g.Squeeze(g.size(x, 0)), 1), [-1, 1, 1, 1])
    shape = g.Concat(g.size(x, 0), [2, 3, 1], axis=0)
    outputs = []
    for channels, rows in [([1, 2], [0, 1, 2]), ([2, 3], [1, 2, 3]), ([3, 2], [0, 1, 3]), ([-1, 0], [0, 1, 2])]:
        columns = [samples, np.reshape(channels, (2, 1, 1)), np.reshape(rows, (3, 1))]
        indices = g.Concat(*(g.Expand(column, shape) for column in columns), axis=-1)
        outputs.append(g.ScatterND(x, indices, g.x("n", 2, 3, "w")))
    diagonal = g.ScatterND(g.x(3, 3, "w"), [[0, 0], [1, 1]], g.x(2, "w"))
    return [*outputs, diagonal, g.ScatterElements(g.x(3, 4), [[1, 2], [1, 2]], g.x(2, 2), axis=1)]


@case()
def pads(g):
    x = g.image()
    modes = [g.Pad(x, [0, 0, 2, 1, 0, 0, 1, 3], mode=mode) for mode in ("edge", "reflect", "wrap")]
    return [*modes, g.Pad(x, [0, 1, -1, 2, 0, -2, 3, -1], 1.5), g.CenterCropPad(x, [5, 8], axes=[2, 3])]


@case(7)
def opset_7(g):
    x = g.image()
    return [
        g.Softmax(x, axis=2),
        g.Slice(x, starts=[1], ends=[-1], axes=[3]),
        g.Pad(g.Clip(x, min=-1.0, max=0.5), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0),
        g.Squeeze(g.ReduceSum(g.Unsqueeze(x, axes=[0]), axes=[2]), axes=[0, 2]),
        g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5]),
        *g.several(2, "Split", x, axis=1, split=[1, 3]),
    ]


@case(10)
def opset_10_resize(g):
    x = g.image(1)
    scales = [floats(1, 1, 0.75, 0.6), floats(1, 1, 1.5, 0.6)]
    return [g.Resize(x, scale, mode=mode) for scale in scales for mode in ("nearest", "linear")]


@case(11)
def resize_leaves_an_axis_that_keeps_its_size(g):
    x, ones = g.image(), g.x(4, low=1, high=2, dtype=np.int64)
    sizes = g.Mul(g.Shape(x), g.Add(ones, [0, 0, 0, 1]))
    alignment = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    return g.Resize(x, floats(), floats(), sizes, nearest_mode="round_prefer_ceil", **alignment)


@case()
def pooling(g):
    x = g.image()
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]}
    averages = [g.AveragePool(x, count_include_pad=c, ceil_mode=r, **window) for c in (0, 1) for r in (0, 1)]
    return [
        *averages,
        g.MaxPool(x, ceil_mode=1, **window),
        g.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 3]),
        g.LpPool(x, p=3, **window),
        g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    ]


@case()
def convolutions(g):
    x = g.image()
    return [
        g.Conv(x, g.weights(6, 2, 3, 2), g.weights(6), group=2, strides=[2, 3], auto_pad="SAME_UPPER"),
        g.Conv(x, g.weights(3, 4, 2, 3), dilations=[3, 1], pads=[2, 0, 0, 1]),
        g.Conv(g.x("n", 2, 3, "h", "w"), g.weights(3, 2, 2, 3, 3), pads=[1] * 6),
        g.ConvTranspose(x, g.weights(4, 3, 4, 3), g.weights(6), group=2, strides=[2, 2], pads=[1, 0, 2, 1]),
        g.ConvTranspose(x, g.weights(4, 3, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    ]


@case()
def nearest_resize(g):
    x = g.image(1)
    alignments = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    return [
        g.Resize(x, "", floats(1, 1, 2, 0.5), coordinate_transformation_mode=a, nearest_mode=r)
        for a, r in itertools.product(alignments, roundings)
    ]


@case()
def interpolating_resize(g):
    x = g.image(2)
    return [
        *(
            g.Resize(x, "", floats(1, 1, 1.5, 0.7), mode=mode, antialias=a)
            for mode in ("linear", "cubic")
            for a in (0, 1)
        ),
        g.Resize(x, "", "", [4, 13], axes=[2, 3], mode="linear", coordinate_transformation_mode="align_corners"),
        g.Resize(x, "", "", [14, 30], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    ]


@case(20, discrete=True)
def grid_sample(g):
    x, grid = g.image(2), g.x("n", 3, "w", 2, low=-1.6, high=1.6)
    options = itertools.product(["nearest", "linear"], ["zeros", "border", "reflection"], [0, 1])
    return [g.GridSample(x, grid, mode=m, padding_mode=p, align_corners=a) for m, p, a in options] + [
        g.GridSample(x, grid, mode="cubic")
    ]


@case(discrete=True)
def regions(g):
    x, corners = g.image(), g.x("h", 2, low=0, high=5)
    boxes = g.Concat(corners, g.Add(corners, g.x("h", 2, low=0, high=9)), axis=1)
    images = g.Mod(g.x("h", low=0, high=9, dtype=np.int64), g.size(x, 0))
    rows = g.Concat(g.Unsqueeze(g.Cast(images, to=TensorProto.FLOAT), [1]), boxes, axis=1)
    aligned = [
        g.RoiAlign(x, boxes, images, output_height=2, output_width=3, sampling_ratio=n, spatial_scale=0.75)
        for n in (0, 2)
    ]
    return [*aligned, g.MaxRoiPool(x, rows, pooled_shape=[2, 4], spatial_scale=0.75)]


@case(paddable="hw")
def einsum(g):
    a, b, c = g.x("n", "h", "w"), g.x("n", "w", 3), g.x("h", "h")
    equations = [
        ("bij,bjk->bki", a, b),
        ("...ij,...jk", a, b),
        ("bij,ii,bjk->k", a, c, b),
        ("ij,bik->bjki", c, a),
        ("ii", c),
        ("bij,bij->b", a, a),
    ]
    return [g.Einsum(*operands, equation=equation) for equation, *operands in equations]


@case(discrete=True)
def determinant(g):
    return g.Det(g.x("n", "h", "h"))


@case(21)
def normalisations(g):
    x, scale, shift = g.image(), g.weights(4), g.weights(4)
    return [
        g.InstanceNormalization(x, scale, shift),
        g.GroupNormalization(x, scale, shift, num_groups=2),
        g.LRN(x, size=3, alpha=0.5),
        g.LpNormalization(x, axis=2),
        g.LogSoftmax(x, axis=3),
        g.ReduceMean(x, [0, 3]),
        g.CumSum(x, 2, exclusive=1, reverse=1),
    ]


def recurrent(g, operator, gates, outputs, more=(), **attributes):
    x, size = g.x("h", "n", 3), 5
    weights = [
        g.weights(2, gates * size, 3),
        g.weights(2, gates * size, size, fan_in=size),
        g.weights(2, 2 * gates * size),
    ]
    lengths = g.x("n", low=1, high=5, dtype=np.int32)
    return g.several(
        outputs,
        operator,
        x,
        *weights,
        lengths,
        g.x(2, "n", size),
        *more,
        hidden_size=size,
        direction="bidirectional",
        **attributes,
    )


@case(paddable="h")
def rnn(g):
    return recurrent(
        g, "RNN", 1, 2, activations=["LeakyRelu", "ScaledTanh"], activation_alpha=[0.1, 0.7], activation_beta=[1.5, 1.5]
    )


@case(paddable="h")
def gru(g):
    return recurrent(g, "GRU", 3, 2) + recurrent(g, "GRU", 3, 2, linear_before_reset=1, clip=1.5)


@case(paddable="h")
def lstm(g):
    return recurrent(g, "LSTM", 4, 3, [g.x(2, "n", 5), g.weights(2, 15)], clip=1.5) + recurrent(
        g, "LSTM", 4, 3, input_forget=1
    )


@case(discrete=True)
def selections(g):
    x = g.x("w", "n", 2, low=0, high=2, dtype=np.int64)
    image = g.image()
    return [
        g.NonZero(x),
        g.Compress(image, g.Less(g.x("w"), 0.0), axis=3),
        g.NonZero(g.Less(image, -5.0)),
        *g.several(4, "Unique", x, axis=0),
        *g.several(4, "Unique", g.Round(image), sorted=0),
        *g.several(2, "TopK", image, g.size(x, 1), axis=2),
    ]


@case(discrete=True)
def non_max_suppression(g):
    boxes, scores = g.x("n", 60, 4, low=100, high=600), g.x("n", "h", 60, low=0, high=1)
    options = [(END, 0.3, 0), (3, 0.0, 1), (5, 2.0, 0)]
    return [
        g.NonMaxSuppression(boxes, scores, [most], floats(0.4), floats(least), center_point_box=centred)
        for most, least, centred in options
    ]


@case(paddable="w")
def long_scans(g):
    x = g.Reshape(g.x("n", "w", 500, low=-0.1, high=0.1), [0, -1])
    return [g.CumSum(x, 1), g.CumSum(x, 1, reverse=1), g.CumSum(g.x("n", "w", 3), 1, exclusive=1, reverse=1)]


@case(discrete=True)
def long_sorts(g):
    x = g.Reshape(g.x("n", "w", 400), [0, -1])
    few, order = g.several(2, "TopK", x, [70]), g.several(2, "TopK", x, g.size(x, 1), largest=0)[1]
    return [*few, order, g.ScatterElements(x, g.Div(order, 3), x, axis=1, reduction="max")]


@case()
def channel_shuffles(g):
    x = g.Transpose(g.x("n", "h", "w", 42), perm=[0, 3, 1, 2])
    for _ in range(2):
        kept, changed = g.several(2, "Split", x, axis=1, num_outputs=2)
        halves = g.Reshape(g.Concat(kept, g.Sin(changed), axis=1), [0, 2, 21, -1])
        x = g.Reshape(g.Transpose(halves, perm=[0, 2, 1, 3]), g.Shape(x))
    return [g.Transpose(x, perm=[0, 2, 3, 1]), g.Gather(g.x("h", 300), g.x(50, high=300, dtype=np.int64), axis=1)]


@case()
def branches(g):
    x = g.x("n", "w")
    shorter = parser.parse_graph(f"a () => (float[?, ?] t, float[?, ?] u) {{ t = Neg({x})  u = ReduceMax({x}) }}")
    longer = parser.parse_graph(
        f"b () => (float[?, ?] e, float[?, ?] f) {{ e = Abs({x})  f = Concat <axis = 1> ({x}, {x}) }}"
    )
    conditions = [g.Equal(g.size(x, 0), [1]), g.Less(g.ReduceMax(x), 9.0)]
    return [y for c in conditions for y in g.several(2, "If", c, then_branch=shorter, else_branch=longer)]


@case()
def loop_with_growing_state(g):
    x = g.x("n", "w")
    body = parser.parse_graph(f"""
        body (int64 i, bool c, float[?, ?] all) => (bool more, float[?, ?] longer, float[?] column) {{
        column = Gather <axis = 1> ({x}, i)
        longer = Concat <axis = 0> (all, {x})
        limit = Constant <value_int = 25> ()
        size = Size(longer)
        more = Less(size, limit) }}""")
    return g.several(2, "Loop", g.Squeeze(g.size(x, 1)), np.array(True), x, body=body)


@case()
def nested_scan(g):
    x, bias = g.x("h", "w", "n"), g.x("n")
    body = parser.parse_graph(f"""outer (float[?] s, float[?, ?] rows) => (float[?] t, float[?, ?] all) {{
        t, all = Scan (s, rows) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = inner (float[?] a, float[?] row) => (float[?] b, float[?] c) {{
                p = Mul(row, {bias})  b = Max(a, p)  c = Sub(b, row) }}> }}""")
    return g.several(2, "Scan", bias, x, body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_directions=[1])


@case()
def sequences(g):
    x = g.x("n", "h", 6)
    parts = g.SequenceErase(g.SequenceInsert(g.SplitToSequence(x, 4, axis=2), g.Neg(x), 1), 0)
    rows = g.SplitToSequence(x, axis=1, keepdims=0)
    body = parser.parse_graph(f"""
        body (int64 i, bool c, seq(float) before) => (bool d, seq(float) after) {{
        d = Identity(c)  row = SequenceAt({rows}, i)  twice = Add(row, row)
        after = SequenceInsert(before, twice) }}""")
    appended = g.Loop(g.SequenceLength(rows), np.array(True), g.SequenceConstruct(g.SequenceAt(rows, -1)), body=body)
    return [
        g.ConcatFromSequence(parts, axis=-1),
        g.ConcatFromSequence(appended, axis=1),
        g.ConcatFromSequence(appended, axis=-1, new_axis=1),
    ]


@case(20)
def fourier(g):
    signal = g.x("n", "w", 1)
    frames = g.STFT(signal, 2, g.HannWindow(4), onesided=1)
    return [frames, g.DFT(signal, "", 1, onesided=1), g.DFT(g.x("n", "h", 3, 2), 8, 1, inverse=1)]


@case(discrete=True)
def long_integer_products(g):
    """The sums exceed what float32 holds exactly."""
    a, image = g.x("n", "h", 1500, low=200, high=256, dtype=np.uint8), g.image(60, low=200, high=256, dtype=np.uint8)
    b, filters = g.x(1500, 5, low=200, high=256, dtype=np.uint8), g.x(4, 30, 3, 4, low=200, high=256, dtype=np.uint8)
    return [
        g.MatMulInteger(a, b, np.uint8(3), np.uint8(1)),
        g.ConvInteger(image, filters, np.uint8(2), group=2, pads=[1, 0, 1, 2], strides=[2, 1]),
    ]


@case(23, paddable="h")
def attention_with_a_cache(g):
    q, k, v, past_k, past_v = (
        g.x("n", "h", 32),
        g.x("n", "h", 16),
        g.x("n", "h", 16),
        g.x("n", 2, "w", 8),
        g.x("n", 2, "w", 8),
    )
    return g.several(3, "Attention", q, k, v, "", past_k, past_v, q_num_heads=4, kv_num_heads=2, is_causal=1)


@case()
def fused_attention(g):
    x, weights, bias = g.x("n", "h", 16), g.weights(16, 48, fan_in=16), g.weights(48)
    lengths, mask = g.x("n", low=1, high=5, dtype=np.int32), g.x("n", "h", low=0, high=2, dtype=np.int32)
    return [
        *g.fused(1, "Attention", x, weights, bias, lengths, num_heads=2),
        *g.fused(
            1,
            "Attention",
            x,
            weights,
            bias,
            g.Concat(g.Add(lengths, lengths), g.Sub(lengths, np.int32(1)), axis=0),
            num_heads=2,
        ),
        *g.fused(
            1,
            "Attention",
            x,
            weights,
            bias,
            mask,
            "",
            g.x("n", 2, "h", "h"),
            num_heads=2,
            qkv_hidden_sizes=[8, 8, 32],
            scale=0.3,
        ),
        *g.fused(2, "Attention", x, weights, bias, "", g.x(2, "n", 2, "w", 8), num_heads=2, unidirectional=1),
        *g.fused(1, "MultiHeadAttention", x, g.x("n", "h", 16), g.x("n", "h", 16), bias, mask, num_heads=2),
    ]


@case()
def unidirectional_attention(g):
    short, long, single, cache = g.x("n", "h", 16), g.x("n", "w", 16), g.x("n", 1, 16), g.x("n", 2, 3, 8)
    outputs = []
    for q, k in [(short, short), (single, long)]:
        outputs += g.fused(1, "MultiHeadAttention", q, k, k, num_heads=2, unidirectional=1)
        outputs += g.fused(3, "MultiHeadAttention", q, k, k, "", "", "", cache, cache, num_heads=2, unidirectional=1)
    return outputs


@case()
def simplified_norm_has_the_type_of_its_scale(g):
    return g.SimplifiedLayerNormalization(g.x("n", "h", 8, dtype=np.float16), g.weights(8))


@case(paddable="h")
def fused_normalisations(g):
    ids, segments = g.x("n", "h", low=0, high=9, dtype=np.int32), g.x("n", "h", low=0, high=2, dtype=np.int32)
    scale, shift, bias = g.weights(8), g.weights(8), g.weights(8)
    x, lengths = g.fused(
        2,
        "EmbedLayerNormalization",
        ids,
        segments,
        g.weights(9, 8),
        g.weights(20, 8),
        g.weights(2, 8),
        scale,
        shift,
        segments,
    )
    skip = g.x("n", "h", 8)
    normed, _, _, total = g.fused(4, "SkipLayerNormalization", x, skip, scale, shift, bias)
    return [
        x,
        lengths,
        normed,
        total,
        *g.fused(1, "SkipSimplifiedLayerNormalization", x, skip, scale),
        *g.fused(1, "BiasGelu", x, bias),
        *g.fused(1, "FastGelu", x, bias),
        *g.fused(1, "Gelu", x),
        *g.fused(1, "QuickGelu", x),
        *g.fused(1, "FusedMatMul", x, skip, transB=1, alpha=0.5),
    ]
