"""OpenAI's routes for language models: models, completions and chat."""

import asyncio
import functools
import json
import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from isobit._serve import exchange, json_arrays, text_messages
from isobit._serve.exchange import Limits, json_response
from isobit._serve.generation import ServedLanguageModel
from isobit._serve.text_messages import Choice, TextRequest
from isobit.llm import Piece

PREFIX = "/v1/"


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class TextRoutes:
    def __init__(self, models: Mapping[str, ServedLanguageModel], limits: Limits) -> None:
        self._models, self._limits, self._created = models, limits, int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/completions", functools.partial(self._complete, is_chat=False), methods=["POST"]),
            Route("/v1/chat/completions", functools.partial(self._complete, is_chat=True), methods=["POST"]),
            Route("/v1/models", self._list),
            Route("/v1/models/{model:path}", self._describe),
        ]

    def _find(self, name: str) -> ServedLanguageModel:
        if name not in self._models:
            raise HTTPException(404, f"there is no language model {name!r}; the models are {list(self._models)}")
        return self._models[name]

    def _card(self, name: str) -> dict[str, Any]:
        own = {"max_model_len": self._find(name).llm.max_length, "fingerprint": self._find(name).fingerprint}
        return {"id": name, "object": "model", "created": self._created, "owned_by": "isobit"} | own

    async def _list(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._models]})

    async def _describe(self, request: Request) -> Response:
        return json_response(self._card(request.path_params["model"]))

    async def _complete(self, request: Request, *, is_chat: bool) -> Response:
        raw = await self._limits.read_body(request)
        body = await exchange.convert(len(raw), json_arrays.read_object, raw)
        model = self._find(name := json_arrays.field(body, "model", str))
        request.scope[exchange.MODEL] = name
        self._limits.admit(len(model))
        read = functools.partial(text_messages.read_request, is_chat=is_chat)
        asked = await exchange.convert(len(raw), read, body, model.llm, self._limits.queued_requests)
        return _Completion(name, model, asked, self._limits)


class _Completion(Response):
    """It generates while it is sent, so that nothing outlives the exchange."""

    def __init__(self, name: str, model: ServedLanguageModel, asked: TextRequest, limits: Limits) -> None:
        super().__init__()
        self._model, self._asked, self._limits = model, asked, limits
        chat_object = "chat.completion.chunk" if asked.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if asked.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": model.fingerprint,
            "seed": asked.seeds[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, asked = self._model, self._asked
        self._limits.admit(len(model), len(asked.prompts))
        prompts = zip(asked.prompts, asked.seeds, strict=True)
        requests = [model.llm.submit(prompt, seed=seed, **asked.options) for prompt, seed in prompts]
        with model.serving(requests):
            work = self._stream(requests, send) if asked.streams else self._gather(requests)
            response = await exchange.while_connected(Request(scope, receive), asyncio.create_task(work))
        if response is None:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        else:
            await response(scope, receive, send)

    async def _choices(self) -> list[Choice]:
        asked, llm = self._asked, self._model.llm
        scores: dict[int, list[float]] = {}
        if asked.echoes and asked.alternatives is not None:
            scorings = list(map(llm._submit_for_scoring, asked.prompts))
            with self._model.serving(scorings):
                async for index, new, _ in self._model.follow(scorings):
                    scores.setdefault(index, []).extend(piece.logprob for piece in new)
        return [Choice(index, asked, llm, scores.get(index)) for index in range(len(asked.prompts))]

    def _usage(self, generated: int) -> dict[str, int]:
        given = self._asked.prompt_tokens
        return {"prompt_tokens": given, "completion_tokens": generated, "total_tokens": given + generated}

    async def _gather(self, requests: list[Any]) -> Response | None:
        choices = await self._choices()
        pieces: list[list[Piece]] = [[] for _ in requests]
        written = {}
        async for index, new, reason in self._model.follow(requests):
            pieces[index] += new
            if reason:
                written[index] = choices[index].write(pieces[index], reason)
        content = {
            "choices": [written[index] for index in sorted(written)],
            "usage": self._usage(sum(map(len, pieces))),
        }
        return json_response(self._head | content, headers={exchange.FINGERPRINT: self._model.fingerprint})

    async def _stream(self, requests: list[Any], send: Send) -> None:
        async def send_event(content: object) -> None:
            event = f"data: {json.dumps(content)}\n\n".encode()
            await send({"type": "http.response.body", "body": event, "more_body": True})

        choices, generated = await self._choices(), 0
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        headers[exchange.FINGERPRINT] = self._model.fingerprint
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": listed})
        # OpenAI's client takes a choice's first event for its opening, and would count a token there twice.
        for choice in choices if self._asked.is_chat else ():
            await send_event(self._head | {"choices": [choice.write([], "")]})
        try:
            async for index, new, reason in self._model.follow(requests):
                generated += len(new)
                await send_event(self._head | {"choices": [choices[index].write(new, reason)]})
        except RuntimeError as error:
            logging.getLogger("isobit").error("a stream failed", exc_info=error)
            await send_event(error_body(500, f"{error}, which the server's log describes"))
        else:
            if self._asked.reports_usage:
                await send_event(self._head | {"choices": [], "usage": self._usage(generated)})
