"""The rules that docs/operators.md states where ONNX leaves the result open."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from bits import assert_same_bits
from isobit import onnx_backend

NAN, INF = np.nan, np.inf


def f(*values):
    return np.array(values, np.float32)


def i(*values):
    return np.array(values, np.int32)


def index(*values):
    return np.array(values, np.int64)


RULES = {
    "min propagates NaN and puts -0 first": (
        "Min",
        [f(NAN, 1, 0, -0.0), f(1, NAN, -0.0, 0)],
        {},
        f(NAN, NAN, -0.0, -0.0),
    ),
    "max propagates NaN and puts +0 last": ("Max", [f(NAN, 1, 0, -0.0), f(1, NAN, -0.0, 0)], {}, f(NAN, NAN, 0, 0)),
    "relu": ("Relu", [f(NAN, -0.0, -INF)], {}, f(NAN, 0, 0)),
    "clip with crossed limits": ("Clip", [f(NAN, -5, 5), f(2)[0], f(1)[0]], {}, f(NAN, 1, 1)),
    "a reduction propagates NaN": ("ReduceMax", [f(1, NAN, 3)], {}, f(NAN)),
    "pooling propagates NaN": (
        "MaxPool",
        [f(1, NAN, 3, 2)[None, None]],
        {"kernel_shape": [2]},
        f(NAN, NAN, 3)[None, None],
    ),
    "a cast saturates": (
        "Cast",
        [f(NAN, INF, -1e9, -1.9, 127.9)],
        {"to": TensorProto.INT8},
        np.int8([0, 127, -128, -1, 127]),
    ),
    "a cast to unsigned saturates": ("Cast", [f(-3, 300)], {"to": TensorProto.UINT8}, np.uint8([0, 255])),
    "a cast between integers wraps": ("Cast", [i(-1, 300)], {"to": TensorProto.UINT8}, np.uint8([255, 44])),
    "NaN is true": ("Cast", [f(NAN, -0.0)], {"to": TensorProto.BOOL}, np.array([True, False])),
    "integer division": ("Div", [i(7, -7, -(2**31)), i(0, 2, -1)], {}, i(0, -3, -(2**31))),
    "integer remainder": ("Mod", [i(7, -7, 7), i(0, 2, -2)], {}, i(0, 1, -1)),
    "integer power": ("Pow", [i(2, -1, 2), i(-1, -3, 32)], {}, i(0, -1, 0)),
    "a long shift": ("BitShift", [np.uint8([255, 255]), np.uint8([8, 200])], {"direction": "LEFT"}, np.uint8([0, 0])),
    "a gather clamps": ("Gather", [f(1, 2, 3), index(-1, 3, 2**62, -4, -(2**63))], {}, f(3, 3, 3, 1, 1)),
    "a scatter drops, and the last wins": (
        "ScatterElements",
        [f(0, 0), index(0, 2, -3, 0, -1), f(1, 2, 3, 4, 5)],
        {},
        f(4, 5),
    ),
    "a scatter adds in order": (
        "ScatterElements",
        [f(0), index(0, 0, 0), f(1, 2**24, -(2**24))],
        {"reduction": "add"},
        f(0),
    ),
    "one-hot out of range": ("OneHot", [index(2, -3, -1), index(2)[0], f(0, 1)], {}, f([0, 0], [0, 0], [0, 1])),
    "the first maximum wins": ("ArgMax", [f(1, 3, 3)], {}, index(1)),
    "NaN is the maximum": ("ArgMax", [f(INF, NAN, NAN)], {}, index(1)),
    "NaN is the minimum too": ("ArgMin", [f(-INF, NAN)], {}, index(1)),
    "top-k keeps ties in order": (
        "TopK",
        [f(-0.0, NAN, 0, INF), index(4)],
        {},
        f(NAN, INF, -0.0, 0),
        index(1, 3, 0, 2),
    ),
    "unique joins NaNs and zeros": ("Unique", [f(NAN, -0.0, NAN, 0)], {}, f(-0.0, NAN)),
    "a range starts at its start": ("Range", [f(0)[0], f(-2)[0], f(-1)[0]], {}, f(0, -1)),
    "the mean of nothing": ("ReduceMean", [f()], {}, f(NAN)),
    "the mean of integers truncates": ("ReduceMean", [i(-(2**31), -(2**31), -3)], {}, i(-1431655766)),
    "a scale is the simplest fraction": ("Resize", [np.ones(10, np.float32), None, f(0.7)], {}, np.ones(7, np.float32)),
    "clip without a limit keeps infinity": ("Clip", [f(-INF, INF), f(0)[0]], {}, f(0, INF)),
    "empty axes squeeze every axis of size 1": ("Squeeze", [f(1, 2)[None], index()], {}, f(1, 2)),
    "VALID ignores ceil_mode": (
        "MaxPool",
        [f(1, 2, 3)[None, None]],
        {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "pads": [0, 0], "ceil_mode": 1},
        f(2)[None, None],
    ),
    "a transposed convolution grows at the end": (
        "ConvTranspose",
        [f(1, 2)[None, None], f(3)[None, None]],
        {"strides": [3], "auto_pad": "SAME_LOWER"},
        f(3, 0, 0, 6, 0, 0)[None, None],
    ),
    "an integer product truncates once": (
        "Gemm",
        [i([3], [-1]), i([1]), i(1)],
        {"alpha": 0.5, "beta": 1.5},
        i([3], [1]),
    ),
    "a grid of one point is at the centre": (
        "AffineGrid",
        [f([1, 2, 3], [4, 5, 6])[None], index(1, 1, 1, 1)],
        {"align_corners": 1},
        f(3, 6)[None, None, None],
    ),
    "an empty sequence keeps its state": (
        "RNN",
        [f([1])[None], f([1])[None], f([1])[None], None, i(0), f([7])[None]],
        {"hidden_size": 1},
        f([0])[None, None],
        f([7])[None],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_rule(rule, target):
    operator, operands, attributes, *expected = RULES[rule]
    names = ["" if operand is None else f"x{position}" for position, operand in enumerate(operands)]
    node = helper.make_node(operator, names, [f"y{position}" for position in range(len(expected))], **attributes)
    outputs = onnx_backend.run_node(node, [x for x in operands if x is not None], target.upper(), opset_version=21)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_same_bits(actual, wanted)
