"""`isobit serve` on a language model, with OpenAI's own client."""

import asyncio
import contextlib
import functools
import json
import os
import sys

import numpy as np
import openai
import pytest

import isobit.llm
import language_models
from benchmarks import serving_client
from benchmarks.serving_client import HOST, metric
from serving import answer, send, wait_until

MESSAGES = [{"role": "user", "content": "Hello"}]
LONGEST = 20000
# The client calls plain completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "tiny"
    model = language_models.model_of("llama", max_position_embeddings=LONGEST, num_hidden_layers=1)
    isobit.llm.load(model, "cpu", tokenizer=language_models.byte_tokenizer(), threads=1).save(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        yield path


@pytest.fixture(scope="module")
def llm(folder):
    return isobit.llm.load(folder, "cpu", threads=1)


@pytest.fixture(scope="module")
def server(folder):
    with serving_client.running(folder, "--target", "cpu", "--threads", 1, "--max-queue", 64) as started:
        yield started


def options_for(port):
    return {"base_url": f"http://{HOST}:{port}/v1", "api_key": "unused", "max_retries": 0}


@pytest.fixture
def client(server):
    with openai.OpenAI(**options_for(server.port)) as connected:
        yield connected


def test_models(client, llm):
    (listed,) = client.models.list()
    assert (listed.id, listed.fingerprint, client.models.retrieve("tiny").max_model_len) == (
        "tiny",
        llm.fingerprint,
        LONGEST,
    )
    with pytest.raises(openai.NotFoundError, match="no language model 'a/b'"):
        client.models.retrieve("a/b")


def test_completions_are_those_of_generate(client, llm):
    prompts = ["Once", "Twice upon"]
    response = client.completions.create(model="tiny", prompt=prompts, n=2, seed=5, temperature=0.7, logprobs=0)
    seeds = [5, 6, 5, 6]
    results = llm.generate([p for p in prompts for _ in range(2)], 16, 0.7, seed=seeds, logprobs=True)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    for choice, result in zip(response.choices, results, strict=True):
        assert (choice.text, choice.finish_reason) == (result.text, result.finish_reason)
        assert choice.logprobs.token_logprobs == result.logprobs
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (14, sum(len(r.tokens) for r in results))
    assert response.system_fingerprint == llm.fingerprint


def test_a_request_without_a_seed_is_told_its_own(client):
    first, second = (client.completions.create(model="tiny", prompt=[5, 6]) for _ in range(2))
    assert first.seed != second.seed
    assert client.completions.create(model="tiny", prompt=[5, 6], seed=first.seed).choices == first.choices


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echoed_prompt_is_scored(client, llm, max_tokens):
    (choice,) = client.completions.create(
        model="tiny", prompt="a cat", echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices
    (result,) = llm.generate("a cat", max_tokens, 0, logprobs=True)
    assert choice.text == "a cat" + result.text
    assert (choice.logprobs.tokens[:5], choice.logprobs.text_offset[:5]) == (list("a cat"), [0, 1, 2, 3, 4])
    assert choice.logprobs.token_logprobs == [None, *llm.score(["a cat"])[0].tolist(), *result.logprobs]


def test_chat_at_once_and_as_a_stream(client, llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    options = {"model": "tiny", "seed": 3, "max_completion_tokens": 200, "logprobs": True, "top_p": 0.9}
    result = llm.chat(MESSAGES, max_tokens=200, seed=3, top_p=0.9)
    (choice,) = client.chat.completions.create(messages=parts, frequency_penalty=0, user="me", **options).choices
    with client.chat.completions.stream(messages=MESSAGES, stream_options={"include_usage": True}, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for each in (choice, *streamed.choices):
        assert (each.message.role, each.message.content) == ("assistant", result.text)
        assert [entry.logprob for entry in each.logprobs.content] == result.logprobs
        assert each.finish_reason == result.finish_reason
    assert streamed.usage.total_tokens == result.prompt_tokens + len(result.tokens)


def test_each_streamed_choice_has_its_own_tokens_once(client):
    options = {"model": "tiny", "messages": MESSAGES, "seed": 3, "max_tokens": 6, "logprobs": True, "n": 2}
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for each, whole in zip(streamed.choices, client.chat.completions.create(**options).choices, strict=True):
        assert [entry.bytes for entry in each.logprobs.content] == [entry.bytes for entry in whole.logprobs.content]
        assert bytes(b for entry in whole.logprobs.content for b in entry.bytes).decode(errors="replace") == (
            whole.message.content
        )


def test_offsets_count_characters(client):
    (choice,) = client.completions.create(model="tiny", prompt="日é!", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 1, 2]


def test_a_client_that_leaves_stops_its_scoring(server):
    prompts = np.random.default_rng(0).integers(3, 200, (32, LONGEST - 1)).tolist()
    fields = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    with send(server.port, serving_client.post("/v1/completions", json.dumps(fields).encode())):
        wait_until(lambda: metric(server.port, "isobit_queued_requests") >= 32)
    wait_until(lambda: metric(server.port, "isobit_queued_requests") == 0)
    with openai.OpenAI(**options_for(server.port), timeout=20) as client:
        assert client.completions.create(model="tiny", prompt="Once", max_tokens=1).usage.completion_tokens == 1


def test_the_defaults_that_frameworks_spell_out_change_nothing(client):
    defaults = {"tools": [], "tool_choice": "auto", "length_penalty": 1.0, "skip_special_tokens": True, "min_p": 0}
    chat = functools.partial(client.chat.completions.create, model="tiny", messages=MESSAGES, seed=1, max_tokens=4)
    assert chat(extra_body=defaults | {"add_special_tokens": False}).choices == chat().choices
    complete = functools.partial(client.completions.create, model="tiny", prompt="Once", seed=1, n=2)
    assert complete(best_of=2, logprobs=True).choices == complete(logprobs=0).choices
    assert complete(logprobs=False).choices == complete().choices


def test_a_stream_ends_before_a_stop_string(client, llm):
    whole = llm.generate("Once", 100, seed=1, ignore_end=True)[0].text
    stop = next(whole[i : i + 2] for i in range(10, 100) if whole[i : i + 2].isascii())
    options = {"seed": 1, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
    chunks = list(client.completions.create(model="tiny", prompt="Once", stream=True, stop=stop, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.partition(stop)[0]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_64_clients_get_the_bits_of_their_own_requests(folder, llm, server, target):
    crowd = list(language_models.crowd(64))

    async def ask(client, index, top_k, **options):
        extra = {"top_k": top_k, "return_token_ids": True}
        response = await client.completions.create(
            model="tiny", logprobs=0, stream=index % 2 == 1, extra_body=extra, **options
        )
        parts = [chunk.choices[0] async for chunk in response] if index % 2 else response.choices
        return [t for part in parts for t in part.token_ids], [p for x in parts for p in x.logprobs.token_logprobs]

    async def ask_all(port):
        async with openai.AsyncOpenAI(**options_for(port)) as client:
            return await asyncio.gather(*(ask(client, index, **each) for index, each in enumerate(crowd)))

    with contextlib.nullcontext(server) if target == "cpu" else serving_client.running(folder) as serving:
        answers = asyncio.run(ask_all(serving.port))
    for each, (tokens, logprobs) in zip(crowd, answers, strict=True):
        alone = llm.submit(**each).result()
        assert tokens == alone.tokens
        assert np.float32(logprobs).tobytes() == np.float32(alone.logprobs).tobytes()


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": None},
        {"prompt": []},
        {"prompt": [1.5]},
        {"prompt": [language_models.WORDS]},
        {"prompt": ["fine", [-1]]},
        {"prompt": "x" * (LONGEST + 1)},
        {"prompt": "x" * (100 * LONGEST)},
        {"prompt": "\ud800"},
        {"n": 0},
        {"n": 65},
        {"max_tokens": -1},
        {"temperature": "hot"},
        {"temperature": float("nan")},
        {"top_p": 2},
        {"seed": 1.5},
        {"stop": [""]},
        {"stop": [1]},
        {"frequency_penalty": 0.5},
        {"skip_special_tokens": False},
        {"add_special_tokens": False},
        {"best_of": 2},
        {"logit_bias": {"5": 100}},
        {"messages": []},
        {"messages": ["Hello"]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": MESSAGES, "tools": [{"type": "function"}]},
        {"messages": MESSAGES, "logprobs": True, "top_logprobs": 5},
    ],
    ids=lambda fields: str(fields)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_the_protocol_s_error(server, fields, stream):
    route, prompt = ("chat/completions", {}) if "messages" in fields else ("completions", {"prompt": "Once"})
    body = json.dumps({"model": "tiny", "stream": stream} | prompt | fields).encode()
    status, text = answer(send(server.port, serving_client.post(f"/v1/{route}", body)))
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")
    assert metric(server.port, "isobit_queued_requests") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_a_full_queue(server, client, llm, stream):
    left = 'isobit_requests_total{model="tiny",status="499"}'
    before = metric(server.port, left)
    fields = {"model": "tiny", "prompt": "a", "n": 64, "max_tokens": LONGEST, "ignore_eos": True, "stream": stream}
    with send(server.port, serving_client.post("/v1/completions", json.dumps(fields).encode())):
        wait_until(lambda: metric(server.port, "isobit_queued_requests") == 64)
        with pytest.raises(openai.InternalServerError, match="queue is full"):
            client.completions.create(model="tiny", prompt="Once")
    wait_until(lambda: metric(server.port, left) == before + 1)
    assert (
        client.completions.create(model="tiny", prompt="Once", seed=0).choices[0].text
        == llm.generate("Once", 16)[0].text
    )
