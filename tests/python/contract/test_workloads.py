"""The contract on the architectures of benchmarks.workloads, with their own widths but few layers and short inputs."""

import copy

import pytest
import torch

import isobit
import isobit.torch
from benchmarks.workloads import models, runners
from bits import assert_same_bits, relative_error

REDUCED = {
    "whisper_encoder": {"frames": 300, "layers": 1},
    "dinov2_base": {"size": 168, "img_size": 168, "depth": 1},
    "llama_prefill": {"length": 140, "layers": 1, "words": 1000},
    "sd_unet": {"size": 16, "block_out_channels": (320, 320, 640, 640), "layers_per_block": 1},
    "sd_vae": {"size": 4},
    "unet3d": {"size": 32},
    "convnext_tiny": {"size": 64, "depths": (1, 1, 1, 1)},
    "modernbert_base": {"length": 200, "layers": 2},
    "gemma3_1b_prefill": {"length": 530, "layers": 1, "words": 1000},
    "qwen3_prefill": {"length": 140, "layers": 1, "words": 1000},
    "dit_xl": {"size": 24, "layers": 1},
    "pixart": {"size": 24, "layers": 1},
    "segformer_b2": {"size": 64},
    "deeplabv3": {"size": 65},
    "resnext50": {"size": 64},
    "regnety_032": {"size": 64},
    "wav2vec2_base": {"length": 8000, "layers": 1},
}

pytestmark = pytest.mark.full


def reduced(name, device="cpu"):
    module, inputs = models.build(name, batch=2, **REDUCED[name])
    return module.to(device), tuple(x.to(device) for x in inputs)


def run(module, inputs, **settings):
    emulate = None if inputs[0].is_cuda else "sm_90"
    program = torch.export.export(module, inputs)
    compiled = isobit.torch.compile(program, require_full_compilation=True, tune="none", emulate=emulate, **settings)
    return compiled(*inputs).float().cpu().numpy()


def errors(module, inputs, found):
    """isobit's error against float64, and PyTorch's."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = copy.deepcopy(module).double()(*wide).cpu().numpy()
    return relative_error(found, exact), relative_error(module(*inputs).float().cpu().numpy(), exact)


@pytest.mark.parametrize("name", REDUCED)
def test_a_sample_is_accurate_and_keeps_its_bits_alone_under_a_random_schedule(target, name):
    module, inputs = reduced(name, target)
    found = run(module, inputs)
    own, peer = errors(module, inputs, found)
    assert own <= 2 * peer
    last = tuple(x[1:] if len(x) == 2 else x for x in inputs)
    assert_same_bits(run(module, last, schedule_seed=1), found[1:])


@pytest.mark.parametrize("name", REDUCED)
def test_the_cpu_replays_the_gpu(hopper, name):
    assert_same_bits(run(*reduced(name, hopper)), run(*reduced(name)))


@pytest.mark.parametrize("name", [name for name in REDUCED if name in models.OPEN_AXES])
def test_an_export_with_open_sizes_has_attention_kernels_and_is_accurate(target, name, tmp_path):
    module, inputs = reduced(name, target)
    shapes = runners.export_open(name, reduced(name), tmp_path / "model.onnx")
    emulate = None if target == "cuda" else "sm_90"
    engine = isobit.build(tmp_path / "model.onnx", target=target, emulate=emulate, shapes=shapes, tune="none")
    assert "attention" in {kernel["kind"] for kernel in engine.describe()["kernels"]}
    (found,) = engine.run(dict(zip(shapes, inputs, strict=True))).values()
    own, peer = errors(module, inputs, torch.from_dlpack(found).float().cpu().numpy())
    assert own <= 2 * peer
