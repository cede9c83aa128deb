"""Operators with dynamic sizes, against ONNX Runtime; and against ONNX's reference where that lacks them."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import isobit
from graphs import Graph
from onnx_text import from_peer
from operator_cases import CASES, SIZES, assert_close, make


@pytest.mark.parametrize("name", CASES)
def test_dynamic_sizes_match_the_peer(name, target):
    """The matrix holds these cases to the reference, but that shares each operator's formula with the engine."""
    engine = isobit.build(make(name, SIZES[0], dynamic=True)[0], target=target, tune="none")
    for sizes in SIZES:
        fixed, inputs = make(name, sizes, dynamic=False)
        outputs, expected = engine.run(inputs), from_peer(fixed, inputs)
        assert {key: y.dtype for key, y in outputs.items()} == {key: y.dtype for key, y in expected.items()}
        assert_close(outputs, expected)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MatMul"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_products_keep_wide_types(operator, dtype, target):
    """The sums need 44 bits."""
    random = np.random.default_rng(0)
    x, w = (random.integers(-(2**20), 2**20, shape) for shape in [(2, 4, 5, 3), (4, 4, 3, 3)])
    attributes = {} if operator == "MatMul" else {"strides": [2, 1], "pads": [1, 0, 1, 2]}

    def model(dtype):
        g = Graph(dtype=dtype)
        return g.model(
            y=g.node(
                operator, g.input("x", x.shape), (w[:1] if operator == "MatMul" else w).astype(dtype), **attributes
            )
        )

    (expected,) = ReferenceEvaluator(model(np.float64)).run(None, {"x": x.astype(np.float64)})
    np.testing.assert_array_equal(isobit.build(model(dtype), target=target).run({"x": x.astype(dtype)})["y"], expected)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx has no DequantizePacked to compare with")
@pytest.mark.parametrize(
    ("layout", "codes", "size"),
    [
        ("q4_0", 32, 18),
        ("q4_1", 32, 20),
        ("q5_0", 32, 22),
        ("q5_1", 32, 24),
        ("q8_0", 32, 34),
        ("iq4_nl", 32, 18),
        ("mxfp4", 32, 17),
        ("q2_k", 256, 84),
        ("q4_k", 256, 144),
        ("q6_k", 256, 210),
    ],
)
def test_packed_blocks(layout, codes, size, target):
    blocks = np.random.default_rng(0).integers(0, 256, (64, size), np.uint8)
    blocks[:, 0] = np.arange(64) * 4 + np.arange(64) % 2
    blocks[1, 0] = 1
    g = Graph(opset=29)
    model = g.model(
        y=g.DequantizePacked(g.input("x", [blocks.size], np.uint8), format=f"gguf:{layout}", shape=[64, codes])
    )
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": blocks.ravel()})
    np.testing.assert_array_equal(isobit.build(model, target=target).run({"x": blocks.ravel()})["y"], expected)
