"""Turns a network and a configuration into the arguments of a build."""

from collections.abc import Iterable
from typing import Any, ClassVar

from isobit import _core, _options
from isobit._core import Error
from isobit.tensorrt._base import Object
from isobit.tensorrt._engine import ICudaEngine, set_shared_options
from isobit.tensorrt._enums import (
    BuilderFlag,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    ProfilingVerbosity,
)
from isobit.tensorrt._logger import ILogger, reporter
from isobit.tensorrt._network import INetworkDefinition, stamp_of
from isobit.tensorrt._values import Dims, IHostMemory

_NO_SCRATCH = "as in TensorRT it does not limit the inner tensors, and isobit's kernels need no other memory"
_OWN_CACHE = "isobit keeps timings and kernels in its cache folder, which $ISOBIT_CACHE names"
_NOT_QUANTISED = "isobit does not quantise a model. Use BuilderFlag.FP16, or a model with Q/DQ nodes"
_ONE_PRECISION = "a tensor's type never depends on which kernel is fastest"
_PORTABLE = "every engine loads on other GPUs and in later releases"

_FLAGS_REFUSED = {
    BuilderFlag.INT8: _NOT_QUANTISED,
    BuilderFlag.FP8: "isobit has no float8. Use BuilderFlag.FP16",
    BuilderFlag.INT4: "isobit has no int4. Use BuilderFlag.FP16",
}
_FLAGS_WITHOUT_EFFECT = {
    BuilderFlag.DEBUG: "the logger's severity decides what is printed",
    BuilderFlag.GPU_FALLBACK: "nothing runs on a DLA",
    BuilderFlag.REFIT: "isobit.refit takes any engine",
    BuilderFlag.TF32: "float32 is never computed in TF32",
    BuilderFlag.SPARSE_WEIGHTS: "sparse kernels would add in another order",
    BuilderFlag.STRICT_TYPES: _ONE_PRECISION,
    BuilderFlag.OBEY_PRECISION_CONSTRAINTS: _ONE_PRECISION,
    BuilderFlag.PREFER_PRECISION_CONSTRAINTS: _ONE_PRECISION,
    BuilderFlag.DIRECT_IO: "inputs and outputs are always row-major",
    BuilderFlag.REJECT_EMPTY_ALGORITHMS: "every choice of kernels gives the same bits",
    BuilderFlag.VERSION_COMPATIBLE: _PORTABLE,
    BuilderFlag.EXCLUDE_LEAN_RUNTIME: "an engine never holds a runtime",
}
_FLAGS_WITHOUT_CACHE = (BuilderFlag.DISABLE_TIMING_CACHE, BuilderFlag.DISABLE_COMPILATION_CACHE)


class IOptimizationProfile(Object):
    def __init__(self) -> None:
        self._ranges: dict[str, list[Dims]] = {}

    def set_shape(self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> None:
        self._ranges[input] = [Dims(min), Dims(opt), Dims(max)]

    def get_shape(self, input: str) -> list[Dims]:
        return [Dims(shape) for shape in self._ranges.get(input, [])]

    def set_shape_input(self, input: str, min: object, opt: object, max: object) -> None:
        self._has_no_effect("set_shape_input", "sizes that an input's values decide are found in each run")


class ITimingCache(Object):
    """It holds nothing, and lets a script save and read its file."""

    def serialize(self) -> IHostMemory:
        return IHostMemory()

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool = False) -> bool:
        return True

    def reset(self) -> bool:
        return True


class IBuilderConfig(Object):
    _WITHOUT_EFFECT: ClassVar = {
        "max_workspace_size": _NO_SCRATCH,
        "avg_timing_iterations": "builder_optimization_level decides how much is timed",
        "profiling_verbosity": "an engine always keeps the names of its nodes",
        "hardware_compatibility_level": _PORTABLE,
        "max_aux_streams": "a run uses one stream",
    }
    _UNSUPPORTED: ClassVar = {
        "int8_calibrator": _NOT_QUANTISED,
        "set_calibration_profile": _NOT_QUANTISED,
        "DLA_core": "isobit has no back end for the DLA",
        "algorithm_selector": "leave it out, since every choice of kernels gives the same bits",
    }
    builder_optimization_level = 3
    max_workspace_size = 0
    avg_timing_iterations = 1
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE
    max_aux_streams = 0

    def __init__(self) -> None:
        self._flags: set[BuilderFlag] = set()
        self._profiles: list[IOptimizationProfile] = []
        self._limits: dict[MemoryPoolType, int] = {}
        self._timing_cache: ITimingCache | None = None

    def set_flag(self, flag: BuilderFlag) -> None:
        self._flags.add(self._checked(flag))

    def clear_flag(self, flag: BuilderFlag) -> None:
        self._flags.discard(flag)

    def get_flag(self, flag: BuilderFlag) -> bool:
        return flag in self._flags

    @property
    def flags(self) -> int:
        return sum(1 << int(flag) for flag in self._flags)

    @flags.setter
    def flags(self, mask: int) -> None:
        if mask >> len(BuilderFlag):
            raise Error(f"flags={mask:#x} has bits of no known flag; write each as 1 << int(BuilderFlag.NAME)")
        self._flags = {self._checked(flag) for flag in BuilderFlag if mask >> int(flag) & 1}

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._has_no_effect("set_memory_pool_limit", _NO_SCRATCH)
        self._limits[pool] = pool_size

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._limits.get(pool, 0)

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._has_no_effect("set_tactic_sources", "isobit has only kernels of its own")
        return True

    def get_tactic_sources(self) -> int:
        return 0

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def create_timing_cache(self, serialized_timing_cache: bytes = b"") -> ITimingCache:
        return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._has_no_effect("set_timing_cache", _OWN_CACHE)
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def _checked(self, flag: BuilderFlag) -> BuilderFlag:
        if not isinstance(flag, BuilderFlag):
            raise Error(f"{flag!r} is not a BuilderFlag; pass one such as BuilderFlag.FP16")
        if flag in _FLAGS_REFUSED:
            raise Error(f"{flag} is not supported: {_FLAGS_REFUSED[flag]}")
        if flag in _FLAGS_WITHOUT_EFFECT:
            self._has_no_effect(str(flag), _FLAGS_WITHOUT_EFFECT[flag], depth=1)
        return flag

    def _precision(self, network: INetworkDefinition) -> _core.Precision:
        asked = [flag for flag in (BuilderFlag.FP16, BuilderFlag.BF16) if flag in self._flags]
        if asked and network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
            raise Error(f"a strongly typed network keeps the model's types; leave out either that flag or {asked[0]}")
        if len(asked) == 2:
            self._has_no_effect("BuilderFlag.BF16 beside BuilderFlag.FP16", "an engine has one precision", depth=2)
        return _core.Precision[asked[0].name.lower() if asked else "model"]

    def _options_for(self, network: INetworkDefinition) -> _core.BuildOptions:
        options = _core.BuildOptions()
        set_shared_options(options, use_cache=self._flags.isdisjoint(_FLAGS_WITHOUT_CACHE))
        options.precision = self._precision(network)
        level = _options.integer("builder_optimization_level", self.builder_optimization_level, bits=31)
        options.tune = _core.Tune.none if level == 0 else _core.Tune.fast if level <= 3 else _core.Tune.full
        fixed: dict[str, Any] = {x.name: x.shape for x in network._inputs if -1 in x._info.shape and -1 not in x.shape}
        profiles = [fixed | profile._ranges for profile in self._profiles]
        options.shapes = _options.profiles(profiles or ([fixed] if fixed else None))
        return options


class Builder(Object):
    _WITHOUT_EFFECT: ClassVar = {"max_batch_size": "the batch is an axis of the inputs, which a profile bounds"}
    _UNSUPPORTED: ClassVar = dict.fromkeys(
        ("build_cuda_engine", "max_workspace_size", "fp16_mode", "int8_mode"),
        "it is TensorRT 7's. Use create_builder_config and build_serialized_network",
    )
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = False
    platform_has_tf32 = False
    num_DLA_cores = 0  # noqa: N815
    max_batch_size = 1
    max_threads: int | None = None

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
        return IHostMemory(self._build(network, config._options_for(network)).serialize())

    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        return ICudaEngine(self._build(network, config._options_for(network)))

    build_engine_with_config = build_engine

    def _build(self, network: INetworkDefinition, options: _core.BuildOptions) -> _core.Engine:
        if network._model is None:
            raise Error("the network holds no model; parse one with OnnxParser, and if that fails see its get_error(0)")
        if self.max_threads is not None:
            options.threads = _options.integer("max_threads", self.max_threads, bits=31, least=1)
        if stamp_of(network._model) != network._stamp:
            raise Error(f"'{network._model!s}' has changed since it was parsed; keep it until the engine is built")
        if network._folder and isinstance(network._model, bytes):
            return _core.build_with_external_data(network._model, network._folder, options, reporter(self._logger))
        return _core.build(network._model, options, reporter(self._logger), None)
