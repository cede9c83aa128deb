"""`python -m benchmarks.verdicts RECORDS.jsonl` runs the cases that the file lacks, and prints the tables."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.verdicts import table

# How many faults of each kind are planted in each precision, on average.
_IN_AN_OPERATOR, _IN_A_NETWORK = 0.5, 1.5


def main(
    records: Annotated[Path, typer.Argument(help="A file of JSON lines; those of several machines can be joined.")],
    gpu: Annotated[bool, typer.Option(help="Judge honest results of the GPU, and plant no faults.")] = False,
    tuning: Annotated[bool, typer.Option(help="Use the cases that the thresholds were set on.")] = False,
    only: Annotated[list[str] | None, typer.Option(help="The name of a model or an operator.")] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Only the cases with this seed.")] = None,
) -> None:
    import torch

    from benchmarks.verdicts import subjects, trials

    torch.set_num_threads(1)
    device = torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0] if gpu else "CPU"
    done = [json.loads(line) for line in records.read_text().splitlines()] if records.exists() else []
    for case in subjects.TUNING if tuning else subjects.SCORED:
        key = {"case": case.name, "seed": case.seed, "device": device}
        if (only and case.name not in only) or (seed and case.seed not in seed):
            continue
        if any(key.items() <= record.items() for record in done):
            continue
        start = time.process_time()
        runs = trials.Trials(case)
        faults = _IN_AN_OPERATOR if case.is_operator else _IN_A_NETWORK
        new = [key | record for record in (runs.on_gpu(case.seed % 100 == 0) if gpu else runs.on_cpu(faults))]
        with records.open("a") as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in new))
        done += new
        print(
            f"{case.name}, seed {case.seed}: {len(new)} results in {time.process_time() - start:.1f} s", file=sys.stderr
        )
    print(table.tables(done))


if __name__ == "__main__":
    typer.run(main)
