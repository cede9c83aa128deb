"""What the reader does with a file, apart from its operators."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

import isobit
from graphs import Graph, dense

X = np.array([1, -2, 3], np.float32)
HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n'
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>\n'


def build(text, **options):
    return isobit.build(parser.parse_model(HEADER + text), target="cpu", **options)


def with_weights_in(folder, location, **entries):
    """Saves y = x + w, whose three weights are external."""
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    model = parser.parse_model(HEADER + "g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    model.graph.initializer.append(weights)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_at_an_offset(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"skip" + X.tobytes())
    engine = isobit.build(with_weights_in(tmp_path, "w.bin", offset=4, length=12), target="cpu")
    np.testing.assert_array_equal(engine.run({"x": X})["y"], 2 * X)


def test_external_data_with_a_length_of_0(tmp_path):
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    path = with_weights_in(tmp_path, "w.bin", length=0)
    np.testing.assert_array_equal(isobit.build(path, target="cpu").run({"x": X})["y"], 2 * X)

    model = onnx.load(with_weights_in(tmp_path, "missing.bin", length=0), load_external_data=False)
    model.graph.initializer[0].dims.insert(0, 0)
    path.write_bytes(model.SerializeToString())
    assert isobit.build(path, target="cpu").run({"x": X})["y"].shape == (0, 3)


def test_external_data_in_a_hugging_face_cache(tmp_path):
    repository = tmp_path / "models--some--name"
    path = with_weights_in(repository / "snapshots" / "abc" / "onnx", "w.bin")
    (repository / "blobs").mkdir()
    (repository / "blobs" / "1").write_bytes(X.tobytes())
    path.rename(repository / "blobs" / "2")
    path.symlink_to("../../../blobs/2")
    path.with_name("w.bin").symlink_to("../../../blobs/1")
    np.testing.assert_array_equal(isobit.build(path, target="cpu").run({"x": X})["y"], 2 * X)


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin", "up/outside.bin"])
def test_external_data_cannot_leave_the_folder(location, tmp_path):
    (tmp_path / "outside.bin").write_bytes(X.tobytes())
    path = with_weights_in(tmp_path / "model", location.format(tmp_path))
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    path.with_name("up").symlink_to(tmp_path)
    with pytest.raises(isobit.Error, match="outside the model's folder"):
        isobit.build(path, target="cpu")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"offset": 4}, "ends before"),
        ({"offset": 2**64 - 1}, "ends before"),
        ({"offset": -1}, "not a number"),
        ({"length": 8}, "needs 12"),
    ],
)
def test_external_data_that_does_not_fit(entries, cause, tmp_path):
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    with pytest.raises(isobit.Error, match=cause):
        isobit.build(with_weights_in(tmp_path, "w.bin", **entries), target="cpu")


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(isobit.Error, match="path"):
        isobit.build(with_weights_in(tmp_path, "w.bin").read_bytes(), target="cpu")


def test_a_tensor_that_claims_to_be_huge():
    model = dense()
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(isobit.Error, match="has 160 bytes"):
        isobit.build(model, target="cpu")


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint16", "int32", "int64", "uint64", "bool"]
)
def test_weights_listed_as_numbers(dtype):
    values = np.array([0, 1, -3]).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), [3], values)
    assert not tensor.raw_data
    g = Graph()
    np.testing.assert_array_equal(isobit.build(g.model(y=g.Constant(value=tensor)), target="cpu").run({})["y"], values)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(X[:2], "w"), numpy_helper.from_array(np.array(indices)), [2, 3]
    )
    model = parser.parse_model(HEADER + "g (float[3] x) => (float[2, 3] y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(sparse)
    np.testing.assert_array_equal(isobit.build(model, target="cpu").run({"x": X})["y"], [[1, -1, 3], [1, -2, 1]])


def test_functions_pass_on_attributes_and_have_defaults():
    engine = build(f"""
        g (float[3] x) => (float[3] y, float[3] z) {{ y = local.outer <slope = 4.0> (x)  z = local.outer(x) }}
        {FUNCTION} outer <slope> (x) => (y) {{ y = local.inner <a: float = @slope> (x) }}
        {FUNCTION} inner <a: float = 0.5> (x) => (y) {{ y = LeakyRelu <alpha: float = @a> (x) }}""")
    outputs = engine.run({"x": X})
    np.testing.assert_array_equal([outputs["y"], outputs["z"]], [[1, -8, 3], [1, -1, 3]])


def test_a_function_that_calls_itself():
    with pytest.raises(isobit.Error, match="calls itself"):
        build(f"g (float[3] x) => (float[3] y) {{ y = local.f(x) }} {FUNCTION} f (x) => (y) {{ y = local.f(x) }}")


def test_unknown_operators_are_found_in_subgraphs_and_functions():
    with pytest.raises(isobit.Error, match=r"First.*Second.*Third"):
        build(f"""
            g (bool c, float[3] x) => (float[3] y) {{
                y = If (c) <then_branch = a () => (float[3] t) {{ t = First(x) }},
                            else_branch = b () => (float[3] e) {{ s = Second(x)  e = local.f(s) }}> }}
            {FUNCTION} f (x) => (y) {{ y = Third(x) }}""")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[3] x) => (float[3] y) { y = Relu <leak = 0.5> (x) }", r"Relu.*attribute 'leak'"),
        ("g (float[3] x) => (float[3] y) { y = Relu(z)  z = Relu(y) }", "'z' is not an input"),
        ("g (float[3] x) => (float[3] y) { y = Relu(x)  y = Neg(x) }", "'y' is defined twice"),
        ("g (float[3] x) => (float[3] y) { y = Add(x) }", "input 1 is missing"),
        ("g (float[] x) => (float[3] y) { y = Relu(x) }", "input 'x'.*rank is unknown"),
        ("g (float[3] x) => (float[3] y) { y = Softmax <axis = 1> (x) }", "axis 1 is out of range"),
        ('g (float[3] x) => (float[3] y) { y = Gelu <approximate = "fast"> (x) }', "unknown value 'fast'"),
        ("g (float[3] x) => (float[3] y) { y = Relu(x, x) }", "input 1, 'x', is not supported"),
        ("g (float[1, 1, 3] x) => (float[1, 1, 3] y) { y = Conv <pads = [1.0, 1.0]> (x, x) }", "'pads' has the wrong"),
        (
            'g (float[2, 1, 1] x) => (float[2, 2, 1, 1] y) { y = RNN <direction = "bidirectional", '
            'activations = ["Relu"]> (x, x, x) }',
            "too few activations",
        ),
        (
            'g (float[1, 1, 3] x) => (float[1, 1, 3] y) { y = Conv <auto_pad = "VALID", pads = [1, 1]> (x, x) }',
            "pads asks for padding",
        ),
        ("g (float[2, 1, 1] x) => (float[2, 1, 1, 1] y) { y = RNN(x, x, x) }", "number of directions"),
        (
            "g (float[1, 8, 1] x, float[2] w) => (float[1, 2, 2, 2] y) <int64 n = {4}> { y = STFT(x, n, w, n) }",
            "not frame_length",
        ),
    ],
)
def test_malformed_graphs(text, cause):
    with pytest.raises(isobit.Error, match=cause):
        build(text)


def test_extra_outputs_follow_the_models_own():
    text = "g (float[3] x) => (float[3] y) { a = Neg(x)  b = Relu(a)  y = Abs(b) }"
    assert [output.name for output in build(text, outputs=["b", "y"]).outputs] == ["y", "b"]
    assert [output.name for output in build(text, outputs="all").outputs] == ["y", "a", "b"]


def test_an_input_with_an_initializer_is_a_constant():
    model = dense()
    weights = model.graph.initializer[0]
    model.graph.input.append(helper.make_tensor_value_info(weights.name, weights.data_type, weights.dims))
    onnx.checker.check_model(model)
    assert [tensor.name for tensor in isobit.build(model, target="cpu").inputs] == ["x"]
