"""`python -m benchmarks.llm_drift MODEL` counts the requests whose results depend on how they are served."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
import typer

import isobit.llm

_TOKENS = 32
Prompts = list[list[int]]
Answers = list[tuple[list[int], list[float]]]


def generate_with_transformers(model: Any, prompts: Prompts) -> Answers:
    longest = max(map(len, prompts))
    padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(
        padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=_TOKENS, eos_token_id=None, **options
    )
    tokens = output.sequences[:, longest:]
    logprobs = torch.stack(output.logits, 1).float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def score_with_transformers(model: Any, tokens: list[int]) -> list[float]:
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1)
    return list(logprobs[range(len(tokens) - 1), tokens[1:]].tolist())


def generate_with_isobit(llm: isobit.llm.LLM, prompts: Prompts) -> Answers:
    results = llm.generate(prompts, _TOKENS, temperature=0, logprobs=True, ignore_end=True)
    return [(result.tokens, result.logprobs or []) for result in results]


def drift(generate: Callable[[Prompts], Answers], score: Callable[[list[int]], Any], words: int, count: int) -> str:
    """Of greedy continuations of 8 to 64 random tokens: each alone, against all in one batch and against scoring."""
    random = np.random.default_rng(0)
    prompts = [random.integers(0, words, length).tolist() for length in random.integers(8, 65, count)]
    alone = [generate([prompt])[0] for prompt in prompts]
    pairs = list(zip(alone, generate(prompts), strict=True))
    scores = [score(prompt + tokens)[-_TOKENS:] for prompt, (tokens, _) in zip(prompts, alone, strict=True)]
    distances = np.abs(np.array(scores, np.float64) - [logprobs for _, logprobs in alone]).max(1)
    return (
        f"of {count} requests in a batch, {sum(a[0] != b[0] for a, b in pairs)} get other tokens and "
        f"{sum(a[1] != b[1] for a, b in pairs)} other log-probabilities; scoring differs for "
        f"{np.count_nonzero(distances)}, by up to {distances.max():.2g}"
    )


def main(model: str, target: str = "cpu", requests: int = 16) -> None:
    """Compare transformers and isobit, in the model's own type."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto").to(target)
    llm = isobit.llm.load(model, target, reuse_prefixes=False)
    ways: dict[str, tuple[Callable[[Prompts], Answers], Callable[[list[int]], Any]]] = {
        "transformers": (lambda x: generate_with_transformers(peer, x), lambda x: score_with_transformers(peer, x)),
        "isobit": (lambda x: generate_with_isobit(llm, x), lambda x: llm.score([x])[0]),
    }
    for name, (generate, score) in ways.items():
        print(f"{name}: {drift(generate, score, llm.vocabulary_size, requests)}")


if __name__ == "__main__":
    typer.run(main)
