"""The ways to a compiled language model: from transformers, from the cache, or from a saved folder."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isobit import _core, _engine, _options
from isobit._core import Error
from isobit._engine import Engine
from isobit._options import Cache, Progress
from isobit.llm import _source
from isobit.llm._description import DESCRIPTION_FILE, ENGINE_FILE, Description, is_saved
from isobit.llm._llm import LLM, Serving
from isobit.llm._request import ALL
from isobit.llm._text import Tokeniser

_DTYPES = {"model": None, "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def load(
    source: Any,
    target: str = "auto",
    precision: str = "model",
    quantize: str | None = None,
    emulate: str | None = None,
    max_length: int | None = None,
    *,
    arithmetic: str | None = None,
    tokenizer: Any = None,
    cache_tokens: int | None = None,
    chunk_size: int = _core.LLM_MOST_TOKENS,
    max_batch: int = _core.LLM_MOST_ROWS,
    reuse_prefixes: bool = True,
    tune: str = "fast",
    schedule_seed: int | None = None,
    cache: Cache = None,
    device: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> LLM:
    """Compiles a causal language model. Only `precision`, `quantize` and the arithmetic change its results' bits.

    Args:
        source: A Hugging Face name or folder, a transformers model, or a folder that `LLM.save` wrote.
        precision: The weights' type: "model", "fp32", "fp16" or "bf16".
        quantize: "int4", "int8" or "fp8" for the weights of matmuls.
        max_length: The most tokens of a prompt and its continuation; by default the model's.
        tokenizer: One from transformers; by default the one that lies with the model.
        cache_tokens: The tokens whose keys and values are kept, for all requests together.
        chunk_size: The most tokens of one step.
        max_batch: The most requests of one step.
        reuse_prefixes: Requests that start alike share those keys and values.

    The other arguments are those of `isobit.build`.
    """
    if not isinstance(precision, str) or precision not in _DTYPES:
        raise Error(f"precision={precision!r} is not known; use one of {', '.join(map(repr, _DTYPES))}")
    max_length = None if max_length is None else _options.integer("max_length", max_length, bits=26, least=2)
    serving = Serving(
        0,
        None if cache_tokens is None else _options.integer("cache_tokens", cache_tokens, bits=62, least=1),
        _options.integer("chunk_size", chunk_size, bits=62, least=1),
        _options.integer("max_batch", max_batch, bits=62, least=1),
        bool(reuse_prefixes),
    )
    shared: dict[str, Any] = {"cache": cache, "device": device, "threads": threads}
    shared["target"] = "cpu" if emulate and target == "auto" else target
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None

    def reopen(path: Path) -> Engine:
        return _engine.load(path, arithmetic=emulate or arithmetic, progress=progress, **shared)

    if name is not None and is_saved(name):
        _source.expect_no_checkpoint(Path(name))
        description = Description.read(Path(name, DESCRIPTION_FILE))
        if (
            quantize
            or _DTYPES[precision] not in (None, description.dtype)
            or (max_length or 0) > description.max_length
        ):
            raise Error(
                f"'{name}' is compiled for {description.dtype} and {description.max_length} tokens; leave out "
                "precision, quantize and max_length, or load the original model"
            )
        engine = reopen(Path(name, ENGINE_FILE))
    else:
        options = _core.BuildOptions()
        _options.set_shared(options, arithmetic=arithmetic, **shared)
        options.emulate = _options.text("emulate", emulate)
        options.tune = _options.choice("tune", tune, _core.Tune)
        options.quantize = _options.quantize(quantize)
        if schedule_seed is not None:
            options.schedule_seed = _options.integer("schedule_seed", schedule_seed, bits=64)
        gpu = None if shared["target"] == "cpu" else _core.gpu_architecture(options.device)
        processor = (gpu or "cpu") if shared["target"] in ("auto", "cuda") else shared["target"]
        settings = [processor, gpu, precision, quantize, emulate, arithmetic, max_length, tune, schedule_seed]
        entry = _Entry(name if tokenizer is None else None, shared, settings)
        if (found := entry.find(reopen)) is None:
            if tokenizer is None and (name is not None or hasattr(source, "name_or_path")):
                tokenizer = _source.find_tokenizer(source)
            built, description = _build(source, _DTYPES[precision], max_length, options, progress)
            found = Engine(built, options.device, threads=threads), _with_tokenizer(description, tokenizer)
            entry.store(*found)
        engine, description = found

    description = _with_tokenizer(description, tokenizer)
    tokeniser = None
    if description.tokenizer is not None:
        _source.expect_installed("tokenizers")
        tokeniser = Tokeniser(description.tokenizer, description.chat)
    serving = dataclasses.replace(serving, max_length=max_length or description.max_length)
    return LLM(engine, description, tokeniser, serving)


def _with_tokenizer(description: Description, tokenizer: Any) -> Description:
    if tokenizer is None:
        return description
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Error(
            "the tokeniser is not one of the library tokenizers; pass such a one from transformers as tokenizer="
        )
    given = tokenizer.chat_template
    template = given.get("default") if isinstance(given, dict) else given
    chat = {"chat_template": template, **tokenizer.special_tokens_map} if template else None
    return dataclasses.replace(description, tokenizer=tokenizer.backend_tokenizer.to_str(), chat=chat)


def _build(
    source: Any, dtype: str | None, max_length: int | None, options: _core.BuildOptions, progress: Progress | None
) -> tuple[_core.Engine, Description]:
    program, description = _source.trace(source, dtype, max_length)
    options.engine_cache_size = 0  # The graph would be found only after the trace, which takes most of the time.
    engine = _core.build_llm(program, description.max_length, options, _options.report, progress)
    if engine.target in ("cpu", _core.gpu_architecture(options.device)):
        _expect_separate_tokens(engine, description)
    return engine, description


def _expect_separate_tokens(engine: _core.Engine, description: Description) -> None:
    """A model that mixes tokens outside its attention would mix requests. Its results then depend on the chunks."""
    length = min(description.max_length, 4)
    tokens = [token % description.vocabulary_size for token in (11, 47, 23, 31)[:length]]
    generators = (_core.Generator(engine, description.vocabulary_size, length, length, n, 1, False) for n in (1, 4))
    apart, together = (repr(generator.score(tokens).read(0, ALL)) for generator in generators)
    if apart != together:
        raise Error(
            "isobit.llm cannot serve this model: its tokens affect each other outside attention. Compile it with "
            "isobit.torch instead."
        )


class _Entry:
    """A model's two files among the cache's engines. One that is not loaded by its name has none."""

    def __init__(self, name: str | None, shared: dict[str, Any], settings: list[Any]) -> None:
        self._options = _core.BuildOptions()
        _options.set_shared(self._options, arithmetic=None, **shared)
        identity = _source.identity_of(name) if name is not None and self._options.use_cache else None
        self._key = identity and json.dumps([identity, settings])

    def _path(self, file: str, room: int = 0) -> Path | None:
        return _core.cache_entry(self._options, f"{file} {self._key}", room) if self._key else None

    def find(self, reopen: Callable[[Path], Engine]) -> tuple[Engine, Description] | None:
        engine, description = self._path(ENGINE_FILE), self._path(DESCRIPTION_FILE)
        if engine and description and engine.exists():
            with contextlib.suppress(Error):  # A damaged entry is built again.
                return reopen(engine), Description.read(description)
        return None

    def store(self, engine: Engine, description: Description) -> None:
        if not self._key:
            return
        with contextlib.suppress(Error, OSError):  # The cache only saves time.
            file, beside = self._path(ENGINE_FILE, engine.describe()["memory"]["weights"]), self._path(DESCRIPTION_FILE)
            if file and beside:
                engine.save(file)
                beside.write_text(description.to_json())
