"""The ways from a model to an engine."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from isobit import _core, _options, _plugins
from isobit._core import Error
from isobit._engine import Engine
from isobit._options import Cache, PathLike, Profile, Progress, Sample
from isobit._plugins import Plugins


class _ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...  # noqa: N802


def build(
    model: PathLike | bytes | _ModelProto,
    *,
    target: str = "auto",
    emulate: str | None = None,
    precision: str = "model",
    shapes: Profile | Sequence[Profile] | None = None,
    outputs: Iterable[str] | Literal["all"] | None = None,
    tune: str = "fast",
    schedule_seed: int | None = None,
    cache: Cache = None,
    engine_cache_size: int | None = None,
    arithmetic: str | None = None,
    keep_fp32: Iterable[str] | None = None,
    calibrate: Sample | Iterable[Sample] | None = None,
    plugins: Plugins = None,
    device: int = 0,
    workspace: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    check_indices: bool = False,
    overridable: Iterable[str] | None = None,
    quantize: str | None = None,
    state: Mapping[str, str] | None = None,
) -> Engine:
    """Compiles an ONNX model. Only `precision`, `quantize`, `keep_fp32`, `calibrate` and the arithmetic change bits.

    Args:
        model: A path, the bytes of a file, or an `onnx.ModelProto`. Only a path can have external data, or be
            an MXNet checkpoint: NAME-symbol.json or NAME-0000.params.
        target: "auto", "cpu", "cuda", or an architecture such as "sm_90", which builds without a GPU.
        emulate: An architecture such as "sm_80" or "sm_90" gives that GPU's bits on the CPU.
        precision: "model", "fp16", "bf16" or "tf32". Inputs and outputs keep their types.
        shapes: By input name, one shape or (min, opt, max); or a list of such profiles.
        outputs: Inner tensors to return beside the model's outputs, or "all".
        tune: "none", "fast" or "full".
        schedule_seed: Picks a random legal schedule instead of a fast one.
        cache: A folder, None for the user's cache folder, or False for no cache.
        engine_cache_size: The most bytes that whole engines may take in the cache; 0 neither stores nor reuses any.
        arithmetic: "ieee" gives up tensor cores for 16-bit results that are the same everywhere.
        keep_fp32: Names of nodes, or operator types, that `precision` and `quantize` leave in float32.
        calibrate: Typical inputs on the host, as a dict or several. Tensors that come near the limit of `precision`
            on them stay in float32. `quantize` takes its scales from them, and reports its error on them.
        plugins: Each an `isobit.Plugin` or the path of a shared library, for nodes that isobit does not implement.
        device: The number of the GPU.
        workspace: The most bytes that a run may use for inner tensors.
        threads: CPU threads for building and running; all by default.
        progress: Called with (stage, done, total). An exception from it ends the build.
        check_indices: An index that is out of range fails the run, instead of being clamped or dropped.
        overridable: Names of initializers to take as inputs, after the model's own. Every run must give them.
        quantize: "int8" or "fp8" for the products that have weights, or "int4" for those weights alone.
        state: By input, the output that replaces it between runs. A context keeps these tensors.
    """
    plugins = _plugins.listed(plugins)
    options = _core.BuildOptions()
    _options.set_shared(
        options, target=target, arithmetic=arithmetic, cache=cache, device=device, threads=threads, plugins=plugins
    )
    options.emulate = _options.text("emulate", emulate)
    options.precision = _options.choice("precision", precision, _core.Precision)
    options.quantize = _options.quantize(quantize)
    options.shapes = _options.profiles(shapes)
    options.all_outputs = isinstance(outputs, str) and outputs == "all"
    options.outputs = [] if options.all_outputs else _options.names("outputs", outputs)
    options.tune = _options.choice("tune", tune, _core.Tune)
    options.keep_fp32 = _options.names("keep_fp32", keep_fp32)
    options.check_indices = bool(check_indices)
    options.overridable = _options.names("overridable", overridable)
    options.state = _options.pairs("state", state)
    options.calibrate = _options.samples(calibrate)
    if schedule_seed is not None:
        options.schedule_seed = _options.integer("schedule_seed", schedule_seed, bits=64)
    if engine_cache_size is not None:
        options.engine_cache_size = _options.integer("engine_cache_size", engine_cache_size, bits=63)
    if workspace is not None:
        options.workspace = _options.integer("workspace", workspace, bits=63, least=1)
    return Engine(
        _core.build(_model_source(model), options, _options.report, progress),
        options.device,
        threads=threads,
        plugins=plugins,
    )


def refit(
    engine: Engine,
    model: PathLike | bytes | _ModelProto,
    *,
    calibrate: Sample | Iterable[Sample] | None = None,
    progress: Progress | None = None,
) -> Engine:
    """A new engine for a model with other weights. It has the bits of a fresh build, and nothing is tuned again.

    Every setting is that of `engine`, which stays as it is. `calibrate` is needed exactly if it was built with samples.
    """
    if not isinstance(engine, Engine):
        raise Error(f"the engine is of type {type(engine).__name__}; pass what build or load returned")
    refitted = _core.refit(engine._engine, _model_source(model), _options.samples(calibrate), _options.report, progress)
    return Engine(refitted, engine._device, **engine._load_options)


def _model_source(model: object) -> Path | bytes:
    return _options.source(model.SerializeToString() if hasattr(model, "SerializeToString") else model, "model")
