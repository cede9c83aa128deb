"""serve."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from isobit import Engine, Error
from isobit._serve.padding import Padding
from isobit._terminal import printable
from isobit.cli.engine_options import EngineOptions, parse_bytes, with_engine_options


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
    pad_mask: Annotated[str | None, _option("The mask of texts, which may then be padded.", metavar="INPUT")] = None,
    pad_axis: Annotated[str, _option("The mask's axis of tokens, by number or name.", metavar="AXIS")] = "1",
    max_body: Annotated[str, _option("The largest request.", metavar="SIZE")] = "64M",
    max_queue: Annotated[int, _option("The most requests that wait for a model.", min=1)] = 256,
    drain: Annotated[float, _option("Seconds to finish the open requests after SIGTERM.", min=0)] = 30,
) -> None:
    """Answer requests over HTTP. A file's stem names its model."""
    try:
        from isobit._serve import server
        from isobit._serve.application import Application
        from isobit._serve.exchange import Limits
        from isobit._serve.tensor_routes import ServedEngine
    except ModuleNotFoundError as error:
        raise Error(f"the server needs {error.name}; install it with: pip install 'isobit[serve]'") from None

    limits = Limits(parse_bytes("--max-body", max_body), max_queue)
    sources = _by_name([options.source, *(more or [])])
    with server.bind(host, port, has_key=api_key is not None) as listener:
        engines = {name: dataclasses.replace(options, source=path).open() for name, path in sources.items()}
        paddings = _paddings(engines, pad_mask, int(pad_axis) if pad_axis.isdecimal() else pad_axis) if pad_mask else {}
        served = {}
        for name, engine in engines.items():
            with warnings.catch_warnings(record=True) as remarks:
                warnings.simplefilter("always")
                served[name] = ServedEngine(
                    engine, max_batch_size=max_batch_size, wait_s=batch_wait, padding=paddings.get(name)
                )
            facts = [f"{name}: on {engine.target}, fingerprint {engine.fingerprint}", *(r.message for r in remarks)]
            print(printable("; ".join(map(str, facts))))
        server.serve(Application(served, limits=limits, api_key=api_key), listener, drain)


def _by_name(paths: list[Path]) -> dict[str, Path]:
    sources: dict[str, Path] = {}
    for path in paths:
        if path.stem in sources:
            raise Error(f"{sources[path.stem]} and {path} would both be the model {path.stem!r}; rename one")
        sources[path.stem] = path
    return sources


def _paddings(engines: dict[str, Engine], mask: str, axis: int | str) -> dict[str, Padding]:
    masked = {name: engine for name, engine in engines.items() if any(x.name == mask for x in engine.inputs)}
    # Where no model has the mask, the first says what it has instead.
    return {name: Padding(engine, mask, axis) for name, engine in (masked or engines).items()}
