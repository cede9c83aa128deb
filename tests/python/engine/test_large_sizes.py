"""Offsets that 32 bits cannot hold: in a tensor, in a model's weights and in an engine file."""

import numpy as np
import onnx
import pytest

import graphs
import isobit

pytestmark = pytest.mark.full

# Odd, so that a wrapped offset lands in another column.
COLUMNS = 32771
ROWS = 2**31 // COLUMNS + 40
PERIOD = 251
PLACES = np.array([0, 2**31 - 1, 2**31, ROWS * COLUMNS - 1])
SOME_ROWS = [0, 1, ROWS - 41, ROWS - 40, ROWS - 39, ROWS - 1]


@pytest.fixture(scope="module")
def x():
    """Each element is its offset modulo a prime, but for one 255 near the end."""
    values = np.tile(np.arange(PERIOD, dtype=np.uint8), ROWS * COLUMNS // PERIOD + 1)[: ROWS * COLUMNS]
    values[-2] = 255
    return values.reshape(ROWS, COLUMNS)


def only(index, size, value=255, others=PERIOD - 1):
    return np.where(np.arange(size) == index, value, others)


# The operation, the part of its result to look at, and what must be there.
OPERATIONS = {
    "map": (lambda g, x: g.Add(x, np.uint8(3)), np.s_[SOME_ROWS], lambda x: x[SOME_ROWS] + 3),
    "transpose": (lambda g, x: g.Transpose(x), np.s_[[0, 5, -2, -1]], lambda x: x[:, [0, 5, -2, -1]].T),
    "reduce rows": (lambda g, x: g.ReduceMax(x, axes=[1], keepdims=0), ..., lambda _: only(ROWS - 1, ROWS)),
    "reduce columns": (lambda g, x: g.ReduceMax(x, axes=[0], keepdims=0), ..., lambda _: only(COLUMNS - 2, COLUMNS)),
    "reduce one long axis": (lambda g, x: g.ReduceMax(g.Reshape(x, [-1])), ..., lambda _: [255]),
    "gather": (lambda g, x: g.Gather(g.Reshape(x, [-1]), PLACES), ..., lambda _: PLACES % PERIOD),
    "slice": (lambda g, x: g.Slice(x, [-1], [-4], [0], [-1]), ..., lambda x: x[:-4:-1]),
}


@pytest.mark.parametrize(
    ("operation", "shape"),
    [*((name, ("rows", "columns")) for name in OPERATIONS), ("map", (ROWS, COLUMNS)), ("gather", (ROWS, COLUMNS))],
    ids=lambda value: value if isinstance(value, str) else "dynamic" if "rows" in value else "static",
)
def test_a_tensor_of_more_than_2_to_the_31_elements(target, operation, shape, x):
    function, part, expected = OPERATIONS[operation]
    g = graphs.Graph()
    engine = isobit.build(g.model(y=function(g, g.input("x", shape, np.uint8))), target=target, tune="none")
    np.testing.assert_array_equal(engine.run({"x": x})["y"][part], expected(x))


def test_a_model_and_an_engine_above_2_gb(target, tmp_path):
    """An embedding of 2.2 GB, mostly a hole in its file, and behind it the weights of a product."""
    rows, width = 2**19 + 2**13, 1024
    ids = np.array([0, 2**19 - 1, 2**19, rows - 1])
    weights = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(rows + 8, width))
    generator = np.random.default_rng(0)
    weights[ids], weights[rows:] = generator.integers(-9, 9, (4, width)), generator.integers(-9, 9, (8, width))
    weights.flush()

    g = graphs.Graph()
    g.Gemm(g.Gather("table", g.input("ids", ["n"], np.int64)), "matrix", transB=1, name="y")
    model = g.model(y="y")
    for name, first, count in (("table", 0, rows), ("matrix", rows, 8)):
        tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[count, width])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": 4 * first * width, "length": 4 * count * width}.items():
            tensor.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    file = tmp_path / "model.isobit"
    isobit.build(tmp_path / "model.onnx", target=target, tune="none").save(file)
    assert file.stat().st_size > 2**31
    engine = isobit.load(file, target=target)
    file.unlink()
    np.testing.assert_array_equal(engine.run({"ids": ids})["y"], weights[ids] @ weights[rows:].T)
