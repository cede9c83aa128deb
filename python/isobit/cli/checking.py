"""check and reduce."""

import fnmatch
import json
import logging
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from isobit import Error
from isobit._check import files, runners, session, text, with_distinct_names
from isobit._check import reduce as reduction
from isobit._check.subject import Arrays, Subject
from isobit._check.tolerances import Tolerances
from isobit._terminal import printable
from isobit.cli import destinations, polygraphy
from isobit.cli.check_options import CheckOptions, Texts, option
from isobit.cli.engine_options import expand_options, show_progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_FORMATS = ".npz, .npy, .pb, or Polygraphy's .json."


@expand_options(CheckOptions)
def check(
    options: CheckOptions,
    context: typer.Context,
    load_outputs: Annotated[
        Texts,
        option(
            "Runners",
            "Saved outputs: [NAME=]FILE, as for --inputs.",
            "--load-outputs",
            metavar="FILE",
        ),
    ] = None,
    marks: Annotated[
        Texts,
        option(
            "Runners",
            "Inner tensors to compare and save too, or: mark all.",
            "--onnx-outputs",
            "--trt-outputs",
            metavar="NAME",
        ),
    ] = None,
    self_check: Annotated[
        bool, option("Runners", "Test for drift across builds, marked outputs and batches.", "--self-check")
    ] = False,
    iterations: Annotated[int | None, option("Inputs", "How many sets of inputs.", "--iterations", min=1)] = None,
    atol: Annotated[Texts, option("Tolerances", "Decides the exit status.", "--atol", metavar="[NAME:]X")] = None,
    rtol: Annotated[Texts, option("Tolerances", "Decides the exit status.", "--rtol", metavar="[NAME:]X")] = None,
    check_error_stat: Annotated[
        Texts, option("Tolerances", "elemwise, max, mean, median or quantile.", metavar="[NAME:]STAT")
    ] = None,
    error_quantile: Annotated[Texts, option("Tolerances", "0.99 by default.", metavar="[NAME:]X")] = None,
    validate: Annotated[bool, option("Tolerances", "Fail on any NaN or infinite output.", "--validate")] = False,
    save_inputs: Annotated[Path | None, option("Files", _FORMATS, "--save-inputs")] = None,
    save_outputs: Annotated[Path | None, option("Files", _FORMATS, "--save-outputs")] = None,
    html: Annotated[Path | None, option("Files", "A page with charts.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a result is rounding, overflow or wrong, and where. The exit status is 1 unless it is rounding."""
    destinations.expect("--save-inputs", save_inputs, *files.SUFFIXES)
    destinations.expect("--save-outputs", save_outputs, *files.SUFFIXES)
    destinations.expect("--html", html, ".html", ".htm")
    tolerances = Tolerances(
        polygraphy.by_name("--atol", atol, float, "1e-3 or y:1e-3"),
        polygraphy.by_name("--rtol", rtol, float, "1e-3 or y:1e-3"),
        polygraphy.by_name("--check-error-stat", check_error_stat, str, "mean or y:mean"),
        polygraphy.by_name("--error-quantile", error_quantile, float, "0.9 or y:0.9"),
    )
    flags = context.meta["runners"] or ([] if load_outputs else ["--isobit"])
    subject = options.subject() if options.model or flags else None
    saved = files.read_results(load_outputs or [], subject.graph.outputs if subject else ["output"])
    count = iterations or min(map(len, saved.values()), default=None)
    if subject:
        samples, seed = options.samples(subject, count, as_polygraphy=bool(load_outputs or save_outputs))
    elif len(saved) > 1:
        samples, seed = [{}] * (count or 1), None
    else:
        raise Error("one saved result can be judged only by its model; name the ONNX file, or a second result")
    if save_inputs:
        files.write_inputs(save_inputs, samples)
    with show_progress() as progress:
        marked = _marked(subject, marks) if subject and marks else []
        announce = _note_verdict if as_json else _print_result
        settings = options.settings(
            progress, announce=announce, marked=marked, tolerances=tolerances, validate=validate, self_check=self_check
        )
        chosen: list[runners.Runner] = [*options.live_runners(flags, settings)]
        chosen += [runners.Saved(*entry) for entry in saved.items()]
        report, results = session.run_all(subject, samples, with_distinct_names(chosen), settings, seed)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report._conclusion())
    if save_outputs:
        files.write_results(save_outputs, results)
    if html:
        report.save_html(html)
    raise typer.Exit(0 if report.passed else 1)


@expand_options(CheckOptions)
def reduce(
    options: CheckOptions,
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="Its inputs go beside it.")] = Path("reduced.onnx"),
    command: Annotated[
        str | None,
        option("By a command", "All that follows is a command that fails on the fault.", "--check", metavar="COMMAND"),
    ] = None,
    iter_artifact: Annotated[
        Path, option("By a command", "The model that it reads; polygraphy_debug.onnx by default.")
    ] = Path("polygraphy_debug.onnx"),
    fail_code: Annotated[
        list[int] | None,
        option("By a command", "Only this exit status is the fault.", "--fail-code"),
    ] = None,
    fail_regex: Annotated[str | None, option("By a command", "Only a failure that prints this is the fault.")] = None,
    as_json: AsJson = False,
) -> None:
    """Shrink a failing model to a few nodes, by the verdict on one runner or by your own command."""
    subject = options.subject()
    destinations.expect("--output", output, ".onnx", ".pb")
    destinations.expect("--iter-artifact", iter_artifact, ".onnx", ".pb")
    if options.model and options.model.resolve() in (output.resolve(), iter_artifact.resolve()):
        raise Error(f"{options.model} would be overwritten; copy it to another name first")
    if output.with_suffix(".npz").resolve() in (files.split(source)[1].resolve() for source in options.inputs or ()):
        raise Error(f"the inputs in {output.with_suffix('.npz')} would be overwritten; choose another --output")
    words = context.meta.get("command", None if command is None else [command])
    with show_progress() as progress:
        settings = options.settings(progress)
        if words is not None:
            given = options.given_samples([x.name for x in subject.proto(weights=False).graph.input])
            sample = _conformed(subject, given[0]) if given else options.samples(subject, 1)[0][0]
            part = reduction.by_test(subject, sample, _test(words, iter_artifact, fail_code, fail_regex), settings)
        else:
            chosen = options.live_runners(context.meta["runners"] or ["--isobit"], settings)
            if len(chosen) != 1 or not chosen[0].can_show:
                raise Error(
                    "reduce needs one runner that can build parts of the model; pass --isobit, --onnxrt or --runner"
                )
            part = reduction.by_verdict(subject, options.samples(subject, 1)[0][0], chosen[0], settings)
    output.write_bytes(part.model.SerializeToString())
    files.write_npz(output.with_suffix(".npz"), part.inputs)
    nodes = [{"name": node.name, "type": node.op_type} for node in part.model.graph.node]
    if as_json:
        print(json.dumps({"model": str(output), "inputs": str(output.with_suffix(".npz")), "nodes": nodes}, indent=2))
    else:
        print(f"{output} still fails on {output.with_suffix('.npz')}, with {len(nodes)} node{'s' * (len(nodes) != 1)}:")
        print("\n".join(f"  {node['name']!r} ({printable(node['type'])})" for node in nodes))


def _print_result(result: text.Record, style: text.Style) -> None:
    print(text.result_section(result, style), flush=True)


def _note_verdict(result: text.Record, style: text.Style) -> None:
    logging.getLogger("isobit").info("%s", text.verdict_line(result, style))


def _conformed(subject: Subject, sample: Arrays) -> Arrays:
    try:
        subject.graph  # noqa: B018
    except Error:
        return sample  # the fault may be that isobit cannot read the model
    return subject.conform(sample)


def _marked(subject: Subject, patterns: Sequence[str]) -> list[str]:
    names = subject.graph.tensors
    if list(dict.fromkeys(patterns)) == ["mark", "all"]:
        return names
    matches = {pattern: [pattern] if pattern in names else fnmatch.filter(names, pattern) for pattern in patterns}
    if missing := [pattern for pattern, found in matches.items() if not found]:
        raise Error(f"{missing[0]!r} matches no tensor of the model; check the spelling, or write: mark all")
    return list(dict.fromkeys(name for found in matches.values() for name in found))


def _test(
    words: Sequence[str], model: Path, codes: Sequence[int] | None, pattern: str | None
) -> Callable[[reduction.Part], bool]:
    """Runs the command with the part in `model`, and its inputs beside it in both formats."""
    command = shlex.split(words[0]) if len(words) == 1 else list(words)
    if not command:
        raise Error("--check has no command; put it last, and the command after it")
    try:
        wanted = re.compile(pattern or "")
    except re.error as error:
        raise Error(f"--fail-regex cannot be read ({error}); write a regular expression") from None
    inputs = [model.with_suffix(".npz"), model.with_suffix(".json")]

    def fails(part: reduction.Part) -> bool:
        try:
            model.write_bytes(part.model.SerializeToString())
            for path in inputs:
                files.write_inputs(path, [part.inputs])
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        finally:
            for path in (model, *inputs):
                path.unlink(missing_ok=True)
        has_failed = done.returncode in codes if codes else done.returncode != 0
        return has_failed and bool(wanted.search(done.stdout + done.stderr))

    if existing := [path for path in (model, *inputs) if path.exists()]:
        raise Error(f"{existing[0]} would be overwritten; move it, or pass another --iter-artifact")
    return fails


def register(app: typer.Typer) -> None:
    for command in (check, reduce):
        app.command(cls=polygraphy.Command)(command)
