"""Tokens a second through `isobit serve`, beside `generate`: `python -m benchmarks.server_tokens MODEL`."""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import typer

import isobit.llm
from benchmarks import serving_client


async def _ask(port: int, prompt: list[int], tokens: int, *, stream: bool) -> tuple[list[int], float, float]:
    """The tokens, and the seconds until the first and until the last."""
    fields = {"model": "model", "prompt": prompt, "max_tokens": tokens, "seed": 0, "stream": stream}
    body = json.dumps(fields | {"ignore_eos": True, "return_token_ids": True}).encode()
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(serving_client.HOST, port, limit=1 << 24)
    writer.write(serving_client.post("/v1/completions", body, {"connection": "close"}))
    text = await reader.readuntil(b'"token_ids"')
    first = time.perf_counter() - start
    text += await reader.read()
    last = time.perf_counter() - start
    writer.close()
    documents = (line[line.index(b"{") :] for line in text.splitlines() if b'"token_ids"' in line)
    return [token for each in documents for token in json.loads(each)["choices"][0]["token_ids"]], first, last


def measure(folder: Path, target: str, threads: int | None, clients: int, prompt_tokens: int, tokens: int) -> None:
    """Of a saved model in a folder that is named "model". Every answer is compared with that of `generate`."""
    llm = isobit.llm.load(folder, target, threads=threads)
    random = np.random.default_rng(0)
    # Each round has prompts of its own, so that none finds them cached. The first warms up.
    rounds = [random.integers(0, llm.vocabulary_size, (clients, prompt_tokens)).tolist() for _ in range(5)]
    expected, direct = [], []
    for prompts in rounds:
        start = time.perf_counter()
        expected.append([result.tokens for result in llm.generate(prompts, tokens, ignore_end=True)])
        direct.append(clients * tokens / (time.perf_counter() - start))
    print("| way | tokens a second | of generate's | first token, p50 ms | p99 | last token, p50 ms | p99 |")
    print(f"| generate | {max(direct[1:]):.0f} |", flush=True)
    del llm

    async def ask_all(port: int, prompts: list[list[int]], *, stream: bool) -> list[tuple[list[int], float, float]]:
        return await asyncio.gather(*(_ask(port, prompt, tokens, stream=stream) for prompt in prompts))

    with serving_client.running(folder, "--target", target, *(["--threads", threads] if threads else [])) as server:
        for index, prompts in enumerate(rounds):
            start = time.perf_counter()
            answers, firsts, lasts = zip(*asyncio.run(ask_all(server.port, prompts, stream=index > 2)), strict=True)
            rate = clients * tokens / (time.perf_counter() - start)
            if list(answers) != expected[index]:
                raise AssertionError("the server gave other tokens than generate")
            times = " | ".join(f"{1e3 * p:.0f}" for each in (firsts, lasts) for p in np.percentile(each, [50, 99]))
            if index > 0:
                way = "streamed" if index > 2 else "served"
                print(f"| {way} | {rate:.0f} | {rate / max(direct[1:]):.0%} | {times} |", flush=True)


def main(
    model: str,
    target: str = "auto",
    threads: int | None = None,
    clients: int = 64,
    prompt_tokens: int = 128,
    tokens: int = 128,
) -> None:
    """Send all clients' requests at once, twice as they are and twice as streams."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model")
        isobit.llm.load(model, target, max_length=prompt_tokens + tokens, threads=threads).save(saved)
        measure(saved, target, threads, clients, prompt_tokens, tokens)


if __name__ == "__main__":
    typer.run(main)
