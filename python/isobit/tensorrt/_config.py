"""The settings of a build."""

from collections.abc import Iterable
from typing import ClassVar

from isobit._core import Error
from isobit.tensorrt import _reasons
from isobit.tensorrt._base import Object, without_effect
from isobit.tensorrt._callbacks import IInt8Calibrator, IProgressMonitor
from isobit.tensorrt._enums import (
    BuilderFlag,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    ProfilingVerbosity,
    RuntimePlatform,
    TilingOptimizationLevel,
)
from isobit.tensorrt._values import Dims, IHostMemory

_NO_SCRATCH = "as in TensorRT it does not limit the inner tensors, and isobit's kernels need no other memory"
_BEFORE_FUSION = "scales never depend on fusion"

_FLAGS_REFUSED = {
    BuilderFlag.FP4: "isobit has no 4-bit floats. Use BuilderFlag.FP16",
    BuilderFlag.SAFETY_SCOPE: _reasons.NO_SAFETY,
    BuilderFlag.STRIP_PLAN: _reasons.WHOLE_WEIGHTS,
    BuilderFlag.WEIGHTLESS: _reasons.WHOLE_WEIGHTS,
}
_FLAGS_WITHOUT_EFFECT = {
    BuilderFlag.DEBUG: "the logger's severity decides what is printed",
    BuilderFlag.GPU_FALLBACK: "nothing runs on a DLA",
    BuilderFlag.REFIT: _reasons.REFIT,
    BuilderFlag.REFIT_IDENTICAL: _reasons.REFIT,
    BuilderFlag.REFIT_INDIVIDUAL: _reasons.REFIT,
    BuilderFlag.SPARSE_WEIGHTS: "sparse kernels would add in another order",
    BuilderFlag.DIRECT_IO: "inputs and outputs are always row-major",
    BuilderFlag.REJECT_EMPTY_ALGORITHMS: _reasons.SAME_BITS,
    BuilderFlag.VERSION_COMPATIBLE: _reasons.PORTABLE,
    BuilderFlag.EXCLUDE_LEAN_RUNTIME: "an engine never holds a runtime",
    BuilderFlag.ERROR_ON_TIMING_CACHE_MISS: _reasons.OWN_CACHE,
    BuilderFlag.EDITABLE_TIMING_CACHE: _reasons.OWN_CACHE,
    BuilderFlag.WEIGHT_STREAMING: "the weights always stay on the GPU",
    BuilderFlag.STRICT_NANS: "x * 0 is never replaced by 0",
    BuilderFlag.MONITOR_MEMORY: "`isobit inspect` shows an engine's memory",
    BuilderFlag.DISTRIBUTIVE_INDEPENDENCE: "the same inputs always give the same bits, wherever they lie in a batch",
    BuilderFlag.ENABLE_TACTIC_HEURISTIC: _reasons.TUNING,
}


class IOptimizationProfile(Object):
    _WITHOUT_EFFECT: ClassVar = {"extra_memory_target": "profiles share the weights that they pack alike"}
    _UNSUPPORTED: ClassVar = {"get_shape_input": "no input is a shape tensor"}
    extra_memory_target = 1.0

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

    _UNSUPPORTED: ClassVar = dict.fromkeys(("query", "update"), _reasons.OWN_CACHE)

    def serialize(self) -> IHostMemory:
        return IHostMemory()

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool = False) -> bool:
        return True

    def reset(self) -> bool:
        return True


class IBuilderConfig(Object):
    _WITHOUT_EFFECT: ClassVar = {
        "max_workspace_size": _NO_SCRATCH,
        "profiling_verbosity": "an engine always keeps the names of its nodes",
        "hardware_compatibility_level": _reasons.PORTABLE,
        "max_aux_streams": _reasons.ONE_STREAM,
        "profile_stream": "the tuner has a stream of its own",
        "algorithm_selector": _reasons.SAME_BITS,
        "quantization_flags": _BEFORE_FUSION,
        "DLA_core": _reasons.NO_DLA,
    } | dict.fromkeys(
        (
            "avg_timing_iterations",
            "min_timing_iterations",
            "max_num_tactics",
            "tiling_optimization_level",
            "l2_limit_for_tiling",
        ),
        _reasons.TUNING,
    )
    _FIXED: ClassVar = {
        "default_device_type": _reasons.NO_DLA,
        "engine_capability": _reasons.NO_SAFETY,
        "remote_auto_tuning_config": _reasons.NO_SAFETY,
        "runtime_platform": "isobit runs only on Linux",
        "plugins_to_serialize": _reasons.OWN_PLUGINS,
    }
    _UNSUPPORTED: ClassVar = dict.fromkeys(
        ("set_device_type", "get_device_type", "reset_device_type", "is_device_type_set"), _reasons.NO_DLA
    )
    builder_optimization_level = 3
    int8_calibrator: IInt8Calibrator | None = None
    progress_monitor: IProgressMonitor | None = None

    max_workspace_size = max_aux_streams = profile_stream = quantization_flags = 0
    avg_timing_iterations = min_timing_iterations = 1
    max_num_tactics = l2_limit_for_tiling = DLA_core = -1
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE
    tiling_optimization_level = TilingOptimizationLevel.NONE
    default_device_type = DeviceType.GPU
    engine_capability = EngineCapability.STANDARD
    runtime_platform = RuntimePlatform.SAME_AS_BUILD
    algorithm_selector = None
    remote_auto_tuning_config = ""
    plugins_to_serialize: ClassVar[list[str]] = []
    set_preview_feature = without_effect("isobit has none of TensorRT's previews")
    set_quantization_flag = without_effect(_BEFORE_FUSION)
    clear_quantization_flag = without_effect(_BEFORE_FUSION)

    def __init__(self) -> None:
        self._flags: set[BuilderFlag] = set()
        self._profiles: list[IOptimizationProfile] = []
        self._limits: dict[MemoryPoolType, int] = {}
        self._timing_cache: ITimingCache | None = None
        self._calibration_profile: IOptimizationProfile | None = None

    def reset(self) -> None:
        self.__dict__ = vars(IBuilderConfig())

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

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        """A calibrator's batches have its `opt` shapes, or else those of the first profile."""
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def get_preview_feature(self, feature: object) -> bool:
        return False

    def get_quantization_flag(self, flag: object) -> bool:
        return False

    def can_run_on_DLA(self, layer: object) -> bool:  # noqa: N802
        return False

    def create_timing_cache(self, serialized_timing_cache: bytes = b"") -> ITimingCache:
        return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._has_no_effect("set_timing_cache", _reasons.OWN_CACHE)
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
