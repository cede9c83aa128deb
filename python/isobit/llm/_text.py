"""Between text and tokens."""

import codecs
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isobit._core import Error
from isobit.llm._source import expect_installed

# A byte-level vocabulary writes a byte as itself if that is visible, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Tokeniser:
    def __init__(self, stored: str, chat: Mapping[str, Any] | None) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(stored)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._chat = chat
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {each.content: token for token, each in added.items() if each.special}
        self.spell = functools.cache(_speller(self._tokenizer))
        """The bytes that a token adds to a text."""

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=special).ids)
        except (TypeError, UnicodeError) as error:
            raise Error(f"the prompt is not text that can be encoded ({error}); pass valid Unicode") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        if self._chat is None:
            raise Error("the model's tokeniser has no chat template; complete a text, or take a model tuned for chat")
        expect_installed("transformers")
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
            (text,), _ = render_jinja_template([plain], **{"add_generation_prompt": True, **self._chat, **variables})
        except Exception as error:
            raise Error(
                f"the chat template refuses the messages ({error}); pass a list of dicts with a role and a content"
            ) from error
        return self.encode(text, special=False)


def _speller(tokenizer: Any) -> Callable[[int], bytes]:
    # Tokenisers drop a space at the start or the end of what they decode, so the token goes between two others.
    word = next(([token] for token in range(tokenizer.get_vocab_size()) if tokenizer.decode([token]).isalnum()), [])
    before = len(tokenizer.decode(word))
    after = len(tokenizer.decode(word + word)) - before

    def spell(token: int) -> bytes:
        whole: str = tokenizer.decode([*word, token, *word])
        if "\ufffd" in whole:  # Only the vocabulary tells which part of a character it is.
            entry = tokenizer.id_to_token(token)
            if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", entry):
                return bytes.fromhex(byte[1])
            if all(character in _BYTES for character in entry):
                return bytes(_BYTES[character] for character in entry)
        return whole[before : len(whole) - after].encode()

    return spell


class GrowingText:
    """The text of tokens that arrive in turn, up to the first of some stop strings."""

    def __init__(self, tokeniser: Tokeniser, prompt: Sequence[int], stops: Sequence[bytes]) -> None:
        self._spell, self._stops = tokeniser.spell, stops
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters.decode(b"".join(map(self._spell, prompt[-3:])))  # It may end inside a character.
        self._held = b""

    def add(self, tokens: Sequence[int], *, is_last: bool) -> str:
        """Returns what is now certain: neither half a character, nor what may become a stop string."""
        text = self._held + b"".join(map(self._spell, tokens))
        end = len(text)
        for stop in self._stops:
            place = text.find(stop)
            end = min(end, place if place >= 0 else end if is_last else _start_of_part(stop, text))
        self._held = text[end:]
        return self._characters.decode(text[:end], is_last)


def _start_of_part(stop: bytes, text: bytes) -> int:
    """Of the longest end of the text with which `stop` begins."""
    place = max(len(text) - len(stop), 0)
    while (place := text.find(stop[0], place)) >= 0 and not stop.startswith(text[place:]):
        place += 1
    return len(text) if place < 0 else place
