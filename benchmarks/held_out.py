"""Ten architectures for `benchmarks.cpu` that are not in the zoo. They were picked before any of them was timed.

Their weights are seeded as the zoo's are. The two diffusion models need diffusers.
"""

from pathlib import Path

import numpy as np
from torch import nn

from benchmarks import export, networks, seeded, zoo
from benchmarks.workloads.rows import Call

_REVISION = 1  # part of each file's name: raise it when a model changes


def _faster_rcnn() -> nn.Module:
    """Gives the scores of its 100 detections. They are sorted, so a near tie between two boxes hardly changes them."""
    from torchvision.models import detection

    model = detection.fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=320, box_score_thresh=0.0)
    return Call(model, lambda m, x: m(list(x))[0]["scores"])


def _sd_unet() -> nn.Module:
    """Stable Diffusion's, at two fifths of its width."""
    import diffusers

    model = diffusers.UNet2DConditionModel(block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)
    return Call(model, lambda m, *xs: m(*xs, return_dict=False)[0])


def _sd_vae() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, up_block_types=("UpDecoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512))


def _segformer() -> nn.Module:
    import transformers

    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
    return Call(model, lambda m, x: m(x).logits)


def _whisper_encoder() -> nn.Module:
    import transformers

    return Call(transformers.WhisperModel(transformers.WhisperConfig()).encoder, lambda m, x: m(x)[0])


def _wav2vec2() -> nn.Module:
    import transformers

    return Call(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), lambda m, x: m(x)[0])


def _distilgpt2() -> nn.Module:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return Call(model, lambda m, x, mask: m(x, attention_mask=mask, use_cache=False, logits_to_keep=1).logits)


def _prompt(key: str, batch: int) -> zoo.Inputs:
    return {"ids": seeded.integers(key, (batch, 128), 0, 50000), "mask": np.ones((batch, 128), np.int64)}


_IMAGE = zoo.normal_inputs(x=(3, 224, 224))

MODELS = {
    "faster_rcnn": zoo.Model(_faster_rcnn, zoo.normal_inputs(x=(3, 320, 416)), 1),
    "sd_unet": zoo.Model(_sd_unet, zoo.normal_inputs(x=(4, 32, 32), time=(), text=(77, 768)), 1),
    "sd_vae": zoo.Model(_sd_vae, zoo.normal_inputs(x=(4, 16, 16)), 1),
    "convnext_tiny": zoo.Model(lambda: networks.from_timm("convnext_tiny"), _IMAGE, 1),
    "mobilenet_v3": zoo.Model(lambda: networks.from_torchvision("mobilenet_v3_large"), _IMAGE, 1),
    "shufflenet_v2": zoo.Model(lambda: networks.from_torchvision("shufflenet_v2_x1_0"), _IMAGE, 1),
    "segformer_b0": zoo.Model(_segformer, zoo.normal_inputs(x=(3, 512, 512)), 1),
    "whisper_tiny_encoder": zoo.Model(_whisper_encoder, zoo.normal_inputs(x=(80, 3000)), 1),
    "wav2vec2_base": zoo.Model(_wav2vec2, zoo.normal_inputs(x=(32000,)), 1),
    "distilgpt2": zoo.Model(_distilgpt2, _prompt, 1),
}


def inputs(name: str) -> zoo.Inputs:
    return MODELS[name].inputs("input", 1)


def onnx_file(name: str) -> Path:
    """For a batch of 1. Its output is "y"."""

    def write(path: Path) -> None:
        export.export(zoo.with_seeded_weights(MODELS[name]), inputs(name), path, False, "torchscript", 17)

    return export.cached(f"{name}-1-torchscript17-r{_REVISION}.onnx", write)
