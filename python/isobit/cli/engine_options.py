"""The options that every command shares, and the engine that they describe."""

import dataclasses
import functools
import inspect
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import isobit
from isobit import Error
from isobit._terminal import printable
from isobit.cli import arrays

_MODEL_ONLY = (
    "emulate",
    "precision",
    "quantize",
    "shapes",
    "outputs",
    "tune",
    "schedule_seed",
    "keep_fp32",
    "calibrate",
    "workspace",
    "check_indices",
    "overridable",
)
_SECONDS_BETWEEN_LINES = 5


def _option(text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel="Engine")


@dataclasses.dataclass
class EngineOptions:
    source: Annotated[
        Path, typer.Argument(help="An ONNX model, an MXNet checkpoint or a saved engine.", metavar="FILE")
    ]
    target: Annotated[str, _option("auto, cpu, cuda, or sm_90 and the like to build without a GPU.")] = "auto"
    emulate: Annotated[str | None, _option("sm_80, sm_90 or the like gives that GPU's bits on the CPU.")] = None
    precision: Annotated[str | None, _option("model (the default), fp16, bf16 or tf32.")] = None
    quantize: Annotated[str | None, _option("int8 or fp8; or int4, for the weights alone.")] = None
    shapes: Annotated[
        list[str] | None,
        _option("x=1x3x224x224, or x=MIN,OPT,MAX. Naming an input again starts a new profile.", metavar="NAME=SHAPE"),
    ] = None
    outputs: Annotated[list[str] | None, _option("An inner tensor to return too, or all.", metavar="NAME")] = None
    tune: Annotated[str | None, _option("none, fast (the default) or full.")] = None
    schedule_seed: Annotated[int | None, _option("Pick a random legal schedule. No bit changes.")] = None
    arithmetic: Annotated[str | None, _option("ieee gives the same 16-bit results on every device.")] = None
    keep_fp32: Annotated[list[str] | None, _option("A node or operator to leave in float32.", metavar="NAME")] = None
    calibrate: Annotated[
        list[str] | None,
        _option("Typical inputs, FILE.npz or NAME=FILE.npy, for --quantize and 16-bit ranges.", metavar="FILE"),
    ] = None
    workspace: Annotated[str | None, _option("The most memory for inner tensors, such as 512M.", metavar="SIZE")] = None
    check_indices: Annotated[bool | None, _option("Fail on an index that is out of range.", "--check-indices")] = None
    overridable: Annotated[list[str] | None, _option("An initializer to take as an input.", metavar="NAME")] = None
    plugins: Annotated[list[Path] | None, _option("A shared library of plugins.", metavar="FILE")] = None
    engine_cache_size: Annotated[str | None, _option("The most that engines take in the cache.", metavar="SIZE")] = None
    cache: Annotated[Path | None, _option("The cache folder.")] = None
    no_cache: Annotated[bool, _option("Use no cache.", "--no-cache")] = False
    strict: Annotated[bool, _option("Refuse to compile when loading an engine.", "--strict")] = False
    device: Annotated[int, _option("The number of the GPU.")] = 0
    threads: Annotated[int | None, _option("CPU threads; all by default.")] = None

    def open(self) -> isobit.Engine:
        """Builds the model, or loads the engine."""
        arguments = {name: getattr(self, name) for name in ("target", "arithmetic", "plugins", "device", "threads")}
        arguments["cache"] = False if self.no_cache else self.cache
        for_model = {name: getattr(self, name) for name in _MODEL_ONLY if getattr(self, name) is not None}
        with show_progress() as progress:
            if _is_engine(self.source):
                if for_model:
                    flag = "--" + next(iter(for_model)).replace("_", "-")
                    raise Error(f"{self.source} is an engine, in which {flag} is fixed; build from the ONNX model")
                return isobit.load(self.source, strict=self.strict, progress=progress, **arguments)
            if self.strict:
                raise Error(f"--strict loads an engine, and {self.source} is not one; run `isobit build` first")
            if self.shapes:
                for_model["shapes"] = _profiles(self.shapes)
            if self.calibrate:
                for_model["calibrate"] = arrays.read_samples(self.calibrate)
            if self.outputs == ["all"]:
                for_model["outputs"] = "all"
            if self.workspace is not None:
                for_model["workspace"] = parse_bytes("--workspace", self.workspace)
            if self.engine_cache_size is not None:
                for_model["engine_cache_size"] = parse_bytes("--engine-cache-size", self.engine_cache_size)
            return isobit.build(self.source, progress=progress, **arguments, **for_model)


def expand_options(group: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer the fields of a dataclass in place of the command's first parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared = inspect.signature(group).parameters
        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in [*shared.values(), *own]]

        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            options = group(**{name: arguments.pop(name) for name in shared})
            command(options, **arguments)

        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {p.name: p.annotation for p in parameters}
        return expanded

    return decorate


with_engine_options = expand_options(EngineOptions)


def _is_engine(path: Path) -> bool:
    if path.suffix in (".onnx", ".isobit"):
        return path.suffix == ".isobit"
    with path.open("rb") as file:
        return b"isobit" in file.read(8).lower()


def _profiles(texts: list[str]) -> list[dict[str, Any]]:
    profiles: list[dict[str, Any]] = [{}]
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = sizes.split(",")
        if not name or len(parts) not in (1, 3) or not all(re.fullmatch(r"(\d+(x\d+)*)?", part) for part in parts):
            raise Error(f"--shapes {text} cannot be read; write NAME=1x3x224x224, or NAME=MIN,OPT,MAX")
        shapes = [tuple(map(int, re.findall(r"\d+", part))) for part in parts]
        if name in profiles[-1]:
            profiles.append({})
        profiles[-1][name] = shapes if len(shapes) == 3 else shapes[0]
    return profiles


def parse_bytes(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    if not match:
        raise Error(f"{flag} {text} cannot be read; write a number of bytes, or one with K, M or G")
    return int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2])


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal; elsewhere a line now and then, so that a quick build prints nothing."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def print_line(stage: str, done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                print(f"{printable(stage)}: {done}/{total}", file=sys.stderr)

        yield print_line
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # What is printed meanwhile goes above the bar, unless it is meant for a file.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("reading", total=None)
        yield lambda stage, done, total: bar.update(task, description=printable(stage), completed=done, total=total)
