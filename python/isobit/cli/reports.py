"""What the commands print for people."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from isobit._terminal import printable

Description = Mapping[str, Any]

# What an H100 reaches in 16 bits, and what a dependent kernel costs in a CUDA graph there.
_H100_FLOPS_PER_MS = 800e9
_H100_BYTES_PER_MS = 3.0e9
_H100_LAUNCH_MS = 0.74e-3


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" is that of a right-aligned column."""
    columns = (Column(h.lstrip(">"), justify="right" if h[0] == ">" else "left", overflow="fold") for h in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a file is better searched than wrapped
    console.print(f"\n{title}", style="bold")
    console.print(table)


def size_text(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def summary(description: Description) -> str:
    memory = description["memory"]
    quantize = "" if description["quantize"] == "none" else f"quantize {description['quantize']}, "
    return (
        f"target {description['target']}, precision {description['precision']}, {quantize}"
        f"arithmetic {description['arithmetic']}, fingerprint {description['fingerprint']}\n"
        f"{len(description['kernels'])} kernels, {size_text(memory['weights'])} of weights, "
        f"{size_text(memory['workspace'])} of workspace"
    )


def print_description(description: Description) -> None:
    print(summary(description))
    for role in ("inputs", "outputs"):
        ports = ((port["name"], port["dtype"], shape_text(port["shape"])) for port in description[role])
        print_table(role.capitalize(), ("name", "type", "shape"), ports)
    ranges = [
        (index, name, *(shape_text(shapes[bound]) for bound in ("min", "opt", "max")))
        for index, profile in enumerate(description["profiles"])
        for name, shapes in profile.items()
    ]
    if ranges:
        print_table("Profiles", (">#", "input", "min", "opt", "max"), ranges)
    for profile, listed in itertools.groupby(enumerate(description["kernels"]), lambda entry: entry[1]["profile"]):
        kernels = (
            (index, k["kind"], k["shape"], k["config"], ", ".join(node["name"] or node["type"] for node in k["fused"]))
            for index, k in listed
        )
        title = f"Kernels of profile {profile}" if len(description["profiles"]) > 1 else "Kernels"
        print_table(title, (">#", "kind", "shape", "configuration", "fused nodes"), kernels)
    buffers = ((b["offset"], size_text(b["bytes"]), b["first"], b["last"]) for b in description["memory"]["buffers"])
    print_table("Memory plan", (">offset", ">size", ">first kernel", ">last kernel"), buffers)


def kernel_profile(description: Description, times: Sequence[float]) -> list[dict[str, Any]]:
    """Each kernel that ran with its time, `ms`, and on a GPU with `floor_ms`: the least that an H100 could take."""
    profile = [kernel | {"ms": ms} for kernel, ms in zip(description["kernels"], times, strict=True)]
    if profile:
        ran = max(profile, key=lambda k: k["ms"])["profile"]
        profile = [k for k in profile if k["profile"] == ran]
    if description["target"] != "cpu":
        for k in profile:
            k["floor_ms"] = max(k["flops"] / _H100_FLOPS_PER_MS, k["bytes"] / _H100_BYTES_PER_MS, _H100_LAUNCH_MS)
    return profile


def print_profile(profile: Sequence[Mapping[str, Any]], title: str = "Kernels") -> None:
    """Equal kernels share a row, and the rows that have the most to gain come first."""
    groups = collections.defaultdict(list)
    for kernel in profile:
        groups[kernel["kind"], kernel["shape"], kernel["config"], _operators(kernel)].append(kernel)
    total = sum(kernel["ms"] for kernel in profile)
    has_floor = any("floor_ms" in kernel for kernel in profile)
    rows = []
    for label, kernels in groups.items():
        ms, floor, flops, moved = (sum(k.get(key, 0) for k in kernels) for key in ("ms", "floor_ms", "flops", "bytes"))
        each = [f"{1e3 * time / len(kernels):.1f}" for time in ([ms, floor] if has_floor else [ms])]
        rates = [f"{amount / ms / 1e6:.0f}" if ms else "" for amount in (flops, moved)]
        rows.append((ms - floor, [f"{ms / total if total else 0:.1%}", len(kernels), *each, *rates, *label]))
    headers = [">share", ">count", ">µs each", *[">H100 floor"] * has_floor, ">GFLOP/s", ">GB/s"]
    print_table(
        f"{title}: {total:.3f} ms in all, timed one by one",
        [*headers, "kind", "shape", "configuration", "fused"],
        (row for _, row in sorted(rows, key=lambda gap_and_row: -gap_and_row[0])),
    )


def chrome_trace(profile: Sequence[Mapping[str, Any]], title: str) -> dict[str, Any]:
    """The kernels in Chrome's trace format. Only their durations are known, so they are laid end to end."""
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [track | {"ph": "M", "name": "process_name", "args": {"name": title}}]
    start = 0
    for kernel in profile:
        # Whole nanoseconds, so that rounding never makes a kernel overlap the next.
        length = round(kernel["ms"] * 1e6)
        details = {**kernel, "fused": ", ".join(node["name"] or node["type"] for node in kernel["fused"])}
        event = {"ph": "X", "name": _operators(kernel) or kernel["kind"], "cat": kernel["kind"], "args": details}
        events.append(track | event | {"ts": start / 1e3, "dur": length / 1e3})
        start += length
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _operators(kernel: Mapping[str, Any]) -> str:
    return " ".join(name for name, _ in itertools.groupby(node["type"] for node in kernel["fused"]))
