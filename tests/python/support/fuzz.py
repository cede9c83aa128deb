"""Takes random graphs through the matrix, and shrinks those that fail.

A long run: PYTHONPATH=python:. python tests/python/support/fuzz.py --count 20000 --target cpu
"""

import collections
import concurrent.futures
import faulthandler
import functools
import multiprocessing
import os
import random
import sys
import time

import onnx
import typer

import matrix
from random_graphs import RandomGraph


def setting_of(seed):
    return random.Random(f"setting/{seed}").choices(matrix.SETTINGS, (3, 1, 2, 2, 1, 1))[0]


def check(graph, target):
    matrix.check(graph.subject(), setting_of(graph.seed), target, matrix.deal(graph.seed, target))


def _failure(graph, target):
    try:
        check(graph, target)
    except matrix.MismatchError as failure:
        return failure
    return None


def shrunk(graph, failure, target):
    """The graph without each step that it can lose and still fail, and that failure."""
    for step in reversed(graph.steps):
        if len(graph.steps) > 1:
            smaller = RandomGraph(graph.seed, [other for other in graph.steps if other is not step])
            if other_failure := _failure(smaller, target):
                graph, failure = smaller, other_failure
    return graph, failure


def text_of(model):
    """Long constants are shown as inputs, without their values."""
    short = onnx.ModelProto()
    short.CopyFrom(model)
    for constant in [constant for constant in short.graph.initializer if len(constant.raw_data) > 64]:
        short.graph.input.append(onnx.helper.make_tensor_value_info(constant.name, constant.data_type, constant.dims))
        short.graph.initializer.remove(constant)
    return onnx.printer.to_text(short)


def _report(seed, target, shrink):
    graph = RandomGraph(seed)
    if not (failure := _failure(graph, target)):
        return None
    if shrink:
        graph, failure = shrunk(graph, failure, target)
    shapes = {name: x.shape for name, x in graph.subject().samples[0].inputs.items()}
    message = " ".join(str(failure).split())[:500]
    return failure.where, f"seed {seed}, {setting_of(seed)}: {message}\nfirst sizes {shapes}\n{text_of(graph.model)}\n"


def main(
    first: int = 0, count: int = 1000, target: str = "cpu", jobs: int = 0, shrink: bool = True, show: bool = False
):
    """Check the graphs of `count` seeds from `first`. --show prints them instead."""
    seeds = range(first, first + count)
    if show:
        for seed in seeds:
            print(text_of(RandomGraph(seed).model))
        return
    failures, start = collections.Counter(), time.monotonic()
    context, jobs = multiprocessing.get_context("spawn"), jobs or len(os.sched_getaffinity(0))
    with concurrent.futures.ProcessPoolExecutor(jobs, context, initializer=faulthandler.enable) as pool:
        reports = pool.map(functools.partial(_report, target=target, shrink=shrink), seeds)
        for done, report in enumerate(reports, 1):
            if report:
                failures[report[0]] += 1
                print(report[1], flush=True)
            if done % 250 == 0:
                print(f"{done} graphs checked in {time.monotonic() - start:.0f} s", flush=True)
    for where, number in failures.most_common():
        print(f"{number} failed in: {where}")
    used = os.times()
    print(f"{failures.total()} of {count} graphs failed; {used.children_user + used.children_system:.0f} s of CPU time")
    sys.exit(int(bool(failures)))


if __name__ == "__main__":
    typer.run(main)
