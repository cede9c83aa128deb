"""The five things on which a tensor's bits do not depend, on whole models."""

import concurrent.futures
import ctypes
import functools
import platform
import random

import numpy as np
import onnx
import pytest

import graphs
import isobit
import workload
from benchmarks import seeded
from bits import PRECISIONS, assert_same_bits, cpu_instruction_sets, schedule_of


class Subject:
    """A model at one precision on one target, with the result of its plain schedule."""

    def __init__(self, name, precision, target):
        self.name, self.target = name, target
        self.model = workload.model(name)
        self.inputs = workload.inputs(name, 2 if name in workload.SMALL else 1)
        self.options = {"target": target, "precision": precision}
        self.engine = self.build()
        self.expected = self.engine.run(self.inputs)
        assert np.isfinite(self.expected["y"]).all()

    def build(self, model=None, **options):
        defaults = {"shapes": workload.shapes_of(self.inputs), "tune": "none"}
        return isobit.build(model or self.model, **(self.options | defaults | options))

    def check(self, engine, note=""):
        assert_same_bits(engine.run(self.inputs), self.expected, note)


@pytest.fixture(params=workload.EVERY)
def name(request):
    return request.param


@pytest.fixture(params=["model", "fp16"])
def subject(request, name, target):
    return _subject(name, request.param, target)


_subject = functools.lru_cache(maxsize=8)(Subject)


# 1. The tuner, the cache, the workspace limit, save and load.


def test_tuning_and_the_cache(subject, tmp_path):
    for note, tune in (("cold", "fast"), ("warm", "fast"), ("full", "full")):
        engine = subject.build(tune=tune, cache=tmp_path)
        subject.check(engine, note)
        assert engine.fingerprint == subject.engine.fingerprint


def test_a_damaged_cache(target, tmp_path):
    subject = _subject("convnet", "fp16", target)
    subject.build(tune="full", cache=tmp_path)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[::-1])
    subject.check(subject.build(tune="full", cache=tmp_path))


def test_the_workspace_limit(subject):
    limit = subject.engine.describe()["memory"]["workspace"]
    engine = subject.build(workspace=limit, tune="fast")
    assert engine.describe()["memory"]["workspace"] <= limit
    subject.check(engine)


def test_a_large_output_lends_its_memory_wherever_it_lies(target):
    g = graphs.Graph()
    hidden = g.linear(g.Relu(g.linear(g.input("x", ["rows", 16]), 16, 256)), 256, 32)
    model = g.model(y=g.linear(hidden, 32, 512))
    engine = isobit.build(model, target=target, precision="fp16", shapes={"x": [(1, 16), (1024, 16), (1024, 16)]})
    assert min(buffer["offset"] for buffer in engine.describe()["memory"]["buffers"]) < 0
    x = seeded.normal("x", (1024, 16))
    expected = np.concatenate([engine.run({"x": rows})["y"] for rows in np.split(x, 8)])
    results = [engine.run({"x": x})["y"] for _ in range(3)]
    for start in (1, 7):
        room = np.full(expected.size + 64, 5, np.float32)
        results.append(engine.run({"x": x}, out={"y": room[start:][: expected.size].reshape(expected.shape)})["y"])
        assert {*room[:start], *room[start + expected.size :]} == {5}
    for y in results:
        assert_same_bits(y, expected)


@pytest.mark.parametrize("name", [*workload.SMALL, pytest.param("resnet50", marks=pytest.mark.full)])
def test_ten_random_schedules_saved_and_loaded(name, target, tmp_path):
    subject = _subject(name, "fp16", target)
    zeros = {key: np.zeros_like(x) for key, x in subject.inputs.items()}
    from_zeros = subject.engine.run(zeros)
    schedules = set()
    for seed in range(10):
        built = subject.build(schedule_seed=seed, cache=False)
        built.save(tmp_path / "engine.isobit")
        loaded = isobit.load(tmp_path / "engine.isobit", target=target, cache=False)
        schedules.add(schedule_of(built))
        for note, engine in ((f"seed {seed}", built), (f"seed {seed}, loaded", loaded)):
            subject.check(engine, note)
            assert_same_bits(engine.run(zeros), from_zeros, f"{note}, zeros")
            assert engine.fingerprint == subject.engine.fingerprint
    assert len(schedules) >= 5


def test_random_schedules(subject):
    for seed in (11, 12):
        subject.check(subject.build(schedule_seed=seed), f"seed {seed}")


# 2. Fusion, layout, other outputs and consumers, names, the order of nodes and of operands.


def test_gelu_with_and_without_a_second_output(target):
    shape = [1, 24, 28, 29]
    inputs = {"x": seeded.uniform("gelu", shape, 3, 7).astype(np.float16)}

    def model(both):
        g = graphs.Graph(opset=14, dtype=np.float16)
        x = g.input("x", shape)
        negated = g.Neg(g.gelu(x))
        return g.model(sum=g.Add(x, negated), negated=negated) if both else g.model(sum=g.Add(negated, x))

    expected = isobit.build(model(both=False), target=target).run(inputs)
    assert expected["sum"].any()
    assert_same_bits(isobit.build(model(both=True), target=target).run(inputs), expected)
    for both in (False, True):
        everything = isobit.build(model(both), target=target, outputs="all").run(inputs)
        assert {"div0_out", "erf1_out", "add2_out", "mul3_out", "mul4_out"} <= everything.keys()
        assert_same_bits(everything, expected)


def inner_tensors(model):
    layers = ("Conv", "MatMul", "Gemm", "BatchNormalization", "Softmax", "Erf", "Tanh", "ReduceMean", "Relu")
    return [node.output[0] for node in model.graph.node if node.op_type in layers and node.output[0] != "y"]


def test_other_outputs(subject):
    everything = subject.build(outputs="all").run(subject.inputs)
    assert_same_bits(everything, subject.expected, "all outputs")
    some = inner_tensors(subject.model)[1::3]
    selection = subject.build(outputs=some).run(subject.inputs)
    assert selection.keys() == {*some, *subject.expected}
    assert_same_bits(everything, selection, "some outputs")


def test_more_consumers(subject):
    model = onnx.ModelProto()
    model.CopyFrom(subject.model)
    for index, tensor in enumerate(inner_tensors(model)[::2]):
        model.graph.node.append(onnx.helper.make_node("Abs", [tensor], [f"extra{index}"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"extra{index}", onnx.TensorProto.FLOAT, None))
    subject.check(subject.build(model))


def rewritten(original):
    """The same computation with other names, another order of nodes, and sums and products the other way round."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    ports = {"", *(port.name for port in (*graph.input, *graph.output))}

    def rename(name):
        return name if name in ports else name[::-1] + "'"

    for item in (*graph.initializer, *graph.value_info):
        item.name = rename(item.name)
    generator, depth, nodes = random.Random(0), {}, []
    for index, node in enumerate(graph.node):
        node.name = f"renamed{-index}"
        node.input[:] = [rename(x) for x in (node.input[::-1] if node.op_type in ("Add", "Mul") else node.input)]
        node.output[:] = [rename(x) for x in node.output]
        level = max((depth.get(x, 0) for x in node.input), default=0) + generator.uniform(0.1, 10)
        depth |= dict.fromkeys(node.output, level)
        nodes.append((level, node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(onnx.NodeProto.FromString(node) for _, node in sorted(nodes))
    return model


def test_names_and_orders(subject):
    subject.check(subject.build(rewritten(subject.model)))


# 3. The shape profile, the batch size, a sample's place and its neighbours.


def test_the_shape_profile(subject):
    shapes = workload.shapes_of(subject.inputs)
    ranged = {key: [(n, *shape[1:]) for n in (1, 4, 9)] for key, shape in shapes.items()}
    larger = {key: (7, *shape[1:]) for key, shape in shapes.items()}
    for note, profile in (("no profile", None), ("a range", ranged), ("two profiles", [larger, shapes])):
        subject.check(subject.build(shapes=profile), note)


def test_the_batch(subject):
    count = 19 if subject.name in workload.SMALL else 3
    samples = workload.inputs(subject.name, count)
    engine = subject.build(shapes=None)

    def run(rows):
        return engine.run({key: x[rows] for key, x in samples.items()})["y"]

    together = run(np.arange(count))
    assert len({isobit.digest(row) for row in together}) == count
    for rows in ([0], [count - 1], [2, 0], np.arange(count)[::-1]):
        assert_same_bits(run(rows), together[rows], f"rows {rows}")
    static = subject.build(shapes=workload.shapes_of(samples), schedule_seed=5)
    assert_same_bits(static.run(samples)["y"], together, "a static batch")
    for x in samples.values():
        x[0::2] = np.nan if x.dtype.kind == "f" else 0
    assert_same_bits(run(np.arange(count))[1::2], together[1::2], "beside NaN")


# 4. Padding at the end of a sequence.


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("masked", [-1e4, -1e12, float(np.finfo(np.float32).min)])
def test_padding(target, precision, masked):
    emulations = [None, "sm_90"] if target == "cpu" and precision != "model" else [None]
    for emulate in emulations:
        engine = isobit.build(graphs.encoder(masked), target=target, precision=precision, emulate=emulate, tune="none")
        lengths = [1, 15, 16, 33, 64, 129, 257]
        batch = graphs.encoder_inputs(lengths, padded=300)
        together = engine.run(batch)
        assert np.isfinite(together["y"]).all()
        for row, length in enumerate(lengths):
            alone = engine.run({key: x[row : row + 1, :length] for key, x in batch.items()})
            assert_same_bits(alone["tokens"][0], together["tokens"][row, :length], f"tokens of length {length}")
            assert_same_bits(alone["y"][0], together["y"][row], f"the mean of length {length}")


# 5. Threads, vector width, streams and the run.


def test_threads(subject):
    for threads in (1, 3, 7):
        subject.check(subject.build(threads=threads), f"{threads} threads")


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_vector_width(name, precision, monkeypatch):
    subject = _subject(name, precision, "cpu")
    for instruction_set in cpu_instruction_sets():
        monkeypatch.setenv("ISOBIT_CPU_ISA", instruction_set)
        subject.check(subject.build(), instruction_set)


def test_repeated_and_concurrent_runs(subject):
    dirty = {key: np.full_like(x, np.nan if x.dtype.kind == "f" else 1) for key, x in subject.inputs.items()}

    def run_after_other_work(_):
        subject.engine.run(dirty)
        subject.check(subject.engine)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(run_after_other_work, range(6)))


def test_streams(gpu, name):
    import torch

    subject = _subject(name, "fp16", gpu)
    inputs = {key: torch.from_numpy(x).cuda() for key, x in subject.inputs.items()}
    streams = [torch.cuda.Stream() for _ in range(3)]
    results = [subject.engine.run(inputs, stream=stream)["y"] for stream in streams * 4]
    torch.cuda.synchronize()
    for y in results:
        assert_same_bits(y.cpu().numpy(), subject.expected["y"])


@pytest.fixture(params=["flush to zero", "round upwards"])
def odd_floating_point_mode(request):
    """A function that turns the mode on or off for this thread."""
    if request.param == "flush to zero":
        import torch

        return torch.set_flush_denormal
    upwards = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    return lambda on: ctypes.CDLL("libm.so.6").fesetround(upwards * on)


def test_the_floating_point_mode_of_the_host(target, odd_floating_point_mode):
    g = graphs.Graph()
    x = g.input("x", [64, 8, 9, 9])
    filters = g.Mul(g.weights(16, 8, 3, 3), 0.3)
    model = g.model(y=g.batch_norm(g.Conv(x, filters), 16), tiny=g.Conv(g.Mul(x, 1e-39), filters))
    inputs = {"x": seeded.normal("x", (64, 8, 9, 9))}
    expected = isobit.build(model, target=target, cache=False).run(inputs)
    assert expected["tiny"].any()
    odd_floating_point_mode(True)
    try:
        actual = isobit.build(model, target=target, cache=False).run(inputs)
    finally:
        odd_floating_point_mode(False)
    assert_same_bits(actual, expected)
