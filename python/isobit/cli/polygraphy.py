"""Polygraphy's command-line syntax: options with several values, values by tensor name, and options of no use here."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import typer.core

from isobit import Error

_Value = TypeVar("_Value")

_LISTS = {
    "--atol", "--rtol", "--check-error-stat", "--error-quantile", "--val-range", "--input-shapes", "--inputs",
    "--load-inputs", "--load-outputs", "--onnx-outputs", "--trt-outputs", "--providers",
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
}
_RUNNERS = ("--isobit", "--trt", "--onnxrt", "--runner", "--engine")

_NO_USE = {
    "isobit chooses its kernels itself, and none changes a bit": (
        "--builder-optimization-level= --tactic-sources= --save-tactics= --load-tactics= --preview-features= "
        "--tiling-optimization-level= --max-aux-streams= --sparse-weights --direct-io --pool-limit= "
        "--memory-pool-limit= --workspace= --hardware-compatibility-level= --version-compatible --refittable "
        "--profiling-verbosity="
    ),
    "isobit keeps a cache of its own": "--load-timing-cache= --save-timing-cache= --disable-compilation-cache",
    "an isobit engine takes every shape that the model allows": "--trt-min-shapes= --trt-opt-shapes= --trt-max-shapes=",
    "isobit follows the model's types unless --precision is given": "--strongly-typed --precision-constraints=",
    "a check reports once, at its end": "-v -vv -vvv --verbose --verbosity= --silent --log-format= --fail-fast",
    "a check times nothing": "--warm-up= --use-subprocess --sequential-runners",
    "reduce has one way to search, and prints no command's output": "--mode= --show-output",
    "equal infinities never differ here": "--infinities-compare-equal",
    "isobit infers shapes itself": "--shape-inference --no-shape-inference --model-type=",
}
_UNSUPPORTED = {
    "isobit has no such type; use --fp16 or --bf16": "--int8 --fp8 --calibration-cache --use-dla",
    "use --keep-fp32 NODE": "--layer-precisions --tensor-dtypes",
    "use --precision fp16, or convert the model first": "--fp-to-fp16",
    "use --runner FILE.py": "--tf --pluginref --trt-config-script --trt-network-postprocess-script",
    "the verdict allows for near ties, and the report has the cosine and the L2": (
        "--postprocess --compare --compare-func --compare-func-script"
    ),
    "use --html FILE": "--save-heatmaps --show-heatmaps --save-error-metrics-plot --show-error-metrics-plot",
    "reduce cuts at both ends, and keeps what fails": "--no-reduce-inputs --no-reduce-outputs --min-good",
    "use `isobit build`": "--save-engine",
}
_IGNORED = {flag.rstrip("="): (flag.endswith("="), why) for why, flags in _NO_USE.items() for flag in flags.split()}
_REFUSED = {flag: remedy for remedy, flags in _UNSUPPORTED.items() for flag in flags.split()}


class Command(typer.core.TyperCommand):
    """`context.meta` gets "runners", their options in the order given, and "command", all that follows --check."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--check" in args and self.name == "reduce":
            args, ctx.meta["command"] = args[: args.index("--check")], args[args.index("--check") + 1 :]
        args = _rewritten(args)
        ctx.meta["runners"] = [word.partition("=")[0] for word in args if word.partition("=")[0] in _RUNNERS]
        return super().parse_args(ctx, args)


def _rewritten(args: Sequence[str]) -> list[str]:
    """With each option of several values repeated for each, and without the options that are of no use."""
    result, rest = [], list(args)
    while rest:
        flag, equals, attached = rest.pop(0).partition("=")
        flag = _ALIASES.get(flag, flag)
        if flag in _REFUSED:
            raise Error(f"{flag} is not supported; {_REFUSED[flag]}")
        takes_values, why = _IGNORED.get(flag, (flag in _LISTS, None))
        values = [attached] if equals else _take_values(rest) if takes_values else []
        if why:
            warnings.warn(f"{flag} is ignored: {why}", stacklevel=1)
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
