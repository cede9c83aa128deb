"""The kinds of module that go in, the files that come out, refits and torch.compile."""

import pytest
import torch
from torch import nn

import isobit
import isobit.torch
from isobit.torch import _export
from torch_modules import (
    Function,
    assert_close,
    batches,
    compile_for,
    eager,
    load_script,
    normal,
    script,
    small_network,
    trace,
)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(32, 5)

    def forward(self, x):
        y = nn.functional.relu(self.norm(self.conv(x)), inplace=True)
        rows = y.view(y.size(0) * 2, -1)
        parts = []
        for i in range(2):
            parts.append(self.linear(rows + i).to(torch.float64) / y.size(1))
        named = {"y": y}
        named["y"] = y.softmax(1)
        return torch.cat(parts, 1).reshape(x.shape[0], -1), named["y"]


@pytest.mark.parametrize("kind", ["scripted", "traced", "exported", "fx"])
def test_each_kind_of_module_compiles_with_a_dynamic_batch(kind, tmp_path, target):
    torch.manual_seed(0)
    module, x = Scriptable().eval().to(target), normal(3, 3, 6, 6, device=target)
    if kind == "exported":
        source = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch", max=8)}])
    elif kind == "fx":
        source = torch.fx.symbolic_trace(module)
    else:
        (script(module) if kind == "scripted" else trace(module, x)).save(tmp_path / "module.pt")
        source = load_script(tmp_path / "module.pt")
    compiled = compile_for(source, batches(1, 2, 4, 3, 6, 6), require_full_compilation=True)
    for batch in (1, 4):
        x = normal(batch, 3, 6, 6, device=target)
        assert_close(compiled(x=x), eager(module, x))


def test_a_float32_torchscript_module_takes_half_inputs():
    module, x = script(nn.Linear(8, 4)), normal(2, 8).half()
    compiled = compile_for(module, isobit.torch.Input((2, 8), dtype=torch.half), enabled_precisions={torch.half})
    assert_close(compiled(x), eager(module, x.float()).half(), 2e-3)


@pytest.mark.parametrize("kind", ["module", "exported", "scripted"])
def test_the_device_setting_moves_a_copy(gpu, kind):
    module, x = Scriptable().eval(), normal(2, 3, 6, 6)
    source = (
        torch.export.export(module, (x,)) if kind == "exported" else script(module) if kind == "scripted" else module
    )
    compiled = compile_for(source, x, device=isobit.torch.Device(gpu_id=0), require_full_compilation=True)
    assert_close(tuple(y.cpu() for y in compiled(x.cuda())), eager(module, x))


def test_a_program_with_an_input_named_input_is_moved():
    program = torch.export.export(nn.Sequential(nn.Linear(3, 2)), (normal(1, 3),))
    moved = _export.decompose(_export.moved(program, torch.device("meta")), [])
    assert moved.module()(torch.empty(1, 3, device="meta")).shape == (1, 2)
    assert program.module()(normal(1, 3)).device.type == "cpu"


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = small_network()

    def forward(self, x, table, *, scale):
        y = self.network(x) * scale + table["bias"]
        return {"rows": y.view(x.shape[0] * 5), "positive": y.relu()}


@pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])
def test_a_saved_module_keeps_its_bits_and_its_range(output_format, tmp_path, target):
    table = {"bias": normal(5, device=target)}
    compiled = compile_for(
        Structured().eval().to(target),
        batches(1, 2, 4, 3, 6, 6),
        table,
        kwarg_inputs={"scale": 2},
        torch_executed_ops=["aten.add"],
        enabled_precisions={torch.half},
    )
    isobit.torch.save(compiled, tmp_path / "module", output_format=output_format)
    assert [path.name for path in tmp_path.iterdir()] == ["module"]
    loaded = isobit.torch.load(tmp_path / "module")
    loaded = loaded.module() if output_format == "exported_program" else loaded
    for batch in (1, 4):
        x = normal(batch, 3, 6, 6, device=target)
        assert_close(loaded(x, table, scale=2), compiled(x, table, scale=2), 0)
    for wrong, scale in ((normal(5, 3, 6, 6, device=target), 2), (x, 3)):
        with pytest.raises(Exception, match=r"Guard failed|compiled for"):
            loaded(wrong, table, scale=scale)


@pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])
def test_a_saved_module_keeps_its_conditions_and_follows_its_state(output_format, tmp_path):
    def saved(layer):
        module = Function(lambda linear, x: linear(x) if x.shape[0] % 2 == 0 else x, layer)
        isobit.torch.save(compile_for(module, batches(2, 4, 8, 3)), tmp_path / "module", output_format=output_format)
        loaded = isobit.torch.load(tmp_path / "module")
        return loaded.module() if output_format == "exported_program" else loaded

    layers, x = [nn.Linear(3, 3) for _ in range(2)], normal(6, 3)
    first, second = map(saved, layers)
    assert_close(first(x), eager(layers[0], x))
    with pytest.raises(Exception, match="Guard failed"):
        first(x[:5])
    first.load_state_dict(second.state_dict())
    assert_close(first(x), eager(layers[1], x))


def test_a_script_for_the_torchscript_front_end(tmp_path):
    module, x = script(nn.Linear(3, 2)), normal(2, 3)
    with isobit.torch.logging.errors():
        compiled = isobit.torch.ts.compile(module, input_signature=[x], enabled_precisions={isobit.torch.dtype.float})
    torch.jit._serialization.save(compiled, str(tmp_path / "module"))
    with isobit.torch.runtime.enable_cudagraphs(compiled) as same:
        assert torch.equal(load_script(tmp_path / "module")(x), same(x))


def test_a_loaded_program_is_refitted_with_its_range(tmp_path):
    isobit.torch.save(compile_for(nn.Linear(3, 2), batches(1, 2, 8, 3)), tmp_path / "module")
    new = nn.Linear(3, 2)
    refitted = isobit.torch.refit_module_weights(isobit.torch.load(tmp_path / "module"), new)
    for x in (normal(1, 3), normal(8, 3)):
        assert_close(refitted(x), eager(new, x))


def test_files_that_cannot_be_used_are_refused(tmp_path):
    (tmp_path / "text").write_text("no module")
    with pytest.raises(isobit.Error, match="cannot be read"):
        isobit.torch.load(tmp_path / "text")
    with pytest.raises(isobit.Error, match="pass what compile or load returned"):
        isobit.torch.save(nn.ReLU(), tmp_path / "module")


def test_a_refit_gives_the_bits_of_a_fresh_build(tmp_path, target):
    x = normal(2, 3, 6, 6, device=target)
    settings = {"torch_executed_ops": ["aten.convolution"], "enabled_precisions": {torch.half}}
    old, new = small_network(0).to(target), small_network(1).to(target)
    compiled, fresh = compile_for(old, x, **settings), compile_for(new, x, **settings)
    before = compiled(x)
    refitted = isobit.torch.dynamo.refit_module_weights(compiled, new, [x], verify_output=True)
    assert refitted.fingerprint == fresh.fingerprint != compiled.fingerprint
    assert torch.equal(compiled(x), before)

    isobit.torch.save(compiled, tmp_path / "module.ep")
    loaded = isobit.torch.refit_module_weights(
        isobit.torch.load(tmp_path / "module.ep"), torch.export.export(new, (x,))
    )
    assert isobit.torch.refit_module_weights(compiled, new, in_place=True) is compiled
    for module in (refitted, loaded, compiled):
        assert torch.equal(module(x), fresh(x))


@pytest.fixture
def dynamo():
    yield
    torch._dynamo.reset()


@pytest.mark.usefixtures("dynamo")
def test_the_backend_follows_shapes_modules_and_weights(target):
    first, second = small_network(0).to(target), small_network(1).to(target)
    options = {"tune": "none", "require_full_compilation": True}
    compiled = [torch.compile(module, backend="isobit", options=options) for module in (first, second)]
    for batch in (2, 3, 5):
        x = normal(batch, 3, 6, 6, device=target)
        assert_close(compiled[0](x), eager(first, x))
    assert torch.equal(compiled[0](x), compile_for(first, x)(x))
    assert_close(compiled[1](x), eager(second, x))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="a weight has changed"):
        assert torch.equal(compiled[1](x), compiled[0](x))


@pytest.mark.usefixtures("dynamo")
def test_the_backend_takes_graph_breaks_numbers_and_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x, shift, scale):
            self.count += 1
            y = x * scale + self.count
            return y + shift if y.sum() > 0 else y - shift

    compiled, reference = isobit.torch.compile(Counter(), ir="torch_compile"), Counter()
    for shift, scale in ((1, 1.5), (2, 2.5), (-3, -9.5)):
        assert_close(compiled(torch.ones(3), shift, scale), reference(torch.ones(3), shift, scale))


@pytest.mark.usefixtures("dynamo")
def test_a_compiled_module_works_inside_other_tracers():
    x = normal(2, 8)
    outer = Function(lambda inner, x: inner(x + 1) * 2, compile_for(nn.Linear(8, 4), x))
    assert torch.equal(torch.compile(outer, backend="eager")(x), outer(x))
    assert torch.equal(torch.export.export(outer, (x,)).module()(x), outer(x))
    with pytest.raises(isobit.Error, match="output_format='torchscript'"):
        trace(outer, x)


def test_an_exported_program_without_weights_runs_where_its_examples_are(target):
    x = torch.arange(6.0, device=target)
    compiled = isobit.torch.compile(torch.export.export(torch.nn.ReLU(), (x,)), min_block_size=1)
    assert [engine.target == "cpu" for engine in compiled.engines] == [target == "cpu"]
    assert torch.equal(compiled(x), x)
