"""The requests and the choices of OpenAI's completions and chat."""

import codecs
import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any

from isobit._core import Error
from isobit._serve.json_arrays import field
from isobit.llm import LLM, Piece

_KNOWN = {
    "model", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "n", "stream", "stream_options",
    "logprobs", "ignore_eos", "return_token_ids",
}  # fmt: skip
_OF_COMPLETIONS = {"prompt", "echo"}
_OF_CHAT = {"messages", "max_completion_tokens", "top_logprobs"}
# They ask for nothing that changes an answer.
_IGNORED = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "prediction", "parallel_tool_calls",
}  # fmt: skip
# The values with which these ask for nothing, here and in vLLM. Any other field must have a false value.
_NEUTRAL: dict[str, Sequence[object]] = {
    "response_format": [{"type": "text"}, {}],
    "modalities": [["text"], []],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "detokenize", "do_sample"), (True,)),
}
# Far above any tokeniser's mean. A longer text cannot fit, and would only keep the tokeniser busy.
_CHARACTERS_OF_A_TOKEN = 64
_MOST_STOPS = 64


@dataclasses.dataclass
class TextRequest:
    prompts: list[list[int]]
    """One for each choice."""
    prompt_tokens: int
    seeds: list[int]
    options: dict[str, Any]
    """For `LLM.submit`."""
    is_chat: bool
    streams: bool
    reports_usage: bool
    echoes: bool
    returns_tokens: bool
    alternatives: int | None
    """How many of the likeliest tokens are wanted at each place. None without log-probabilities."""

    @property
    def knows_alternatives(self) -> bool:
        """Only a chosen token's log-probability is known."""
        return self.alternatives == 0 or (
            self.alternatives == 1 and not self.options["temperature"] and not self.echoes
        )


def read_request(body: dict[str, Any], llm: LLM, most_choices: int, *, is_chat: bool) -> TextRequest:
    known = _KNOWN | _IGNORED | (_OF_CHAT if is_chat else _OF_COMPLETIONS)
    count = field(body, "n", int, 1)
    neutral: dict[str, Sequence[object]] = {**_NEUTRAL, "best_of": [count], "add_special_tokens": [not is_chat]}
    for name, value in body.items():
        if name not in known and (value not in (None, *neutral[name]) if name in neutral else value):
            raise Error(f"the field {name!r} is not supported, and would change the answer; leave it out")
    given = [body.get("messages")] if is_chat else _listed_prompts(body.get("prompt"))
    if not 0 < count * len(given) <= most_choices:
        raise Error(f"the request asks for {count * len(given)} choices; ask for 1 to {most_choices}")
    prompts = [_chat_prompt(each, llm) if is_chat else _prompt(each, llm) for each in given]

    stop = body.get("stop")
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(stops) > _MOST_STOPS or not all(isinstance(each, str) and len(each) <= 1024 for each in stops):
        raise Error(f"the field 'stop' cannot be used; send up to {_MOST_STOPS} strings of up to 1,024 characters")
    most_tokens = field(body, "max_tokens", int, llm.max_length if is_chat else 16)
    options = {
        "max_tokens": field(body, "max_completion_tokens", int, most_tokens),
        "temperature": _real(body, "temperature"),
        "top_p": _real(body, "top_p"),
        "top_k": max(field(body, "top_k", int, 0), 0),
        "stop": stops,
        "ignore_end": field(body, "ignore_eos", bool, False),
    }
    if is_chat:
        alternatives = field(body, "top_logprobs", int, 0) if field(body, "logprobs", bool, False) else None
    elif isinstance(body.get("logprobs"), bool):  # as in a chat
        alternatives = 0 if body["logprobs"] else None
    else:
        alternatives = None if body.get("logprobs") is None else field(body, "logprobs", int)
    seed = field(body, "seed", int, secrets.randbits(53))
    request = TextRequest(
        prompts=[prompt for prompt in prompts for _ in range(count)],
        prompt_tokens=sum(map(len, prompts)),
        seeds=[(seed + choice) % 2**64 for _ in prompts for choice in range(count)],
        options=options,
        is_chat=is_chat,
        streams=field(body, "stream", bool, False),
        reports_usage=field(field(body, "stream_options", dict, {}), "include_usage", bool, False),
        echoes=field(body, "echo", bool, False),
        returns_tokens=field(body, "return_token_ids", bool, False),
        alternatives=alternatives,
    )
    if is_chat and alternatives and not request.knows_alternatives:
        raise Error("only the chosen token's log-probability is known; leave top_logprobs out")
    return request


def _real(body: dict[str, Any], name: str) -> float:
    value = 1 if body.get(name) is None else body[name]
    if type(value) not in (int, float) or not 0 <= value < 2**32:
        raise Error(f"the field {name!r} has the value {value!r}; send a number that is not negative")
    return float(value)


def _listed_prompts(prompt: object) -> list[Any]:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def _expect_room(characters: int, llm: LLM) -> None:
    if characters > _CHARACTERS_OF_A_TOKEN * llm.max_length:
        raise Error(f"the prompt has {characters} characters, and the model takes {llm.max_length} tokens; shorten it")


def _prompt(prompt: object, llm: LLM) -> list[int]:
    if isinstance(prompt, str):
        _expect_room(len(prompt), llm)
        return llm.encode(prompt)
    if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
        raise Error("the field 'prompt' cannot be read; send a text, a list of tokens, or a list of either")
    return prompt


def _chat_prompt(messages: object, llm: LLM) -> list[int]:
    if not isinstance(messages, list) or not messages:
        raise Error("the field 'messages' is missing or empty; send a list of objects with a role and a content")
    plain = []
    for message in messages:
        role = field(message, "role", str)
        if message.get("tool_calls") or role in ("tool", "function"):
            raise Error("tools are not supported; send only the texts of the system, the user and the assistant")
        parts = message["content"] if isinstance(message.get("content"), list) else [{"text": message.get("content")}]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise Error("a message's content is not text; send a string, or parts of the type 'text'")
        content = "\n".join(part["text"] for part in parts)
        plain.append({"role": "system" if role == "developer" else role, "content": content})
    _expect_room(sum(len(message["role"]) + len(message["content"]) + 1 for message in plain), llm)
    return llm.chat_prompt(plain)


class Choice:
    """Writes one continuation, at once or in the parts of a stream. `scores` are those of an echoed prompt."""

    def __init__(self, index: int, request: TextRequest, llm: LLM, scores: Sequence[float] | None) -> None:
        self._index, self._request, self._llm, self._scores = index, request, llm, scores
        self._prompt = request.prompts[index]
        self._is_first, self._offset = True, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._starts_text = request.echoes

    def write(self, pieces: Sequence[Piece], reason: str) -> dict[str, Any]:
        request, text = self._request, "".join(piece.text for piece in pieces)
        rated: list[tuple[int, float | None]] = [(piece.token, piece.logprob) for piece in pieces]
        if self._is_first and request.echoes:
            text = self._llm.decode(self._prompt) + text
            if self._scores is not None:
                rated = [*zip(self._prompt, [None, *self._scores], strict=True), *rated]
        choice: dict[str, Any] = {"index": self._index}
        if not request.is_chat:
            choice["text"] = text
        else:
            role = {"role": "assistant"} if self._is_first else {}
            choice["delta" if request.streams else "message"] = role | {"content": text}
        choice["logprobs"] = None if request.alternatives is None else self._logprobs(rated)
        if request.returns_tokens:
            choice["token_ids"] = [piece.token for piece in pieces]
        self._is_first = False
        return choice | {"finish_reason": reason or None}

    def _bytes_of(self, token: int) -> bytes:
        """Some tokenisers drop a space at the start of a text."""
        spelt = self._llm._need_tokeniser().spell(token)
        if spelt and self._starts_text:
            self._starts_text = False
            return spelt if self._llm.decode([token]).startswith(" ") else spelt.removeprefix(b" ")
        return spelt

    def _logprobs(self, rated: list[tuple[int, float | None]]) -> dict[str, Any]:
        spellings = [self._bytes_of(token) for token, _ in rated]
        texts = [
            (spelt.decode(errors="replace"), logprob) for spelt, (_, logprob) in zip(spellings, rated, strict=True)
        ]
        if self._request.is_chat:
            entries = [
                {"token": text, "logprob": logprob, "bytes": list(spelt)}
                for spelt, (text, logprob) in zip(spellings, texts, strict=True)
            ]
            return {"content": [x | {"top_logprobs": [x] if self._request.alternatives else []} for x in entries]}
        offsets = []
        for spelt in spellings:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(spelt))
        tops = [None if logprob is None else {text: logprob} for text, logprob in texts]
        return {
            "tokens": [text for text, _ in texts],
            "token_logprobs": [logprob for _, logprob in texts],
            "top_logprobs": tops if self._request.knows_alternatives else None,
            "text_offset": offsets,
        }
