"""Engines on a Ray cluster: batch inference with Ray Data, and serving with Ray Serve. See docs/production.md."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from isobit._core import Error
from isobit._engine import Engine, load
from isobit._options import PathLike
from isobit._serve.batching import Arrays
from isobit._serve.json_arrays import arrays_from_json
from isobit._serve.padding import Padding

try:
    import ray
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route
    from starlette.types import Receive, Scope, Send

    from isobit._serve import exchange
    from isobit._serve.application import Application
    from isobit._serve.exchange import Limits
    from isobit._serve.tensor_routes import ServedEngine
except ImportError as error:
    raise ImportError("isobit.ray needs Ray; install it with: pip install 'isobit[ray]'") from error

__all__ = ["Predictor", "deployment", "predict"]

Source = Engine | PathLike | bytes


class Predictor:
    """A class for `Dataset.map_batches`. The columns that are named like the engine's inputs give way to its outputs.

    Args:
        engine: An engine, the bytes of its file, or a path that every worker can read.
        options: For `isobit.load`. `threads` is by default the CPUs that Ray gave the worker.
    """

    def __init__(self, engine: Source, **options: Any) -> None:
        self._engine = _open(engine, options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        names = [tensor.name for tensor in self._engine.inputs]
        if not set(names) <= set(batch):
            raise Error(f"the dataset has the columns {list(batch)}; rename them so that they include {names}")
        results = {name: column for name, column in batch.items() if name not in names}
        if clashes := [tensor.name for tensor in self._engine.outputs if tensor.name in results]:
            raise Error(f"the engine's outputs would replace the columns {clashes}; rename or drop those")
        return results | self._engine.run({name: batch[name] for name in names})


def predict(
    dataset: Any, engine: Source, *, batch_size: int = 64, load_options: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """The Ray dataset with the engine's outputs in place of its inputs.

    `load_options` are for `isobit.load`, and `options` for `map_batches`. Each worker that loads an `Engine` for a GPU
    gets one, unless `num_gpus` is given.
    """
    source, load_options, resources = _pack(engine, load_options or {})
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(source,),
        fn_constructor_kwargs=load_options,
        batch_size=batch_size,
        batch_format="numpy",
        **resources | options,
    )


def deployment(
    engine: Source,
    *,
    max_batch_size: int = 16,
    batch_wait_timeout_s: float = 0.005,
    load_options: Mapping[str, Any] | None = None,
    pad_mask: str | None = None,
    pad_axis: int | str = 1,
    trust_batching: bool = False,
    api_key: str | None = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, which joins the requests that arrive together into one run.

    Call `handle.run.remote(inputs)` with a dict of arrays, POST a JSON object of nested lists, or use the routes of
    `isobit serve`. The deployment's name, by default "isobit", names the model.

    Args:
        engine: An engine, the bytes of its file, or a path that every replica can read.
        max_batch_size: The most requests in one run.
        batch_wait_timeout_s: How long a request waits for others.
        load_options: For `isobit.load`, such as `plugins`.
        pad_mask: The input that masks texts, which may then be padded to share a run.
        pad_axis: The mask's axis of tokens, by number or name.
        trust_batching: Join requests even where it cannot be proved that no sample affects another.
        api_key: What clients over HTTP must send as a bearer token.
        options: For `ray.serve.deployment`. Each replica that loads an `Engine` for a GPU gets one, unless
            `ray_actor_options` says otherwise.
    """
    from ray import serve

    source, load_options, resources = _pack(engine, load_options or {})
    options.setdefault("name", "isobit")
    options.setdefault("max_ongoing_requests", 2 * max_batch_size)
    options["ray_actor_options"] = resources | options.get("ray_actor_options", {})
    batching = {"max_batch_size": max_batch_size, "wait_s": batch_wait_timeout_s, "trust_batching": trust_batching}
    padding = None if pad_mask is None else (pad_mask, pad_axis)
    return serve.deployment(**options)(_Replica).bind(source, load_options, options["name"], batching, padding, api_key)


class _Replica:
    def __init__(
        self,
        source: Source,
        load_options: dict[str, Any],
        name: str,
        batching: dict[str, Any],
        padding: tuple[str, int | str] | None,
        api_key: str | None,
    ) -> None:
        engine = _open(source, load_options)
        self._name = name
        self._served = ServedEngine(engine, padding=Padding(engine, *padding) if padding else None, **batching)
        # Ray bounds the queue itself, by max_ongoing_requests and max_queued_requests.
        self._limits = Limits(queued_requests=sys.maxsize)
        lists = Route("/{path:path}", self._answer_lists, methods=["GET", "POST", "PUT"])
        self._application = Application(
            {name: self._served}, {}, limits=self._limits, api_key=api_key, more_routes=[lists]
        )

    async def run(self, inputs: Arrays) -> Arrays:
        return await self._served.queue.submit(inputs)

    async def largest_batch(self) -> int:
        return self._served.queue.batcher.largest_batch

    async def __call__(self, request: Any) -> Any:
        return _Forwarded(self._application)

    async def _answer_lists(self, request: Request) -> Response:
        request.scope[exchange.MODEL] = self._name
        inputs = arrays_from_json(await self._limits.read_body(request), self._served.engine.inputs)
        outputs = await exchange.while_connected(request, self._served.queue.submit(inputs))
        lists = {name: array.tolist() for name, array in outputs.items()}
        return exchange.json_response(lists, headers={exchange.FINGERPRINT: self._served.fingerprint})


class _Forwarded(Response):
    """Ray sends a response by calling it as an ASGI application."""

    def __init__(self, application: Application) -> None:
        super().__init__()
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._application(scope, receive, send)


def _pack(engine: Source, options: Mapping[str, Any]) -> tuple[PathLike | bytes, dict[str, Any], dict[str, int]]:
    """The source, the options of `load` and the resources. As bytes, an engine is loaded only where it runs."""
    if not isinstance(engine, Engine):
        return engine, dict(options), {}
    # The device is left out: Ray shows a worker only its own GPUs.
    own_target = "cpu" if engine.target == "cpu" else "cuda"
    options = {**engine._load_options, "target": own_target, **options}
    target = own_target if options["target"] == "auto" else options["target"]
    return engine.serialize(), options, {} if target == "cpu" else {"num_gpus": 1}


def _open(engine: Source, options: dict[str, Any]) -> Engine:
    own = engine._load_options if isinstance(engine, Engine) else {}
    if (own | options).get("threads") is None and (cpus := _assigned_cpus()):
        options = options | {"threads": math.ceil(cpus)}
    if isinstance(engine, Engine):
        if not options:
            return engine
        engine, options, _ = _pack(engine, {"device": engine._device} | options)
    return load(engine, **options)


def _assigned_cpus() -> float:
    """0 outside an actor."""
    if not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return 0
    return float(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
