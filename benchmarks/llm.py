"""`python -m benchmarks.llm` times text generation with seeded models, beside transformers' continuous batching."""

import resource
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer

import isobit.llm
from isobit.cli.reports import kernel_profile, print_profile

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 65536}
SIZES: dict[str, dict[str, Any]] = {
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_STEPS, _PAGE, _TABLE_STEP = 32, 16, 128
Requests = list[tuple[list[int], int]]


def seeded_model(device: str, **sizes: Any) -> Any:
    """A Llama in bfloat16, without an end token."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", eos_token_id=None, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def step_ms(llm: isobit.llm.LLM, batch: int, cached: int, **options: Any) -> float:
    """Of generation, with sampling and scheduling: the mean over the last steps before `cached` tokens."""
    prompts = np.random.default_rng(0).integers(0, llm.vocabulary_size, (batch, cached - _STEPS - 16)).tolist()
    times = []
    for _ in range(4):  # Later rounds find the prompts cached, so all requests go in step.
        requests = [llm.submit(prompt, _STEPS + 16, seed=seed, **options) for seed, prompt in enumerate(prompts)]
        last = iter(requests[-1])
        for _ in range(8):
            next(last)
        before, start = llm.statistics["steps"], time.perf_counter()
        for _ in range(_STEPS):
            next(last)
        times.append(1e3 * (time.perf_counter() - start) / (llm.statistics["steps"] - before))
        del requests, last
    return min(times[1:])


def step_profile(engine: isobit.Engine, batch: int, cached: int) -> list[dict[str, Any]]:
    """The kernels of one step, with the inputs that src/llm/ports.hpp describes."""
    pages = -(-cached // _PAGE)
    table = np.zeros((batch + 1, -(-pages // _TABLE_STEP) * _TABLE_STEP), np.int32)
    table[:batch, :pages] = np.arange(batch * pages).reshape(batch, pages)
    inputs = {
        "tokens": np.arange(batch),
        "positions": np.full(batch, cached - 1),
        "slots": table[:batch, pages - 1].astype(np.int64) * _PAGE + (cached - 1) % _PAGE,
        "table": table,
        "starts": np.arange(batch + 1, dtype=np.int32),
        "pasts": np.full(batch + 1, cached - 1, np.int32),
        "rows": np.arange(batch),
        "given": np.full(batch, -1),
        "temperatures": np.ones(batch, np.float32),
        "seeds": np.arange(batch, dtype=np.uint64),
        "filters": np.zeros(batch, np.int64),
        "filtered": np.zeros(0, np.int64),
        "top_k": np.zeros(0, np.int64),
        "top_p": np.zeros(0, np.float32),
    }
    for state in engine.states:
        cache = torch.zeros(batch * pages, *state.shape[1:], dtype=getattr(torch, state.dtype))
        engine.context.write_state({state.name: cache})
    return kernel_profile(engine.describe(), engine.time_kernels(inputs))


def mixed_requests(count: int, words: int, seed: int) -> Requests:
    """Prompts of 16 to 512 tokens, each with 16 to 256 to generate."""
    random = np.random.default_rng(seed)
    lengths = zip(random.integers(16, 513, count), random.integers(16, 257, count).tolist(), strict=True)
    return [(random.integers(0, words, given).tolist(), wanted) for given, wanted in lengths]


def tokens_a_second(serve: Callable[[Requests], list[list[int]]], words: int, count: int = 256) -> float:
    """Generated ones, after a few other requests have warmed up."""
    serve([(prompt, 8) for prompt, _ in mixed_requests(16, words, 1)])
    requests, start = mixed_requests(count, words, 0), time.perf_counter()
    answers = serve(requests)
    seconds = time.perf_counter() - start
    if [len(answer) for answer in answers] != [wanted for _, wanted in requests]:
        raise AssertionError("a request did not get all its tokens")
    return sum(map(len, answers)) / seconds


def serve_with_isobit(llm: isobit.llm.LLM, requests: Requests) -> list[list[int]]:
    submitted = [llm.submit(prompt, wanted, temperature=0) for prompt, wanted in requests]
    return [request.result().tokens for request in submitted]


def batching_manager(model: Any) -> Any:
    """With PyTorch's attention, since transformers would download its FlashAttention."""
    model.set_attn_implementation("paged|sdpa")
    return model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=768, max_batch_tokens=2048),
    )


def serve_with_transformers(manager: Any, requests: Requests) -> list[list[int]]:
    answers = {manager.add_request(prompt, max_new_tokens=wanted): list[int]() for prompt, wanted in requests}
    for _ in requests:
        result = manager.get_result(timeout=300)
        answers[result.request_id] = result.generated_tokens
    return list(answers.values())


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main(
    size: Annotated[str, typer.Argument(help="1b or 8b, for the sizes of Llama 3.2 1B or 3.1 8B.")],
    steps: Annotated[str, typer.Option(help="Steps to time, as requests x cached tokens.")] = "1x1024,32x1024",
    quantize: str | None = None,
    tune: Annotated[str, typer.Option(help="none, fast or full.")] = "none",
    profile: Annotated[bool, typer.Option(help="Time each kernel of those steps too.")] = False,
    throughput: Annotated[bool, typer.Option(help="Serve 256 requests, and have transformers do so.")] = False,
) -> None:
    """Time generation on a GPU."""
    model = seeded_model("cuda", **SIZES[size]).cpu()
    torch.cuda.empty_cache()
    weights, start = sum(weight.nbytes for weight in model.parameters()), time.perf_counter()
    llm = isobit.llm.load(model, "cuda", quantize=quantize, tune=tune)
    print(
        f"built in {time.perf_counter() - start:.0f} s, with {peak_bytes() / weights:.2f} times the weights in memory"
    )
    for step in steps.split(","):
        batch, cached = map(int, step.split("x"))
        print(f"{step}: {step_ms(llm, batch, cached):.3f} ms, with top_p {step_ms(llm, batch, cached, top_p=0.9):.3f}")
        if profile:
            print_profile(step_profile(llm.engine, batch, cached), f"Kernels of {step}")
    if throughput:
        words = llm.vocabulary_size
        print(f"isobit: {tokens_a_second(lambda each: serve_with_isobit(llm, each), words):.0f} tokens/s")
        with batching_manager(model.cuda()) as manager:
            rate = tokens_a_second(lambda each: serve_with_transformers(manager, each), words)
        print(f"transformers: {rate:.0f} tokens/s")


if __name__ == "__main__":
    typer.run(main)
