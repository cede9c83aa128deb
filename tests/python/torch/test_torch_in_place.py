"""Views, layouts and work in place have the effects that they have in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import fuzz_torch
import isobit
import isobit.torch
from torch_modules import Function, assert_close, batches, compile_for, eager, normal

LAYOUTS = {
    "row-major": lambda x: x[:, :3].contiguous(),
    "transposed": lambda x: x[:, :3].t().contiguous().t(),
    "sliced": lambda x: x[:, :3],
}


def on_views_or_copies(x, y, z):
    with torch.autocast(x.device.type, enabled=False):
        kept = x.contiguous().relu_()
    y.reshape(-1).neg_()
    inner = z * 2
    inner.flatten().zero_()
    return kept + x, y + 1, inner, z.contiguous()


def assert_like_eager(compiled, function, layout, device, rows=4):
    owners, eager_owners = ([normal(rows, 5, seed=seed, device=device) for seed in range(3)] for _ in range(2))
    inputs, eager_inputs = ([LAYOUTS[layout](x) for x in some] for some in (owners, eager_owners))
    found, expected = compiled(*inputs), function(*eager_inputs)
    assert_close((found, inputs, owners), (expected, eager_inputs, eager_owners), 0)
    assert (found[-1].data_ptr() == inputs[-1].data_ptr()) == (expected[-1].data_ptr() == eager_inputs[-1].data_ptr())


@pytest.mark.parametrize("traced", ["row-major", "transposed"])
def test_the_strides_of_each_call_decide_between_a_view_and_a_copy(target, traced):
    compiled = compile_for(on_views_or_copies, *[LAYOUTS[traced](normal(4, 5, device=target))] * 3)
    assert_like_eager(compiled, on_views_or_copies, traced, target)
    for layout in LAYOUTS.keys() - {traced}:
        with pytest.warns(UserWarning, match="compiles it again"):
            assert_like_eager(compiled, on_views_or_copies, layout, target)
    for layout in LAYOUTS:
        assert_like_eager(copy.deepcopy(compiled), on_views_or_copies, layout, target)


@pytest.mark.filterwarnings("ignore:the strides of")
def test_another_layout_keeps_the_range_and_the_frozen_weights():
    module = Function(lambda linear, x: linear(x.contiguous().relu_() + x), nn.Linear(3, 2))
    compiled, original = compile_for(module, batches(1, 2, 8, 3)), copy.deepcopy(module)
    nn.init.zeros_(module.layers[0].weight)
    for rows in (4, 7, 1):
        assert_close(compiled(normal(3, rows).t()), eager(original, normal(3, rows).t()))


@pytest.mark.filterwarnings("error:the strides of")
def test_a_layout_that_cannot_show_compiles_nothing():
    def function(x):
        x.mul_(2)
        return (x + 1).flatten().relu_()

    x, eager_x = normal(3, 4).t(), normal(3, 4).t()
    assert_close((compile_for(function, normal(4, 3))(x), x), (function(eager_x), eager_x), 0)


@pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])
def test_a_saved_module_refuses_a_layout_that_would_show(output_format, tmp_path):
    module = Function(lambda x: x.contiguous().relu_() + x)
    isobit.torch.save(compile_for(module, normal(3, 4).t()), tmp_path / "module", output_format=output_format)
    loaded = isobit.torch.load(tmp_path / "module")
    if output_format == "exported_program":
        assert_close(isobit.torch.refit_module_weights(loaded, module)(normal(3, 4).t()), module(normal(3, 4).t()), 0)
        loaded = loaded.module()
    assert_close(loaded(normal(3, 4).t()), module(normal(3, 4).t()), 0)
    with pytest.raises(Exception, match="on a view or on a copy"):
        loaded(normal(4, 3))


VIEWS = [
    lambda y: y.diagonal(),
    lambda y: y[1:].diagonal(-1, 1, 0),
    lambda y: y.t().diagonal(2),
    lambda y: y.unfold(1, 2, 3),
    lambda y: y.unfold(0, 2, 1)[1],
    lambda y: y.expand(3, -1, -1)[2, ::2],
    lambda y: y[1:].as_strided((2, 2), (6, 2)),
    lambda y: torch.broadcast_tensors(y[:1], y[1:])[1],
    lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[1][2],
    lambda y: y.unbind(1)[2],
    lambda y: F.dropout(y, training=False),
    lambda y: F.dropout(y.unfold(1, 2, 3), training=False),
    lambda y: y.unsqueeze_(0).expand_as(y)[0, 1:],
    lambda y: y.t_().unfold(0, 2, 3),
    lambda y: y.transpose_(0, 1).swapaxes_(0, 1).swapdims_(1, 0).unfold(0, 2, 3),
    lambda y: y.unsqueeze_(0).squeeze_(0).unsqueeze_(1).squeeze_((1,)).squeeze_().unfold(0, 2, 3),
]


def test_a_write_through_each_view_changes_just_its_elements(target):
    def function(x):
        results = [x * 2 for _ in VIEWS]
        for view, y in zip(VIEWS, results, strict=True):
            view(y).mul_(1e-8)
        return results

    x = normal(5, 6, device=target)
    x[0, ::2] = torch.inf
    assert_close(compile_for(function, x)(x), function(x), 0)


@pytest.mark.filterwarnings("ignore:isobit runs")
def test_work_in_place_keeps_the_layout(target):
    def function(x):
        results = []
        for write in (lambda y: y.masked_fill_(y > 0, 1), lambda y: y.tril_(), lambda y: y.cumsum_(0)):
            y = write((x * 2).t())
            y.reshape(-1).zero_()  # a copy
            y.t().reshape(-1)[::2].neg_()  # a view
            results += [y, y.as_strided((2, 2), (2, 1)) + 1]
        return results

    x = normal(3, 4, device=target)
    assert_close(compile_for(function, x)(x), function(x))
    with pytest.raises(isobit.Error, match="a part of a larger tensor"):
        compile_for(lambda x: x.neg_().as_strided((2,), (1,)) + 1, x[:, ::2])


def test_a_diagonal_is_filled_in_any_layout(target):
    def function(x):
        x[1:].fill_diagonal_(7, wrap=True)
        return (x * 2).fill_diagonal_(-1)

    compiled = compile_for(function, normal(9, 3, device=target), require_full_compilation=True)
    x = normal(3, 9, device=target).t()
    eager_x = x.contiguous()
    assert_close((compiled(x), x), (function(eager_x), eager_x), 0)


def test_negated_and_conjugated_views(target):
    z = torch.complex(normal(1), normal(1, seed=1)).to(target)

    def function(z, x):
        return z.conj().imag * 2 + x, (z.conj() * z.flip(0)).real + 1

    assert z.conj().imag.is_neg()
    with pytest.warns(UserWarning, match="complex"):
        compiled = compile_for(function, z, z.real)
    for arguments in ((z, z.conj().imag), (z.conj(), z.imag)):
        assert_close(compiled(*arguments), function(*arguments))


def test_an_engine_reads_a_negated_view_and_writes_none():
    engine, x = compile_for(lambda x: x * 2, normal(3)).engines[0], torch._neg_view(normal(3))
    assert torch.equal(engine.run({"input0": x})["output0"], x * 2)
    with pytest.raises(isobit.Error, match="negated view"):
        engine.run({"input0": normal(3)}, out={"output0": x})


class WithViewOfBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2, 6))
        self.register_buffer("row", self.table[0])

    def forward(self, x):
        y = x + self.row
        self.table.add_(1)
        return y


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_a_changed_buffer_that_overlaps_another_is_named(ir):
    with pytest.raises(isobit.Error, match=r"changes '\w*table_?' in place.* with '\w*row_?'.*views inside forward"):
        eager(isobit.torch.compile(WithViewOfBuffer(), ir=ir, inputs=[normal(6)]), normal(6))


def test_random_programs(target):
    with fuzz_torch.quick_decompositions():
        places = [fuzz_torch.where_it_ran(fuzz_torch.check(seed, target)) for seed in range(20)]
    assert places.count("wholly in engines") >= 16


def test_the_shortcut_of_the_random_programs_changes_no_graph():
    def graphs():
        return [str(partition.graph) for seed in (2, 5, 6) for partition in fuzz_torch.check(seed, "cpu")]

    with fuzz_torch.quick_decompositions():
        quick = graphs()
    assert quick == graphs()
