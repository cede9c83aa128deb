"""The records as the tables of docs/check.md."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Record = dict[str, Any]

_LARGE = 3  # times the honest error
_RUNNERS = {"onnxruntime": "ONNX Runtime", "pytorch": "PyTorch", "isobit": "isobit"}
_PRECISIONS = {"model": "float32", "tf32": "TF32", "fp16": "float16", "bf16": "bfloat16"}
_METHODS: dict[str, Callable[[Record], bool]] = {
    "node by node": lambda r: r["node_by_node"] != "rounding",
    "outputs only": lambda r: r["outputs_only"] != "rounding",
    "tolerance 1e-5": lambda r: r["tolerance"] > 1e-5,
    "tolerance 1e-3": lambda r: r["tolerance"] > 1e-3,
    "tolerance 1e-2": lambda r: r["tolerance"] > 1e-2,
    "cosine 0.99": lambda r: not r["cosine"] >= 0.99,
}


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    for row in (headers, ["---"] * len(headers), *rows):
        yield f"| {' | '.join(map(str, row))} |"
    yield ""


def _alarms(records: Sequence[Record]) -> list[int]:
    return [len(records), *(sum(map(method, records)) for method in _METHODS.values())]


def _fault_row(label: str, records: Sequence[Record]) -> list[object]:
    count, found, *others = _alarms(records)
    return [label, count, found, sum(r["culprit"] == r["tensor"] for r in records), *others]


def tables(records: Sequence[Record]) -> str:
    honest = [r for r in records if "fault" not in r]
    groups = {
        f"{runner_name}, {precision_name}, {device}": chosen
        for device in dict.fromkeys(r["device"] for r in honest)
        for runner, runner_name in _RUNNERS.items()
        for precision, precision_name in _PRECISIONS.items()
        if (chosen := [r for r in honest if (r["device"], r["runner"], r["precision"]) == (device, runner, precision)])
    }
    rows = [[label, *_alarms(chosen)] for label, chosen in (groups | {"**all**": honest}).items()]
    lines = [*_table(["honest results", "count", *_METHODS], rows)]

    planted = [r for r in records if "fault" in r]
    large = [r for r in planted if r["move"] >= _LARGE]
    kinds = {kind: [r for r in large if r["fault"] == kind] for kind in sorted({r["fault"] for r in large})}
    kinds |= {
        "**all of these**": large,
        "those in float16": [r for r in large if r["precision"] == "fp16"],
        "those that move an output as much": [r for r in large if r["output_move"] >= _LARGE],
        "smaller faults": [r for r in planted if r["move"] < _LARGE],
    }
    headers = ["faults", "count", "node by node", "at the right node", *list(_METHODS)[1:]]
    return "\n".join([*lines, *_table(headers, [_fault_row(*entry) for entry in kinds.items()])])
