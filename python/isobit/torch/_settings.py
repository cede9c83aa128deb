"""Torch-TensorRT's settings, and what each means here."""

import dataclasses
import difflib
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from isobit import _core, _options
from isobit._core import Error

OUTPUT_FORMATS = ("exported_program", "torchscript")
_IRS = ("default", "dynamo", "torch_compile", "ts", "torchscript", "fx")
_PRECISIONS = {torch.float32: "model", torch.float64: "model", torch.bfloat16: "bf16", torch.float16: "fp16"}
_TUNING = ("none", "fast", "fast", "fast", "full", "full")

# Any value is accepted, with a warning.
_WITHOUT_USE = {
    'float32 becomes TF32 only with precision="tf32"': ["disable_tf32"],
    "sums are always float32": ["use_fp32_acc"],
    "64-bit types run as they are": ["truncate_double", "truncate_long_and_double"],
    "types follow the model and enabled_precisions": ["use_explicit_typing"],
    "there is one runtime": ["use_python_runtime", "lazy_engine_init", "max_aux_streams"],
    "every module can be refitted": ["immutable_weights", "make_refittable", "refit", "refit_identical_engine_weights"],
    "timings are kept in the cache folder": ["timing_cache_path", "num_avg_timing_iters"],
    "the module stays where it is": ["offload_module_to_cpu"],
    "a saved engine is compiled again where need be": ["version_compatible", "hardware_compatible"],
    "there is one partitioner": ["use_fast_partitioner", "enable_experimental_decompositions"],
    "build failures are always raised": ["pass_through_build_failures"],
    "every operator takes dynamic shapes": ["assume_dynamic_shape_support", "allow_shape_tensors"],
    "the tuner chooses tiles": ["tiling_optimization_level", "l2_limit_for_tiling", "sparse_weights"],
    "save() chooses the format, and takes both": ["output_format"],
    "TensorRT's limit covers only scratch memory, which isobit's kernels do without": ["workspace_size"],
    "messages go to the logger 'isobit'": ["debug"],
    "nothing runs on a DLA": ["dla_sram_size", "dla_local_dram_size", "dla_global_dram_size"],
    "an engine is never split to save the host's memory": [
        "cpu_memory_budget",
        "enable_resource_partitioning",
        "max_partition_size",
    ],
    "an engine manages its own memory": [
        "deduplicate_weights",
        "dynamically_allocate_resources",
        "release_weights_after_build",
    ],
    "each operator has one formula, whose kernels isobit chooses": [
        "attn_bias_is_causal",
        "collapse_high_rank_permutes",
        "convert_antialiased_resize",
        "decompose_attention",
        "disabled_constant_fold_exclusions",
        "fold_shared_kv_attention",
        "replace_interleave_stack_with_cat",
        "use_complex_decomposition",
    ],
    "torch_executed_ops names what runs in PyTorch": ["fallback_data_dependent_ops", "fallback_pytorch_plugin_ops"],
    "fixed rules and keep_fp32 decide what stays float32": ["autocast_max_output_threshold", "autocast_model_regions"],
    "a saved engine is compiled again for the GPU that loads it": ["target_compute_capabilities"],
    "optimization_level alone decides what is timed, and no choice changes a bit": [
        "accuracy_algorithm",
        "accuracy_atol",
        "accuracy_rtol",
        "tuning_cache_file",
        "tuning_search",
        "tuning_timeout_s",
    ],
}
_REASONS = {name: reason for reason, names in _WITHOUT_USE.items() for name in names}
# Only a false value is accepted.
_REFUSED = {
    "name the operators or modules in keep_fp32": [
        "autocast_calibration_dataloader",
        "autocast_excluded_nodes",
        "autocast_excluded_node_names",
        "autocast_max_depth_of_reduction",
    ],
    "export the module to ONNX, and pass samples to isobit.build": ["calibrator"],
    "engines are cached in the folder engine_cache_dir": ["custom_engine_cache"],
    "isobit runs only on Linux": ["enable_cross_compile_for_windows"],
    "an engine always holds all its weights": ["enable_weight_streaming", "strip_engine_weights"],
    "isobit has neither a certified runtime nor a back end for the DLA": ["engine_capability", "capability"],
    "an engine runs on one GPU": ["use_distributed_mode_trace"],
    "isobit has no build routes; optimization_level=5 times the most kernels": [
        "build_route",
        "tune_build_routes",
        "tune_build_route_file",
        "tuning_continue",
        "tuning_dry_run",
    ],
    "use isobit.check": ["accuracy_threshold"],
    "an engine's tensors keep the names that torch.export gives them": [
        "arg_input_binding_names",
        "kwarg_input_binding_names",
        "output_binding_names",
    ],
    "pass such buffers as inputs": ["lift_mutable_buffers"],
}
_UNSUPPORTED = {name: reason for reason, names in _REFUSED.items() for name in names}
_TRANSLATED = (
    "autocast_excluded_ops",
    "autocast_low_precision_type",
    "cache_built_engines",
    "enable_autocast",
    "enabled_precisions",
    "ir",
    "optimization_level",
    "reuse_cached_engines",
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Plain values only: a saved module carries them, for a refit."""

    precision: str = "model"
    keep_fp32: tuple[str, ...] = ()
    arithmetic: str | None = None
    emulate: str | None = None
    min_block_size: int = 5
    torch_executed_ops: tuple[str, ...] = ()
    torch_executed_modules: tuple[str, ...] = ()
    require_full_compilation: bool = False
    dryrun: bool | str = False
    device: str | None = None
    tune: str = "fast"
    schedule_seed: int | None = None
    threads: int | None = None
    engine_cache_dir: str | None = None
    engine_cache_size: int | None = 0
    check_indices: bool = False
    quantize: str | None = None

    def build_options(self, device: torch.device) -> _core.BuildOptions:
        options = _core.BuildOptions()
        _options.set_shared(
            options,
            target=device.type,
            arithmetic=self.arithmetic,
            cache=self.engine_cache_dir,
            device=device.index or 0,
            threads=self.threads,
        )
        options.emulate = _options.text("emulate", self.emulate)
        options.precision = _options.choice("precision", self.precision, _core.Precision)
        options.quantize = _options.quantize(self.quantize)
        options.tune = _options.choice("tune", self.tune, _core.Tune)
        options.check_indices = bool(self.check_indices)
        if self.engine_cache_size is not None:
            options.engine_cache_size = _options.integer("engine_cache_size", self.engine_cache_size, bits=63)
        if self.schedule_seed is not None:
            options.schedule_seed = _options.integer("schedule_seed", self.schedule_seed, bits=64)
        return options


def parse(given: Mapping[str, Any]) -> Settings:
    own = [field.name for field in dataclasses.fields(Settings)]
    _check_names(given, [*own, *_TRANSLATED, *_UNSUPPORTED, *_REASONS])
    given = {name: value for name, value in given.items() if value is not None}
    if not isinstance(given.get("ir", ""), str):
        kind = type(given["ir"]).__name__
        raise Error(f"ir, the second argument of compile, is of type {kind}; pass examples by name, as inputs=[...]")
    for name, choices in (("ir", _IRS), ("output_format", OUTPUT_FORMATS)):
        if given.get(name, choices[0]) not in choices:
            raise Error(f"{name}={given[name]!r} is not known; use one of {', '.join(map(repr, choices))}")

    values = {name: given[name] for name in own if name in given}
    values.setdefault("precision", _precision(given))
    level = _options.integer("optimization_level", given.get("optimization_level", 3), bits=31)
    values.setdefault("tune", _TUNING[min(level, len(_TUNING) - 1)])
    values["min_block_size"] = _options.integer("min_block_size", given.get("min_block_size", 5), bits=31)
    values["torch_executed_ops"] = _names(given, "torch_executed_ops")
    values["torch_executed_modules"] = _names(given, "torch_executed_modules")
    values["keep_fp32"] = _names(given, "keep_fp32") + _names(given, "autocast_excluded_ops")
    caches = given.get("cache_built_engines") or given.get("reuse_cached_engines")
    values["engine_cache_size"] = given.get("engine_cache_size") if caches else 0
    for name in ("engine_cache_dir", "dryrun"):
        if isinstance(given.get(name), os.PathLike):
            values[name] = os.fspath(given[name])
    if "device" in given:
        values["device"] = _device(given["device"])
    settings = Settings(**values)
    settings.build_options(torch.device("cpu"))  # a wrong value should not wait for the export
    return settings


def _check_names(given: Mapping[str, Any], known: list[str]) -> None:
    for name, value in given.items():
        if name == "calibrate":
            raise Error("torch.compile cannot take calibrate, since it cuts a module up; use isobit.torch.compile")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise Error(f"the setting {name} is not known; the nearest is {nearest[0]}")
        if name in _UNSUPPORTED and value:
            raise Error(f"the setting {name} is not supported: {_UNSUPPORTED[name]}")
    if useless := [f"{name} ({_REASONS[name]})" for name in given if name in _REASONS]:
        warnings.warn(f"isobit has no use for {', '.join(useless)}.", stacklevel=4)


def _precision(given: Mapping[str, Any]) -> str:
    enabled = _listed(given.get("enabled_precisions", ()))
    if given.get("enable_autocast") and "autocast_low_precision_type" in given:
        enabled = [given["autocast_low_precision_type"]]
    for dtype in enabled:
        if dtype not in _PRECISIONS:
            raise Error(
                f"the precision {dtype!r} is not supported; use torch.float32, torch.float16 or torch.bfloat16, "
                'and for 8 bits quantize="int8" or "fp8"'
            )
    found = {_PRECISIONS[dtype] for dtype in enabled}
    return next((precision for precision in ("fp16", "bf16") if precision in found), "model")


def _device(given: Any) -> str:
    try:
        return str(torch.device("cuda", given.get("gpu_id", 0)) if isinstance(given, Mapping) else torch.device(given))
    except (RuntimeError, TypeError) as error:
        raise Error(f"device={given!r} is not a device; use one such as 'cuda:0' or 'cpu'") from error


def _listed(value: Any) -> list[Any]:
    one = isinstance(value, str | torch._ops.OpOverloadPacket) or not isinstance(value, Iterable)
    return [value] if one else list(value)


def _names(given: Mapping[str, Any], setting: str) -> tuple[str, ...]:
    """Operators become "aten.add" or "aten.add.Tensor", and classes their full names."""
    names = set()
    for entry in _listed(given.get(setting, ())):
        if isinstance(entry, type):
            names.add(f"{entry.__module__}.{entry.__qualname__}")
        elif isinstance(entry, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            names.add(str(entry).removeprefix("torch.ops.").replace("::", "."))
        elif (overload := getattr(entry, "_opoverload", None)) is not None:  # what torch.library.custom_op returns
            names.add(str(overload))
        else:
            raise Error(f"{setting} has the entry {entry!r}; use an operator of torch.ops, a module's class or a name")
    return tuple(sorted(names))
