"""Listens for an application, and drains it on SIGTERM."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys
import time
import warnings
from types import FrameType

import uvicorn

from isobit._core import Error
from isobit._serve.application import Application
from isobit._serve.connection import Connection

# Longer than load balancers keep an idle connection, so that the server is not the one to close it.
_KEEP_ALIVE_SECONDS = 75
# An engine's thread waits this long for the GIL after each run, while the event loop is busy.
_SWITCH_SECONDS = 0.0002


class _DrainingServer(uvicorn.Server):
    """While it drains it still listens, so that probes and new requests learn why they are refused."""

    def __init__(self, application: Application, drain_s: float) -> None:
        options = {"lifespan": "off", "ws": "none", "access_log": False, "log_config": None, "proxy_headers": False}
        config = uvicorn.Config(application, http=Connection, timeout_keep_alive=_KEEP_ALIVE_SECONDS, **options)  # type: ignore[arg-type]
        super().__init__(config)
        self._application, self._drain_s, self._deadline = application, drain_s, float("inf")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._deadline = time.monotonic() + (0 if self._application.is_draining else self._drain_s)
        self._application.is_draining = True

    async def on_tick(self, counter: int) -> bool:
        self._keep_deadline(self._application.open_requests)
        return await super().on_tick(counter) or (self._application.is_draining and not self._application.open_requests)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It waits for clients to read the answers that are still in its buffers, which some never do."""
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([closing], timeout=0.1))[0]:
            self._keep_deadline(len(self.server_state.connections))
        await closing

    def _keep_deadline(self, unanswered: int) -> None:
        if unanswered and time.monotonic() > self._deadline:
            logging.getLogger("isobit").error("the drain ended, and %d requests got no answer", unanswered)
            os._exit(1)  # An engine may be in the middle of a run.


def bind(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Takes the address without listening yet, so that a wrong one does not cost a build."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise Error(f"the server cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        warnings.warn(f"anyone who reaches {host} can use the server; set ISOBIT_API_KEY", stacklevel=2)
    return listener


def serve(application: Application, listener: socket.socket, drain_s: float) -> None:
    """Returns after a signal, once every request has its answer."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    listener.listen(socket.SOMAXCONN)
    host, port = listener.getsockname()[:2]
    print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    _DrainingServer(application, drain_s).run([listener])
