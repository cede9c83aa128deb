"""Turns a network and a configuration into the arguments of a build."""

from typing import ClassVar

from isobit import _core, _options
from isobit._core import Error
from isobit.tensorrt import _callbacks, _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._config import IBuilderConfig, IOptimizationProfile
from isobit.tensorrt._engine import ICudaEngine, set_shared_options
from isobit.tensorrt._enums import NUMPY_NAMES, BuilderFlag, DataType, NetworkDefinitionCreationFlag
from isobit.tensorrt._logger import ILogger, reporter
from isobit.tensorrt._network import INetworkDefinition
from isobit.tensorrt._values import IHostMemory

_FLAGS_WITHOUT_CACHE = (BuilderFlag.DISABLE_TIMING_CACHE, BuilderFlag.DISABLE_COMPILATION_CACHE)
_LOWER_TYPES = {DataType.HALF, DataType.BF16, DataType.INT8, DataType.FP8, DataType.INT4}
# The calls between a warning in a build and the script's own line.
_DEPTH = 2


class Builder(Object):
    _WITHOUT_EFFECT: ClassVar = {
        "max_batch_size": _reasons.EXPLICIT_BATCH,
        "gpu_allocator": _reasons.OWN_MEMORY,
        "error_recorder": _reasons.RAISES,
    }
    _UNSUPPORTED: ClassVar = dict.fromkeys(
        ("build_cuda_engine", "max_workspace_size", "fp16_mode", "int8_mode"),
        "it is TensorRT 7's. Use create_builder_config and build_serialized_network",
    ) | {"get_plugin_registry": _reasons.OWN_PLUGINS}
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = True
    platform_has_tf32 = True
    num_DLA_cores = max_DLA_batch_size = 0  # noqa: N815
    gpu_allocator = error_recorder = None
    max_batch_size = 1
    max_threads: int | None = None
    reset = without_effect("a builder keeps nothing between builds", None)

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        if int(flags) >> len(NetworkDefinitionCreationFlag):
            raise Error(f"flags={flags} has bits of no known flag; write each as 1 << int(flag)")
        return INetworkDefinition(int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        """The bytes of an engine file, which `isobit.load` takes too."""
        return IHostMemory(self._build(network, config).serialize())

    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        return ICudaEngine(self._build(network, config))

    build_engine_with_config = build_engine

    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: _callbacks.IStreamWriter
    ) -> bool:
        writer.write(self._build(network, config).serialize())
        return True

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        """The parser has refused any model that is not."""
        return network.num_outputs > 0

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> _core.Engine:
        model, options = network._model, _core.BuildOptions()
        set_shared_options(options, use_cache=config._flags.isdisjoint(_FLAGS_WITHOUT_CACHE))
        if self.max_threads is not None:
            options.threads = _options.integer("max_threads", self.max_threads, bits=31, least=1)
        level = _options.integer("builder_optimization_level", config.builder_optimization_level, bits=31)
        options.tune = _core.Tune.none if level == 0 else _core.Tune.fast if level <= 3 else _core.Tune.full
        options.shapes = _options.profiles([profile._ranges for profile in config._profiles] or None)
        if precision := _first_set(network, config, BuilderFlag.FP16, BuilderFlag.BF16, BuilderFlag.TF32):
            options.precision = _core.Precision[precision.name.lower()]
        narrow = _first_set(network, config, BuilderFlag.INT8, BuilderFlag.FP8, BuilderFlag.INT4)
        if narrow and not model.outline.is_quantised:
            options.quantize = _core.Quantize[narrow.name.lower()]
            options.calibrate = [] if narrow == BuilderFlag.INT4 else _samples(network, config, narrow)
        options.keep_fp32 = _kept_in_float32(network)
        with _callbacks.progress_for(config.progress_monitor) as progress:
            messages = reporter(self._logger)
            return _core.build_network(model.source, model.folder, model.edits(), options, messages, progress)


def _first_set(network: INetworkDefinition, config: IBuilderConfig, *flags: BuilderFlag) -> BuilderFlag | None:
    """An engine has only one of them."""
    asked = [flag for flag in flags if config.get_flag(flag)]
    if asked and asked[0] != BuilderFlag.TF32 and network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        raise Error(f"a strongly typed network keeps the model's types; leave out either that flag or {asked[0]}")
    for flag in asked[1:]:
        config._has_no_effect(str(flag), f"an engine cannot have it beside {asked[0]}", depth=_DEPTH)
    return asked[0] if asked else None


def _samples(network: INetworkDefinition, config: IBuilderConfig, flag: BuilderFlag) -> list[dict[str, _core.Tensor]]:
    """Scales are never invented."""
    if config.int8_calibrator is None:
        raise Error(
            f"{flag} needs scales, and isobit invents none; set int8_calibrator, or parse a model with Q/DQ nodes"
        )
    profile = config.get_calibration_profile() or next(iter(config._profiles), IOptimizationProfile())
    inputs = {}
    for x in map(network.get_input, range(network.num_inputs)):
        shape = (profile.get_shape(x.name) or [x.shape] * 3)[1]
        if -1 in shape:
            raise Error(f"the calibrator's batches of {x.name!r} have no known shape; call set_calibration_profile")
        inputs[x.name] = NUMPY_NAMES[x.dtype], shape
    given, firsts = config.int8_calibrator.get_batch_size(), [shape[0] for _, shape in inputs.values() if len(shape)]
    if given > 1 and given not in firsts:
        reason = "batches have the calibration profile's shape; call set_calibration_profile if yours are larger"
        network._has_no_effect(f"the calibrator's batch size of {given}", reason, depth=_DEPTH)
    if batches := _callbacks.read_batches(config.int8_calibrator, inputs):
        return batches
    raise Error("the calibrator gave no batch, and isobit cannot use TensorRT's cache of scales; give it the data")


def _kept_in_float32(network: INetworkDefinition) -> list[str]:
    layers = vars(network).get("_layers", ())  # none, unless the script has looked at them
    if any(layer._asked_types() & _LOWER_TYPES for layer in layers):
        reason = "the builder's flags and isobit's rules choose among the others"
        network._has_no_effect("a layer's type other than float32", reason, depth=_DEPTH)
    return [layer._node.name for layer in layers if DataType.FLOAT in layer._asked_types()]
