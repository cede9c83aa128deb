"""Sampling, text, limits and the ways in and out."""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import isobit.llm
import native
from language_models import LENGTH, WORDS, byte_tokenizer, crowd, model_of
from serving import wait_until

PROMPT = [5, 200, 17, 99]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model_of("qwen3").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    isobit.llm.load(original, "cpu").save(folder)
    return folder


@pytest.fixture
def llm(saved, target):
    return isobit.llm.load(saved, target, threads=1)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 7, 1), (1.5, 0, 0.5), (2, 30, 0.9)])
def test_tokens_come_as_often_as_they_should(llm, temperature, top_k, top_p):
    draws = 4000
    logprobs = np.float64([scores[-1] for scores in llm.score([[*PROMPT, token] for token in range(WORDS)])])
    order = np.argsort(-logprobs)[: top_k or None]
    weights = np.exp(logprobs[order] / temperature)
    order = order[np.cumsum(weights) - weights < top_p * weights.sum()]
    expected = draws * weights[: len(order)] / weights[: len(order)].sum()
    results = llm.generate([PROMPT] * draws, 1, temperature, top_p, top_k, seed=range(draws), logprobs=True)
    assert all(result.logprobs == [logprobs[result.tokens[0]]] for result in results)
    counts = np.bincount([result.tokens[0] for result in results], minlength=WORDS)[order]
    assert counts.sum() == draws
    assert counts[expected > 10].all()
    assert ((counts - expected) ** 2 / (expected + 1)).sum() < len(order) + 4 * np.sqrt(2 * len(order))


def test_the_narrowest_filters_are_greedy(llm):
    greedy = llm.generate(PROMPT, 20, temperature=0)
    assert greedy[0].logprobs is None
    assert llm.generate(PROMPT, 20, top_k=1) == llm.generate(PROMPT, 20, top_p=0) == greedy
    assert llm.generate(PROMPT, 20, temperature=1e-40) == greedy


def test_the_noise_belongs_to_the_position(llm):
    (whole,) = llm.generate(PROMPT, 30, seed=7, ignore_end=True)
    assert llm.generate(PROMPT + whole.tokens[:11], 19, seed=7, ignore_end=True)[0].tokens == whole.tokens[11:]
    assert llm.generate(PROMPT, 30, seed=8, ignore_end=True)[0].tokens != whole.tokens


def test_text_streams_and_stops(llm):
    options = {"max_tokens": 120, "temperature": 3, "ignore_end": True}
    assert llm.decode(llm.encode("naïve €")) == "naïve €"
    (whole,) = llm.generate("naïve €", **options)
    assert whole.text == llm.decode(whole.tokens) == "".join(llm.stream("naïve €", **options))

    stop = next(pair for i in range(20, 100) if (pair := whole.text[i : i + 2]).isascii())
    cut, _ = llm.generate(["naïve €", "other"], stop=["never", stop], **options)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert llm.decode(cut.tokens) == cut.text + stop
    assert "".join(llm.stream("naïve €", stop=stop, **options)) == cut.text
    (ended,) = llm.generate("naïve €", stop=whole.tokens[9], **options)
    assert ended.tokens == whole.tokens[: whole.tokens.index(whole.tokens[9]) + 1]


def test_a_stop_string_ends_a_request_that_nobody_reads(llm):
    options = {"max_tokens": 120, "temperature": 3, "ignore_end": True}
    (whole,) = llm.generate(PROMPT, **options)
    stop = next(character for character in whole.text if character.isalnum() and character.isascii())
    unread, before = llm.submit(PROMPT, stop=stop, **options), llm.statistics["computed_tokens"]
    llm.generate(PROMPT, **options)
    assert llm.statistics["computed_tokens"] - before == 2 * (len(PROMPT) - 1) + 120 + len(unread.result().tokens)
    assert unread.result().text == whole.text.partition(stop)[0]


def test_a_special_token_stops_by_its_name(llm):
    options = {"max_tokens": 150, "temperature": 9, "ignore_end": True, "seed": range(8)}
    results = llm.generate([PROMPT] * 8, stop="<pad>", **options)
    assert results == llm.generate([PROMPT] * 8, stop=2, **options)
    assert any(result.finish_reason == "stop" for result in results)


def test_samples_of_one_prompt_compute_it_once(llm):
    llm.generate([list(range(3, 100))] * 8, 1, seed=range(8))
    assert llm.statistics["computed_tokens"] == 97 + 7


def test_an_interrupted_call_leaves_no_request(llm):
    with pytest.raises(isobit.Error, match="list 1 cannot be scored") as kept:
        llm.score([PROMPT * 20, []])
    llm.generate(PROMPT, 1)
    assert (llm.statistics["computed_tokens"], kept.tb is None) == (len(PROMPT), False)


def test_logits_that_are_not_numbers_get_a_warning():
    model = model_of("qwen3")
    model.model.norm.weight.data[0] = np.nan
    with pytest.warns(UserWarning, match="hold NaN"):
        isobit.llm.load(model, "cpu", tune="none").generate(PROMPT, 3)


def test_chat_follows_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    assert llm.chat_prompt(messages) == llm.encode("<s>user: Hi</s><s>assistant: ")
    assert llm.chat_prompt(messages, lead="So") == llm.encode("<s>user: Hi</s><s>assistant: So")
    assert llm.chat(messages, seed=3) == llm.generate(llm.chat_prompt(messages), seed=3, logprobs=True)[0]
    with pytest.raises(isobit.Error, match="role and a content"):
        llm.chat([{"content": "Hi"}])


def test_a_prompt_that_is_refused_disturbs_no_other(llm):
    faults = {"at most 159 fit": [7] * LENGTH, "token 259": [3, WORDS], "token -1": [-1], "empty": [], "neither": [0.5]}
    with pytest.warns(UserWarning, match="is refused"):
        first, *refused, last = llm.generate([PROMPT, *faults.values(), PROMPT])
    assert first == last == llm.generate(PROMPT)[0]
    for (words, prompt), result in zip(faults.items(), refused, strict=True):
        assert result.finish_reason == "refused"
        assert words in result.error
        with pytest.raises(isobit.Error, match=words):
            llm.submit(prompt)


@pytest.mark.parametrize(
    "option",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 2}, {"top_k": -1}, {"max_tokens": 0.5}, {"stop": ""}],
    ids=str,
)
def test_a_bad_option_is_an_error(llm, option):
    with pytest.raises(isobit.Error, match=next(iter(option))):
        llm.generate([PROMPT], **option)


def test_limits_end_a_sequence(saved, llm, target):
    (longest,) = llm.generate(PROMPT, 1000, ignore_end=True)
    assert (len(longest.tokens), longest.finish_reason) == (LENGTH - len(PROMPT), "length")
    assert llm.generate(PROMPT, 0)[0].tokens == []
    assert [len(scores) for scores in llm.score([[4], [4] * LENGTH])] == [0, LENGTH - 1]

    small = isobit.llm.load(saved, target, cache_tokens=32)
    for result in small.generate([PROMPT] * 3, 1000, ignore_end=True):
        assert (result.tokens, result.finish_reason) == (longest.tokens[:28], "length")
    with pytest.raises(isobit.Error, match="larger cache_tokens"):
        small.submit([7] * 32)


def test_cancelling(llm):
    (expected,) = llm.generate(PROMPT, 40, ignore_end=True)
    kept, cancelled, dropped, unstarted = (llm.submit(PROMPT, 40, ignore_end=True) for _ in range(4))
    unstarted.cancel()
    pieces = iter(cancelled)
    seen = [next(pieces).token for _ in range(5)]
    cancelled.cancel()
    del dropped
    assert llm.statistics["held_tokens"] == 16
    assert (list(pieces), cancelled.result().finish_reason) == ([], "cancelled")
    assert cancelled.result().tokens == seen == expected.tokens[:5]
    assert (kept.result().tokens, unstarted.result().tokens) == (expected.tokens, [])


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_was_forked_during_a_step_gets_an_error():
    llm = isobit.llm.load(model_of("qwen3", max_position_embeddings=1 << 16), "cpu", threads=1)
    long = llm.submit([5] * 60000)
    thread = threading.Thread(target=long.result)
    thread.start()
    wait_until(lambda: llm.statistics["steps"] > 1)

    def child_gets_it():
        if (child := os.fork()) == 0:
            signal.alarm(10)
            try:
                llm.generate(PROMPT)
            except isobit.Error as error:
                os._exit("forked while" not in str(error))
            os._exit(2)
        return os.waitpid(child, 0)[1] == 0

    # A fork may fall between two steps.
    outcome = child_gets_it() or child_gets_it()
    long.cancel()
    thread.join()
    assert outcome


def test_memory_is_flat(saved):
    def resident_after(count, seed):
        for first in range(0, count, 100):
            llm.generate([request["prompt"] for request in crowd(100, seed + first, longest=40)], 2)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    # A page takes memory when it is first written, and the first requests write all of so few.
    llm = isobit.llm.load(saved, "cpu", cache_tokens=512, threads=1)
    before = resident_after(1000, 0)
    assert resident_after(10_000, 1000) - before < 1 << 20


def test_refit_gives_the_bits_of_a_fresh_load(llm, target):
    model, prompt = model_of("qwen3", seed="later"), PROMPT * 10
    (old,) = llm.generate(prompt, logprobs=True)
    earlier, fresh = llm.submit(prompt), isobit.llm.load(model, target, tokenizer=byte_tokenizer(), tune="none")
    assert llm.refit(model).fingerprint == fresh.fingerprint
    assert llm.generate(prompt, logprobs=True) == fresh.generate(prompt, logprobs=True) != [old]
    assert earlier.result() == old


def test_the_callers_autocast_changes_nothing(llm):
    before = llm.fingerprint
    with torch.autocast("cpu"):
        refitted = llm.refit(model_of("qwen3"))
    assert refitted.fingerprint == before


def test_refit_takes_the_new_end_tokens(llm):
    first = llm.generate(PROMPT, 5, 0)[0].tokens[0]
    assert llm.refit(model_of("qwen3", eos_token_id=first)).generate(PROMPT, 5, 0)[0].tokens == [first]


def test_a_checkpoint_and_a_compiled_model_share_no_folder(original, tmp_path, saved):
    llm = isobit.llm.load(saved, "cpu")
    with pytest.raises(isobit.Error, match="folder of its own"):
        llm.save(original)
    llm.save(tmp_path)
    model_of("qwen3", seed="later").save_pretrained(tmp_path)
    with pytest.raises(isobit.Error, match="folder of its own"):
        isobit.llm.load(tmp_path, "cpu")


def test_a_penalty_of_the_model_gets_a_warning(saved):
    model = model_of("qwen3")
    model.generation_config.repetition_penalty = 1.1
    with pytest.warns(UserWarning, match="does not apply the repetition_penalty"):
        isobit.llm.load(saved, "cpu").refit(model)


def test_tokens_may_be_tensors(llm):
    (whole,) = llm.generate(PROMPT, 5, 0)
    (stopped,) = llm.generate(list(torch.tensor(PROMPT)), 5, 0, stop=torch.tensor(whole.tokens[0]))
    assert stopped.tokens == whole.tokens[:1]


def test_a_precision_converts_a_copy_of_the_model():
    model = model_of("qwen3", torch.bfloat16)
    llm = isobit.llm.load(model, "cpu", precision="fp32")
    assert (model.dtype, llm.engine.states[0].dtype) == (torch.bfloat16, "float32")
    with pytest.raises(isobit.Error, match="tokenizer="):
        llm.submit("text")


def test_the_command_finds_the_model_in_the_cache_without_pytorch(original, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOBIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ISOBIT_ENGINE_CACHE_SIZE")
    (expected,) = isobit.llm.load(original, "cpu").generate("Hi", 9, seed=4)
    script = "import sys, atexit, isobit.cli; atexit.register(lambda: print('torch' in sys.modules)); isobit.cli.main()"
    flags = ["--max-tokens", "9", "--seed", "4", "--target", "cpu", "--json"]
    output = native.run(sys.executable, "-c", script, "generate", original, "Hi", *flags).stdout
    assert f'"tokens": {expected.tokens}' in output
    assert output.endswith("False\n")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_what_load_refuses(saved, original, tmp_path):
    for source, options, words in [
        (saved, {"precision": "bf16"}, "compiled for float32"),
        (saved, {"chunk_size": 5000}, "chunk_size is 5000"),
        (original, {"max_length": 500}, "takes 160 tokens"),
        (tmp_path, {}, "cannot load"),
        (torch.nn.Identity(), {}, "of type Identity"),
    ]:
        with pytest.raises(isobit.Error, match=words):
            isobit.llm.load(source, "cpu", **options)
