"""Checks random graphs against the float64 reference and against the contract.

A long run: PYTHONPATH=python:. python tests/python/support/fuzz.py --count 20000 --target cpu
"""

import concurrent.futures
import faulthandler
import math
import multiprocessing
import os
import random
import sys

import numpy as np
import onnx
import typer

import isobit
from bits import PRECISIONS, assert_same_bits, reference
from random_graphs import RandomGraph

BATCH = 3
# In last places of the step's largest operand or result: float32 pays for long sums, float16 for a few roundings.
ALLOWED_ULPS = {"float32": 64, "float16": 8}
# Beyond this a step may overflow inside, where the reference does not. The contract is checked regardless.
LARGEST_JUDGED = 100


def check(seed, target):
    graph, choices = RandomGraph(seed), random.Random(seed)
    model, precision = graph.model(), choices.choices(PRECISIONS, (3, 1, 1))[0]
    options = {"target": target, "precision": precision, "threads": choices.randint(1, 2), "tune": "none"}
    if target == "cpu":
        options["emulate"] = choices.choice((None, "sm_90"))
    results = [step.result.name for step in graph.steps]
    static = {x.name: (BATCH, *x.shape) for x in graph.ports}
    some = choices.sample(results, len(results) // 3)
    variants = {
        "plain": {"shapes": static},
        "dynamic": {"schedule_seed": seed},
        "some outputs": {"shapes": static, "outputs": some, "schedule_seed": seed + 1},
        "dynamic, some outputs": {"outputs": some},
    }
    # Compiling is what takes time on a GPU, so there each graph gets one variant and the CPU gives the expected bits.
    labels = list(variants) if target == "cpu" else [list(variants)[seed % len(variants)]]
    engines = {label: isobit.build(model, **options, **variants[label]) for label in labels}
    arithmetic = engines[labels[0]].arithmetic
    if target != "cpu" and arithmetic in ("ieee", "sm_90"):
        options |= {"target": "cpu", "arithmetic": arithmetic}
    everything = isobit.build(model, outputs=results, **options)

    for special in (True, False):  # NaN first: it stays behind in the buffers
        inputs = graph.inputs(BATCH, special)
        tensors = everything.run(inputs)
        for label, engine in engines.items():
            assert_same_bits(tensors, engine.run(inputs), f"{label}, {precision},")
            for rows in ([1], [2, 0, 1, 0, 2]) if "shapes" not in variants[label] else ():
                expected = {name: tensors[name][rows] for name in graph.outputs}
                actual = engine.run({name: x[rows] for name, x in inputs.items()})
                assert_same_bits(actual, expected, f"{label}, rows {rows},")
        if precision == "model":
            for step in graph.steps:
                _check_step(graph, step, inputs | tensors)


def _largest(x):
    x = np.abs(x.astype(np.float64))
    return x.max(initial=1, where=np.isfinite(x))


def _check_step(graph, step, tensors):
    """Gives the reference the step's actual operands, so that neither a cancellation nor a jump amplifies errors."""
    operands = {x.name: tensors[x.name] for x in step.operands}
    actual, exact = tensors[step.result.name], reference(graph.model_of(step), operands)["result"]
    if step.is_gated:  # the function has its limit at -inf, where its spelling gives -inf * 0
        exact[np.any([np.isneginf(x) for x in operands.values()], axis=0)] = 0
    with np.errstate(over="ignore"):
        rounded = exact.astype(actual.dtype)
    if step.exact:
        np.testing.assert_array_equal(actual, rounded, err_msg=step.result.name)
    elif max(map(_largest, operands.values())) <= LARGEST_JUDGED:
        scale = max(_largest(exact), math.prod(_largest(tensors[x.name]) for x in step.operands))
        bound = ALLOWED_ULPS[actual.dtype.name] * float(np.finfo(actual.dtype).eps) * scale
        np.testing.assert_allclose(actual.astype(np.float64), rounded, rtol=0, atol=bound, err_msg=step.result.name)


def _failure(seed, target):
    try:
        check(seed, target)
    except (AssertionError, isobit.Error) as error:
        return " ".join(str(error).split())[:300]
    return None


def main(first: int = 0, count: int = 1000, target: str = "cpu", jobs: int = 0, show: bool = False):
    """Check the graphs of `count` seeds from `first`. --show prints them instead."""
    seeds = range(first, first + count)
    if show:
        for seed in seeds:
            print(onnx.printer.to_text(RandomGraph(seed).model()))
        return
    failures = 0
    context, jobs = multiprocessing.get_context("spawn"), jobs or len(os.sched_getaffinity(0))
    with concurrent.futures.ProcessPoolExecutor(jobs, context, initializer=faulthandler.enable) as pool:
        for seed, failure in zip(seeds, pool.map(_failure, seeds, [target] * count), strict=True):
            failures += failure is not None
            if failure:
                print(f"seed {seed}: {failure}", flush=True)
            if (seed - first + 1) % 250 == 0:
                print(f"{seed - first + 1} graphs checked", flush=True)
    print(f"{failures} of {count} graphs failed")
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    typer.run(main)
