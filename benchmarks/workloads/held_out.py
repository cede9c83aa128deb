"""Ten more architectures at their published sizes. They were picked before any of them was timed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.workloads.rows import Call, Row, timm_row


def _modernbert(batch: int = 4, length: int = 2048, layers: int = 22) -> Row:
    import transformers

    model = transformers.ModernBertModel(transformers.ModernBertConfig(num_hidden_layers=layers))
    inputs = torch.randint(50000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    return Call(model, lambda m, tokens, mask: m(tokens, attention_mask=mask)[0]), inputs


def _prefill(model: torch.nn.Module, batch: int, length: int, words: int) -> Row:
    tokens = torch.randint(min(words, 50000), (batch, length))
    return Call(model, lambda m, x: m(x, use_cache=False, logits_to_keep=1).logits), (tokens,)


def _gemma3(batch: int = 1, length: int = 4096, layers: int = 26, words: int = 262144) -> Row:
    import transformers

    config = transformers.Gemma3TextConfig(
        vocab_size=words,
        hidden_size=1152,
        intermediate_size=6912,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
    )
    return _prefill(transformers.Gemma3ForCausalLM(config), batch, length, words)


def _qwen3(batch: int = 1, length: int = 4096, layers: int = 28, words: int = 151936) -> Row:
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=words,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    return _prefill(transformers.Qwen3ForCausalLM(config), batch, length, words)


def _dit(batch: int = 2, size: int = 64, layers: int = 28) -> Row:
    import diffusers

    model = diffusers.DiTTransformer2DModel(sample_size=size, out_channels=8, num_layers=layers)
    inputs = torch.randn(batch, 4, size, size), torch.full((batch,), 500), torch.randint(1001, (batch,))
    return Call(model, lambda m, *xs: m(*xs, return_dict=False)[0]), inputs


def _pixart(batch: int = 1, size: int = 128, layers: int = 28) -> Row:
    import diffusers

    model = diffusers.PixArtTransformer2DModel(
        caption_channels=4096, use_additional_conditions=False, num_layers=layers
    )
    inputs = torch.randn(batch, 4, size, size), torch.randn(batch, 300, 4096), torch.full((batch,), 500)
    return Call(model, lambda m, *xs: m(*xs, return_dict=False)[0]), inputs


def _segformer(batch: int = 8, size: int = 512) -> Row:
    import transformers

    config = transformers.SegformerConfig(
        depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768, num_labels=150
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    return Call(model, lambda m, x: m(x).logits), (torch.randn(batch, 3, size, size),)


def _deeplab(batch: int = 8, size: int = 520) -> Row:
    import torchvision

    model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return Call(model, lambda m, x: m(x)["out"]), (torch.randn(batch, 3, size, size),)


def _wav2vec2(batch: int = 8, length: int = 160000, layers: int = 12) -> Row:
    import transformers

    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=layers))
    return Call(model, lambda m, x: m(x)[0]), (torch.randn(batch, length),)


ROWS: dict[str, tuple[Callable[..., Row], torch.dtype]] = {
    "modernbert_base": (_modernbert, torch.bfloat16),
    "gemma3_1b_prefill": (_gemma3, torch.bfloat16),
    "qwen3_prefill": (_qwen3, torch.bfloat16),
    "dit_xl": (_dit, torch.float16),
    "pixart": (_pixart, torch.float16),
    "segformer_b2": (_segformer, torch.float16),
    "deeplabv3": (_deeplab, torch.float16),
    "resnext50": (partial(timm_row, "resnext50_32x4d", batch=32, size=224), torch.float16),
    "regnety_032": (partial(timm_row, "regnety_032", batch=32, size=224), torch.float16),
    "wav2vec2_base": (_wav2vec2, torch.float16),
}
