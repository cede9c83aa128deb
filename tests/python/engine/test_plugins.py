"""Custom ONNX nodes, from Python and from a shared library."""

import dataclasses
import gc
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import isobit
from benchmarks import seeded
from bits import assert_same_bits
from custom_nodes import Graph, plugin
from paths import ROOT


def halves_of(inputs, attributes):
    dtype, (rows, columns) = inputs[0]
    return [(dtype, (rows, (columns + 1) // 2)), (dtype, (rows, columns // 2))]


PRODUCT = plugin("test::Product", lambda x, y: [x * y])
AFFINE = plugin("test::Affine", lambda x, y, a, b: [x * y * a + b])
DEAL = plugin("test::Deal", lambda x: [x[:, ::2], x[:, 1::2]], halves_of)
ALL = [PRODUCT, AFFINE, DEAL]


def values(name, shape, dtype=np.float32):
    return (seeded.normal(name, shape) * 8).astype(dtype)


def mixed(dtype=np.float32):
    """Two plugins on the same operands, one of them with two sets of attributes, between compiled operators."""
    g = Graph(dtype=dtype)
    x, y = g.Neg(g.input("x", ["n", "m"])), g.Transpose(g.input("y", ["m", "n"]))
    product = g.custom("test::Product", x, y)
    first, second = g.custom("test::Affine", x, y, a=2, b=3), g.custom("test::Affine", x, y, a=3, b=2)
    return g.model(product=product, again=product, first=g.Abs(first), both=g.custom("test::Product", first, second))


def mixed_inputs(n, m, dtype=np.float32):
    return {"x": values("x", (n, m), dtype), "y": values("y", (m, n), dtype)}


def mixed_outputs(x, y):
    product = -x * y.T
    first = product * 2 + 3
    return {"product": product, "again": product, "first": abs(first), "both": first * (product * 3 + 2)}


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 64), (np.int32, 256)])
@pytest.mark.parametrize("seed", [None, 1])
def test_plugins_and_attributes_are_told_apart(target, dtype, size, seed):
    built = isobit.build(mixed(dtype), target=target, plugins=ALL, tune="none", schedule_seed=seed)
    loaded = isobit.load(built.serialize(), target=target, plugins=ALL[::-1])
    assert loaded.fingerprint == built.fingerprint
    for shape in [(size, size), (3, 5), (size, size), (0, 2)]:
        inputs = mixed_inputs(*shape, dtype)
        for engine in (built, loaded):
            assert_same_bits(engine.run(inputs), mixed_outputs(**inputs))


def test_several_outputs_with_sizes_that_vary(target):
    g = Graph()
    even, odd = g.custom("test::Deal", g.input("x", ["n", "m"]), results=2)
    _, only_used = g.custom("test::Deal", even, results=2)
    model = g.model(y=g.Concat(odd, even, axis=1), z=only_used, shape=g.Shape(odd))
    engine = isobit.build(model, target=target, plugins=DEAL, tune="none")
    for shape in [(2, 7), (5, 16), (1, 1)]:
        x = values("x", shape)
        expected = {"y": np.hstack([x[:, 1::2], x[:, ::2]]), "z": x[:, 2::4], "shape": np.array(x[:, 1::2].shape)}
        assert engine.output_shapes({"x": x}) == {name: value.shape for name, value in expected.items()}
        assert_same_bits(engine.run({"x": x}), expected)


def test_the_fingerprint_knows_the_plugin_and_each_bit_of_its_attributes():
    def fingerprint(name="test::A", version="1", **attributes):
        g = Graph()
        model = g.model(y=g.custom(name, g.input("x", [2]), **attributes))
        return isobit.build(model, target="cpu", plugins=plugin(name, None, version=version)).fingerprint

    tensors = [np.zeros(2, np.float32), np.zeros(2, np.int32), np.zeros((2, 1), np.float32), np.ones(2, np.float32)]
    choices = [
        1,
        1.0,
        "1",
        [1],
        [1.0],
        ["1"],
        0.0,
        -0.0,
        ["a", "b"],
        ["ab", ""],
        *map(numpy_helper.from_array, tensors),
    ]
    prints = [fingerprint(), fingerprint("test::B"), fingerprint(version="2"), fingerprint(b=1)]
    prints += [fingerprint(a=choice) for choice in choices]
    assert len(set(prints)) == len(prints)
    assert fingerprint(a=1, b=2.0) == fingerprint(b=2.0, a=1)


def test_attributes_arrive_whole_also_after_loading():
    table = np.arange(6, dtype=np.int16).reshape(2, 3)
    given = {"i": -(2**62), "f": 0.5, "s": "né", "raw": b"\xff\0", "one": [7], "fs": [1.0, 2.0], "ss": ["a", ""]}
    g = Graph()
    y = g.custom("test::Spy", g.input("x", [1]), table=numpy_helper.from_array(table), **given)
    g.nodes[-1].attribute.append(helper.make_attribute("none", [], attr_type=onnx.AttributeProto.INTS))
    seen = []
    spy = plugin("test::Spy", lambda x, **attributes: seen.append(attributes) or [x])
    built = isobit.build(g.model(y=y), target="cpu", plugins=spy)
    for engine in (built, isobit.load(built.serialize(), target="cpu", plugins=spy)):
        engine.run({"x": np.ones(1, np.float32)})
        attributes = seen.pop()
        assert_same_bits(attributes.pop("table"), table)
        assert attributes == given | {"raw": "\udcff\0", "one": (7,), "fs": (1.0, 2.0), "ss": ("a", ""), "none": ()}


def test_a_plugin_keeps_its_types_in_half_precision(target):
    def network(product):
        g = Graph()
        hidden = g.linear(g.input("x", ["n", 16]), 16, 16)
        return g.model(hidden=hidden, y=product(g, hidden, g.weights(16)))

    x, model = values("x", (4, 16)), network(lambda g, *operands: g.custom("test::Product", *operands))
    outputs = isobit.build(model, target=target, precision="fp16", plugins=ALL, tune="none").run({"x": x})
    assert_same_bits(outputs["y"], outputs["hidden"] * numpy_helper.to_array(model.graph.initializer[-1]))
    calibrated = isobit.build(model, target=target, precision="fp16", plugins=ALL, tune="none", calibrate={"x": x})
    assert_same_bits(calibrated.run({"x": x}), outputs)


def test_plugins_on_constants_in_a_loop_and_after_a_size_that_depends_on_data(target):
    body = Graph()
    body.input("i", [], np.int64)
    going, state = body.input("going", [], bool), body.input("state", ["k"])
    inner = body.model(going_on=going, next=body.custom("test::Product", state, state)).graph
    g = Graph()
    x = g.input("x", ["n"])
    kept = g.Compress(x, g.Greater(x, g.custom("test::Product", np.float32(0.5), np.float32(2))))
    y = g.Loop(g.input("count", [], np.int64), np.array(True), kept, body=inner)
    engine = isobit.build(g.model(y=g.custom("test::Product", y, kept)), target=target, plugins=ALL, tune="none")
    for count in (2, 0, 1):
        outputs = engine.run({"x": np.float32([2, 1, 3]), "count": np.array(count)})
        assert_same_bits(outputs["y"], np.float32([2, 3]) ** (2**count + 1))


def test_a_chain_of_plugins_shares_its_memory(target):
    g = Graph()
    x = g.input("x", [1024])
    for _ in range(40):
        x = g.Neg(g.custom("test::Product", x, x))
    engine = isobit.build(g.model(y=x), target=target, plugins=ALL, tune="none", workspace=3 * 4096)
    for _ in range(3):
        assert_same_bits(engine.run({"x": np.ones(1024, np.float32)})["y"], -np.ones(1024, np.float32))
    assert len(engine.time_kernels({"x": np.ones(1024, np.float32)})) == len(engine.describe()["kernels"]) == 80


def test_threads_share_an_engine_with_plugins(target):
    engine = isobit.build(mixed(), target=target, plugins=ALL, tune="none")
    batches = [mixed_inputs(n % 7 + 1, 33) for n in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(batches, pool.map(engine.run, batches), strict=True):
            assert_same_bits(outputs, mixed_outputs(**inputs))


def test_a_saved_engine_names_the_plugins_it_needs():
    engine = isobit.build(mixed(), target="cpu", plugins=ALL)
    assert engine.describe()["plugins"] == [{"name": f"test::{name}", "version": "1"} for name in ("Affine", "Product")]
    with pytest.raises(isobit.Error, match="'test::Affine' in version '1', 'test::Product' in version '1'"):
        isobit.load(engine.serialize(), target="cpu")
    with pytest.raises(isobit.Error, match=r"'test::Affine' in version '1' \(the one passed has version '2'\)\."):
        isobit.load(engine.serialize(), target="cpu", plugins=[PRODUCT, dataclasses.replace(AFFINE, version="2")])


def test_a_plugin_goes_before_the_operator_of_its_name_whatever_is_cached(tmp_path):
    g = Graph()
    model, x = g.model(y=g.Relu(g.input("x", [2]))), np.float32([-1, 2])
    for factor in (None, 2, 3, None):
        plugins = factor and plugin("::Relu", lambda x, factor=factor: [x * factor])
        engine = isobit.build(model, target="cpu", plugins=plugins, cache=tmp_path, engine_cache_size=1 << 20)
        assert_same_bits(engine.run({"x": x})["y"], x * factor if factor else np.float32([0, 2]))


def declaring(outputs):
    return [dataclasses.replace(PRODUCT, outputs=outputs)]


@pytest.mark.parametrize(
    ("plugins", "cause"),
    [
        ([], "test.Product.*pass plugins"),
        ([PRODUCT, dataclasses.replace(PRODUCT)], "two plugins are named 'test::Product'"),
        ([dataclasses.replace(PRODUCT, cpu=None)], "node 'product0'.*no code for the CPU"),
        ([3], "plugins holds 3"),
        (["absent.so"], "cannot load the plugins of '.*absent.so'"),
        ([isobit._core.__file__], "does not export isobit_plugins"),
        (declaring(None), "pass outputs="),
        (declaring(lambda inputs, _: []), "declares no output"),
        (declaring(lambda inputs, _: inputs[0]), r"a list of \(dtype, shape\)"),
        (declaring(lambda inputs, _: [("complex64", ())]), "complex64"),
        (declaring(lambda inputs, _: [(np.float32, (-1,))]), "negative"),
        (declaring(lambda inputs, _: [(np.float32, (1,) * 17)]), "too many axes"),
        (declaring(lambda inputs, _: [(np.float32, (inputs[0].shape[0] // 0,))]), "divided a size by 0"),
        (declaring(lambda inputs, _: inputs[: inputs[0].shape[0] == 1]), "compared a size that varies"),
        ([dataclasses.replace(PRODUCT, cpu=lambda inputs, *_: inputs[0])], "'test::Product' returned a value"),
    ],
)
def test_mistakes(plugins, cause):
    g = Graph()
    model = g.model(y=g.custom("test::Product", g.input("x", ["n"]), "x"))
    with pytest.raises(isobit.Error, match=cause):
        isobit.build(model, target="cpu", plugins=plugins).run({"x": np.ones(2, np.float32)})


def test_an_exception_reaches_the_caller_and_spoils_nothing():
    kept = []

    def moody(x):
        kept.append(x)
        if x[0] < 0:
            x[0] = 0
        return [x]

    g = Graph()
    model = g.model(y=g.custom("test::Moody", g.Neg(g.input("x", ["n"]))))
    engine = isobit.build(model, target="cpu", plugins=plugin("test::Moody", moody))
    x = np.ones(1 << 24, np.float32)
    assert_same_bits(engine.run({"x": -x[:2]})["y"], x[:2])
    with pytest.raises(ValueError, match="read-only"):
        engine.run({"x": x})
    assert_same_bits(engine.run({"x": -x[:2]})["y"], x[:2])
    del engine
    gc.collect()
    assert kept[1][-1] == -1


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return tmp_path_factory.mktemp("plugins")


@pytest.fixture
def library(libraries, target):
    """The example, compiled as its first lines say."""
    path = libraries / f"libreglu-{target}.so"
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if target == "cuda" and nvcc is None:
        pytest.skip("no nvcc")
    compiler = [nvcc, "-Xcompiler", "-fPIC", "-arch=native"] if target == "cuda" else ["g++", "-fPIC", "-x", "c++"]
    if not path.exists():
        subprocess.run(
            [*compiler, "-shared", "-Iinclude", "examples/plugin/reglu.cu", "-o", path], cwd=ROOT, check=True
        )
    return path


def gated(**attributes):
    g = Graph()
    return g.model(y=g.Neg(g.custom("example::ReGLU", g.Neg(g.input("x", ["n", "m"])), **attributes)))


def gated_output(x, scale):
    a, b = np.split(-x, 2, axis=1)
    return -(np.float32(scale) * a * np.where(b > 0, b, 0))


def test_the_example_library(target, library, tmp_path):
    engine = isobit.build(gated(scale=0.3), target=target, plugins=[library, library], tune="none")
    for shape in [(3, 10), (300, 1000), (0, 4)]:
        x = values("x", shape)
        assert_same_bits(engine.run({"x": x})["y"], gated_output(x, 0.3))
    with pytest.raises(isobit.Error, match=r"node 'reglu1' \(example::ReGLU\).*even size"):
        engine.run({"x": values("x", (2, 3))})
    with pytest.raises(isobit.Error, match=r"node 'reglu1'.*only attribute"):
        isobit.build(gated(size=1), target=target, plugins=library)
    x = values("x", (2, 4))
    assert_same_bits(pickle.loads(pickle.dumps(engine)).run({"x": x})["y"], gated_output(x, 0.3))
    engine.save(tmp_path / "gated.isobit")
    command = ["inspect", tmp_path / "gated.isobit", "--target", target, "--plugins", library, "--json"]
    described = json.loads(subprocess.check_output([sys.executable, "-m", "isobit", *command]))
    assert described["plugins"] == [{"name": "example::ReGLU", "version": "1"}]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("language", ["python", "c"])
def test_a_side_stream_and_an_outer_cuda_graph(target, library, language):
    import torch

    if language == "c":
        model, plugins, given = gated(scale=2.0), library, {"x": values("x", (64, 128))}
    else:
        model, plugins, given = mixed(), ALL, mixed_inputs(64, 64)
    engine = isobit.build(model, target=target, plugins=plugins, tune="none")
    expected = engine.run(given)
    sources = {name: torch.from_numpy(x).cuda() for name, x in given.items()}
    inputs = {name: torch.zeros_like(x) for name, x in sources.items()}
    out = {name: torch.zeros(y.shape, device="cuda") for name, y in expected.items()}

    def run():
        for name, x in sources.items():
            inputs[name].copy_(x)
        engine.run(inputs, out=out)

    def check_and_clear():
        torch.cuda.synchronize()
        assert_same_bits({name: y.cpu().numpy() for name, y in out.items()}, expected)
        for tensor in [*inputs.values(), *out.values()]:
            tensor.zero_()
        torch.cuda.synchronize()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    for turn in range(4):
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            run()
            # The first runs allocate and load code, which may wait.
            assert turn < 2 or not side.query()
        check_and_clear()
    with torch.cuda.graph(graph, stream=side):
        run()
    for _ in range(2):
        graph.replay()
        check_and_clear()
