"""Custom operators run inside engines. On a GPU the first two are Triton kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isobit
import isobit.torch
from isobit.torch.dynamo.conversion import plugins
from torch_custom_ops import multiply, multiply_scale_add
from torch_modules import assert_close, batches, compile_for, normal

# Whole numbers keep every step exact, whether or not a kernel fuses its multiply and add.
CASES = {
    "multiply": lambda x, y: multiply(x, y),
    "multiply_scale_add": lambda x, y: multiply_scale_add(x, y, a=3, b=2.0),
    "between": lambda x, y: multiply_scale_add(multiply(x + 1, y) - y, x.t(), a=-2, b=5.0) * multiply_scale_add(x, y),
}


def operands(dtype, size, device):
    return [(normal(size, size, seed=seed, device=device) * 3).round().to(dtype) + 0 for seed in (1, 2)]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.int32, 256)])
@pytest.mark.parametrize("case", CASES)
def test_two_operators_are_each_exactly_right(target, case, dtype, size, tmp_path):
    plugins.custom_op("isobit_tests::multiply", supports_dynamic_shapes=True)
    plugins.custom_op("isobit_tests::multiply_scale_add", supports_dynamic_shapes=True)
    x, y = operands(dtype, size, target)
    expected = CASES[case](x.cpu(), y.cpu()).to(target)
    compiled = compile_for(CASES[case], x, y, require_full_compilation=True)
    assert len(compiled.engines) == 1
    modules = [compiled]
    for output_format in ("exported_program", "torchscript"):
        isobit.torch.save(compiled, tmp_path / output_format, output_format=output_format)
        loaded = isobit.torch.load(tmp_path / output_format)
        modules.append(loaded.module() if output_format == "exported_program" else loaded)
    for module in modules:
        for _ in range(2):
            assert_close(module(x, y), expected, 0)
        if target == "cuda":
            late = torch.zeros_like(x)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    late.zero_()
                    torch.cuda._sleep(5_000_000)
                    assert_close(module(late.copy_(x), y), expected, 0)


def test_a_plugin_is_captured_in_a_cuda_graph(gpu):
    x, y = operands(torch.float32, 64, gpu)
    compiled = compile_for(CASES["between"], x, y)
    compiled(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x, y)
    x += 1
    graph.replay()
    assert_close(result, CASES["between"](x, y), 0)


@torch.library.custom_op("isobit_tests::describe", mutates_args=())
def describe(parts: list[torch.Tensor], bias: torch.Tensor | None, *, dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.cat(parts).t().to(dtype), parts[0].argmax(1)]


describe.register_fake(lambda parts, bias, *, dtype: [torch.cat(parts).t().to(dtype), parts[0].argmax(1)])


def test_shapes_and_types_come_from_the_fake(target):
    def function(x):
        joined, best = describe([x, x * 2], None, dtype=torch.bfloat16)
        return joined + 1, best + 1

    compiled = compile_for(function, batches(1, 2, 9, 3), require_full_compilation=True, device=target)
    for batch in (1, 7):
        assert_close(compiled(normal(batch, 3, device=target)), function(normal(batch, 3, device=target)), 0)


@torch.library.custom_op("isobit_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def test_an_operator_gets_the_layout_that_it_has_in_eager(target):
    x = normal(2, 3, 4, 5, device=target).contiguous(memory_format=torch.channels_last)
    compiled = compile_for(lambda x: in_memory_order(x + 1), x, require_full_compilation=True)
    assert torch.equal(compiled(x), in_memory_order(x + 1))


calls = []


@torch.library.custom_op("isobit_tests::misbehave", mutates_args=())
def misbehave(x: torch.Tensor, how: str) -> torch.Tensor:
    calls.append(how)
    if how == "raises":
        raise KeyError("its own error")
    return {"state": lambda: x + len(calls), "shape": lambda: x[1:] + 1, "writes": lambda: x.add_(1) + 1}[how]()


misbehave.register_fake(lambda x, how: x)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("state", isobit.Error, "one result inside the engine and another in eager PyTorch"),
        ("shape", isobit.Error, "and its fake implementation"),
        ("writes", isobit.Error, "changes an input"),
        ("raises", KeyError, "its own error"),
    ],
)
def test_the_first_use_is_compared_with_eager(how, error, message):
    compiled = compile_for(lambda x: misbehave(x * 2, how), normal(3))
    with pytest.raises(error, match=message):
        compiled(normal(3))


def test_an_operator_without_a_fake_is_refused():
    @torch.library.custom_op("isobit_tests::bare", mutates_args=())
    def bare(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with pytest.raises(isobit.Error, match="has no fake implementation"):
        plugins.custom_op("isobit_tests::bare")
    with pytest.raises(isobit.Error, match="is not defined"):
        plugins.custom_op("isobit_tests::absent")


def test_a_saved_module_names_the_operator_that_it_needs(tmp_path):
    x = torch.ones(2)
    isobit.torch.save(compile_for(CASES["multiply"], x, x), tmp_path / "module", output_format="torchscript")
    script = f"""
import pytest, torch, isobit.torch
module, x = isobit.torch.load({str(tmp_path / "module")!r}), torch.full([2], 3.0)
with pytest.raises(RuntimeError, match="isobit_tests::multiply is not defined"):
    module(x, x)
import torch_custom_ops
assert module(x, x).tolist() == [9, 9]
"""
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": folders})
