"""Looks for operators that are slow on the CPU, beside ONNX Runtime: python -m benchmarks.cliffs [ROW...].

Each row is a small model at a usual size, and at a tenth of that. Both run on one thread, and are timed by CPU time.
"""

import argparse
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, parser

import isobit
from benchmarks import seeded
from isobit.cli.reports import print_table

# A row is a cliff beyond this many times the peer's time, or beyond this many times its own at a tenth of the size.
_MOST_RATIO, _MOST_GROWTH = 2, 20

Array = NDArray[Any]
Job = tuple[onnx.ModelProto, dict[str, Array]]
ROWS: dict[str, Callable[[int], Job]] = {}
"""Each takes its size in tenths."""


def _row(function: Callable[[int], Job]) -> Callable[[int], Job]:
    ROWS[function.__name__.lstrip("_")] = function
    return function


def _normal(*shape: int) -> Array:
    return seeded.normal(f"cliffs/{shape}", shape)


def _job(nodes: str, inputs: dict[str, Array], *, open_axis: int | None = None, **constants: Any) -> Job:
    """The model whose output is `y`. Its inputs have fixed sizes, but for the first one's `open_axis`."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> cliff () => (y) {{ {nodes} }}')
    for name, x in inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    if open_axis is not None:
        model.graph.input[0].type.tensor_type.shape.dim[open_axis].dim_param = "size"
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items() if name in used
    )
    return model, inputs


def _boxes(count: int, field: float, least: float, most: float) -> Array:
    corners = seeded.uniform("corners", (count, 2), 0, field)
    return np.concatenate([corners, corners + seeded.uniform("sides", (count, 2), least, most)], 1)


@_row
def _top_k(size: int) -> Job:
    return _job("y, order = TopK(x, k)", {"x": _normal(16, 5000 * size)}, open_axis=1, k=[50])


@_row
def _sort(size: int) -> Job:
    return _job("y, order = TopK(x, k)", {"x": _normal(4, 5000 * size)}, k=[5000 * size])


@_row
def _running_sum(size: int) -> Job:
    return _job("y = CumSum(x, axis)", {"x": _normal(8, 12800 * size)}, open_axis=1, axis=1)


@_row
def _scatter(size: int) -> Job:
    inputs = {"x": _normal(1000 * size, 32), "at": seeded.integers("at", (2000 * size, 1), 0, 1000 * size)}
    return _job('y = ScatterND<reduction="add">(x, at, new)', inputs | {"new": _normal(2000 * size, 32)})


@_row
def _suppression(size: int) -> Job:
    """One class of 80 has candidates."""
    scores = seeded.uniform("scores", (1, 80, 84 * size), 0, 0.04)
    scores[0, 0] *= 25
    limits = {"most": [300], "overlap": np.array([0.5], "f"), "least": np.array([0.05], "f")}
    inputs = {"boxes": _boxes(84 * size, 640, 10, 60)[None], "scores": scores}
    return _job("y = NonMaxSuppression(boxes, scores, most, overlap, least)", inputs, open_axis=1, **limits)


@_row
def _roi_align(size: int) -> Job:
    """One region is the whole image."""
    boxes = _boxes(10 * size, 70, 1, 7)
    boxes[0] = 0, 0, 79, 79
    inputs = {"boxes": boxes, "images": np.zeros(10 * size, np.int64), "x": _normal(1, 64, 80, 80)}
    return _job("y = RoiAlign<output_height=7, output_width=7>(x, boxes, images)", inputs, open_axis=0)


def _spectrogram(samples: int, length: int, step: int) -> Job:
    window = np.hanning(length).astype(np.float32)
    return _job("y = STFT(x, step, window)", {"x": _normal(1, samples, 1)}, open_axis=1, step=step, window=window)


@_row
def _stft(size: int) -> Job:
    return _spectrogram(22050 * size, 2048, 512)


@_row
def _stft_400(size: int) -> Job:
    return _spectrogram(8000 * size, 400, 160)


@_row
def _lstm(size: int) -> Job:
    weights = {"w": _normal(1, 256, 16) / 10, "r": _normal(1, 256, 64) / 10}
    return _job("y = LSTM<hidden_size=64>(x, w, r)", {"x": _normal(400 * size, 4, 16)}, open_axis=0, **weights)


def _recurrent(operator: str, gates: int, hidden: int, size: int) -> Job:
    """One sample, so that a turn has little work."""
    weights = {"w": _normal(1, gates * hidden, 16) / 10, "r": _normal(1, gates * hidden, hidden) / 10}
    nodes = f"y = {operator}<hidden_size={hidden}>(x, w, r)"
    return _job(nodes, {"x": _normal(100 * size, 1, 16)}, open_axis=0, **weights)


ROWS |= {
    "lstm_tiny": functools.partial(_recurrent, "LSTM", 4, 16),
    "gru": functools.partial(_recurrent, "GRU", 3, 128),
    "rnn": functools.partial(_recurrent, "RNN", 1, 64),
}


@_row
def _group_norm(size: int) -> Job:
    """As exporters spell it, between two convolutions."""
    nodes = """a = Conv(x, w) groups = Reshape(a, split) normal = InstanceNormalization(groups, ones, zeros)
        shape = Shape(a) b = Reshape(normal, shape) c = Mul(b, gain) gate = Sigmoid(c)
        d = Mul(c, gate) y = Conv(d, w)"""
    weights: dict[str, Any] = {
        "w": _normal(64, 64, 1, 1),
        "gain": _normal(64, 1, 1),
        "ones": np.ones(32, "f"),
        "zeros": np.zeros(32, "f"),
    }
    return _job(nodes, {"x": _normal(1, 64, 10 * size, 96)}, split=[1, 32, -1], **weights)


def _on_image(nodes: str, channels: int, side: int, size: int, **constants: Any) -> Job:
    return _job(nodes, {"x": _normal(1, channels, side * size // 10, side)}, **constants)


def _on_rows(nodes: str, size: int, **constants: Any) -> Job:
    return _job(nodes, {"x": _normal(50 * size, 1000)}, **constants)


def _add(prefix: str, job: Callable[..., Job], rows: dict[str, str], *arguments: int, **constants: Any) -> None:
    ROWS.update({prefix + name: functools.partial(job, nodes, *arguments, **constants) for name, nodes in rows.items()})


_RESIZES = {
    "nearest": 'y = Resize(x, "", double)',
    "nearest_uneven": 'y = Resize(x, "", uneven)',
    "linear": 'y = Resize<mode="linear">(x, "", double)',
    "cubic": 'y = Resize<mode="cubic">(x, "", double)',
    "antialias": 'y = Resize<mode="linear", antialias=1>(x, "", half)',
}
_SCALES = {name: np.array([1, 1, x, x], "f") for name, x in {"double": 2, "uneven": 1.5, "half": 0.5}.items()}
_add("resize_", _on_image, _RESIZES, 32, 80, **_SCALES)

_POOLS = {
    "max": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "max_2": "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)",
    "max_9": "y = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)",
    "max_indices": "largest, y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)",
    "average": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "average_8": "y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)",
    "global": "y = GlobalAveragePool(x)",
}
_add("pool_", _on_image, _POOLS, 64, 80)

# In a network the pixels have the layout that convolutions give them.
_IN_NETWORK = "a = Conv(x, widen) {} y = Conv(b, narrow)"
_add(
    "inner_pool_",
    _on_image,
    {name: _IN_NETWORK.format("b" + _POOLS[name][1:-3] + "(a)") for name in ("max", "max_9", "average")},
    16,
    80,
    widen=_normal(64, 16, 1, 1),
    narrow=_normal(16, 64, 1, 1),
)

_IMAGE_ROWS = {
    "shuffle": "a = Reshape(x, split) b = Transpose<perm=[0,2,1,3]>(a) s = Shape(x) y = Reshape(b, s)",
    "transpose": "y = Transpose<perm=[0,2,3,1]>(x)",
    "depth_to_space": 'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "space_to_depth": "y = SpaceToDepth<blocksize=2>(x)",
    "pad_reflect": 'y = Pad<mode="reflect">(x, pads)',
    "lrn": "y = LRN<size=5>(x)",
    "conv_transpose": "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)",
    "pad_zeros": "y = Pad(x, pads)",
    "pad_edge": 'y = Pad<mode="edge">(x, pads)',
    "concat": "a = Neg(x) y = Concat<axis=3>(x, a)",
    "slice_steps": "y = Slice(x, starts, ends, space, twos)",
    "tile": "y = Tile(x, repeats)",
    "batch_norm": "y = BatchNormalization(x, gain, gain, gain, variance)",
    "instance_norm": "y = InstanceNormalization(x, gain, gain)",
    "channel_softmax": "y = Softmax<axis=1>(x)",
    "channel_arg_max": "y = ArgMax<axis=1>(x)",
    "channel_norm": "y = LpNormalization<axis=1>(x)",
    "prelu": "y = PRelu(x, slopes)",
    "conv_depthwise": "y = Conv<group=64, pads=[1,1,1,1]>(x, taps)",
    "conv_grouped": "y = Conv<group=16, pads=[1,1,1,1]>(x, thin)",
    "conv_dilated": "y = Conv<dilations=[4,4], pads=[4,4,4,4]>(x, filter)",
    "conv_to_one": "y = Conv<pads=[1,1,1,1]>(x, single)",
}
_IMAGE_CONSTANTS = {
    "split": [1, 2, 32, -1],
    "pads": [0, 0, 3, 3] * 2,
    "starts": [1, 1],
    "ends": [1000, 1000],
    "space": [2, 3],
    "twos": [2, 2],
    "repeats": [1, 1, 2, 2],
    "gain": _normal(64),
    "variance": np.ones(64, "f"),
    "slopes": _normal(64, 1, 1),
    "w": _normal(64, 16, 4, 4),
    "taps": _normal(64, 1, 3, 3),
    "thin": _normal(64, 4, 3, 3),
    "filter": _normal(16, 64, 3, 3),
    "single": _normal(1, 64, 3, 3),
}
_add("", _on_image, _IMAGE_ROWS, 64, 80, **_IMAGE_CONSTANTS)

_MATRIX_ROWS = {
    "arg_max": "y = ArgMax<axis=1>(x)",
    "log_softmax": "y = LogSoftmax(x)",
    "column_sum": "y = ReduceSum(x, first)",
    "column_scan": "y = CumSum(x, zero)",
    "gather_columns": "y = Gather<axis=1>(x, columns)",
    "where": "c = Less(x, two) y = Where(c, x, two)",
    "nonzero": "c = Less(two, x) y = NonZero(c)",
    "unique": "y = Unique(x)",
    "sine": "y = Sin(x)",
    "power": "a = Abs(x) y = Pow(a, third)",
    "softmax": "y = Softmax(x)",
    "layer_norm": "y = LayerNormalization(x, gain, gain)",
    "hardmax": "y = Hardmax(x)",
    "row_max": "y = ReduceMax(x, last)",
    "log_sum_exp": "y = ReduceLogSumExp(x, last)",
    "triangle": "y = Trilu(x)",
    "compress": "c = Less(two, x) flat = Reshape(c, last) y = Compress(x, flat)",
    "logic": "a = Less(x, two) b = Greater(x, third) y = And(a, b)",
    "cast_half": "y = Cast<to=10>(x)",
    "quantize": "q = QuantizeLinear(x, third) y = DequantizeLinear(q, third)",
    "exponential": "y = Exp(x)",
    "logarithm": "a = Abs(x) y = Log(a)",
    "erf": "y = Erf(x)",
    "softplus": "y = Softplus(x)",
    "tangent": "y = Tan(x)",
    "arc_sine": "a = Tanh(x) y = Asin(a)",
    "remainder": "y = Mod<fmod=1>(x, third)",
    "integer_division": "a = Cast<to=6>(x) y = Div(a, three)",
    "einsum": 'y = Einsum<equation="ij,ij->i">(x, x)',
    "matrix_vector": "y = MatMul(x, gain)",
    "uniform_noise": "n = RandomUniformLike(x) y = Add(x, n)",
    "normal_noise": "n = RandomNormalLike(x) y = Add(x, n)",
    "thin_noise": "t = Reshape(x, pairs) n = RandomNormalLike(t) y = Add(t, n)",
    "column_noise": "t = Reshape(x, column) n = RandomUniformLike(t) y = Add(t, n)",
}
_add(
    "",
    _on_rows,
    _MATRIX_ROWS,
    first=[0],
    last=[-1],
    pairs=[-1, 2],
    column=[-1, 1],
    gain=_normal(1000),
    three=np.int32(3),
    zero=0,
    columns=seeded.integers("columns", (700,), 0, 1000),
    two=np.float32(2),
    third=np.float32(1 / 3),
)


@_row
def _gather_elements(size: int) -> Job:
    inputs = {"x": _normal(50 * size, 1000), "at": seeded.integers("at", (50 * size, 1000), 0, 1000)}
    return _job("y = GatherElements<axis=1>(x, at)", inputs)


@_row
def _scatter_elements(size: int) -> Job:
    inputs = {"x": _normal(50 * size, 1000), "at": seeded.integers("at", (50 * size, 100), 0, 1000)}
    return _job("y = ScatterElements<axis=1>(x, at, new)", inputs | {"new": _normal(50 * size, 100)})


@_row
def _embedding(size: int) -> Job:
    return _job(
        "y = Gather(table, at)", {"at": seeded.integers("at", (100 * size,), 0, 5000)}, table=_normal(5000, 384)
    )


@_row
def _gather_nd(size: int) -> Job:
    return _job(
        "y = GatherND(x, at)", {"x": _normal(200, 200, 4), "at": seeded.integers("at", (5000 * size, 2), 0, 200)}
    )


@_row
def _one_hot(size: int) -> Job:
    inputs = {"at": seeded.integers("at", (100 * size,), 0, 500)}
    return _job("y = OneHot(at, depth, values)", inputs, depth=500, values=np.array([0, 1], "f"))


@_row
def _small_matmuls(size: int) -> Job:
    return _job("y = MatMul(a, b)", {"a": _normal(1000 * size, 4, 4), "b": _normal(1000 * size, 4, 3)})


@_row
def _conv_1d(size: int) -> Job:
    return _job("y = Conv<pads=[3,3]>(x, w)", {"x": _normal(1, 32, 1000 * size)}, w=_normal(32, 32, 7))


@_row
def _conv_3d(size: int) -> Job:
    return _job(
        "y = Conv<pads=[1,1,1,1,1,1]>(x, w)", {"x": _normal(1, 16, 2 * size, 24, 24)}, w=_normal(16, 16, 3, 3, 3)
    )


def _grid_sample(channels: int, side: int, size: int) -> Job:
    grid = seeded.uniform("grid", (1, side * size // 10, side, 2), -1.1, 1.1)
    return _job("y = GridSample(x, grid)", {"x": _normal(1, channels, side, side), "grid": grid})


ROWS |= {"grid_sample": functools.partial(_grid_sample, 32, 80), "warp": functools.partial(_grid_sample, 3, 250)}


def _product(dtype: type, size: int) -> Job:
    inputs: dict[str, Array] = {"a": (_normal(26 * size, 256) * 9).astype(dtype)}
    return _job("y = MatMul(a, b)", inputs, b=(_normal(256, 256) * 9).astype(dtype))


ROWS |= {f"matmul_{dtype.__name__}": functools.partial(_product, dtype) for dtype in (np.float64, np.int32)}


@_row
def _shuffle_net(size: int) -> Job:
    """Two of ShuffleNet V2's units: half the channels go through convolutions, and the halves are interleaved."""
    unit = """kept{0}, a{0} = Split<axis=1, num_outputs=2>({0}) b{0} = Conv(a{0}, w) c{0} = Relu(b{0})
        d{0} = Conv<group=58, pads=[1,1,1,1]>(c{0}, taps) e{0} = Conv(d{0}, w) f{0} = Relu(e{0})
        g{0} = Concat<axis=1>(kept{0}, f{0}) h{0} = Reshape(g{0}, split) i{0} = Transpose<perm=[0,2,1,3,4]>(h{0})
        {1} = Reshape(i{0}, whole) """
    nodes = "p = Conv(x, first) " + unit.format("p", "q") + unit.format("q", "r") + "y = Conv(r, first)"
    weights = {"first": _normal(116, 116, 1, 1), "w": _normal(58, 58, 1, 1), "taps": _normal(58, 1, 3, 3)}
    return _on_image(nodes, 116, 30, size, split=[1, 2, 58, -1, 30], whole=[1, 116, -1, 30], **weights)


def _seconds(*runs: Callable[[], object]) -> list[float]:
    """The best round of each. They take turns, so that a change in the machine's speed affects all alike."""
    least = [math.inf] * len(runs)
    for _ in range(5):
        for i, run in enumerate(runs):
            run()
            count, start = 0, time.process_time()
            while (spent := time.process_time() - start) < 0.02 or count == 0:
                run()
                count += 1
            least[i] = min(least[i], spent / count)
    return least


def _isobit(model: onnx.ModelProto, inputs: dict[str, Array]) -> Callable[[], object]:
    return functools.partial(isobit.build(model, target="cpu", threads=1, cache=False).run, inputs)


def _peer(model: onnx.ModelProto, inputs: dict[str, Array]) -> Callable[[], object]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return functools.partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, inputs)


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("rows", nargs="*", help=f"some of {', '.join(ROWS)}; by default all")
    names = arguments.parse_args().rows or list(ROWS)
    if unknown := set(names) - set(ROWS):
        arguments.error(f"there is no row {', '.join(sorted(unknown))}")
    table = []
    for name in names:
        job = ROWS[name](10)
        ours, theirs, small = _seconds(_isobit(*job), _peer(*job), _isobit(*ROWS[name](1)))
        verdict = "cliff" if ours > _MOST_RATIO * theirs or ours > _MOST_GROWTH * small else ""
        table.append(
            [name, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{ours / theirs:.2f}", f"{ours / small:.0f}", verdict]
        )
    print_table("ms on one thread", ["row", ">isobit", ">ONNX Runtime", ">ratio", ">growth", "verdict"], table)
    return int(any(row[-1] for row in table))


if __name__ == "__main__":
    raise SystemExit(main())
