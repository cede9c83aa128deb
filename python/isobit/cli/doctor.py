"""`isobit doctor`."""

import json
import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from isobit import Error, _core, _options, _tensors
from isobit._terminal import printable

Findings = list[tuple[str, str]]


def doctor(
    recordings: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Replay recordings of tensor cores instead.")
    ] = None,
    device: Annotated[int, typer.Option(help="The number of the GPU.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the driver, NVRTC and the GPU's arithmetic, and whether a small model has the CPU's bits."""
    findings, is_healthy = _replay(recordings) if recordings else _examine(device)
    if as_json:
        print(json.dumps({"healthy": is_healthy, "findings": dict(findings)}, indent=2))
    else:
        width = max(len(subject) for subject, _ in findings)
        print("\n".join(printable(f"{subject:{width}}  {finding}") for subject, finding in findings))
    raise typer.Exit(0 if is_healthy else 1)


def _examine(device: int) -> tuple[Findings, bool]:
    options = _core.BuildOptions()
    _options.set_shared(options, target="auto", arithmetic=None, cache=False, device=device, threads=None)
    return _core.diagnose(options)


def _replay(path: Path) -> tuple[Findings, bool]:
    """The file has the arrays CARD.ARCHITECTURE.FORMAT.a, .b, .c and .d, where d = c + the sum of a * b in each row."""
    try:
        with np.load(path) as file:
            names = sorted({key.rpartition(".")[0] for key in file})
            sets = {name: [file[f"{name}.{part}"].astype(np.float32) for part in "abcd"] for name in names}
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile):
        sets = {}
    if not sets or any(name.count(".") != 2 or c.shape != d.shape for name, (*_, c, d) in sets.items()):
        raise Error(f"{path} holds no recordings; pass arrays named like A100.sm_80.float16.a, .b, .c and .d")
    findings, matching, total = [], 0, 0
    for name, (*operands, recorded) in sets.items():
        _, architecture, number_format = name.split(".")
        tensors = map(_tensors.host_copy, operands)
        found = _core.replay_instructions(architecture, number_format, *tensors).numpy()
        same = (found.view(np.uint32) == recorded.view(np.uint32)) | (np.isnan(found) & np.isnan(recorded))
        findings.append((name, f"{same.sum()} of {same.size}"))
        matching, total = matching + int(same.sum()), total + same.size
    return [*findings, ("all", f"{matching} of {total}")], matching == total
