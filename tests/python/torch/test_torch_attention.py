"""The masks that transformers builds are understood: none is stored, and padding before a prompt changes no bit."""

import pytest
import torch
import transformers

import isobit.torch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
LENGTH = 2048


class Decoder(torch.nn.Module):
    def __init__(self, config, implementation):
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)

    def forward(self, ids, mask, positions):
        return self.model(ids, attention_mask=mask, position_ids=positions, use_cache=False).last_hidden_state


@pytest.mark.parametrize(
    ("config", "implementation"),
    [(transformers.LlamaConfig(**SIZES), "sdpa"), (transformers.Gemma2Config(**SIZES, sliding_window=100), "eager")],
    ids=["causal", "window and soft cap"],
)
def test_a_padded_prompt(config, implementation):
    module = Decoder(config, implementation).eval().requires_grad_(False)
    # One prompt twice: padded after it, and padded before it.
    count, shift = LENGTH - 37, lambda x: torch.stack([x, x.roll(37)])
    places = torch.arange(LENGTH)
    inputs = shift(places * 7 % 50), shift((places < count).long()), shift(places)
    compiled = isobit.torch.compile(module, inputs=list(inputs), require_full_compilation=True)
    y = compiled(*inputs)
    torch.testing.assert_close(y, module(*inputs), atol=1e-4, rtol=1e-4)
    assert torch.equal(y[0, :count], y[1, -count:])
    description = compiled.engines[0].describe()
    assert [kernel["kind"] for kernel in description["kernels"]].count("attention") == 2
    assert description["memory"]["weights"] + description["memory"]["workspace"] < LENGTH**2
