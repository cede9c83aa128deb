"""The ASGI application: health, the API key and the drain, and then the protocols' routes."""

import hmac
import logging
import time
from collections.abc import Iterable, Mapping

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from isobit._core import Error
from isobit._serve import exchange, text_routes
from isobit._serve.exchange import Limits, json_response
from isobit._serve.generation import ServedLanguageModel
from isobit._serve.metrics import Metrics
from isobit._serve.tensor_routes import ServedEngine, TensorRoutes

_LIVE = "/v2/health/live"
_READY = ("/v2/health/ready", "/health")
_CLIENT_LEFT = 499


class Application:
    def __init__(
        self,
        engines: Mapping[str, ServedEngine],
        language_models: Mapping[str, ServedLanguageModel],
        *,
        limits: Limits,
        api_key: str | None = None,
        more_routes: Iterable[Route] = (),
    ) -> None:
        if api_key is not None and not api_key.strip():
            raise Error("the API key is empty; give one, or leave it out")
        self._api_key = api_key and api_key.strip().encode()
        self._metrics = Metrics()
        for name, served in engines.items():
            self._metrics.watch_queue(name, served.queue.__len__)
            served.queue.on_batch = self._metrics.batch_counter(name)
        for name, model in language_models.items():
            self._metrics.watch_queue(name, model.__len__)
        routes = [
            *TensorRoutes(engines, limits).routes(),
            *text_routes.TextRoutes(language_models, limits).routes(),
            Route(_LIVE, self._live),
            *(Route(path, self._ready) for path in _READY),
            Route("/metrics", self._metrics.show),
            *more_routes,
        ]
        self._router = Router(routes, redirect_slashes=False)
        self.is_draining = False
        """Then it finishes the requests that it has, and refuses new ones."""
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 0
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        scope["app"] = self  # The router then raises where it finds no route.

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self.open_requests += 1
        try:
            self._admit(scope, path)
            await self._router(scope, receive, noting_status)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            if status:
                raise
            await _refusal(error, scope["method"], path)(scope, receive, noting_status)
        finally:
            self.open_requests -= 1
            if exchange.MODEL in scope or status >= 400:
                self._metrics.count(scope.get(exchange.MODEL, ""), status, time.perf_counter() - start)

    def _admit(self, scope: Scope, path: str) -> None:
        if self._api_key and path != _LIVE and path not in _READY:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._api_key):
                text = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
                raise HTTPException(401, text, {"www-authenticate": "Bearer"})
        if self.is_draining and path not in (_LIVE, "/metrics"):
            raise HTTPException(503, "the server is shutting down; send the request to another")

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        return json_response({"ready": True})


def _refusal(error: Exception, method: str, path: str) -> Response:
    status, text, headers = 400, str(error), {}
    if isinstance(error, HTTPException):
        status, text, headers = error.status_code, error.detail, dict(error.headers or {})
        if text in ("Not Found", "Method Not Allowed"):
            text = f"the server has no route {method} {path}; docs/serving.md lists the routes"
    elif not isinstance(error, Error):
        logging.getLogger("isobit").error("a request failed unexpectedly", exc_info=error)
        status, text = 500, "an unexpected failure, which the server's log describes"
    content = text_routes.error_body(status, text) if path.startswith(text_routes.PREFIX) else {"error": text}
    return json_response(content, status, headers)
