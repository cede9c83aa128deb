"""A compiled module is called as the eager one is."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import isobit
import isobit.torch
from torch_modules import Function, assert_close, batches, compile_for, eager, normal, small_network


class Nested(nn.Module):
    def forward(self, pair, table, scale=1.0, *, bias=None, mode="sum"):
        total = pair[0] * scale + pair[1] + table["a"][0]
        return {"total": total + bias, "parts": (total.relu(), [table["b"].exp(), None]), "mode": mode}


def test_nested_and_keyword_arguments(target):
    a, b, c, d = (normal(2, 3, seed=seed, device=target) for seed in range(4))
    compiled = compile_for(Nested(), (a, b), {"a": [c], "b": d}, 2.0, kwarg_inputs={"bias": a, "mode": "all"})
    expected = Nested()((b, c), {"a": [d], "b": a}, 2.0, bias=d, mode="all")
    assert_close(compiled((b, c), {"a": [d], "b": a}, 2.0, bias=d, mode="all"), expected)
    assert_close(compiled((b, c), mode="all", scale=2.0, bias=d, table={"b": a, "a": [d]}), expected)
    with pytest.raises(isobit.Error, match=r"'scale' is 3\.0, and the module was compiled for 2\.0"):
        compiled((b, c), {"a": [d], "b": a}, 3.0, bias=d, mode="all")
    with pytest.raises(isobit.Error, match="Pass the same structure"):
        compiled((b, c), {"a": [d], "b": a}, 2.0, bias=d)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_any_strides_give_the_same_bits_and_results_have_the_traced_layout(target, format):
    layer = Function(lambda conv, x: x + conv(x), nn.Conv2d(3, 3, 3, padding=1)).to(target)
    x = normal(2, 3, 6, 6, device=target)
    compiled = compile_for(layer, isobit.torch.Input(x.shape, format=format))
    y = compiled(x)
    assert_close(y, eager(layer, x))
    assert y.is_contiguous(memory_format=format)
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    spread = x.repeat_interleave(2, -1)[..., ::2]
    for other in (x.contiguous(memory_format=torch.channels_last), misaligned, spread, x.clone().requires_grad_()):
        assert torch.equal(compiled(other), y)


class Mutating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, y):
        before = x.clone()
        x[0].mul_(2)
        self.total += x.sum(0)
        fresh = x + y
        return x, x[1], y.t(), fresh, fresh[:, 1:], before, self.total


def test_mutation_and_aliasing(target):
    module, reference = Mutating().to(target), Mutating().to(target)
    x, y = normal(2, 3, device=target), normal(2, 3, seed=1, device=target)
    compiled = compile_for(module, x, y)
    assert torch.equal(x, normal(2, 3, device=target)), "compiling must not run the module on the examples"
    eager_x = x.clone()
    first = compiled(x, y)
    assert_close(first, reference(eager_x, y))
    assert torch.equal(x, eager_x)
    assert first[0] is x
    bases = [x[1], y, first[3][:, 1:]]
    assert [view.data_ptr() for view in (first[1], first[2], first[4])] == [base.data_ptr() for base in bases]

    kept = [tensor.clone() for tensor in first[3:]]
    assert_close(compiled(x, y), reference(eager_x, y))
    assert_close(module.total, reference.total)
    assert all(map(torch.equal, first[3:], kept)), "a later call overwrote a result"
    with pytest.raises(isobit.Error, match="shares memory"):
        compiled(x, x)


def test_assignments_to_slices_fuse(target):
    def shift(x):
        y = torch.zeros_like(x)
        y[:, :-1, :2] = x[:, 1:, :2]
        y[:, 1:, 2:4] = x[:, :-1, 2:4]
        y[:, :, 4:] = x[:, :, 4:]
        return y

    x = normal(2, 4, 8, 3, device=target)
    compiled = compile_for(shift, x)
    assert torch.equal(compiled(x), shift(x))
    assert len(compiled.engines[0].describe()["kernels"]) == 1


@pytest.fixture
def partitioned(target):
    module = small_network().to(target)
    return module, compile_for(module, batches(1, 2, 4, 3, 6, 6), torch_executed_ops=["aten.add"])


def test_inputs_that_do_not_fit_are_refused_and_weights_are_frozen(partitioned, target):
    module, compiled = partitioned
    x = normal(4, 3, 6, 6, device=target)
    y = compiled(x)
    for wrong, message in [
        (normal(5, 3, 6, 6, device=target), "axis 0 must be from 1 to 4"),
        (normal(2, 3, 6, 7, device=target), "axis 3 must be 6"),
        (x.double(), "torch.float64 with 4 axes"),
        (x.to("meta"), "is on meta"),
        (x.cpu().numpy(), "takes torch.float32"),
    ]:
        with pytest.raises(isobit.Error, match=message):
            compiled(wrong)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    with pytest.raises(isobit.Error, match="cannot be pickled"):
        torch.save(compiled, io.BytesIO())
    for same in (compiled, copy.deepcopy(compiled)):
        assert torch.equal(same(x), y)
    with ThreadPoolExecutor(3) as threads:
        for size, result in enumerate(threads.map(lambda size: compiled(x[: size % 4 + 1]), range(24))):
            assert torch.equal(result, y[: size % 4 + 1])


def test_a_module_that_is_one_engine_checks_its_inputs_too(target):
    stages = []
    x = normal(2, 3, device=target)
    compiled = compile_for(lambda x, y: (x * y, x - y), x, x, progress=lambda stage, *_: stages.append(stage))
    assert "scheduling" in stages
    assert_close(compiled(x, x + 1), (x * (x + 1), x - (x + 1)))
    for wrong, message in [((x,), "same structure"), ((x, 2), "'args_1' is 2"), ((x, x[:1]), "axis 0 must be 2")]:
        with pytest.raises(isobit.Error, match=message):
            compiled(*wrong)


def test_a_module_that_differs_at_a_batch_of_one_is_refused():
    with pytest.raises(isobit.Error, match="at min_shape the module does not do what"):
        compile_for(lambda x: x * (1e-6 if x.shape[0] == 1 else 2e-6), batches(1, 2, 4, 3))
    compiled = compile_for(lambda x: x.squeeze().sum(0), batches(1, 2, 4, 3))
    assert_close(compiled(normal(2, 3)), normal(2, 3).sum(0))
    with pytest.raises(isobit.Error, match="would also drop an axis"):
        compiled(normal(1, 3))


def test_the_conditions_of_the_trace_are_checked():
    compiled = compile_for(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1, batches(2, 4, 8, 3))
    assert_close(compiled(normal(6, 3)), normal(6, 3) + 1)
    with pytest.raises(isobit.Error, match="does not hold here"):
        compiled(normal(5, 3))
    with pytest.raises(isobit.Error, match="holds only from 1 to 5"):
        compile_for(lambda x: x + 1 if x.shape[0] <= 5 else x - 1, batches(2, 4, 8, 3))


def test_work_is_ordered_on_the_current_stream(gpu):
    compiled = compile_for(small_network().cuda(), batches(1, 2, 4, 3, 6, 6), torch_executed_ops=["aten.add"])
    x = normal(4, 3, 6, 6, device=gpu)
    expected, late = compiled(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):  # the first run launches kernels, and later ones a graph
            late.zero_()
            torch.cuda._sleep(20_000_000)
            late.copy_(x)
            assert torch.equal(compiled(late), expected)


def test_capture_of_a_recurrent_layer(gpu):
    module = Function(lambda lstm, x: lstm(x)[0], torch.nn.LSTM(4, 8, bidirectional=True)).cuda()
    x = torch.zeros(150, 2, 4, device=gpu)
    compiled = compile_for(module, [x], require_full_compilation=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.copy_(normal(150, 2, 4))
    graph.replay()
    assert torch.equal(y, compiled(x))


@pytest.mark.parametrize("warm", [False, True])
def test_capture_in_a_cuda_graph(gpu, warm):
    module = small_network().cuda()
    compiled = compile_for(module, batches(1, 2, 64, 3, 6, 6), torch_executed_ops=["aten.add"])
    x = torch.zeros(2, 3, 6, 6, device=gpu)
    if warm:
        compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    for seed in range(2):
        compiled(normal(64, 3, 6, 6, device=gpu))
        x.copy_(normal(2, 3, 6, 6, seed=seed))
        graph.replay()
        assert torch.equal(y, compiled(x))
    assert_close(y, eager(module, x))


def test_autocast_lowers_only_to_a_type_that_is_named():
    module, x = nn.Linear(64, 8), normal(2, 64)
    plain, half = (compile_for(module, x, precision=precision).fingerprint for precision in ("model", "fp16"))
    assert compile_for(module, x, enable_autocast=True).fingerprint == plain != half
    assert compile_for(module, x, enable_autocast=True, autocast_low_precision_type=torch.half).fingerprint == half


def test_a_result_of_one_token_is_all_that_the_engine_returns():
    class FirstToken(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()[:, 0]

    module, x = FirstToken(16, 8), normal(2, 50, 16)
    compiled = compile_for(module, x)
    assert_close(compiled(x), eager(module, x))
    assert [list(port.shape) for port in compiled.engines[0].outputs] == [[2, 8]]
