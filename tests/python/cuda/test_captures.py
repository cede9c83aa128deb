"""A run that the caller captures into a CUDA graph keeps its bits and its memory, whatever the engine does next."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import isobit
from benchmarks import seeded
from bits import assert_same_bits
from custom_nodes import Graph, plugin

WIDTH = 1024
PRODUCT = plugin("test::Product", lambda x, y: [x * y])


def of_kernels():
    g = Graph()
    return g.model(y=g.linear(g.Relu(g.linear(g.input("x", ["n", WIDTH]), WIDTH, WIDTH)), WIDTH, WIDTH))


def of_plugins_alone():
    g = Graph()
    x = g.input("x", ["n", WIDTH])
    return g.model(y=g.custom("test::Product", g.custom("test::Product", x, x), x))


class Call:
    """Tensors on the GPU for one run, and the bits that it must give."""

    def __init__(self, model, rows):
        import torch

        x = seeded.normal("x", (rows, WIDTH))
        self.expected = isobit.build(model(), target="cpu", plugins=PRODUCT).run({"x": x})["y"]
        self.x = torch.from_numpy(x).cuda()
        self.y = torch.zeros_like(self.x)
        torch.cuda.synchronize()

    def run(self, engine, stream):
        engine.run({"x": self.x}, out={"y": self.y}, stream=stream.cuda_stream)

    def capture(self, engine, stream):
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):  # torch.cuda.graph would first wait for what is queued
            graph.capture_begin()
            self.run(engine, stream)
            graph.capture_end()
        return graph

    def check(self):
        import torch

        torch.cuda.synchronize()
        assert_same_bits(self.y.cpu().numpy(), self.expected)


def engine_of(model, workspace):
    return isobit.build(model(), target="cuda", plugins=PRODUCT, tune="none", workspace=workspace)


@pytest.mark.parametrize("model", [of_kernels, of_plugins_alone])
@pytest.mark.parametrize("workspace", [None, 1 << 30])
def test_a_graph_outlasts_the_thread_that_captured_it(gpu, model, workspace):
    import torch

    engine, call, stream = engine_of(model, workspace), Call(model, 2048), torch.cuda.Stream()
    call.run(engine, stream)  # so that this thread has a workspace already
    call.check()
    call.y.zero_()
    with ThreadPoolExecutor() as thread:
        graph = thread.submit(call.capture, engine, stream).result()
    # This output is as large as the workspace, and would take its place if that had gone.
    successor = engine.run({"x": call.x}, stream=stream.cuda_stream)["y"]
    torch.cuda.synchronize()
    graph.replay()
    call.check()
    assert_same_bits(successor.cpu().numpy(), call.expected)


@pytest.mark.parametrize("model", [of_kernels, of_plugins_alone])
def test_a_limited_workspace_grows_during_a_capture_and_after_it(gpu, model):
    import torch

    engine, stream = engine_of(model, 1 << 30), torch.cuda.Stream()
    small, captured, large = (Call(model, rows) for rows in (1024, 2048, 4096))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    small.run(engine, stream)
    graph = captured.capture(engine, stream)
    large.run(engine, stream)
    graph.replay()
    for call in (small, captured, large):
        call.check()
