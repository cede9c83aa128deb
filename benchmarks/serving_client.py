"""Starts `isobit serve`, and talks to it with as little work on the client's side as Python allows."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from isobit._serve.tensor_messages import DATATYPES

HOST = "127.0.0.1"


@dataclasses.dataclass
class Server:
    process: "subprocess.Popen[str]"
    port: int
    greeting: str


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[Server]:
    """A server on a free port of the loopback interface."""
    command = [sys.executable, "-m", "isobit", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            greeting = ""
            for line in process.stdout or ():
                greeting += line
                if line.startswith("listening on"):
                    yield Server(process, int(line.rpartition(":")[2]), greeting)
                    return
            raise RuntimeError(f"the server ended with status {process.wait()}")
        finally:
            process.kill()


def post(path: str, body: bytes, headers: Mapping[str, object] | None = None) -> bytes:
    lines = {"host": HOST, "content-length": len(body), **(headers or {})}
    return (f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in lines.items()) + "\r\n").encode() + body


def inference(model: str, inputs: Mapping[str, NDArray[Any]]) -> bytes:
    """A request with binary tensors. The body of its answer ends with the outputs' bytes."""
    entries = [
        {"name": k, "datatype": DATATYPES[x.dtype.name], "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        for k, x in inputs.items()
    ]
    header = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    body = header + b"".join(x.tobytes() for x in inputs.values())
    return post(f"/v2/models/{model}/infer", body, {"inference-header-content-length": len(header)})


async def _closed_loop(port: int, exchanges: Sequence[tuple[bytes, bytes]], clients: int, count: int) -> list[float]:
    turns, seconds = iter(range(count)), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 24)
        for turn in turns:
            request, expected = exchanges[turn % len(exchanges)]
            start = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"\ncontent-length: (\d+)", head)[0]))
            seconds.append(time.perf_counter() - start)
            if not head.startswith(b"HTTP/1.1 200") or expected not in body:
                raise AssertionError(f"request {turn} got another answer: {head!r} {body[:300]!r}")
        writer.close()
        await writer.wait_closed()

    await asyncio.gather(*(client() for _ in range(clients)))
    return seconds


def closed_loop(port: int, exchanges: Sequence[tuple[bytes, bytes]], clients: int, count: int) -> list[float]:
    """The seconds of `count` requests, from clients that each send the next once they have an answer.

    An exchange is a request, and the bytes that its answer must hold.
    """
    return asyncio.run(_closed_loop(port, exchanges, clients, count))


def metric(port: int, name: str) -> float:
    """The sum of the samples whose line starts with `name`."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))
