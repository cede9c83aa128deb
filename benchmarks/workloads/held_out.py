"""Ten more architectures at their published sizes. They were picked before any of them was timed."""

from __future__ import annotations

from collections.abc import Callable

import torch

from benchmarks.workloads.rows import Call, Row, timm_row


def _modernbert() -> Row:
    import transformers

    model = transformers.ModernBertModel(transformers.ModernBertConfig())
    inputs = torch.randint(50000, (4, 2048)), torch.ones(4, 2048, dtype=torch.int64)
    return Call(model, lambda m, tokens, mask: m(tokens, attention_mask=mask)[0]), inputs


def _prefill(model: torch.nn.Module) -> Row:
    return Call(model, lambda m, x: m(x, use_cache=False, logits_to_keep=1).logits), (torch.randint(50000, (1, 4096)),)


def _gemma3() -> Row:
    import transformers

    config = transformers.Gemma3TextConfig(
        vocab_size=262144,
        hidden_size=1152,
        intermediate_size=6912,
        num_hidden_layers=26,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
    )
    return _prefill(transformers.Gemma3ForCausalLM(config))


def _qwen3() -> Row:
    import transformers

    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    return _prefill(transformers.Qwen3ForCausalLM(config))


def _dit() -> Row:
    import diffusers

    model = diffusers.DiTTransformer2DModel(sample_size=64, out_channels=8)
    inputs = torch.randn(2, 4, 64, 64), torch.tensor([500, 500]), torch.tensor([207, 1000])
    return Call(model, lambda m, *xs: m(*xs, return_dict=False)[0]), inputs


def _pixart() -> Row:
    import diffusers

    model = diffusers.PixArtTransformer2DModel(caption_channels=4096, use_additional_conditions=False)
    inputs = torch.randn(1, 4, 128, 128), torch.randn(1, 300, 4096), torch.tensor([500])
    return Call(model, lambda m, *xs: m(*xs, return_dict=False)[0]), inputs


def _segformer() -> Row:
    import transformers

    config = transformers.SegformerConfig(
        depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768, num_labels=150
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    return Call(model, lambda m, x: m(x).logits), (torch.randn(8, 3, 512, 512),)


def _deeplab() -> Row:
    import torchvision

    model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return Call(model, lambda m, x: m(x)["out"]), (torch.randn(8, 3, 520, 520),)


def _wav2vec2() -> Row:
    import transformers

    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config())
    return Call(model, lambda m, x: m(x)[0]), (torch.randn(8, 160000),)


ROWS: dict[str, tuple[Callable[[], Row], torch.dtype]] = {
    "modernbert_base": (_modernbert, torch.bfloat16),
    "gemma3_1b_prefill": (_gemma3, torch.bfloat16),
    "qwen3_prefill": (_qwen3, torch.bfloat16),
    "dit_xl": (_dit, torch.float16),
    "pixart": (_pixart, torch.float16),
    "segformer_b2": (_segformer, torch.float16),
    "deeplabv3": (_deeplab, torch.float16),
    "resnext50": (lambda: timm_row("resnext50_32x4d", 32, 224), torch.float16),
    "regnety_032": (lambda: timm_row("regnety_032", 32, 224), torch.float16),
    "wav2vec2_base": (_wav2vec2, torch.float16),
}
