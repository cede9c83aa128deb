"""Buffers that a module changes."""

import copy

import pytest
import torch
from torch import nn

import isobit.torch


class Cache(nn.Module):
    def __init__(self, returns_it=False):
        super().__init__()
        self.returns_it = returns_it
        self.register_buffer("keys", torch.arange(192.0).reshape(2, 3, 8, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, positions):
        self.keys[:, :, positions] = x * 2
        self.calls += 1
        return self.keys if self.returns_it else self.keys.amax(2) + self.calls


class Pair(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("now", torch.tensor([1.0, 2, 3, 4]))
        self.register_buffer("before", torch.tensor([10.0, 20, 30, 40]))

    def forward(self, x):
        self.step(self.now, self.before, x)
        return self.now - 2 * self.before


def remember(now, before, x):
    before.copy_(now)
    now.add_(x)


def remember_a_view(now, before, x):
    before.copy_(now[:1].expand(4))
    now.add_(x)


def swap(now, before, _):
    old = before.clone()
    before.copy_(now)
    now.copy_(old)


def trade_with_the_input(now, _, x):
    old = x.clone()
    x.copy_(now)
    now.copy_(old)


@pytest.mark.parametrize("step", [remember, remember_a_view, swap, trade_with_the_input])
def test_a_write_takes_the_old_value_of_what_another_changes(step):
    module, eager = Pair(step), Pair(step)
    compiled = isobit.torch.compile(module, inputs=[torch.ones(4)])
    for turn in range(3):
        x, same = torch.full((2, 4), turn + 1.0).clone().unbind()
        assert torch.equal(compiled(x), eager(same))
        assert torch.equal(torch.cat([module.now, module.before, x]), torch.cat([eager.now, eager.before, same]))


def state_of(compiled):
    return sorted(pair["in_place"] for engine in compiled.engines for pair in engine.describe()["state"])


def steps(device):
    for positions in ([1, 5], [5, 0], [7, 6]):
        yield torch.full((2, 3, 2, 4), 100.0 + sum(positions), device=device), torch.tensor(positions, device=device)


@pytest.mark.parametrize("returns_it", [False, True])
def test_buffers_change_where_they_lie(returns_it, target):
    module = Cache(returns_it).to(target)
    eager, address = copy.deepcopy(module), module.keys.data_ptr()
    compiled = isobit.torch.compile(module, inputs=next(steps(target)))
    assert state_of(compiled) == ([False] if returns_it else [False, True])
    results = [(compiled(*inputs), eager(*inputs).clone()) for inputs in steps(target)]
    assert all(torch.equal(found, expected) for found, expected in results)
    assert torch.equal(module.keys, eager.keys)
    assert (module.keys.data_ptr(), module.calls.item()) == (address, 3)


def test_an_input_that_views_the_buffer_keeps_its_value(target):
    module = Cache().to(target)
    compiled = isobit.torch.compile(module, inputs=next(steps(target)))
    expected, x = module.keys.clone(), module.keys.view(-1)[:48].view(2, 3, 2, 4)
    expected[:, :, :2] = x * 2
    compiled(x, torch.tensor([0, 1], device=target))
    assert torch.equal(module.keys, expected)


def test_a_saved_module_keeps_its_buffers_too(tmp_path):
    eager = Cache()
    isobit.torch.save(isobit.torch.compile(Cache(), inputs=next(steps("cpu"))), tmp_path / "cache.pt2")
    loaded = isobit.torch.load(tmp_path / "cache.pt2").module()
    assert all(torch.equal(loaded(*inputs), eager(*inputs)) for inputs in steps("cpu"))
