"""build, run, bench and inspect."""

import dataclasses
import json
import logging
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import isobit
from isobit import _native
from isobit._check import files
from isobit._terminal import printable
from isobit.cli import arrays, checking, comparison, destinations, doctor, generating, reports, serving
from isobit.cli.engine_options import EngineOptions, with_engine_options

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InputFiles = Annotated[
    list[str] | None, typer.Option("--inputs", metavar="FILE", help="FILE.npz or NAME=FILE.npy. Random by default.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of random inputs and random operators.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"isobit {isobit.__version__}")
        raise typer.Exit


def _print_prefix(wanted: bool) -> None:
    if wanted:
        print(_native.prefix())
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    prefix: Annotated[
        bool, typer.Option("--prefix", callback=_print_prefix, help="Print where the C library and its headers lie.")
    ] = False,
) -> None:
    """Compile an ONNX model into an engine that gives the same bits every time."""


@app.command()
@with_engine_options
def build(
    options: EngineOptions,
    save: Annotated[Path | None, typer.Option("--save", "-o", help="The engine file; FILE.isobit by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model and save the engine."""
    path = save or options.source.with_name(options.source.stem + ".isobit")
    if path.resolve() == options.source.resolve():
        raise isobit.Error(f"the engine would overwrite {options.source}; name another file with --save")
    destinations.expect("--save", path, ".isobit")
    start = time.monotonic()
    engine = options.open()
    seconds = time.monotonic() - start
    engine.save(path)
    if as_json:
        _print_json(engine, file=str(path), seconds=seconds)
    else:
        print(f"{reports.summary(engine.describe())}\nbuilt {path} in {seconds:.1f} s")


@app.command()
@with_engine_options
def run(
    options: EngineOptions,
    inputs: InputFiles = None,
    seed: Seed = 0,
    save: Annotated[Path | None, typer.Option("--save", "-o", help="The outputs: .npz, .npy, .pb or .json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model or an engine once, and print a digest of each output's bits."""
    destinations.expect("--save", save, *files.SUFFIXES)
    engine, given = _engine_and_inputs(options, inputs, seed)
    outputs = engine.run(given, seed=seed)
    if save and save.suffix.lower() in files.SUFFIXES:
        files.write_results(save, {"isobit": [outputs]})
    elif save:
        files.write_npz(save, outputs)
    listed: list[dict[str, Any]] = [
        {"name": name, "dtype": y.dtype.name, "shape": y.shape, "digest": isobit.digest(y)}
        for name, y in outputs.items()
    ]
    if as_json:
        _print_json(engine, outputs=listed)
        return
    print(reports.summary(engine.describe()))
    rows = (
        (y["name"], y["dtype"], reports.shape_text(y["shape"]), y["digest"], _first_values(outputs[y["name"]]))
        for y in listed
    )
    reports.print_table("Outputs", ("name", "type", "shape", "digest", "values"), rows)


@app.command()
@with_engine_options
def bench(
    options: EngineOptions,
    inputs: InputFiles = None,
    seed: Seed = 0,
    samples: Annotated[int, typer.Option(min=1, help="Measurements to take.")] = 15,
    runs: Annotated[int, typer.Option(min=1, help="Runs in each measurement.")] = 10,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel too.")] = False,
    trace: Annotated[Path | None, typer.Option(help="A JSON file of the kernels' times, for Perfetto.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time a model or an engine, without transfers to or from a GPU."""
    destinations.expect("--trace", trace, ".json")
    engine, given = _engine_and_inputs(options, inputs, seed)
    times = engine.time(given, samples=samples, runs=runs)
    median = statistics.median(times)
    kernels = reports.kernel_profile(engine.describe(), engine.time_kernels(given)) if profile or trace else None
    if trace and kernels is not None:
        trace.write_text(json.dumps(reports.chrome_trace(kernels, f"{options.source.name} on {engine.target}")))
    shapes = {name: x.shape for name, x in given.items()}
    if as_json:
        _print_json(engine, shapes=shapes, median_ms=median, samples_ms=times, kernels=kernels)
        return
    print(reports.summary(engine.describe()))
    print(", ".join(f"{printable(name)} {reports.shape_text(shape)}" for name, shape in shapes.items()))
    print(f"{median:.4f} ms a run: the median of {samples} x {runs} runs, from {min(times):.4f} to {max(times):.4f}")
    if profile and kernels is not None:
        reports.print_profile(kernels)


@app.command()
@with_engine_options
def inspect(
    options: EngineOptions,
    other: Annotated[Path | None, typer.Argument(help="A second one, to compare with.", metavar="OTHER")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the inputs, outputs, kernels and memory plan; or whether two engines must give the same bits."""
    description = options.open().describe()
    if other:
        compared = comparison.compare(description, dataclasses.replace(options, source=other).open().describe())
        if as_json:
            print(json.dumps(compared, indent=2))
        else:
            comparison.print_comparison(compared, (str(options.source), str(other)))
        raise typer.Exit(0 if compared["same_bits"] else 1)
    if as_json:
        print(json.dumps(description, indent=2))
    else:
        reports.print_description(description)


checking.register(app)
app.command()(generating.generate)
app.command()(serving.serve)
app.command()(doctor.doctor)


def _engine_and_inputs(
    options: EngineOptions, sources: list[str] | None, seed: int
) -> tuple[isobit.Engine, arrays.Arrays]:
    given = arrays.read(sources) if sources else None  # first, so that a bad file does not cost a build
    engine = options.open()
    if given is None:
        logging.getLogger("isobit").info("the inputs are random; --inputs takes your own")
        given = arrays.random(engine, seed)
    return engine, given


def _first_values(array: Any) -> str:
    shown = 4
    values = [f"{x:.6g}" for x in array.flat[:shown].astype(np.float64)]
    return " ".join(values + ["…"] * (array.size > shown))


def _print_json(engine: isobit.Engine, **fields: object) -> None:
    identity = {"target": engine.target, "arithmetic": engine.arithmetic, "fingerprint": engine.fingerprint}
    print(json.dumps(identity | fields, indent=2))
