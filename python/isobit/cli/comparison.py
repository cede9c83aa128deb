"""Whether two engines must give the same bits, and which of their kernels differ."""

import difflib
from collections.abc import Mapping
from typing import Any

from isobit.cli import reports
from isobit.cli.reports import Description


def compare(a: Description, b: Description) -> dict[str, Any]:
    same_bits = a["fingerprint"] == b["fingerprint"]
    settings = ("target", "precision", "arithmetic", "fingerprint")
    return {
        "same_bits": same_bits,
        "reasons": [] if same_bits else _reasons(a, b),
        "engines": [{key: d[key] for key in settings} | {"kernels": len(d["kernels"])} for d in (a, b)],
        "differences": _differences(a["kernels"], b["kernels"]),
    }


def print_comparison(comparison: Mapping[str, Any], names: tuple[str, str]) -> None:
    for side, name, engine in zip("AB", names, comparison["engines"], strict=True):
        print(f"{side}: {name}: " + ", ".join(f"{key} {value}" for key, value in engine.items()))
    if comparison["same_bits"]:
        print("They must give the same bits: their fingerprints are equal.")
    else:
        print(f"They may give different bits: {'; '.join(comparison['reasons'])}.")
    rows = [
        (side.upper(), k["index"], k["kind"], k["shape"], k["config"], ", ".join(_node_names(k)))
        for difference in comparison["differences"]
        for side in "ab"
        for k in difference[side]
    ]
    # An engine is scheduled for the processor that loads it, whichever built it.
    target = comparison["engines"][0]["target"]
    if rows:
        headers = ("in", ">#", "kind", "shape", "configuration", "fused nodes")
        reports.print_table(f"Kernels that differ on {target}", headers, rows)
    else:
        print(f"No kernel differs on {target}.")


def _reasons(a: Description, b: Description) -> list[str]:
    reasons = [f"the {key} is {a[key]} and {b[key]}" for key in ("precision", "arithmetic") if a[key] != b[key]]
    return reasons or ["their nodes or weights differ, or which of them stay in float32"]


def _node_names(kernel: Mapping[str, Any]) -> list[str]:
    return [node["name"] or node["type"] for node in kernel["fused"]]


def _identity(kernel: Mapping[str, Any]) -> tuple[str, ...]:
    """What it does, whatever its nodes are called."""
    return (kernel["kind"], kernel["shape"], kernel["config"], *(node["type"] for node in kernel["fused"]))


def _differences(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each stretch of kernels that only one engine has, beside what the other has in its place."""
    matcher = difflib.SequenceMatcher(None, list(map(_identity, a)), list(map(_identity, b)), autojunk=False)
    return [
        {
            "a": [a[i] | {"index": i} for i in range(a_start, a_end)],
            "b": [b[i] | {"index": i} for i in range(b_start, b_end)],
        }
        for tag, a_start, a_end, b_start, b_end in matcher.get_opcodes()
        if tag != "equal"
    ]
