"""Between text and tokens."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from isobit._core import Error
from isobit.llm._source import expect_installed

# Some tokenisers drop a space at the start of what they decode, so a few earlier tokens come along.
_CONTEXT = 4


class Tokeniser:
    def __init__(self, stored: str, chat: Mapping[str, Any] | None, load_whole: Callable[[], Any]) -> None:
        """`load_whole` gives transformers' own object, which takes seconds and which only saving needs."""
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(stored)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._chat, self._whole = chat, functools.cache(load_whole)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=special).ids)
        except (TypeError, UnicodeError) as error:
            raise Error(f"the prompt is not text that can be encoded ({error}); pass valid Unicode") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self._chat is None:
            raise Error("the model's tokeniser has no chat template; use generate, or a model that is tuned for chat")
        expect_installed("transformers")
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
            (text,), _ = render_jinja_template([plain], add_generation_prompt=True, **self._chat)
        except Exception as error:
            raise Error(
                f"the chat template refuses the messages ({error}); pass a list of dicts with a role and a content"
            ) from error
        return self.encode(text, special=False)

    def save(self, folder: Path) -> None:
        self._whole().save_pretrained(folder)


class GrowingText:
    """The text of tokens that arrive in turn, up to the first of some stop strings."""

    def __init__(self, tokeniser: Tokeniser, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokeniser, self._stops = tokeniser, stops
        self._context, self._pending = list(prompt[-_CONTEXT:]), list[int]()
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], *, is_last: bool) -> str:
        """Returns what is now certain: neither half a character, nor what may become a stop string."""
        self._pending += tokens
        known, text = map(self._tokeniser.decode, (self._context, self._context + self._pending))
        if text.endswith("\ufffd") and not is_last:
            return ""
        self._held += text[len(known if text.startswith(known) else known.rstrip("\ufffd")) :]
        if len(text) > len(known):
            self._context, self._pending = self._pending, []
        if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        begun = (size for stop in self._stops for size in range(1, len(stop)) if self._held.endswith(stop[:size]))
        end = len(self._held) - (0 if is_last else max(begun, default=0))
        certain, self._held = self._held[:end], self._held[end:]
        return certain
