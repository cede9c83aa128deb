"""What changes between the calls of `torch.compile`: weights, floats and sizes."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.optim.adam import adam

from isobit.torch import _pipeline
from torch_modules import Function, assert_close, eager, normal


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """The modules that the back end has compiled."""
    modules, compile_program = [], _pipeline.compile_program
    monkeypatch.setattr(_pipeline, "compile_program", lambda *a: modules.append(compile_program(*a)) or modules[-1])
    yield modules
    torch._dynamo.reset()


def lazily(function, **options):
    options |= {"tune": "none", "require_full_compilation": True}
    return torch.compile(function, backend="isobit", options=options)


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)
            parameter.grad = None


def step_without_an_optimiser(parameters):
    averages, squares = ([torch.zeros_like(x) for x in parameters] for _ in range(2))
    steps = [x.new_zeros(()) for x in parameters]
    settings = {"amsgrad": False, "beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0, "eps": 1e-8}
    with torch.no_grad():
        adam(
            parameters,
            [x.grad for x in parameters],
            averages,
            squares,
            [],
            steps,
            fused=True,
            maximize=False,
            **settings,
        )


def test_optimiser_steps_and_training_passes_are_noticed(target, compilations):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().to(target), normal(8, 4, device=target)
    compiled, parameters, norm = lazily(module), list(module.parameters()), module[1]
    eager(compiled, x)
    for change in [
        lambda: torch.optim.SGD(parameters, 0.1, fused=True).step(),
        lambda: torch.optim.AdamW(parameters, 0.1, foreach=True).step(),
        lambda: ThroughData(parameters, {}).step(),
        lambda: step_without_an_optimiser(parameters),
        lambda: module.train()(x * 5 + 3),
        lambda: F.batch_norm(x * 3, norm.running_mean, norm.running_var, training=True),
        lambda: module[0].half().float(),
        lambda: nn.utils.vector_to_parameters(normal(28, device=target), parameters),
        lambda: setattr(module[0].weight, "data", module[0].weight.data.t()),
    ]:
        module(x).square().mean().backward()
        change()
        module.eval()
        with pytest.warns(UserWarning, match="a weight has changed"):
            assert_close(eager(compiled, x), eager(module, x))

    module.zero_grad()
    count, other = len(compilations), nn.BatchNorm1d(4).to(target)
    other(module(x)).sum().backward()
    torch.optim.Adam(other.parameters(), fused=True).step()
    eager(compiled, x)
    assert len(compilations) == count, "other modules' training, and this one's inference, change nothing"


def observe(x, state):
    on, zero_point = x.new_ones(1, dtype=torch.int64), x.new_zeros(1, dtype=torch.int32)
    torch.fused_moving_avg_obs_fake_quant(x, on, on, x.new_zeros(1), x.new_zeros(1), state, zero_point, 0.5, 0, 255, 0)


def unscale(x, state):
    torch._amp_foreach_non_finite_check_and_unscale_([state], x.new_zeros(1), x.new_full((1,), 0.25))


def keep_momentum(x, state):
    settings = {"weight_decay": 0, "dampening": 0, "nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([x.new_ones(1)], [x.new_ones(1)], [state], momentum=0.5, lr=0.1, **settings)


@pytest.mark.parametrize("write", [observe, unscale, keep_momentum])
def test_other_writes_that_raise_no_version_are_noticed(write, target):
    module, x = nn.PReLU().to(target).requires_grad_(False), normal(8, 4, device=target)
    compiled = lazily(nn.Sequential(module))
    before = eager(compiled, x)
    write(x, module.weight)
    assert not torch.allclose(eager(module, x), before)
    with pytest.warns(UserWarning, match="a weight has changed"):
        assert_close(eager(compiled, x), eager(module, x))


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_float_argument_is_an_input_from_the_first_call(target, precision, compilations):
    linear, x = nn.Linear(16, 16).to(target), normal(4, 16, device=target)

    def sample(x, temperature, options):
        y = linear(x)
        mixed = (1 - options["mix"]) * y.clamp(max=temperature) + F.leaky_relu(y, temperature) / math.sqrt(temperature)
        return (y / temperature).softmax(-1), mixed, y.abs() ** temperature, y.half() * temperature

    compiled = lazily(sample, precision=precision)
    first = eager(compiled, x, 0.7, {"mix": 0.1})
    for value in (1.5, 3.0, 0.33):
        found, expected = (eager(f, x, value, {"mix": value}) for f in (compiled, sample))
        assert_close(found, expected, 2e-3 if precision == "model" else 1e-2)
    assert_close(eager(compiled, x, 0.7, {"mix": 0.1}), first, 0)
    assert len(compilations) == 1


def test_without_dynamic_shapes_a_float_is_a_constant():
    compiled, x = torch.compile(lambda x, k: x * k, backend="isobit", dynamic=False, fullgraph=True), normal(3)
    assert_close([compiled(x, k) for k in (0.3, 0.7)], [x * 0.3, x * 0.7], 0)


def test_a_float_that_must_be_a_constant_is_one_in_every_call():
    module, x = Function(lambda linear, x: linear(x) / module.divisor, nn.Linear(16, 16)), normal(4, 16)
    compiled, results = lazily(module, precision="fp16"), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for module.divisor in (0.7, 1.3, 0.7):
            results.append(eager(compiled, x))
            assert_close(results[-1], eager(module, x), 1e-2)
    assert torch.equal(results[0], results[2])
    assert any("compiles again for each value" in str(warning.message) for warning in caught)


def test_a_call_at_another_shape_changes_no_later_bits(target, compilations):
    def attend(linear, x):
        q, positions = linear(x), torch.arange(x.shape[1], device=x.device)
        return (q @ q.mT * 0.1 - (positions[:, None] - positions).abs() * 0.37).softmax(-1) @ q * x.shape[1] ** -0.5

    compiled, x = (
        lazily(Function(attend, nn.Linear(32, 32)).to(target), precision="fp16"),
        normal(3, 9, 32, device=target),
    )
    first = eager(compiled, x)
    eager(compiled, normal(4, 11, 32, device=target))
    assert torch.equal(eager(compiled, x), first)
    assert len(compilations) == 2
