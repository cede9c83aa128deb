"""Uvicorn's fast parser of HTTP, with the two things that only its slow one does."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEAD_BYTES = 1 << 16
_UPGRADE = re.compile(rb"(?i)(\w+ \S+ HTTP/1\.1\r\n(?:[^\r\n]+\r\n)*?)upgrade:[^\r\n]*\r\n")


class Connection(HttpToolsProtocol):
    """It bounds a request's headers, and ignores an offer of HTTP/2, after which httptools would drop the body.

    Java's HttpClient and `curl --http2` make that offer with every request.
    """

    _is_in_head, _head_bytes = True, 0

    def data_received(self, data: bytes) -> None:
        if self._is_in_head:
            self._head_bytes += len(data)
            if offer := _UPGRADE.match(data, endpos=_HEAD_BYTES):
                data = offer[1] + data[offer.end() :]
        super().data_received(data)
        if self._head_bytes > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers exceed {_HEAD_BYTES} bytes; send the data in the body")

    def on_headers_complete(self) -> None:
        self._is_in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_head = True
        super().on_message_complete()
