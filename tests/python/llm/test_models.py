"""Against transformers."""

import numpy as np
import pytest
import torch
import transformers

import isobit.llm
from language_models import CONFIGS, WORDS, model_of


def scores_of(model, tokens):
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_seeded_model(kind, target):
    model, tokens = model_of(kind).train(), np.random.default_rng(0).integers(0, WORDS, 70).tolist()
    llm = isobit.llm.load(model, target, tune="none", chunk_size=32)
    assert model.training
    assert all(pair["in_place"] for pair in llm.engine.describe()["state"])
    np.testing.assert_allclose(llm.score([tokens])[0], scores_of(model.eval(), tokens), atol=2e-4)
    expected = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False, pad_token_id=WORDS)
    assert llm.generate([tokens], max_tokens=8, temperature=0)[0].tokens == expected[0, 70:].tolist()


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mixtral", {"num_local_experts": 2}, "mixture of experts"),
        ("mamba", {}, "recurrent|layers of the kind"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind conv"),
        ("roberta", {"is_decoder": True}, "numbers its positions"),
        ("bert", {"is_decoder": False}, "not causal"),
    ],
)
def test_what_is_refused(kind, changes, reason):
    with pytest.raises(isobit.Error, match=reason):
        isobit.llm.load(model_of(kind, **changes), "cpu")


def test_a_window_that_the_model_does_not_use():
    model, tokens = model_of("llama", sliding_window=5, num_hidden_layers=1), list(range(3, 40))
    scores = isobit.llm.load(model, "cpu", tune="none").score([tokens])[0]
    np.testing.assert_allclose(scores, scores_of(model, tokens), atol=2e-4)


def test_a_model_that_mixes_tokens_elsewhere_is_refused():
    model = model_of("qwen3")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden.cumsum(1))
    with pytest.raises(isobit.Error, match="affect each other outside attention"):
        isobit.llm.load(model, "cpu")


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model(name, target):
    llm = isobit.llm.load(name, target, precision="fp32")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = ["The capital of France is", "Once upon a time, naïve cafés", "def fibonacci(n):\n"]
    for prompt, result in zip(prompts, llm.generate(prompts, max_tokens=32, temperature=0), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0]
        assert result.tokens == expected[inputs.input_ids.shape[1] :].tolist()
        assert prompt + result.text == tokenizer.decode(expected, skip_special_tokens=True)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        assert (
            llm.chat_prompt(messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )
        answer = llm.chat(messages, temperature=0)
        assert "Paris" in answer.text
