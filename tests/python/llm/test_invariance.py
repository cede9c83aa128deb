"""A request's tokens and log-probabilities have the same bits however it is served."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import isobit.llm
from bits import assert_same_bits
from language_models import crowd, model_of, serve_at_random

SETTINGS = {"float32": (torch.float32, None), "bfloat16": (torch.bfloat16, None), "hopper": (torch.bfloat16, "sm_90")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(setting, target):
        dtype, emulate = SETTINGS[setting]
        if emulate and target != "cpu":
            pytest.skip("a GPU emulates nothing")
        folder = tmp_path_factory.mktemp("llm")
        isobit.llm.load(model_of("llama", dtype), target, emulate=emulate, tune="none").save(folder)
        return functools.partial(isobit.llm.load, folder, target, emulate=emulate)

    return save


@pytest.mark.parametrize("setting", SETTINGS)
def test_alone_and_in_a_crowd(saved, setting, target):
    load = saved(setting, target)
    requests = list(crowd(1001 if setting == "float32" or target != "cpu" else 60))
    alone = load(reuse_prefixes=False, threads=1)
    expected = [alone.submit(**request).result() for request in requests]
    assert len({tuple(result.tokens) for result in expected}) > len(requests) * 0.8
    assert {result.finish_reason for result in expected} == {"stop", "length"}

    together = load()
    assert serve_at_random(together, requests) == expected
    assert together.statistics["reused_tokens"] > 0
    assert together.statistics["steps"] < alone.statistics["steps"] / 4
    for seed, (chunk_size, reuses) in enumerate([(1, True), (37, False), (100, True)]):
        crowded = load(cache_tokens=250, chunk_size=chunk_size, reuse_prefixes=reuses, threads=1)
        assert serve_at_random(crowded, requests[:120], seed) == expected[:120]
        assert crowded.statistics["evictions"] > 0 or chunk_size == 1
        assert crowded.statistics["held_tokens"] == 0

    whole = [request["prompt"] + result.tokens for request, result in zip(requests, expected, strict=True)]
    for llm in (together, crowded):
        for scores, result in zip(llm.score(whole[:200]), expected, strict=False):
            assert_same_bits(scores[result.prompt_tokens - 1 :], np.float32(result.logprobs))


def test_threads_that_stream(saved, target):
    llm, requests = saved("float32", target)(max_batch=5), list(crowd(60, seed=1))
    expected = [llm.submit(**request).result() for request in requests]
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda request: list(llm.submit(**request)), requests))
    assert [[piece[1:] for piece in pieces] for pieces in streams] == [
        list(zip(result.tokens, result.logprobs, strict=True)) for result in expected
    ]


def test_a_random_schedule(saved, target):
    requests = list(crowd(20, seed=2))
    scrambled = isobit.llm.load(model_of("llama"), target, schedule_seed=5)
    assert all(pair["in_place"] for pair in scrambled.engine.describe()["state"])
    assert serve_at_random(scrambled, requests) == serve_at_random(saved("float32", target)(), requests)


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantised_weights(quantize, target):
    model, requests = model_of("qwen3", torch.bfloat16, hidden_size=64, intermediate_size=128), list(crowd(30, seed=4))
    llm = isobit.llm.load(model, target, quantize=quantize, tune="none", reuse_prefixes=False)
    expected = [llm.submit(**request).result() for request in requests]
    assert serve_at_random(llm, requests) == expected
    tokens = requests[0]["prompt"] + expected[0].tokens
    (scores,) = llm.score([tokens])
    assert_same_bits(scores[expected[0].prompt_tokens - 1 :], np.float32(expected[0].logprobs))
    with torch.no_grad():
        exact = model.float()(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(len(scores)), tokens[1:]].numpy()
    assert np.corrcoef(scores, exact)[0, 1] > 0.9


def test_the_cpu_replays_hopper(saved, hopper):
    requests, gpu, cpu = list(crowd(60, seed=3)), saved("bfloat16", hopper)(), saved("hopper", "cpu")()
    assert gpu.fingerprint == cpu.fingerprint
    assert serve_at_random(gpu, requests) == serve_at_random(cpu, requests)
