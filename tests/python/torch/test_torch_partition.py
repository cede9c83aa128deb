"""What runs in PyTorch, and the settings that decide it."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import isobit
import isobit.torch
from torch_modules import Function, assert_close, batches, compile_for, eager, normal, small_network


def with_gap(x):
    return torch.lgamma(x.abs() + 1).relu() * 2


def test_what_isobit_lacks_runs_in_pytorch_and_is_reported(target):
    x = normal(2, 3, device=target)
    with pytest.warns(UserWarning, match=r"4 of 5 operators in 2 engines\. PyTorch runs aten\.lgamma x1 \(isobit does"):
        compiled = compile_for(with_gap, x)
    assert_close(compiled(x), with_gap(x))


def test_dryrun_and_full_compilation(capsys, tmp_path):
    x = normal(2, 3)
    result = compile_for(with_gap, x, dryrun=tmp_path / "report", min_block_size=2)
    assert_close(result(x), with_gap(x))
    report = capsys.readouterr().out
    assert report == (tmp_path / "report").read_text()
    assert report.splitlines()[1:] == [
        "  engine 0: aten.abs x1, aten.add x1",
        "  PyTorch: aten.lgamma.default 'lgamma': isobit does not have this operator",
        "  engine 1: aten.relu x1, aten.mul x1",
    ]
    with pytest.raises(isobit.Error, match=r"PyTorch would run aten\.lgamma x1 .* below min_block_size=3"):
        compile_for(with_gap, x, require_full_compilation=True, min_block_size=3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"torch_executed_ops": {torch.ops.aten.add.Tensor}}, "aten.add x1"),
        ({"torch_executed_ops": [torch.ops.aten.conv2d, "aten::addmm"]}, "aten.conv2d x2, aten.linear x1"),
        ({"torch_executed_ops": ["torch.ops.aten.batch_norm.default"]}, "aten._native_batch_norm_legit_no_training x1"),
        (
            {"torch_executed_modules": ["torch.nn.modules.linear.Linear", "layers.0"]},
            "aten.convolution x1, aten.linear x1",
        ),
    ],
)
def test_the_user_names_what_runs_in_pytorch(settings, expected, caplog):
    module, x = small_network(), normal(2, 3, 6, 6)
    with caplog.at_level(logging.INFO, "isobit"):
        compiled = compile_for(module, x, **settings)
    assert compiled.summary.endswith(f"PyTorch runs {expected} (named by the user).")
    assert compiled.summary in caplog.messages
    assert_close(compiled(x), eager(module, x))


def test_sizes_cross_the_cuts(target):
    def function(conv, x):
        y = torch.lgamma(conv(x).flatten(0, 1).abs() + 1)  # no size of y is one of x's
        z = F.interpolate(y[None], scale_factor=1.5).reshape(x.shape[0], -1) * x.shape[2]
        picked = z[z > 1] * 2
        return torch.lgamma(z + 1).sum(1) + picked.sum() + torch.arange(x.shape[0], device=x.device), picked + 1

    module = Function(function, nn.Conv2d(1, 2, 3, 2)).to(target)
    spec = isobit.torch.Input(min_shape=(1, 1, 7, 8), opt_shape=(2, 1, 9, 8), max_shape=(4, 1, 20, 8))
    with pytest.warns(UserWarning, match="aten.lgamma x2"):
        compiled = compile_for(module, spec)
    assert len(compiled.engines) >= 3
    for batch, height in ((1, 7), (3, 12), (4, 20)):
        x = normal(batch, 1, height, 8, device=target) * 9
        assert_close(compiled(x), eager(module, x), 1e-4)


def test_a_result_without_inputs_comes_from_an_engine_and_is_new_each_time(target):
    x = normal(3, device=target)
    compiled = compile_for(lambda x: (x, torch.arange(3, device=x.device).sin()[None]), x)
    assert len(compiled.engines) == 1
    compiled(x)[1].zero_()
    assert_close(compiled(x), (x, torch.arange(3, device=target).sin()[None]))


def test_cuts_enter_the_fingerprint_and_ignore_the_batch_size():
    def function(x):
        y = (x * 2).transpose(0, 1).contiguous().exp()  # copies unless the batch size is 1
        return (y.sin().relu() + 1) * 3

    def compiled(spec, name):
        return compile_for(function, spec, torch_executed_ops=[name], min_block_size=3)

    variants = [compiled(spec, "aten.sin") for spec in (normal(1, 4), normal(3, 4), batches(1, 2, 8, 4))]
    assert [len(variant.engines) for variant in variants] == [1, 1, 1]
    assert variants[1].fingerprint == compiled(normal(3, 4), "aten.sin").fingerprint
    assert variants[1].fingerprint != compiled(normal(3, 4), "aten.exp").fingerprint


def test_random_numbers_are_drawn_in_the_order_of_the_module():
    def function(x):
        return torch.rand_like(x + 1) - torch.rand(3) * 2

    with pytest.warns(UserWarning, match="aten.rand"):
        compiled = compile_for(function, normal(3))
    results = [(torch.manual_seed(0), run(normal(3)))[1] for run in (compiled, function)]
    assert_close(*results)


def test_a_fully_compiled_module_draws_its_own_numbers_from_pytorch_s_seed(target):
    def function(x):
        uniform = torch.rand_like(x) + torch.rand(x.shape, device=x.device)
        return uniform, torch.randn_like(x) - torch.randn(x.shape, device=x.device), torch.bernoulli(x + 0.25)

    x = torch.zeros(100, 200, device=target)
    compiled = compile_for(function, x, require_full_compilation=True)
    first, again, other = ((torch.manual_seed(seed), compiled(x))[1] for seed in (0, 0, 1))
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, [*other, *compiled(x)], [*first, *other]))
    moments = [moment.item() for y in first for moment in (y.mean(), y.var())]
    assert moments == pytest.approx([1, 1 / 6, 0, 2, 1 / 4, 3 / 16], abs=0.05)


def test_settings_are_checked():
    module, x = nn.Linear(8, 8), normal(2, 8)
    for settings, message in [
        ({"min_blok_size": 1}, "the nearest is min_block_size"),
        ({"enabled_precisions": {torch.int8}}, "precision torch.int8 is not supported"),
        ({"strip_engine_weights": True}, "strip_engine_weights is not supported"),
        ({"ir": "onnx"}, "ir='onnx' is not known"),
        ({"ir": (x,)}, "is of type tuple; pass examples by name"),
        ({"min_block_size": -1}, "min_block_size has the value -1"),
        ({"torch_executed_ops": [3]}, "torch_executed_ops has the entry 3"),
        ({"arg_inputs": [x]}, "pass only one"),
    ]:
        with pytest.raises(isobit.Error, match=message):
            compile_for(module, x, **settings)
    with pytest.raises(isobit.Error, match="min <= opt <= max"):
        batches(2, 1, 4)
    with pytest.warns(UserWarning, match="isobit|model") as caught:
        compile_for(module, x, disable_tf32=True, debug=True, torch_executed_ops=["aten.sin"], optimization_level=5)
    assert [str(warning.message) for warning in caught] == [
        'isobit has no use for disable_tf32 (float32 becomes TF32 only with precision="tf32"), '
        "debug (messages go to the logger 'isobit').",
        "torch_executed_ops names aten.sin, which the model does not have.",
    ]


def test_precision_settings():
    module, x = nn.Linear(8, 8), normal(2, 8)
    settings = [
        {},
        {"enabled_precisions": {torch.half}, "keep_fp32": [nn.Linear]},
        {"enabled_precisions": {torch.float32, torch.half}},
        {"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16},
    ]
    full, kept, half, brain = (compile_for(module, x, **given)(x) for given in settings)
    assert torch.equal(kept, full)
    assert torch.equal(half, half.half().float())
    assert torch.equal(brain, brain.bfloat16().float())
    assert_close([half, brain], [full, full], 2e-2)


# Those of Torch-TensorRT 2.15 that no other test passes.
OTHER_SETTINGS = """
accuracy_algorithm accuracy_threshold attn_bias_is_causal autocast_excluded_node_names autocast_max_output_threshold
autocast_model_regions build_route collapse_high_rank_permutes convert_antialiased_resize cpu_memory_budget
decompose_attention deduplicate_weights disabled_constant_fold_exclusions dla_global_dram_size dla_local_dram_size
dla_sram_size dynamically_allocate_resources enable_resource_partitioning engine_capability fallback_data_dependent_ops
fallback_pytorch_plugin_ops fold_shared_kv_attention max_partition_size release_weights_after_build
replace_interleave_stack_with_cat target_compute_capabilities tune_build_routes tuning_search use_complex_decomposition
use_distributed_mode_trace
"""


def test_every_other_setting_gets_its_reason():
    from isobit.torch import _settings

    for name in OTHER_SETTINGS.split():
        if name in _settings._UNSUPPORTED:
            _settings.parse({name: False})
            with pytest.raises(isobit.Error, match=f"{name} is not supported: "):
                _settings.parse({name: True})
        else:
            with pytest.warns(UserWarning, match=rf"no use for {name} \("):
                _settings.parse({name: True})
