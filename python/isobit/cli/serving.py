"""serve."""

import contextlib
import dataclasses
import inspect
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import isobit.llm
from isobit import Engine, Error
from isobit._serve.padding import Padding
from isobit._terminal import printable
from isobit.cli.engine_options import EngineOptions, parse_bytes, show_progress, with_engine_options

_FILE_SUFFIXES = (".onnx", ".isobit", ".json", ".params", ".plan", ".engine", ".trt")


def _option(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Server", **more)


@with_engine_options
def serve(
    options: EngineOptions,
    more: Annotated[
        list[Path] | None, typer.Argument(help="More models, with the same options.", metavar="MORE")
    ] = None,
    host: Annotated[str, _option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _option("What clients must send as a bearer token.", envvar="ISOBIT_API_KEY")
    ] = None,
    max_batch_size: Annotated[int, _option("The most requests in one run.", min=1)] = 32,
    batch_wait: Annotated[float, _option("Seconds that a request waits for others.", min=0, max=60)] = 0,
    trust_batching: Annotated[bool, _option("Join requests even where their samples cannot be followed.")] = False,
    pad_mask: Annotated[str | None, _option("The mask of texts, which may then be padded.", metavar="INPUT")] = None,
    pad_axis: Annotated[str, _option("The mask's axis of tokens, by number or name.", metavar="AXIS")] = "1",
    max_body: Annotated[str, _option("The largest request.", metavar="SIZE")] = "64M",
    max_queue: Annotated[int, _option("The most requests that wait for a model.", min=1)] = 256,
    max_length: Annotated[int | None, _option("The most tokens of a language model's texts.")] = None,
    drain: Annotated[float, _option("Seconds to finish the open requests after SIGTERM.", min=0)] = 30,
) -> None:
    """Answer requests over HTTP. A file's stem names its model. A folder or a Hugging Face name is a language model."""
    try:
        from isobit._serve import server
        from isobit._serve.application import Application
        from isobit._serve.exchange import Limits
        from isobit._serve.generation import ServedLanguageModel
        from isobit._serve.tensor_routes import ServedEngine
    except ModuleNotFoundError as error:
        raise Error(f"the server needs {error.name}; install it with: pip install 'isobit[serve]'") from None

    limits = Limits(parse_bytes("--max-body", max_body), max_queue)
    sources = _by_name([options.source, *(more or [])])
    with server.bind(host, port, has_key=api_key is not None) as listener:
        files = {name: path for name, path in sources.items() if not _is_language_model(path)}
        engines = {name: dataclasses.replace(options, source=path).open() for name, path in files.items()}
        if pad_mask and not engines:
            raise Error("--pad-mask does not apply to a language model; leave it out")
        paddings = _paddings(engines, pad_mask, int(pad_axis) if pad_axis.isdecimal() else pad_axis) if pad_mask else {}
        served = {}
        for name, engine in engines.items():
            with warnings.catch_warnings(record=True) as remarks:
                warnings.simplefilter("always")
                served[name] = ServedEngine(
                    engine,
                    max_batch_size=max_batch_size,
                    wait_s=batch_wait,
                    padding=paddings.get(name),
                    trust_batching=trust_batching,
                )
            facts = [f"{name}: on {engine.target}, fingerprint {engine.fingerprint}", *(r.message for r in remarks)]
            print(printable("; ".join(map(str, facts))))
        language_models = {}
        for name, path in sources.items():
            if name not in files:
                llm = _open_language_model(dataclasses.replace(options, source=path), max_length, is_alone=not files)
                language_models[name] = ServedLanguageModel(llm)
                print(printable(f"{name}: on {llm.engine.target}, fingerprint {llm.fingerprint}"))
        server.serve(Application(served, language_models, limits=limits, api_key=api_key), listener, drain)


def _is_language_model(path: Path) -> bool:
    return path.is_dir() or not (path.exists() or path.suffix in _FILE_SUFFIXES)


def _name_of(path: Path) -> str:
    if path.is_dir():
        if any(path.glob("*/[0-9]*/model.*")):
            raise Error(f"{path} is a repository of Triton's; pass its models, as in {path}/*/1/model.onnx")
        return path.absolute().name
    if _is_language_model(path):
        return str(path)
    is_in_repository = path.stem == "model" and path.parent.name.isdecimal()
    return path.absolute().parents[1].name if is_in_repository else path.stem


def _by_name(paths: list[Path]) -> dict[str, Path]:
    sources: dict[str, Path] = {}
    for path in paths:
        name = _name_of(path)
        if name in sources:
            raise Error(f"{sources[name]} and {path} would both be the model {name!r}; rename one")
        sources[name] = path
    return sources


def _open_language_model(options: EngineOptions, max_length: int | None, *, is_alone: bool) -> isobit.llm.LLM:
    given = {name: value for name, value in vars(options).items() if value is not None and value is not False}
    taken = {name: given.pop(name) for name in inspect.signature(isobit.llm.load).parameters if name in given}
    if given.pop("no_cache", False):
        taken["cache"] = False
    if given and is_alone:
        raise Error(f"--{next(iter(given)).replace('_', '-')} does not apply to a language model; leave it out")
    with show_progress() as progress:
        llm = isobit.llm.load(**taken, max_length=max_length, progress=progress)
    with contextlib.suppress(Error):  # The first use of a chat template takes seconds.
        llm.chat_prompt([{"role": "user", "content": ""}])
    return llm


def _paddings(engines: dict[str, Engine], mask: str, axis: int | str) -> dict[str, Padding]:
    masked = {name: engine for name, engine in engines.items() if any(x.name == mask for x in engine.inputs)}
    # Where no model has the mask, the first says what it has instead.
    return {name: Padding(engine, mask, axis) for name, engine in (masked or engines).items()}
