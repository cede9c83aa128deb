"""generate."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

import isobit.llm
from isobit._terminal import printable
from isobit.cli.engine_options import show_progress


def generate(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name or folder, or one that isobit.llm saved.", metavar="MODEL")
    ],
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt as a user's message.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens with this probability.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 for all.")] = 0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same text.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(help="A string before which the text ends.")] = None,
    target: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    precision: Annotated[str, typer.Option(help="model, fp32, fp16 or bf16.")] = "model",
    quantize: Annotated[str | None, typer.Option(help="int4, int8 or fp8.")] = None,
    emulate: Annotated[str | None, typer.Option(help="sm_90 gives that GPU's bits on the CPU.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens with the prompt's.")] = None,
    device: Annotated[int, typer.Option(help="The number of the GPU.")] = 0,
    threads: Annotated[int | None, typer.Option(help="CPU threads; all by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with tokens and log-probabilities.")] = False,
) -> None:
    """Continue a text with a language model."""
    with show_progress() as progress:
        llm = isobit.llm.load(
            model, target, precision, quantize, emulate, max_length, device=device, threads=threads, progress=progress
        )
    tokens = llm.chat_prompt([{"role": "user", "content": prompt}]) if chat else llm.encode(prompt)
    request = llm.submit(tokens, max_tokens, temperature, top_p, top_k, seed, stop)
    if as_json:
        print(json.dumps(dataclasses.asdict(request.result()) | {"fingerprint": llm.fingerprint}))
        return
    for piece in request:
        lines = piece.text.split("\n")
        print(*(map(printable, lines) if sys.stdout.isatty() else lines), sep="\n", end="", flush=True)
    print()
