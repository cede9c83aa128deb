"""A signal whose Python handler raises, as Ctrl-C's does, ends a run at once, and the engine works afterwards."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import graphs
import isobit


@contextlib.contextmanager
def signalled(handler=signal.default_int_handler):
    before, timer = signal.signal(signal.SIGINT, handler), threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


def assert_ends_soon(work):
    start = time.monotonic()
    with signalled(), pytest.raises(KeyboardInterrupt):
        work()
    assert time.monotonic() - start < 5


def loop_model():
    g, b = graphs.Graph(), graphs.Graph()
    b.input("turn", [], np.int64)
    body = b.model(on=b.input("going", [], bool), next=b.Add(b.input("count", []), 1.0)).graph
    return g.model(y=g.Loop(g.input("turns", [], np.int64), np.array(True), 0.0, body=body))


def test_an_endless_loop(target):
    engine = isobit.build(loop_model(), target=target, tune="none")
    for call in (engine.run, engine.time, engine.time_kernels):
        assert_ends_soon(lambda call=call: call({"turns": np.array(1 << 62)}))
        assert engine.run({"turns": np.array(3)})["y"] == 3


KERNELS = {
    "many tasks": lambda g, x: g.ReduceMax(g.Sin(g.Mul(x, g.Transpose(x))), [1]),
    "one task": lambda g, x: g.ReduceMax(g.Sin(g.Mul(x, g.Transpose(x)))),
    "attention": lambda g, x: g.MatMul(g.Softmax(g.MatMul(wide := g.Tile(x, [1, 16]), g.Transpose(wide))), wide),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_cpu_kernel_that_would_take_many_minutes(kernel, threads):
    g = graphs.Graph(opset=18)
    engine = isobit.build(g.model(y=KERNELS[kernel](g, g.input("x", ["n", 1]))), target="cpu", threads=threads)
    small = {"x": np.arange(300, dtype=np.float32)[:, None] / 300}
    expected = isobit.digest(engine.run(small)["y"])
    assert_ends_soon(lambda: engine.run({"x": np.ones((1 << 20, 1), np.float32)}))
    assert isobit.digest(engine.run(small)["y"]) == expected


def test_a_wait_for_the_gpu(gpu):
    import torch

    engine, x = isobit.build(graphs.dense(), target=gpu, tune="none"), np.ones((2, 8), np.float32)
    expected, stream = isobit.digest(engine.run({"x": x})["y"]), torch.cuda.Stream()
    engine.run({"x": x}, stream=stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
    assert_ends_soon(lambda: engine.run({"x": x}, stream=stream))
    assert not stream.query()
    assert isobit.digest(engine.run({"x": x}, stream=stream)["y"]) == expected


def test_a_handler_cannot_spoil_the_run_that_it_interrupts():
    engine = isobit.build(loop_model(), target="cpu")
    with signalled(lambda *_: engine.run({"turns": np.array(1)})), pytest.raises(isobit.Error, match="its own run"):
        engine.run({"turns": np.array(1 << 62)})
    assert engine.run({"turns": np.array(3)})["y"] == 3
