"""Scripts that look into a parsed network, change it, or derive from TensorRT's classes."""

import json
import re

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
X = seeded.normal("x", (3, 8))


class Script:
    def __init__(self, model):
        self.builder = trt.Builder(LOGGER)
        self.network, self.config = self.builder.create_network(0), self.builder.create_builder_config()
        self.config.builder_optimization_level = 0
        self.parser = trt.OnnxParser(self.network, LOGGER)
        assert self.parser.parse(model.SerializeToString())

    def plan(self):
        return self.builder.build_serialized_network(self.network, self.config)

    def engine(self):
        return isobit.load(self.plan())


def direct(model, **options):
    return isobit.build(model, tune="none", **options)


@pytest.fixture
def memory():
    return cuda_driver.Torch() if isobit.gpu_architecture() else cuda_driver.Host()


def test_layers_are_the_model_s_nodes():
    network = Script(graphs.dense()).network
    kinds = [trt.LayerType.MATRIX_MULTIPLY, trt.LayerType.ELEMENTWISE, trt.LayerType.ACTIVATION, trt.LayerType.IDENTITY]
    assert [(layer.name, layer.type) for layer in network] == [
        *zip(["matmul0", "add1", "relu2", "y"], kinds, strict=True)
    ]
    product = network.get_layer(0)
    assert product.get_input(0) is network.get_input(0)
    assert product.get_output(0) is network[1].get_input(0)
    assert [(x.shape, x.dtype) for x in (product.get_input(1), product.get_output(0))] == [
        ((8, 5), trt.float32),
        ((-1, 5), trt.float32),
    ]
    assert [layer.get_output(0).is_network_output for layer in network] == [False, False, False, True]


@pytest.mark.parametrize("statement", ["layer.precision = trt.float32", "layer.set_output_type(0, trt.float32)"])
def test_a_layer_stays_in_float32(statement):
    script = Script(graphs.dense())
    script.config.set_flag(trt.BuilderFlag.FP16)
    script.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    plain, layer = script.engine().fingerprint, script.network.get_layer(0)
    layer.name = "renamed"
    exec(statement)
    assert script.engine().fingerprint == direct(graphs.dense(), precision="fp16", keep_fp32=["matmul0"]).fingerprint
    assert script.engine().fingerprint != plain
    layer.reset_output_type(0)
    layer.precision = trt.float16
    with pytest.warns(UserWarning, match="other than float32 has no effect") as caught:
        assert script.engine().fingerprint == plain
    assert caught[0].filename == __file__


def test_an_inner_tensor_s_type_is_its_layer_s():
    script = Script(graphs.dense())
    script.config.set_flag(trt.BuilderFlag.FP16)
    script.network.get_layer(0).get_output(0).dtype = trt.float32
    assert script.engine().fingerprint == direct(graphs.dense(), precision="fp16", keep_fp32=["matmul0"]).fingerprint


def test_outputs_are_marked_unmarked_and_renamed():
    script = Script(graphs.dense())
    network = script.network
    network.unmark_output(network.get_output(0))
    with pytest.raises(isobit.Error, match="no output; call mark_output"):
        script.plan()
    for index in (1, 0, 1):
        network.mark_output(network.get_layer(index).get_output(0))
    network.get_input(0).name = network.get_output(0).name = "image"
    with pytest.raises(isobit.Error, match="one name"):
        script.plan()
    network.get_output(0).name = "sum"
    profile = script.builder.create_optimization_profile()
    profile.set_shape("image", (1, 8), (2, 8), (3, 8))
    script.config.add_optimization_profile(profile)
    outputs, wanted = script.engine().run({"image": X}), direct(graphs.dense(), outputs="all").run({"x": X})
    assert list(outputs) == ["sum", "matmul0_out"]
    assert_same_bits(outputs, {"sum": wanted["add1_out"], "matmul0_out": wanted["matmul0_out"]})


@pytest.mark.parametrize(("shape", "result"), [((3, 8), (3, 5)), ((-1, 8), (-1, 5)), ((1, 3, 8), (1, 3, 5))])
def test_an_input_takes_another_shape_than_the_model_declares(shape, result):
    script = Script(graphs.dense((1, 8)))
    script.network.get_input(0).shape = shape
    assert script.network.get_output(0).shape == script.network.get_layer(0).get_output(0).shape == result
    y = script.engine().run({"x": X.reshape(shape)})["y"]
    assert_same_bits(y.reshape(3, 5), direct(graphs.dense()).run({"x": X})["y"])


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("dtype", [trt.float16, trt.bfloat16, trt.uint8])
def test_another_type_is_a_cast_in_the_model(dtype, precision):
    script, g = Script(graphs.dense()), graphs.Graph()
    script.config.flags = (precision == "fp16") << int(trt.BuilderFlag.FP16)
    script.network.get_input(0).dtype, script.network.get_output(0).dtype = dtype, trt.float16
    x = g.Cast(g.input("x", ["batch", 8], trt.nptype(dtype)), to=onnx.TensorProto.FLOAT)
    model = g.model(y=g.Cast(g.Relu(g.linear(x, 8, 5)), to=onnx.TensorProto.FLOAT16))
    inputs = {"x": (9 * abs(X)).astype(trt.nptype(dtype))}
    assert_same_bits(script.engine().run(inputs), direct(model, precision=precision).run(inputs))


def test_a_type_that_needs_a_scale_is_refused():
    script = Script(graphs.dense())
    script.network.get_input(0).dtype = trt.int8
    with pytest.raises(isobit.Error, match="needs a scale"):
        script.plan()


def test_only_the_parser_finds_weights_in_the_working_folder(tmp_path, monkeypatch):
    onnx.save(graphs.dense(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    model = onnx.load("m.onnx", load_external_data=False)
    with pytest.raises(isobit.Error, match="external"):
        isobit.build(model.SerializeToString())
    script = Script(model)
    monkeypatch.chdir(tmp_path.parent)
    assert script.engine().fingerprint == direct(graphs.dense()).fingerprint


def test_the_inspector_and_a_profiler_name_the_same_kernels(memory):
    class Times(trt.IProfiler):
        def __init__(self):
            trt.IProfiler.__init__(self)
            self.layers = []

        def report_layer_time(self, layer_name, ms):
            self.layers.append((layer_name, ms))

    engine = trt.Runtime(LOGGER).deserialize_cuda_engine(Script(graphs.dense((3, 8))).plan())
    inspector, context = engine.create_engine_inspector(), engine.create_execution_context()
    inspector.execution_context, context.profiler = context, Times()
    layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]
    assert [layer["Name"] for layer in layers] == ["contraction: matmul0 + add1 + relu2"] * engine.num_layers
    assert "[ONNX Layer: add1]" in inspector.get_layer_information(0, trt.LayerInformationFormat.ONELINE)
    bindings = [memory.allocate(X.nbytes), memory.allocate(60)]
    memory.upload(bindings[0], X)
    for emits in (True, False, True):
        context.enqueue_emits_profile = emits
        context.execute_async_v2(bindings, memory.stream)
    assert [(name, ms > 0) for name, ms in context.profiler.layers] == [(layers[0]["Name"], True)] * 2
    assert_same_bits(memory.download(bindings[1], (3, 5), np.float32), direct(graphs.dense()).run({"x": X})["y"])


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_progress_monitor_follows_the_build_and_may_end_it(goes_on):
    class Monitor(trt.IProgressMonitor):
        events = ""

        def phase_start(self, phase_name, parent_phase, num_steps):
            self.events += "("

        def step_complete(self, phase_name, step):
            self.events += "."
            return goes_on

        def phase_finish(self, phase_name):
            self.events += ")"

    script = Script(graphs.dense())
    script.config.progress_monitor = monitor = Monitor()
    if goes_on:
        script.plan()
        assert re.fullmatch(r"(\(\.*\)){2,}", monitor.events)
    else:
        with pytest.raises(isobit.Error, match="monitor has ended the build"):
            script.plan()
        assert monitor.events == "(.)"


class Calibrator(trt.IInt8EntropyCalibrator2):
    """As scripts write it: every batch goes into the same memory."""

    def __init__(self, memory, batches):
        trt.IInt8EntropyCalibrator2.__init__(self)
        self.memory, self.batches, self.address = memory, iter(batches), memory.allocate(1 << 16)

    def get_batch(self, names):
        if (batch := next(self.batches, None)) is None:
            return None
        self.memory.upload(self.address, batch)
        return [self.address for name in names if name == "x"]


@pytest.mark.parametrize("flag", [trt.BuilderFlag.INT8, trt.BuilderFlag.FP8])
def test_a_calibrator_s_batches_are_the_samples(memory, flag):
    script, batches = Script(graphs.convnet()), [n * seeded.normal(f"batch{n}", (2, 3, 33, 31)) for n in (3, 1)]
    script.config.flags = 1 << int(flag) | 1 << int(trt.BuilderFlag.FP16)
    with pytest.raises(isobit.Error, match="invents none"):
        script.plan()
    script.config.int8_calibrator = Calibrator(memory, batches)
    with pytest.raises(isobit.Error, match="call set_calibration_profile"):
        script.plan()
    profile = script.builder.create_optimization_profile()
    profile.set_shape("x", *[batches[0].shape] * 3)
    script.config.set_calibration_profile(profile)
    wanted = direct(
        graphs.convnet(), precision="fp16", quantize=flag.name.lower(), calibrate=[{"x": x} for x in batches]
    )
    assert script.engine().fingerprint == wanted.fingerprint
    script.config.int8_calibrator.get_batch_size = lambda: 8
    with pytest.raises(isobit.Error, match="gave no batch"), pytest.warns(UserWarning, match="batch size of 8"):
        script.plan()


def test_a_model_with_scales_needs_no_calibrator():
    script = Script(graphs.quantised_dense())
    script.config.set_flag(trt.BuilderFlag.INT8)
    assert script.engine().fingerprint == direct(graphs.quantised_dense()).fingerprint
    assert [layer.get_output(0).dtype for layer in script.network][:2] == [trt.int8, trt.float32]


@pytest.mark.parametrize(
    ("flag", "options"), [(trt.BuilderFlag.TF32, {"precision": "tf32"}), (trt.BuilderFlag.INT4, {"quantize": "int4"})]
)
def test_flags_that_need_no_samples(flag, options):
    script = Script(graphs.encoder())
    assert script.engine().fingerprint == direct(graphs.encoder()).fingerprint
    script.config.set_flag(flag)
    assert script.engine().fingerprint == direct(graphs.encoder(), **options).fingerprint
    assert script.engine().describe()["precision"] == options.get("precision", "model")


# The attributes of TensorRT 8.6 and 10.16 that no other test uses.
ATTRIBUTES = {
    "trt": "ActivationType AllocatorFlag DimsHW ElementWiseOperation EngineStat ErrorCode ErrorCodeTRT IAlgorithm "
    "IAlgorithmSelector IDebugListener IErrorRecorder IGpuAllocator IGpuAsyncAllocator IInt8LegacyCalibrator "
    "IInt8MinMaxCalibrator ILoop IPluginV3 IPoolingLayer IRuntimeConfig ISerializationConfig IStreamWriter "
    "OnnxParserRefitter PaddingMode Permutation PluginField PreviewFeature Refitter ResizeRoundMode SerializationFlag "
    "TempfileControlFlag TimingCacheKey Weights WeightsRole get_plugin_registry",
    "builder": "build_serialized_network_to_stream error_recorder get_plugin_registry gpu_allocator "
    "is_network_supported max_DLA_batch_size reset",
    "config": "DLA_core algorithm_selector can_run_on_DLA clear_quantization_flag engine_capability get_device_type "
    "get_preview_feature is_device_type_set l2_limit_for_tiling max_num_tactics min_timing_iterations "
    "plugins_to_serialize profile_stream quantization_flags remote_auto_tuning_config reset runtime_platform "
    "set_preview_feature tiling_optimization_level",
    "network": "are_weights_marked_refittable builder error_recorder flags is_debug_tensor mark_debug "
    "mark_output_for_shapes mark_unfused_tensors_as_debug_tensors remove_tensor set_weights_name unmark_debug",
    "network[0]": "get_output_type metadata num_ranks output_type_is_set precision_is_set reset_precision",
    "network.get_input(0)": "broadcast_across_batch get_dimension_name is_execution_tensor location "
    "reset_dynamic_range set_dimension_name set_dynamic_range",
    "parser": "clear_flag flags get_layer_output_tensor get_used_vc_plugin_libraries load_model_proto num_subgraphs "
    "parse_with_weight_descriptors set_builder_config supports_model_v2 supports_operator",
    "runtime": "DLA_core error_recorder get_plugin_registry gpu_allocator load_runtime max_threads num_DLA_cores "
    "tempfile_control_flags temporary_directory",
    "engine": "create_execution_context_without_device_memory create_runtime_config create_serialization_config "
    "device_memory_size_v2 get_aliased_input_tensor get_binding_format get_device_memory_size_for_profile_v2 "
    "get_engine_stat get_location get_tensor_format_desc get_tensor_profile_values get_tensor_vectorized_dim "
    "is_debug_tensor num_aux_streams refittable serialize_with_config tactic_sources weight_streaming_budget_v2",
    "context": "device_memory get_debug_state get_input_consumed_event get_runtime_config get_strides "
    "get_tensor_strides nvtx_verbosity persistent_cache_limit set_all_tensors_debug_state set_aux_streams "
    "set_communicator set_debug_listener set_device_memory temporary_allocator unfused_tensors_debug_state "
    "update_device_memory_size_for_shapes",
}


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_each_of_tensorrt_s_names_is_there_or_refused_with_a_reason(owner):
    script, runtime = Script(graphs.dense()), trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(script.plan())
    names = vars(script) | {"trt": trt, "runtime": runtime, "engine": engine}
    instance = eval(owner, names | {"context": engine.create_execution_context()})
    for name in ATTRIBUTES[owner].split():
        if not hasattr(instance, name):
            with pytest.raises(isobit.Error, match=f"{name} is not supported: "):
                getattr(instance, name)


def test_a_call_without_effect_warns_once_at_the_caller_s_line():
    config = Script(graphs.dense()).config
    with pytest.warns(UserWarning, match="set_preview_feature has no effect") as caught:
        assert all(config.set_preview_feature(feature, True) for feature in trt.PreviewFeature)
    assert [warning.filename for warning in caught] == [__file__]
