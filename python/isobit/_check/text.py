"""A report in words. The terminal and the page share its sentences."""

import dataclasses
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from isobit._terminal import printable

Record = dict[str, Any]

_WIDTH = 100
_MOST_TENSORS, _MOST_NAMES = 8, 12
_PRECISIONS = {"model": "the model's own types", "fp16": "float16", "bf16": "bfloat16", "tf32": "TF32"}
_ACCUMULATIONS = {"fp32": "", "tf32": " with TF32", "fp16": " with float16 accumulation"} | {
    name: f" with products quantised to {name}" for name in ("int8", "fp8", "int4")
}


def number(value: float) -> str:
    """Two significant digits."""
    if math.isfinite(value) and 10 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    return f"{value:.2g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def rounded_up(value: float) -> str:
    """A tolerance must still pass once it is printed."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return f"{(math.floor(value / unit) + 1) * unit:.2g}".replace("e-0", "e-")


def label(node: Record) -> str:
    return f"'{node['name']}'" + ("" if node["type"] in node["name"] else f" ({node['type']})")


def declared(result: Record) -> str:
    return _PRECISIONS[result["precision"]] + _ACCUMULATIONS[result["accumulation"]]


def judged(result: Record) -> list[Record]:
    return [tensor for tensor in result["tensors"] if tensor["judgement"]]


def headline(result: Record) -> str:
    runner = result["runner"]
    if result["verdict"] == "rounding":
        return f"{runner} differs from the exact result no more than rounding in {declared(result)} explains."
    if result["verdict"] == "overflow":
        where = f", first at {label(result['causes'][0]['node'])}" if result["causes"] else ""
        return f"{runner} is far from the exact result because values leave the range of their type{where}."
    if result["culprit"] is None:
        return f"{runner} is further from the exact result than rounding in {declared(result)} explains."
    culprit = result["tensors"][result["culprit"]]
    others = f", or at one of the {culprit['nodes'] - 1} nodes before it that are not shown"
    others = ("", ", or at the node before it, which is not shown", others)[min(culprit["nodes"] - 1, 2)]
    return f"{runner} goes wrong at {label(culprit['node'])}{others}."


def remarks(result: Record) -> Iterator[tuple[str, str]]:
    """What there is to say about one result, each with a topic."""
    yield from _where(result)
    if explanation := result["explanation"]:
        key = "precision" if explanation["precision"] != result["precision"] else "accumulation"
        cause = "Running in float16" if key == "precision" else _ACCUMULATIONS[explanation[key]].removeprefix(" with ")
        yield (
            "Cause",
            f'{cause[0].upper()}{cause[1:]} would explain it. If that is meant, declare {key}="{explanation[key]}".',
        )
    yield from _causes(result)
    yield from _remedy(result)
    if result["showing_changes_result"]:
        yield "Note", f"Showing inner tensors changes the outputs of {result['runner']}, so they come from another run."
    if ties := sum(output["judgement"]["near_ties"] for output in result["outputs"]):
        yield "Ties", f"Near ties, which rounding may decide either way, explain {ties:,} of the outputs' elements."
    if result["missing"]:
        yield "Note", f"These outputs were not given, and are not checked: {', '.join(result['missing'])}."
    if result["verdict"] == "rounding":
        yield from _sensitivity(result)


def _entries(judgement: Record) -> str:
    """What is wrong with a list, such as one of detections."""
    counts = {"lacks": judgement["dropped"], "adds": judgement["added"]}
    faults = [f"{verb} {count:,} {'entry' if count == 1 else 'entries'}" for verb, count in counts.items() if count]
    return f"{' and '.join(faults)}, which no near tie explains" if faults else ""


def _where(result: Record) -> Iterator[tuple[str, str]]:
    if result["verdict"] != "wrong":
        return
    for output in result["outputs"]:
        if output["judgement"]["verdict"] == "wrong" and (fault := _entries(output["judgement"])):
            yield "Where", f"The output '{output['name']}' {fault}."
    inside = judged(result)
    if result["culprit"] is None:
        if inside:
            yield "Where", "No single node is wrong in the run that shows inner tensors; only the outputs are."
        else:
            yield "Where", "Only the outputs were seen. With inner tensors, the check names the node."
        return
    culprit = result["tensors"][result["culprit"]]
    found, picture = culprit["judgement"], result["picture"]
    if entries := _entries(found):
        fault = entries
    elif not picture["map"]:
        fault = f"does not have the shape {found['expected_shape']}"
    elif math.isinf(found["score"]):
        fault = f"has {found['mismatches']:,} values that no rounding gives, the first at {picture['worst_index']}"
    else:
        fault = f"is off by {number(found['score'])} times its allowance, most at {picture['worst_index']}"
    name = "" if culprit["name"].startswith(culprit["node"]["name"]) else f" '{culprit['name']}'"
    yield "Where", f"Given the node's own inputs, its output{name} {fault}."
    if later := [tensor for tensor in inside if tensor["judgement"]["verdict"] == "wrong"][1:]:
        yield "Where", f"Also wrong: {_some([label(tensor['node']) for tensor in later])}."
    if all(output["judgement"]["verdict"] == "rounding" for output in result["outputs"]):
        yield "Note", "On these inputs the fault does not show in the outputs."


def _causes(result: Record) -> Iterator[tuple[str, str]]:
    causes = result["causes"]
    if result["verdict"] != "rounding":
        if causes:
            peaks = _some([f"{label(cause['node'])} reaches {cause['peak']:.3g}" for cause in causes])
            yield "Range", f"{peaks}." + " Overflow there does not explain the result." * (result["verdict"] == "wrong")
        elif result["verdict"] == "overflow":
            yield "Range", "No tensor is too large, but underflow or rounding turns a finite value into inf or NaN."
        return
    for cause in causes:
        if cause["cancellation"]:
            yield (
                "Source",
                (
                    f"Cancellation at {label(cause['node'])}: its result is {number(cause['cancellation'])} times "
                    f"smaller than its operands, which magnifies their  errors ({cause['share']:.0%} of the total)."
                ),
            )
    if others := [f"{label(c['node'])} {c['share']:.0%}" for c in causes if not c["cancellation"]][:3]:
        yield "Source", f"Largest shares of the squared error: {', '.join(others)}."


def _remedy(result: Record) -> Iterator[tuple[str, str]]:
    remedy = result["remedy"]
    if remedy and remedy["keep_fp32"]:
        effect = f"lowers isobit's error from {number(remedy['before'])} to {number(remedy['after'])}"
        if remedy["verdict_before"] != "rounding":
            effect = f"ends isobit's overflow, and leaves an error of {number(remedy['after'])}"
        names = remedy["keep_fp32"]
        setting = f"={names!r}" if len(names) <= _MOST_NAMES else f" on {len(names)} nodes, which the JSON lists,"
        yield "Remedy", f"keep_fp32{setting} was tried: it {effect}."
    elif remedy and (result["verdict"], remedy["verdict_before"]) == ("overflow", "rounding"):
        yield (
            "Remedy",
            f"isobit was tried at this precision, and needs no keep_fp32: its error is {number(remedy['before'])}.",
        )
    elif remedy:
        yield "Remedy", "keep_fp32 was tried on these nodes, and does not help."
    elif result["verdict"] == "overflow" and result["precision"] == "model":
        yield "Remedy", 'The model declares these types itself. Export it in float32, and build with precision="fp16".'


def _sensitivity(result: Record) -> Iterator[tuple[str, str]]:
    outputs = [x["judgement"] for x in result["outputs"] if x["judgement"]["detectable_everywhere"]]
    parts = []
    if outputs:
        everywhere, once = (
            number(max(x[key] for x in outputs)) for key in ("detectable_everywhere", "detectable_once")
        )
        parts.append(
            f"An output that is off by {everywhere} of its typical size would be caught, or {once} in any one element."
        )
    if ties := sum(x["possible_near_ties"] for x in outputs):
        elsewhere = number(max(x["detectable_beside_near_ties"] for x in outputs))
        parts.append(f"That allows for near ties in {ties:,} elements; in any other, {elsewhere} is enough.")
    inside = [x["judgement"] for x in judged(result)]
    if sizes := [x["detectable_everywhere"] for x in inside if x["error"]]:
        parts.append(
            f"Node by node, in {len(inside):,} tensors, {number(statistics.median(sizes))} is typically enough."
        )
    if parts:
        yield "Limit", " ".join(parts)


def _some(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def tensor_rows(output: Record, by_tolerance: bool, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The statistics of one tensor against another. `names` are those of the two sides."""
    found, judgement = output["difference"], output.get("judgement")
    if found is None:
        yield "shape", f"{output['shape']}, against {output['expected_shape']}"
        return
    beyond = f"{judgement['mismatches']:,} beyond the allowance; " if judgement else ""
    if judgement and judgement["verdict"] == "wrong" and not judgement["mismatches"]:
        beyond = f"none alone, but together {number(judgement['score'])} times the allowance; "
    yield "mismatches", f"{beyond}{found['unequal']:,} of {found['elements']:,} differ"
    if by_tolerance:
        limits, outcome = output["tolerance"], "passes" if found["within_tolerance"] else "fails"
        rule = f"atol={limits['atol']:g}, rtol={limits['rtol']:g}, {limits['statistic']}"
        yield "tolerance", f"{outcome} {rule}; {found['beyond_tolerance']:,} beyond both"
    if found["unequal"]:
        expected = judgement and judgement["expected_error"]
        simulated = f", where simulated rounding gives {number(expected)}" if expected else ""
        yield "relative L2", number(found["relative_l2"]) + simulated
        largest = {kind: found[kind] for kind in ("absolute", "relative")}
        yield "largest", ", ".join(f"{kind} {number(x['largest'])} at {x['largest_at']}" for kind, x in largest.items())
        if math.isfinite(found["smallest_tolerance"]):
            yield "cosine", f"{found['cosine']:.9f}"
            atol, rtol = (rounded_up(x["largest"]) for x in largest.values())
            yield "passes with", f"atol={atol}, or rtol={rtol}, or both at {rounded_up(found['smallest_tolerance'])}"
    yield names[0], _statistics(found["actual"], found["elements"])
    yield names[1], _statistics(found["expected"], found["elements"])


def _statistics(side: Record, elements: int) -> str:
    finite = "from {least:.6g} to {greatest:.6g}, mean {mean:.6g}, deviation {deviation:.6g}".format(**side)
    others = [f"{side[key]:,} {word}" for key, word in (("nans", "NaN"), ("infinities", "infinite")) if side[key]]
    return ", ".join([finite] * (side["nans"] + side["infinities"] < elements) + others) or "none"


def drift_outcome(trial: Record) -> str:
    if trial["skipped"]:
        return f"not tried: {trial['skipped']}"
    return (
        f"DRIFTS by up to {number(trial['largest'])} in {_some(trial['drifted'])}"
        if trial["drifted"]
        else "the same bits"
    )


def inputs_line(report: Record) -> str:
    return "given inputs" if report["seed"] is None else f"inputs generated from seed {report['seed']}"


def outcome(report: Record) -> str:
    missing = [name for entry in report["results"] + report["comparisons"] for name in entry["missing"]]
    reasons = {
        "verdict": f"the verdict is {report['verdict']}",
        "tolerance": "a tolerance does not hold",
        "validation": "an output has NaN or infinite values",
        "missing": f"a result lacks {_some(missing)}",
        "untested": "the exact result is all NaN on these inputs, which tests nothing",
        "drift": "a runner drifts",
    }
    if report["failures"]:
        return f"Failed: {', and '.join(reasons[failure] for failure in report['failures'])}."
    return "Passed: the tolerances hold, and they decide." if report["by_tolerance"] else "Passed."


def worst_result_first(report: Record) -> list[Record]:
    return sorted(report["results"], key=lambda result: result is not report["worst"])


def worst_first(outputs: Sequence[Record]) -> list[Record]:
    def badness(output: Record) -> float:
        found = output["difference"]
        score = (output.get("judgement") or {}).get("score")
        return math.inf if found is None else float(found["beyond_tolerance"] if score is None else score)

    return sorted(outputs, key=badness, reverse=True) if len(outputs) > _MOST_TENSORS else list(outputs)


def _tensors(outputs: Sequence[Record], by_tolerance: bool, names: Sequence[str]) -> Iterator[str]:
    for output in worst_first(outputs)[:_MOST_TENSORS]:
        verdict = f": {output['judgement']['verdict']}" if "judgement" in output else ""
        yield from ("", f"  {output['name']} {output['dtype']}{output['shape']}{verdict}")
        yield from (f"    {key:<12} {value}" for key, value in tensor_rows(output, by_tolerance, names))
    if len(outputs) > _MOST_TENSORS:
        yield from ("", f"  The JSON and the page have the other {len(outputs) - _MOST_TENSORS} tensors.")


def _wrapped(text: str, first: str = "") -> list[str]:
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Style:
    """What a result's text takes from the rest of its check."""

    has_iterations: bool
    has_tolerances: bool
    """They apply to this result, since there is no other runner to compare with."""


def _iteration(entry: Record, style: Style) -> str:
    return f" (iteration {entry['iteration']})" * style.has_iterations


def _style_of(report: Record) -> Style:
    several = any(entry["iteration"] for entry in report["results"] + report["comparisons"])
    return Style(several, report["by_tolerance"] and not report["comparisons"])


def verdict_line(result: Record, style: Style) -> str:
    return f"{result['verdict'].upper()}: {headline(result)}{_iteration(result, style)}"


def result_section(result: Record, style: Style) -> str:
    lines = _wrapped(headline(result) + _iteration(result, style), f"{result['verdict'].upper()}: ")
    for topic, remark in remarks(result):
        lines += _wrapped(remark, f"  {topic:<8}")
    lines += [*_tensors(result["outputs"], style.has_tolerances, ("values", "exact values")), ""]
    return "\n".join(map(printable, lines))


def conclusion(report: Record) -> str:
    """What follows the results' sections."""
    lines, style = [], _style_of(report)
    for comparison in report["comparisons"]:
        lines.append(" against ".join(comparison["runners"]) + _iteration(comparison, style))
        lines += [*_tensors(comparison["outputs"], report["by_tolerance"], ("first", "second")), ""]
    if report["self_check"]:
        trials = (f"  {x['runner']}, {x['change']}: {drift_outcome(x)}" for x in report["self_check"])
        lines += ["Self-check", *trials, ""]
    subject = f"{report['model']}, {inputs_line(report)}" if report["model"] else "no model, so no verdict"
    lines.append(f"{outcome(report)} ({subject})")
    return "\n".join(map(printable, lines))


def summary(report: Record) -> str:
    style = _style_of(report)
    return "\n".join([*(result_section(result, style) for result in worst_result_first(report)), conclusion(report)])
