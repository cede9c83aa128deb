"""What both protocols need of HTTP: bounded bodies, refusals, and noticing that a client has left."""

import asyncio
import dataclasses
import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

_Result = TypeVar("_Result")
_SECONDS_OF_SILENCE = 60
_BYTES_ON_THE_LOOP = 1 << 14

FINGERPRINT = "isobit-fingerprint"
MODEL = "isobit.model"
"""The key under which a route leaves its model's name in the ASGI scope, for the metrics."""


@dataclasses.dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 << 20
    queued_requests: int = 256
    """For each model."""

    def admit(self, queued: int, more: int = 1) -> None:
        if queued + more > self.queued_requests:
            text = f"the queue is full, with {queued} of {self.queued_requests} places taken; try again later"
            raise HTTPException(503, text, {"retry-after": "1"})

    def _check_size(self, size: int) -> None:
        if size > self.body_bytes:
            raise HTTPException(413, f"the request exceeds {self.body_bytes} bytes; send less, or raise --max-body")

    async def read_body(self, request: Request) -> bytes:
        """The limit holds both before and after decompression."""
        self._check_size(int(request.headers.get("content-length", 0)))
        pieces, size, is_last = [], 0, False
        while not is_last:
            try:
                message = await asyncio.wait_for(request.receive(), _SECONDS_OF_SILENCE)
            except asyncio.TimeoutError:
                raise HTTPException(408, "the rest of the request did not arrive; send it again") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            pieces.append(message.get("body", b""))
            self._check_size(size := size + len(pieces[-1]))
            is_last = not message.get("more_body", False)
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, f"the encoding {encoding!r} is not known; use gzip, deflate or none")
        body = b"".join(pieces)
        return body if encoding == "identity" else await asyncio.to_thread(self._decompress, body)

    def _decompress(self, body: bytes) -> bytes:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        try:
            plain = stream.decompress(body, self.body_bytes + 1)
        except zlib.error:
            plain = b""
        self._check_size(len(plain))
        if not stream.eof:
            raise HTTPException(400, "the request cannot be decompressed; check its Content-Encoding")
        return plain


async def while_connected(request: Request, answer: "asyncio.Future[_Result]") -> _Result:
    """Call it once the body is read. If the client leaves first, it ends `answer` and raises ClientDisconnect."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        answer.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await answer
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def convert(json_bytes: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Much JSON is read or written on another thread, so that it delays nobody else."""
    return work(*arguments) if json_bytes <= _BYTES_ON_THE_LOOP else await asyncio.to_thread(work, *arguments)


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
