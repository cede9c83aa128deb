"""Polygraphy's command-line syntax: options with several values, values by tensor name, and options of no use here."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import typer.core

from isobit import Error

_Value = TypeVar("_Value")

_LISTS = {
    "--atol", "--rtol", "--check-error-stat", "--error-quantile", "--val-range", "--input-shapes", "--inputs",
    "--load-inputs", "--load-outputs", "--onnx-outputs", "--trt-outputs", "--providers", "--layer-precisions",
}  # fmt: skip
_ALIASES = {
    "--abs-tol": "--atol",
    "--rel-tol": "--rtol",
    "--load-input-data": "--load-inputs",
    "--load-results": "--load-outputs",
    "--save-input-data": "--save-inputs",
    "--save-results": "--save-outputs",
    "--execution-providers": "--providers",
    "--model-input-shapes": "--input-shapes",
    "--iters": "--iterations",
    "--fail-returncode": "--fail-code",
    "--model-inputs": "--input-shapes",
    "--intermediate-artifact": "--iter-artifact",
    "-h": "--help",
}
_RUNNERS = ("--isobit", "--trt", "--onnxrt", "--runner", "--engine")

_NO_USE = {
    "isobit chooses its kernels itself, and none changes a bit": (
        "--builder-optimization-level= --tactic-sources= --save-tactics= --load-tactics= --preview-features= "
        "--tiling-optimization-level= --max-aux-streams= --sparse-weights --direct-io --pool-limit= "
        "--memory-pool-limit= --workspace= --hardware-compatibility-level= --version-compatible --refittable "
        "--profiling-verbosity= --save-tactic-replay= --load-tactic-replay= --exclude-lean-runtime --onnx-flags= "
        "--plugin-instancenorm --decomposable-attentions --allow-gpu-fallback --quantization-flags= "
        "--allocation-strategy= --weight-streaming --weight-streaming-budget= --load-runtime="
    ),
    "isobit keeps a cache of its own": (
        "--load-timing-cache= --save-timing-cache= --disable-compilation-cache --error-on-timing-cache-miss"
    ),
    "an isobit engine takes every shape that the model allows": (
        "--trt-min-shapes= --trt-opt-shapes= --trt-max-shapes= --optimization-profile="
    ),
    "isobit follows the model's types unless --precision is given": "--strongly-typed --precision-constraints=",
    "a check reports once, at its end": (
        "-v -vv -vvv --verbose --verbosity= -q -qq --quiet --silent --log-format= --log-file= --fail-fast"
    ),
    "a check times nothing": "--warm-up= --use-subprocess --sequential-runners",
    "reduce has one way to search, and prints no command's output": (
        "--mode= --show-output --hide-fail-output --no-remove-intermediate"
    ),
    "equal infinities never differ here": "--infinities-compare-equal",
    "isobit infers shapes itself": (
        "--shape-inference --do-shape-inference --no-shape-inference --no-onnxruntime-shape-inference "
        "--force-fallback-shape-inference --model-type="
    ),
    "inputs are always NumPy arrays": "--data-loader-backend-module=",
}
_UNSUPPORTED = {
    "use --quantize int8 or fp8, and give typical inputs by --calibrate": "--int8 --fp8 --calibration-cache",
    "isobit finds scales in its own way, in `isobit build`": (
        "--calib-base-cls --calibration-base-class --quantile --regression-cutoff"
    ),
    "isobit has no DLA, no certified runtime and no engines without weights, and runs only on Linux": (
        "--enable-uint8-asymmetric-quantization-dla --dla-workspace-allocation-strategy --trt-safety-restricted "
        "--strip-plan --runtime-platform --use-dla"
    ),
    "a check keeps the model's types, in row-major order; put a Cast or a Transpose in the model": (
        "--tensor-dtypes --tensor-datatypes --all-tensor-dtypes --all-tensor-datatypes --tensor-formats "
        "--all-tensor-formats"
    ),
    "a check looks at inner tensors by itself, and --onnx-outputs adds named ones": (
        "--onnx-exclude-outputs --trt-exclude-outputs --onnx-outputs-by-type --trt-outputs-by-type --mark-debug "
        "--mark-unfused-tensors-as-debug-tensors"
    ),
    "a check reads an ONNX model with its weights beside it; convert the model first": (
        "--tftrt --use-tftrt --minimum-segment-size --dynamic-op --ckpt --tf-outputs --save-pb --save-tensorboard "
        "--freeze-graph --gpu-memory-fraction --allow-growth --xla --save-timeline --opset --save-onnx "
        "--save-external-data --external-data-path --external-data-size-threshold --no-save-all-tensors-to-one-file "
        "--external-data-dir --load-external-data --ext --ignore-external-data"
    ),
    "use isobit.check in a script of your own": "--gen --gen-script",
    "use --save-inputs FILE or --json": "--save-input-blob --save-accuracy-results",
    "use --precision fp16, or convert the model first": "--fp-to-fp16",
    "use --runner FILE.py": (
        "--tf --pluginref --plugins --trt-config-script --trt-config-postprocess-script --trt-cpps "
        "--trt-network-postprocess-script --trt-npps --graph-optimization-level"
    ),
    "the verdict allows for near ties, and the report has the cosine and the L2": (
        "--postprocess --compare --compare-func --compare-func-script --postprocess-func --postprocess-func-script "
        "--no-shape-check --check-average --index-tolerance --l2-threshold --l2-tolerance "
        "--cosine-similarity-threshold --psnr-threshold --psnr-tolerance --snr-threshold --snr-tolerance "
        "--lpips-threshold --lpips-tolerance"
    ),
    "use --html FILE": "--save-heatmaps --show-heatmaps --save-error-metrics-plot --show-error-metrics-plot",
    "reduce cuts at both ends, and keeps what fails": (
        "--no-reduce-inputs --no-reduce-outputs --min-good --minimal-good --artifacts --art-dir --artifacts-dir "
        "--iter-info --iteration-info --load-debug-replay --save-debug-replay"
    ),
    "name the fault's own status with --fail-code": "--ignore-fail-code --ignore-fail-returncode",
    "use `isobit build`": "--save-engine",
}
_IGNORED = {flag.rstrip("="): (flag.endswith("="), why) for why, flags in _NO_USE.items() for flag in flags.split()}
_IGNORED_BY_REDUCE = {"--iterations": (True, "reduce works on one set of inputs")}
_REFUSED = {flag: remedy for remedy, flags in _UNSUPPORTED.items() for flag in flags.split()}


class Command(typer.core.TyperCommand):
    """`context.meta` gets "runners", their options in the order given, and "command", all that follows --check."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        starts = [index for index, word in enumerate(args) if word in ("--check", "--check-inference")]
        if starts and self.name == "reduce":
            args, ctx.meta["command"] = args[: starts[0]], args[starts[0] + 1 :]
        args = _rewritten(args, _IGNORED | (_IGNORED_BY_REDUCE if self.name == "reduce" else {}))
        ctx.meta["runners"] = [word.partition("=")[0] for word in args if word.partition("=")[0] in _RUNNERS]
        return super().parse_args(ctx, args)


def _rewritten(args: Sequence[str], ignored: Mapping[str, tuple[bool, str]]) -> list[str]:
    """With each option of several values repeated for each, and without the options that are of no use."""
    result, rest = [], list(args)
    while rest:
        flag, equals, attached = rest.pop(0).partition("=")
        flag = _ALIASES.get(flag, flag)
        if flag in _REFUSED:
            raise Error(f"{flag} is not supported; {_REFUSED[flag]}")
        takes_values, why = ignored.get(flag, (flag in _LISTS, None))
        values = [attached] if equals else _take_values(rest) if takes_values else []
        if why:
            warnings.warn(f"{flag} is ignored: {why}", stacklevel=1)
        elif flag == "--layer-precisions":
            kept = [value.removesuffix(":float32") for value in values if value.endswith(":float32")]
            result += [f"--keep-fp32={name}" for name in kept]
            if len(kept) < len(values):
                warnings.warn(f"{flag} is ignored but for float32: fixed rules choose among the others", stacklevel=1)
        elif takes_values and values:
            # To Polygraphy, --inputs is another name of --input-shapes.
            result += [
                f"{'--input-shapes' if flag == '--inputs' and value.endswith(']') else flag}={value}"
                for value in values
            ]
        else:
            result.append(flag + equals + attached)
    return result


def _take_values(rest: list[str]) -> list[str]:
    values: list[str] = []
    while rest and not rest[0].endswith(".onnx"):
        if values and values[-1].count("[") > values[-1].count("]"):
            values[-1] += rest.pop(0)  # the shell has split "[0, 1]"
        elif re.match(r"-[^\d.]", rest[0]):
            break
        else:
            values.append(rest.pop(0))
    return values


def by_name(flag: str, texts: Sequence[str] | None, parse: Callable[[str], _Value], example: str) -> dict[str, _Value]:
    """Each text is VALUE or NAME:VALUE. The first has the name ""."""
    values = {}
    for text in texts or ():
        name, _, value = text.rpartition(":")
        try:
            values[name] = parse(value)
        except (ValueError, TypeError):
            raise Error(f"{flag} {text} cannot be read; write it as {example}") from None
    return values


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[\s*(\d+\s*(,\s*\d+\s*)*,?\s*)?\]|\d+(x\d+)*", text.strip()):
        raise ValueError(text)
    return tuple(map(int, re.findall(r"\d+", text)))


def interval(text: str) -> tuple[float, float]:
    low, high = map(float, text.strip().removeprefix("[").removesuffix("]").split(","))
    if not -1e300 < low <= high < 1e300:
        raise ValueError(text)
    return low, high
