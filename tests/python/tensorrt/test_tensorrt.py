"""Scripts in the styles of TensorRT 8 and 10 give the bits of isobit.build."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import cuda_driver
import graphs
import isobit
import isobit.tensorrt as trt
from benchmarks import seeded
from bits import assert_same_bits

LOGGER = trt.Logger(trt.Logger.WARNING)
EXPLICIT_BATCH = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
X = seeded.normal("x", (3, 8))


@pytest.fixture(params=["host", "cuda-primary", "cuda-own"])
def memory(request):
    if (request.param == "host") != (isobit.gpu_architecture() is None):
        pytest.skip("the addresses are the host's exactly if there is no GPU")
    if request.param == "cuda-own":
        with cuda_driver.own_context():
            yield cuda_driver.Driver()
    else:
        yield cuda_driver.Host() if request.param == "host" else cuda_driver.Torch()


def parsed(model, flags=0):
    builder = trt.Builder(LOGGER)
    network = builder.create_network(flags)
    assert trt.OnnxParser(network, LOGGER).parse(model.SerializeToString())
    return builder, network, builder.create_builder_config()


def add_profile(builder, config, **ranges):
    profile = builder.create_optimization_profile()
    for name, shapes in ranges.items():
        profile.set_shape(name, *shapes)
    return config.add_optimization_profile(profile)


def engine_of(model):
    builder, network, config = parsed(model)
    config.builder_optimization_level = 0
    return builder.build_engine(network, config)


def expected(model, inputs, **options):
    return isobit.build(model, tune="none", **options).run(inputs)


def upload(memory, array):
    address = memory.allocate(array.nbytes)
    memory.upload(address, array)
    return address


@pytest.mark.filterwarnings("ignore:max_")
def test_a_script_for_tensorrt_8(memory, tmp_path):
    model, image = graphs.convnet(), seeded.normal("image", (2, 3, 33, 31))
    with (
        trt.Builder(LOGGER) as builder,
        builder.create_network(EXPLICIT_BATCH) as network,
        builder.create_builder_config() as config,
        trt.OnnxParser(network, LOGGER) as parser,
    ):
        trt.init_libnvinfer_plugins(LOGGER, "")
        builder.max_batch_size = 1
        config.max_workspace_size = 1 << 10
        config.builder_optimization_level = 0
        if builder.platform_has_fast_fp16:
            config.flags |= 1 << int(trt.BuilderFlag.FP16)
        assert parser.parse(model.SerializeToString())
        shape = network.get_input(0).shape
        shape[0] = 2
        network.get_input(0).shape = shape
        with builder.build_engine(network, config) as built:
            (tmp_path / "model.trt").write_bytes(built.serialize())

    with trt.Runtime(LOGGER) as runtime:
        engine = runtime.deserialize_cuda_engine((tmp_path / "model.trt").read_bytes())
    bindings = []
    for binding in engine:
        size = trt.volume(engine.get_binding_shape(binding)) * engine.max_batch_size
        bindings.append(memory.allocate(size * np.dtype(trt.nptype(engine.get_binding_dtype(binding))).itemsize))
    assert [engine.binding_is_input(i) for i in range(engine.num_bindings)] == [True, False]
    reference = isobit.build(model, precision="fp16", tune="none", shapes={"x": image.shape})
    with engine.create_execution_context() as context:
        for run, x in enumerate([image, -image, 2 * image, 3 * image]):
            memory.upload(bindings[engine["x"]], x)
            if run % 2:
                assert context.execute_v2(bindings)
            else:
                assert context.execute_async_v2(bindings=bindings, stream_handle=memory.stream)
            y = memory.download(bindings[engine.get_binding_index("y")], context.get_binding_shape(1), np.float32)
            assert_same_bits(y, reference.run({"x": x})["y"])


@pytest.mark.filterwarnings("ignore:set_")
def test_a_script_for_tensorrt_10(memory, tmp_path):
    onnx.save(graphs.encoder(), tmp_path / "model.onnx", save_as_external_data=True)
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    assert trt.OnnxParser(network, LOGGER).parse_from_file(str(tmp_path / "model.onnx"))
    assert [network.get_input(i).shape for i in range(network.num_inputs)] == [(-1, -1, 64), (-1, -1)]
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 10)
    config.set_flag(trt.BuilderFlag.FP16)
    config.builder_optimization_level = 0
    config.set_timing_cache(config.create_timing_cache(b""), ignore_mismatch=False)
    ranges = {"x": [(1, 1, 64), (2, 16, 64), (4, 40, 64)], "mask": [(1, 1), (2, 16), (4, 40)]}
    add_profile(builder, config, **ranges)
    plan = builder.build_serialized_network(network, config)
    with config.get_timing_cache().serialize() as timings:
        (tmp_path / "timing.cache").write_bytes(timings)

    engine = trt.Runtime(LOGGER).deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    assert (outputs, engine.get_tensor_dtype("mask")) == (["y", "tokens"], trt.int64)
    assert engine.get_tensor_profile_shape("mask", 0) == ranges["mask"]
    assert context.get_tensor_shape("tokens") == (-1, -1, 64)
    reference = isobit.build(tmp_path / "model.onnx", precision="fp16", tune="none", shapes=ranges)
    assert isobit.load(plan).fingerprint == reference.fingerprint
    for lengths in ([5, 9], [40], [5, 9], [9, 5], [1, 2, 3, 4]):
        inputs = graphs.encoder_inputs(lengths)
        for name, array in inputs.items():
            assert context.set_input_shape(name, array.shape)
            context.set_tensor_address(name, upload(memory, array))
        for name in outputs:
            size = trt.volume(context.get_tensor_shape(name)) * engine.get_tensor_dtype(name).itemsize
            context.set_tensor_address(name, memory.allocate(size))
        assert context.execute_async_v3(stream_handle=memory.stream)
        for name, wanted in reference.run(inputs).items():
            address, dtype = context.get_tensor_address(name), trt.nptype(engine.get_tensor_dtype(name))
            assert_same_bits(memory.download(address, context.get_tensor_shape(name), dtype), wanted)


def test_each_profile_has_bindings_of_its_own(memory):
    builder, network, config = parsed(graphs.dense())
    assert [add_profile(builder, config, x=[(n, 8), (n, 8), (n + 1, 8)]) for n in (1, 3)] == [0, 1]
    engine = builder.build_engine(network, config)
    assert (engine.num_bindings, engine.get_binding_name(3), engine["x [profile 1]"]) == (4, "y [profile 1]", 2)
    context = engine.create_execution_context()
    with pytest.raises(isobit.Error, match=r"profile 0 takes \(1, 8\) to \(2, 8\)"):
        context.set_binding_shape(0, X.shape)
    context.set_optimization_profile_async(1, memory.stream)
    context.set_binding_shape(2, X.shape)
    bindings = [0, 0, upload(memory, X), memory.allocate(60)]
    context.execute_v2(bindings)
    assert_same_bits(memory.download(bindings[3], (3, 5), np.float32), expected(graphs.dense(), {"x": X})["y"])


def test_an_allocator_learns_a_shape_that_depends_on_data(memory):
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, old, size, alignment):
            self.address = memory.allocate(size)
            return self.address

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    g = graphs.Graph()
    context = engine_of(g.model(y=g.NonZero(g.Relu(g.input("x", [3, 8]))))).create_execution_context()
    assert (context.get_tensor_shape("y"), context.get_max_output_size("y")) == ((2, -1), 2 * 24 * 8)
    allocator = Allocator()
    context.set_output_allocator("y", allocator)
    for x in (X, X - 1):
        context.set_tensor_address("x", upload(memory, x))
        context.execute_async_v3(memory.stream)
        assert_same_bits(memory.download(allocator.address, allocator.shape, np.int64), np.array(np.nonzero(x > 0)))


def test_a_run_that_lacks_something_says_what(memory):
    context = engine_of(graphs.dense()).create_execution_context()
    assert (context.infer_shapes(), context.all_binding_shapes_specified) == (["x"], False)
    with pytest.raises(isobit.Error, match=r"\['x'\] are not set"):
        context.execute_async_v3(memory.stream)
    context.set_input_shape("x", X.shape)
    context.set_tensor_address("y", memory.allocate(60))
    with pytest.raises(isobit.Error, match="'x' has no address"):
        context.execute_async_v3(memory.stream)
    with pytest.raises(isobit.Error, match=r"no tensor 'z'; its tensors are \['x', 'y'\]"):
        context.set_tensor_address("z", 256)
    with pytest.raises(isobit.Error, match="there are 3 bindings"):
        context.execute_v2([256, 512, 1024])
    context.set_tensor_address("x", upload(memory, X))
    context.execute_async_v3(memory.stream)
    y = memory.download(context.get_tensor_address("y"), (3, 5), np.float32)
    assert_same_bits(y, expected(graphs.dense(), {"x": X})["y"])


def test_bindings_of_int64_get_a_warning(memory):
    g = graphs.Graph(dtype=np.int64)
    context = engine_of(g.model(y=g.Cast(g.input("x", [2]), to=onnx.TensorProto.FLOAT))).create_execution_context()
    with pytest.warns(UserWarning, match="'x' is int64"):
        context.execute_v2([upload(memory, np.array([1, 2])), memory.allocate(8)])


def test_a_stream_of_another_context_is_refused(gpu):
    primary = cuda_driver.Torch()
    engine = isobit.build(graphs.dense(), target=gpu, tune="none")
    with cuda_driver.own_context():
        with pytest.raises(isobit.Error, match="stream belongs to another CUDA context"):
            engine.run({"x": X}, stream=cuda_driver.Driver().stream)
        with pytest.raises(isobit.Error, match="another CUDA context is current"):
            engine.run({"x": X})
        y = engine.run({"x": X}, stream=primary.stream)
    assert_same_bits(y, engine.run({"x": X}))


def test_an_engine_may_be_freed_after_its_context(gpu):
    """As with pycuda.autoinit at exit. A new context may then have the handle and the addresses of the old."""
    script = """
import numpy as np, cuda_driver, graphs, isobit
x = np.ones((3, 8), np.float32)
with cuda_driver.own_context():
    old = isobit.build(graphs.dense(), target="cuda", tune="none")
    y = [old.run({"x": x})["y"] for _ in range(3)][-1]
with cuda_driver.own_context():
    new = isobit.load(old.serialize())
    new.run({"x": x})
    del old
    assert (new.run({"x": x})["y"] == y).all()
del new
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def test_a_captured_run_keeps_its_memory_when_the_context_moves_on(gpu):
    import torch

    model, inputs = graphs.convnet(), {"x": seeded.normal("image", (1, 3, 33, 31))}
    engine = engine_of(model)
    context, graph = engine.create_execution_context(), torch.cuda.CUDAGraph()
    x, y = torch.from_numpy(inputs["x"]).cuda(), torch.zeros(1, 50, device="cuda")
    large_x, large_y = torch.zeros(64, 3, 33, 31, device="cuda"), torch.zeros(64, 50, device="cuda")

    def run(context, x, y):
        context.set_input_shape("x", x.shape)
        context.execute_async_v2([x.data_ptr(), y.data_ptr()], torch.cuda.current_stream().cuda_stream)

    with torch.cuda.graph(graph):
        run(context, x, y)  # the very first run
    run(context, large_x, large_y)
    # More than the idle memory that a GPU keeps: what the first run used would now be freed.
    for batch in range(65, 2000, 97):
        run(context, torch.zeros(batch, 3, 33, 31, device="cuda"), torch.zeros(batch, 50, device="cuda"))
    graph.replay()
    assert_same_bits(y.cpu().numpy(), expected(model, inputs)["y"])


@pytest.mark.parametrize("path", ["model.onnx", "absent.onnx", "."])
def test_the_parser_reads_its_bytes_and_finds_weights_by_the_path(tmp_path, path):
    g = graphs.Graph()
    model = g.model(y=g.Mul(g.input("x", [4]), np.full(4, 5, np.float32)))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    edited = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    edited.graph.node[0].op_type = "Add"
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    assert not trt.OnnxParser(network, LOGGER).parse(edited.SerializeToString())
    with pytest.raises(isobit.Error, match="external"):
        isobit.build(edited)
    assert trt.OnnxParser(network, LOGGER).parse(edited.SerializeToString(), str(tmp_path / path))
    engine = isobit.load(bytes(builder.build_serialized_network(network, builder.create_builder_config())))
    assert engine.run({"x": np.ones(4, np.float32)})["y"].tolist() == [6] * 4


def test_the_parser_keeps_its_errors(capsys):
    g = graphs.Graph()
    builder = trt.Builder(LOGGER)
    network = builder.create_network()
    parser = trt.OnnxParser(network, LOGGER)
    assert not parser.parse(g.model(y=g.Frobnicate(g.input("x", [2]))).SerializeToString())
    assert not parser.parse_from_file("missing.onnx")
    errors = [parser.get_error(i) for i in range(parser.num_errors)]
    assert ["Frobnicate" in str(errors[0]), "missing.onnx" in errors[1].desc(), len(errors)] == [True, True, 2]
    assert "Frobnicate" in capsys.readouterr().err
    with pytest.raises(isobit.Error, match="holds no model"):
        builder.build_serialized_network(network, builder.create_builder_config())


def test_a_logger_of_ones_own_gets_the_messages():
    class Collector(trt.ILogger):
        def __init__(self):
            trt.ILogger.__init__(self)
            self.messages = []

        def log(self, severity, msg):
            self.messages.append((severity, msg))

    logger = Collector()
    assert not trt.OnnxParser(trt.Builder(logger).create_network(), logger).parse(b"not a model")
    assert [severity for severity, _ in logger.messages] == [trt.ILogger.Severity.ERROR]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("network.add_input('x', trt.float32, (1, 8))", "Export the model to ONNX"),
        ("network.add_convolution_nd", "Export the model to ONNX"),
        ("network.get_layer(0).set_input(0, None)", "Export the model to ONNX"),
        ("trt.IConvolutionLayer", "Export the model to ONNX"),
        ("network.mark_output('y')", "not a tensor of this network"),
        ("network.get_output(0).shape = (1, 9)", "follows from those of the inputs"),
        ("network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC8)", "row-major"),
        ("network.get_input(0).dynamic_range = (-1, 1)", "calibrator's batches"),
        ("config.default_device_type = trt.DeviceType.DLA", "no back end for the DLA"),
        ("config.set_flag(trt.BuilderFlag.STRIP_PLAN)", "holds all its weights"),
        ("config.flags = 1 << int(trt.BuilderFlag.FP4)", "no 4-bit floats"),
        ("trt.Runtime(LOGGER).deserialize_cuda_engine(b'ftrt' + bytes(99))", "TensorRT's own.*from the ONNX model"),
        ("trt.Runtime(LOGGER).deserialize_cuda_engine(memoryview(b'ptrt' + bytes(99)))", "TensorRT's own"),
        ("config.builder_optimisation_level = 1", "nearest is 'builder_optimization_level'"),
        ("trt.BuilderFlag.fp16", "nearest is 'FP16'"),
        ("trt.OnnxParse", "nearest is 'OnnxParser'"),
    ],
)
def test_what_is_not_supported_says_what_to_do(statement, words):
    _, network, config = parsed(graphs.dense())
    with pytest.raises(isobit.Error, match=words):
        exec(statement, globals(), {"network": network, "config": config})


def test_a_setting_without_effect_warns_once_at_the_callers_line():
    _, _, config = parsed(graphs.dense())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            config.clear_flag(trt.BuilderFlag.TF32)
            config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1)
            config.set_tactic_sources(config.get_tactic_sources() | 1 << int(trt.TacticSource.CUDNN))
    settings = ["BuilderFlag.SPARSE_WEIGHTS", "profiling_verbosity", "set_memory_pool_limit", "set_tactic_sources"]
    assert [(str(w.message).split(" has no effect: ")[0], w.filename) for w in caught] == [
        (s, __file__) for s in settings
    ]
    assert not hasattr(config, "set_device_type")


def test_flags_choose_the_precision():
    builder, network, config = parsed(graphs.dense())
    config.set_flag(trt.BuilderFlag.BF16)
    plan = builder.build_serialized_network(network, config)
    assert isobit.load(plan).describe()["precision"] == "bf16"
    _, typed, _ = parsed(graphs.dense(), 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    with pytest.raises(isobit.Error, match="strongly typed"):
        builder.build_serialized_network(typed, config)


def test_the_older_spellings_of_version_8():
    assert trt.ProfilingVerbosity.VERBOSE is trt.ProfilingVerbosity.DETAILED
    assert trt.EngineCapability.DEFAULT is trt.EngineCapability.STANDARD
    context = engine_of(graphs.dense((3, 8))).create_execution_context()
    with pytest.raises(isobit.Error, match="has no address"):
        context.execute_async(1, [0, 0], 0, None)
    with pytest.raises(isobit.Error, match="record an event"):
        context.execute_async_v2([0, 0], 0, input_consumed=1)
    context.__del__()


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]], ids=["file", "module"])
def test_the_alias_reaches_a_program_s_workers(program, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, sys, tensorrt\n"
        "def work(): print(tensorrt.__name__, sys.argv[1:])\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    command = [sys.executable, "-m", "isobit.tensorrt", *program, "-m"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "isobit.tensorrt ['-m']\n"


def test_a_flag_may_be_shifted_by_its_value():
    typed = trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
    builder, network, config = parsed(graphs.dense(), 1 << typed.value)
    config.flags = 1 << trt.BuilderFlag.FP16.value
    assert network.get_flag(typed)
    assert config.get_flag(trt.BuilderFlag.FP16)
    assert trt.tensorrt.DataType(0) == trt.float32
    assert trt.Dims4(1, 3, 8, 8) == trt.Dims4((1, 3, 8, 8)) == (1, 3, 8, 8)
    with pytest.raises(isobit.Error, match="no known flag"):
        builder.create_network(1 << 9)


@pytest.mark.parametrize("replacement", [graphs.dense((2, 16)), None], ids=["replaced", "deleted"])
def test_a_file_that_changes_after_parsing_is_refused(tmp_path, replacement):
    path, builder = tmp_path / "model.onnx", trt.Builder(LOGGER)
    network = builder.create_network()
    onnx.save(graphs.dense(), path)
    assert trt.OnnxParser(network, LOGGER).parse_from_file(str(path))
    onnx.save(replacement, path) if replacement else path.unlink()
    with pytest.raises(isobit.Error, match="changed since it was parsed"):
        builder.build_serialized_network(network, builder.create_builder_config())


def test_an_output_without_a_bound_names_the_way_to_run_it():
    g = graphs.Graph()
    model = g.model(y=g.Expand(g.input("x", [1]), g.input("size", [1], np.int64)))
    with pytest.raises(isobit.Error, match="without a bound"):
        engine_of(model).create_execution_context().get_max_output_size("y")
