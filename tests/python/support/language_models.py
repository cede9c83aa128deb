"""Tiny seeded models from transformers, and a crowd of requests for them."""

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks import seeded

WORDS, LENGTH = 259, 160
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHARED = _SIZES | {"num_key_value_heads": 2, "max_position_embeddings": LENGTH}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
CONFIGS = {
    "llama": _SHARED | {"head_dim": 64},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": LENGTH},
    "qwen3": _SHARED | {"head_dim": 16, "num_hidden_layers": 1},
    # Heads of 10.
    "starcoder2": _SHARED | {"hidden_size": 40, "sliding_window": 7, "num_hidden_layers": 1},
    "gemma3_text": _SHARED
    | {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": _SHARED | {"sliding_window": 12, "num_hidden_layers": 1},
    "phi3": _SHARED | {"num_hidden_layers": 1, "original_max_position_embeddings": 80, "rope_parameters": _LONG_ROPE},
}


def model_of(kind, dtype=torch.float32, seed="", **changes):
    fields = CONFIGS.get(kind, _SHARED) | {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **fields | changes), dtype=dtype
    )
    for name, weight in model.named_parameters():
        values = seeded.normal(seed + name, tuple(weight.shape), 0.25) + ("norm" in name or "ln_" in name)
        weight.data = torch.from_numpy(values).to(dtype)
    return model.eval()


def byte_tokenizer():
    """Three special tokens, and then one for each byte."""
    alphabet = ["<s>", "</s>", "<pad>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}<s>{{ m.role + ': ' + m.content }}</s>{% endfor %}<s>assistant: {{ lead }}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def crowd(count, seed=0, words=WORDS, longest=90):
    """Arguments of `submit`: greedy and sampled, and many with a start in common."""
    random = np.random.default_rng(seed)
    starts = random.integers(0, words, (4, longest))
    for _ in range(count):
        own = random.integers(0, words, random.integers(1, longest // 4))
        yield {
            "prompt": [*starts[random.integers(4), : random.integers(longest * 3 // 4)].tolist(), *own.tolist()],
            "max_tokens": int(random.integers(1, longest // 3)),
            "temperature": float(random.choice([0, 0.7, 1.3])),
            "top_p": float(random.choice([1, 1, 0.8])),
            "top_k": int(random.choice([0, 0, 20])),
            "seed": int(random.integers(2**63)),
        }


def serve_at_random(llm, requests, seed=0):
    """They arrive in bursts between steps, and others come and are cancelled meanwhile. Returns their results."""
    random = np.random.default_rng(seed)
    submitted = []
    for request in requests:
        submitted.append(llm.submit(**request))
        if random.random() < 0.15:
            intruder = llm.submit(request["prompt"][::-1], max_tokens=50)
            next(iter(submitted[random.integers(len(submitted))]))
            intruder.cancel()
    return [request.result() for request in submitted]
