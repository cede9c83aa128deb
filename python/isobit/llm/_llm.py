"""A compiled language model."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import _core, _options
from isobit._core import Error
from isobit._engine import Engine
from isobit._options import PathLike
from isobit.llm import _source
from isobit.llm._description import DESCRIPTION_FILE, ENGINE_FILE, Description
from isobit.llm._request import Request, Result
from isobit.llm._text import GrowingText, Tokeniser

Prompt = str | Sequence[int]
Stop = str | int | Iterable[str | int] | None
Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Serving:
    """The arguments of `load` that need no new engine."""

    max_length: int
    cache_tokens: int | None
    chunk_size: int
    max_batch: int
    reuse_prefixes: bool

    def start(self, engine: _core.Engine, vocabulary_size: int) -> _core.Generator:
        return _core.Generator(engine, vocabulary_size, *dataclasses.astuple(self))


class LLM:
    """From `load`. Threads may share it, and their requests are then batched together."""

    def __init__(self, engine: Engine, description: Description, tokeniser: Tokeniser | None, serving: Serving) -> None:
        self._engine, self._description, self._tokeniser, self._serving = engine, description, tokeniser, serving
        self._generator = serving.start(engine._engine, description.vocabulary_size)

    @property
    def engine(self) -> Engine:
        """That of one step, for its `target`, `arithmetic` and `describe()`."""
        return self._engine

    @property
    def fingerprint(self) -> str:
        """Models with equal fingerprints give equal tokens and log-probabilities, up to their own end tokens."""
        return self._engine.fingerprint

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its continuation together."""
        return self._generator.length

    @property
    def vocabulary_size(self) -> int:
        return self._description.vocabulary_size

    @property
    def statistics(self) -> dict[str, int]:
        """Steps, computed and reused tokens and evictions since the last refit, and the tokens that requests hold."""
        return self._generator.statistics()

    def encode(self, text: str) -> list[int]:
        return self._need_tokeniser().encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._need_tokeniser().decode(self._tokens_of(tokens))

    def chat_prompt(self, messages: Messages, **variables: Any) -> list[int]:
        """The tokens after which the assistant speaks. The template gets the variables, such as `tools`."""
        return self._need_tokeniser().chat_prompt(messages, variables)

    def submit(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        stop: Stop = None,
        *,
        ignore_end: bool = False,
    ) -> Request:
        """Queues one prompt, and returns at once. It is served while any thread waits for any request.

        Args:
            prompt: A text, or tokens.
            temperature: 0 takes the likeliest token.
            top_p: Sample among the likeliest tokens that have this probability together.
            top_k: Sample among this many of the likeliest tokens; 0 for all.
            stop: Strings before which the text ends, and tokens with which it does.
            ignore_end: Go on after the model's own end tokens.
        """
        tokens = self._tokens_of(prompt)
        if isinstance(stop, bytes):
            raise Error("stop is bytes, and so neither a text nor a list of tokens; decode it")
        stop = _plain(stop)
        stops = (
            [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        )
        strings = [each for each in stops if isinstance(each, str)]
        if "" in strings:
            raise Error("stop holds an empty string, which would end every text at once; leave it out")
        ends = [_options.integer("stop", each, bits=31) for each in stops if not isinstance(each, str)]
        tokeniser = self._need_tokeniser() if strings else self._tokeniser
        if tokeniser:  # A special token adds no text in which its name could be found.
            ends += [tokeniser.special_tokens[each] for each in strings if each in tokeniser.special_tokens]
        encoded = [each.encode(errors="surrogatepass") for each in strings]
        ticket = self._generator.submit(
            tokens,
            _options.integer("max_tokens", max_tokens, bits=62),
            _real("temperature", temperature),
            _real("top_p", top_p),
            _options.integer("top_k", top_k, bits=62),
            _options.integer("seed", seed, bits=64),
            ends if ignore_end else ends + self._description.end_tokens,
            encoded,
            self._spellings if strings else None,
        )
        return Request(ticket, len(tokens), GrowingText(tokeniser, tokens, encoded) if tokeniser else None)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | Iterable[int] = 0,
        stop: Stop = None,
        logprobs: bool = False,
        *,
        ignore_end: bool = False,
    ) -> list[Result]:
        """Continues each prompt, with the arguments of `submit`. There may be a seed for each.

        A prompt that cannot be served gets a warning and a result that says why. The others go on.
        """
        listed = _listed(prompts)
        seeds = _options.seeds(seed)
        if len(seeds) not in (1, len(listed)):
            raise Error(f"there are {len(seeds)} seeds for {len(listed)} prompts; pass one, or one for each")
        stop = list(stop) if isinstance(stop, Iterator) else stop

        def submit(prompt: Prompt, own_seed: int) -> Request:
            return self.submit(prompt, max_tokens, temperature, top_p, top_k, own_seed, stop, ignore_end=ignore_end)

        submit([0], 0).cancel()  # A fault of the options is not that of one prompt.
        entries: list[Request | Result] = []
        with _cancelled_at_the_end(entries):
            for position, prompt in enumerate(listed):
                try:
                    entries.append(submit(prompt, seeds[position % len(seeds)]))
                except Error as error:
                    warnings.warn(f"prompt {position} is refused: {error}", stacklevel=2)
                    entries.append(Result("", [], [], "refused", 0, str(error)))
            results = [entry.result() if isinstance(entry, Request) else entry for entry in entries]
        return results if logprobs else [dataclasses.replace(result, logprobs=None) for result in results]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The continuation's text as it comes, with the options of `submit`. Dropping the iterator cancels it."""
        self._need_tokeniser()
        return _texts_of(self.submit(prompt, **options))

    def chat(self, messages: Messages, **options: Any) -> Result:
        """The assistant's answer to dicts with a role and a content, with the options of `submit`."""
        options.pop("logprobs", None)  # A result has them anyway.
        if unknown := options.keys() - inspect.signature(self.submit).parameters.keys():
            raise Error(
                f"{min(unknown)} is no option; pass a template's variable to chat_prompt, and its result to submit"
            )
        request = self.submit(self.chat_prompt(messages), **options)
        with _cancelled_at_the_end([request]):
            return request.result()

    def score(self, token_lists: Iterable[Prompt]) -> list[NDArray[np.float32]]:
        """For each list, the log-probability of every token after the first, with the bits that `generate` gives."""
        requests: list[Request] = []
        with _cancelled_at_the_end(requests):
            for position, tokens in enumerate(_listed(token_lists)):
                try:
                    requests.append(self._submit_for_scoring(tokens))
                except Error as error:
                    raise Error(f"list {position} cannot be scored: {error}") from None
            return [np.array(request.result().logprobs, np.float32) for request in requests]

    def refit(self, model: Any) -> "LLM":
        """Takes the weights of a model with the same architecture, without tuning again. Returns this object.

        Requests that were submitted before end with the old weights, and nothing that they cached is reused.
        """
        program, description = _source.trace(model, self._description.dtype, self._description.max_length)
        if description.vocabulary_size != self.vocabulary_size:
            raise Error("the model has another vocabulary. Refit changes only weights: load the model instead.")
        refitted = _core.refit_llm(self._engine._engine, program, _options.report)
        self._generator = self._serving.start(refitted, self.vocabulary_size)
        self._description = dataclasses.replace(self._description, end_tokens=description.end_tokens)
        self._engine = Engine(refitted, self._engine._device, **self._engine._load_options)
        return self

    def save(self, path: PathLike) -> None:
        """Writes a folder that `load` opens without PyTorch, on this machine or another."""
        folder = Path(path)
        _source.expect_no_checkpoint(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / DESCRIPTION_FILE).unlink(missing_ok=True)  # A folder that is half written must not open.
        self._engine.save(folder / ENGINE_FILE)
        (folder / DESCRIPTION_FILE).write_text(self._description.to_json())

    def __repr__(self) -> str:
        return f"<isobit.llm.LLM for {self._engine.target}, fingerprint {self.fingerprint}>"

    @functools.cached_property
    def _spellings(self) -> _core.Spellings:
        return _core.Spellings(list(map(self._need_tokeniser().spell, range(self.vocabulary_size))))

    def _submit_for_scoring(self, prompt: Prompt) -> Request:
        tokens = self._tokens_of(prompt)
        return Request(self._generator.score(tokens), len(tokens), None)

    def _need_tokeniser(self) -> Tokeniser:
        if self._tokeniser is None:
            raise Error("the model came without a tokeniser; pass tokens, or load it with tokenizer=")
        return self._tokeniser

    def _tokens_of(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt)
        if isinstance(prompt, bytes):
            raise Error("the prompt is bytes, and so neither a text nor a list of tokens; decode it")
        try:
            tokens = list(map(operator.index, _plain(prompt)))
        except TypeError as error:
            raise Error(f"the prompt is neither a text nor a list of tokens ({error})") from error
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary_size:
                raise Error(f"the prompt has the token {token}; pass tokens from 0 to {self.vocabulary_size - 1}")
        return tokens


@contextlib.contextmanager
def _cancelled_at_the_end(requests: Sequence[Request | Result]) -> Iterator[None]:
    """A notebook keeps the traceback of a Ctrl-C, and so the requests, which all later ones would wait for."""
    try:
        yield
    finally:
        for request in requests:
            if not isinstance(request, Result):
                request.cancel()


def _texts_of(request: Request) -> Iterator[str]:
    with _cancelled_at_the_end([request]):
        yield from (piece.text for piece in request if piece.text)


def _real(argument: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise Error(f"{argument} has the value {value!r}; use a number")
    return float(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(prompts: Any) -> list[Any]:
    """A text or a list of tokens is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise Error(f"the prompts are of type {type(prompts).__name__}; pass a list of texts or of lists of tokens")
    listed = list(map(_plain, _plain(prompts)))
    return [listed] if listed and isinstance(listed[0], int) else listed
