"""The routes of the Open Inference Protocol (KServe v2), and those that Triton's clients add to it."""

from collections.abc import Iterable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from isobit import _core
from isobit._core import Error
from isobit._engine import Engine, TensorInfo
from isobit._serve import exchange, tensor_messages
from isobit._serve.batching import Batcher
from isobit._serve.exchange import Limits, json_response
from isobit._serve.padding import Padding
from isobit._serve.queue import BatchQueue
from isobit._serve.tensor_messages import DATATYPES

_VERSION = "1"
_HEADER_LENGTH = "inference-header-content-length"
_BYTES_OF_A_NUMBER = 20


class ServedEngine:
    def __init__(
        self,
        engine: Engine,
        *,
        max_batch_size: int,
        wait_s: float,
        padding: Padding | None = None,
        trust_batching: bool = False,
    ) -> None:
        if engine.states:
            raise Error(
                "the engine has state, which all clients would share; build it without, and send it as an input"
            )
        self.engine, self.fingerprint = engine, engine.fingerprint
        self.queue = BatchQueue(Batcher(engine, padding, trust_batching=trust_batching), max_batch_size, wait_s)

    def most_samples(self) -> int:
        """What clients are told that a request of a batched model may hold."""
        first, most = self.engine.inputs[0].name, self.queue.max_batch_size
        ends = [
            profile[first]["max"][0] if first in profile else most for profile in self.engine.describe()["profiles"]
        ]
        return min(max(ends, default=most), most)


class TensorRoutes:
    def __init__(self, models: Mapping[str, ServedEngine], limits: Limits) -> None:
        self._models, self._limits = models, limits

    def routes(self) -> list[Route]:
        routes = []
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(model, self._metadata),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/config", self._configuration),
            ]
        return [*routes, Route("/v2", self._server), Route("/v2/repository/index", self._index, methods=["POST"])]

    def _find(self, request: Request) -> tuple[str, ServedEngine]:
        name, version = request.path_params["model"], request.path_params.get("version", _VERSION)
        if name not in self._models:
            raise HTTPException(404, f"there is no model {name!r}; the models are {list(self._models)}")
        if version != _VERSION:
            raise HTTPException(404, f"the model {name!r} has no version {version!r}; its version is {_VERSION}")
        return name, self._models[name]

    async def _infer(self, request: Request) -> Response:
        name, model = self._find(request)
        request.scope[exchange.MODEL] = name
        self._limits.admit(len(model.queue))
        body = await self._limits.read_body(request)
        length = request.headers.get(_HEADER_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(body)):
            raise Error(f"{_HEADER_LENGTH} is {length!r} for a body of {len(body)} bytes; send the length of its JSON")
        asked = await exchange.convert(int(length), tensor_messages.read_request, body, int(length), model.engine)
        self._limits.admit(len(model.queue))
        outputs = await exchange.while_connected(request, model.queue.submit(asked.inputs, asked.seed))
        identity = {"model_name": name, "model_version": _VERSION, "parameters": {"fingerprint": model.fingerprint}}
        numbers = sum(outputs[y].size for y, wanted in asked.outputs.items() if wanted.classes or not wanted.is_binary)
        body, header_bytes = await exchange.convert(
            numbers * _BYTES_OF_A_NUMBER, tensor_messages.write_response, identity, asked, outputs
        )
        headers = {exchange.FINGERPRINT: model.fingerprint}
        if header_bytes is None:
            return Response(body, headers=headers, media_type="application/json")
        headers[_HEADER_LENGTH] = str(header_bytes)
        return Response(body, headers=headers, media_type="application/octet-stream")

    async def _server(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "classification", "model_configuration"]
        return json_response({"name": "isobit", "version": _core.version(), "extensions": extensions})

    async def _index(self, request: Request) -> Response:
        return json_response([{"name": name, "version": _VERSION, "state": "READY"} for name in self._models])

    async def _ready(self, request: Request) -> Response:
        return json_response({"name": self._find(request)[0], "ready": True})

    async def _metadata(self, request: Request) -> Response:
        name, model = self._find(request)

        def listed(tensors: Iterable[TensorInfo]) -> list[dict[str, Any]]:
            return [{"name": x.name, "datatype": DATATYPES[x.dtype], "shape": x.shape} for x in tensors]

        ports = {"inputs": listed(model.engine.inputs), "outputs": listed(model.engine.outputs)}
        identity = {"name": name, "versions": [_VERSION], "platform": "isobit"}
        return json_response(identity | ports | {"parameters": {"fingerprint": model.fingerprint}})

    async def _configuration(self, request: Request) -> Response:
        """As Triton gives it: the dimensions of a model that is batched leave out the first."""
        name, model = self._find(request)
        joins = model.queue.batcher.joins

        def listed(tensors: Iterable[TensorInfo]) -> list[dict[str, Any]]:
            return [
                {"name": x.name, "data_type": f"TYPE_{DATATYPES[x.dtype]}", "dims": x.shape[joins:]} for x in tensors
            ]

        inputs = [entry | {"format": "FORMAT_NONE"} for entry in listed(model.engine.inputs)]
        batching = {"max_batch_size": model.most_samples(), "dynamic_batching": {}} if joins else {}
        identity = {"name": name, "platform": "isobit", "backend": "isobit", "max_batch_size": 0}
        return json_response(identity | batching | {"input": inputs, "output": listed(model.engine.outputs)})
