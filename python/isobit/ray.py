"""Engines on a Ray cluster: batch inference with Ray Data, and serving with Ray Serve. See docs/production.md."""

import asyncio
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from isobit._batching import Arrays, Batcher
from isobit._core import Error
from isobit._engine import Engine, load
from isobit._json_arrays import arrays_from_json
from isobit._options import PathLike

try:
    import ray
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
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, which joins the requests that arrive together into one run.

    Call `handle.run.remote(inputs)` with a dict of arrays, or POST a JSON object of nested lists.

    Args:
        engine: An engine, the bytes of its file, or a path that every replica can read.
        max_batch_size: The most requests in one run.
        batch_wait_timeout_s: How long a request waits for others.
        load_options: For `isobit.load`, such as `plugins`.
        options: For `ray.serve.deployment`. Each replica that loads an `Engine` for a GPU gets one, unless
            `ray_actor_options` says otherwise.
    """
    from ray import serve

    source, load_options, resources = _pack(engine, load_options or {})
    options.setdefault("name", "isobit")
    options.setdefault("max_ongoing_requests", 2 * max_batch_size)
    options["ray_actor_options"] = resources | options.get("ray_actor_options", {})
    batching = {"max_batch_size": max_batch_size, "batch_wait_timeout_s": batch_wait_timeout_s}
    return serve.deployment(**options)(_Replica).bind(source, load_options, batching)


class _Replica:
    def __init__(self, source: Source, load_options: dict[str, Any], batching: dict[str, Any]) -> None:
        from ray import serve

        self._engine = _open(source, load_options)
        self._batcher = Batcher(self._engine)
        # One thread needs one workspace, and leaves the event loop free to gather the next batch.
        thread = ThreadPoolExecutor(1)

        async def run_batch(requests: list[Arrays]) -> list[Arrays | Error]:
            return await asyncio.wrap_future(thread.submit(self._batcher.run, requests))

        self._join_batch = serve.batch(**batching)(run_batch)

    async def run(self, inputs: Arrays) -> Arrays:
        answer: Arrays | Error = await self._join_batch(inputs)
        if isinstance(answer, Error):
            raise answer
        return answer

    async def largest_batch(self) -> int:
        return self._batcher.largest_batch

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import Response

        try:
            outputs = await self.run(arrays_from_json(await request.body(), self._engine.inputs))
        except Error as error:
            return Response(json.dumps({"error": str(error)}), 400, media_type="application/json")
        lists = {name: array.tolist() for name, array in outputs.items()}
        return Response(json.dumps(lists), media_type="application/json")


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
