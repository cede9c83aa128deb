"""Checks random PyTorch programs against eager: their results, what those alias, and what becomes of the inputs.

A long run: PYTHONPATH=python:. python tests/python/support/fuzz_torch.py --count 2000
"""

import collections
import contextlib
import faulthandler
import gc
import sys
import warnings
from typing import Annotated
from unittest import mock

import torch
import typer

import isobit.torch
from isobit import _core
from isobit.torch import _pipeline
from random_programs import OPEN_SIZES, RandomProgram, shares_memory
from torch_modules import Function

SETTINGS = {"min_block_size": 1, "tune": "none", "threads": 1}


def _compiled(program, device):
    function, (examples, _) = program.function(), program.arguments(program.calls[0], device)
    if program.through_dynamo:
        torch._dynamo.reset_code(function.__code__)
        return torch.compile(
            function, backend="isobit", fullgraph=True, dynamic=program.is_dynamic or None, options=SETTINGS
        )
    for i, port in enumerate(program.ports):
        if None in port.shape:
            least, typical, most = ([size or open_size for size in port.shape] for open_size in OPEN_SIZES)
            examples[i] = isobit.torch.Input(min_shape=least, opt_shape=typical, max_shape=most, dtype=port.dtype)
    return isobit.torch.compile(Function(function), inputs=[*examples, program.calls[0].number], **SETTINGS)


def _sharing(results, others):
    return [[x.numel() > 0 and y.numel() > 0 and shares_memory(x, y) for y in others] for x in results]


def _compare(program, call, compiled, device):
    (inputs, owners), (eager_inputs, eager_owners) = (program.arguments(call, device) for _ in range(2))
    found, expected = compiled(*inputs, call.number), program.function()(*eager_inputs, call.number)
    for name, x, y in zip(program.results, found, expected, strict=True):
        limits = {} if name == program.rounded else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(x, y, equal_nan=True, **limits, msg=lambda text, name=name: f"{name}: {text}")
    torch.testing.assert_close(owners, eager_owners, rtol=0, atol=0, msg=lambda text: f"the inputs' memory: {text}")
    assert _sharing(found, owners) == _sharing(expected, eager_owners), "other results are views of inputs"
    # Results alias each other as they do at the traced layout, which an Input with a range has row-major.
    is_traced = program.through_dynamo or (call.layouts == program.calls[0].layouts and not program.is_dynamic)
    if is_traced or all(layout == "row-major" for some in program.calls for layout, _ in some.layouts):
        assert _sharing(found, found) == _sharing(expected, expected), "other results are views of each other"


def check(seed, device):
    """Raises if the program is refused or differs. Returns the partitions that were compiled for it."""
    program, partitions = RandomProgram(seed), []

    class Recorded(_pipeline.Partition):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            partitions.append(self)

    with warnings.catch_warnings(), torch.no_grad(), mock.patch.object(_pipeline, "Partition", Recorded):
        warnings.simplefilter("ignore")
        compiled = _compiled(program, device)
        for call in program.calls:
            _compare(program, call, compiled, device)
    return partitions


@contextlib.contextmanager
def quick_decompositions():
    """Each decomposition registers thousands of composite operators again, which is most of a small program's time.

    This leaves out those that isobit does not read, for which that only restates what they do anyway.
    """
    module, whole = torch.export.exported_program, {f"aten.{name}" for name in _core.AtenProgram.operators()}
    composite, override = module._collect_all_valid_cia_ops(), module._override_composite_implicit_decomp
    needed = [op for op in composite if str(op) in whole]
    with mock.patch.multiple(
        module,
        _collect_all_valid_cia_ops=lambda: composite,
        _override_composite_implicit_decomp=lambda table: override({op: table[op] for op in needed if op in table}),
    ):
        yield


def where_it_ran(partitions):
    if not any(partition.parts() for partition in partitions):
        return "without an engine"
    return "partly in PyTorch" if any(partition.fallbacks() for partition in partitions) else "wholly in engines"


def main(
    seeds: Annotated[list[int] | None, typer.Argument()] = None,
    first: int = 0,
    count: int = 1000,
    device: str = "cpu",
    show: bool = False,
):
    """Check the programs of these seeds, or of `count` seeds from `first`. --show prints those that fail."""
    faulthandler.enable()
    gc.freeze()
    outcomes, fallbacks = collections.Counter(), collections.Counter()
    with quick_decompositions(), contextlib.suppress(KeyboardInterrupt):  # Ctrl-C still gives the totals
        for done, seed in enumerate(seeds or range(first, first + count), 1):
            try:
                partitions = check(seed, device)
            except Exception as error:
                # A trace need not hold for a whole range of sizes, and then isobit says so.
                outcome = "refused" if isinstance(error, isobit.Error) and RandomProgram(seed).is_dynamic else "failed"
                print(
                    f"seed {seed} {outcome}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True
                )
                if show:
                    print(RandomProgram(seed), flush=True)
            else:
                outcome = where_it_ran(partitions)
                fallbacks.update({str(node.target) for partition in partitions for node in partition.fallbacks()})
            outcomes[outcome] += 1
            if done % 250 == 0:
                print(f"{done} programs checked", flush=True)
    print(f"{outcomes.total()} programs: {', '.join(f'{number} {kind}' for kind, number in outcomes.most_common())}")
    print(f"left to PyTorch: {', '.join(f'{name} in {number}' for name, number in fallbacks.most_common())}")
    sys.exit(int(outcomes["failed"] > 0))


if __name__ == "__main__":
    typer.run(main)
