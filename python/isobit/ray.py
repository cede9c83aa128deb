"""Engines on a Ray cluster: batch inference with Ray Data, and serving with Ray Serve. See docs/production.md."""

import asyncio
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from isobit._batching import Arrays, Batcher
from isobit._build import load
from isobit._core import Error
from isobit._engine import Engine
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
        options: For `isobit.load`, unless it is an engine. `threads` is by default the CPUs that Ray gave the worker.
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


def predict(dataset: Any, engine: Source, *, batch_size: int = 64, **options: Any) -> Any:
    """The Ray dataset with the engine's outputs in place of its inputs.

    `options` are those of `map_batches`. Each worker of a GPU engine gets one GPU, unless `num_gpus` is given.
    """
    source, load_options, resources = _pack(engine)
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(source,),
        fn_constructor_kwargs=load_options,
        batch_size=batch_size,
        batch_format="numpy",
        **resources | options,
    )


def deployment(engine: Source, *, max_batch_size: int = 16, batch_wait_timeout_s: float = 0.005, **options: Any) -> Any:
    """An application for `ray.serve.run`, which joins the requests that arrive together into one run.

    Call `handle.run.remote(inputs)` with a dict of arrays, or POST a JSON object of nested lists.

    Args:
        engine: An engine, the bytes of its file, or a path that every replica can read.
        max_batch_size: The most requests in one run.
        batch_wait_timeout_s: How long a request waits for others.
        options: For `ray.serve.deployment`. Each replica of a GPU engine gets one GPU, unless `ray_actor_options` says.
    """
    from ray import serve

    source, load_options, resources = _pack(engine)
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
            outputs = await self.run(_from_json(await request.body(), self._engine))
        except Error as error:
            return Response(json.dumps({"error": str(error)}), 400, media_type="application/json")
        lists = {name: array.tolist() for name, array in outputs.items()}
        return Response(json.dumps(lists), media_type="application/json")


def _from_json(body: bytes, engine: Engine) -> Arrays:
    types = {tensor.name: tensor.dtype for tensor in engine.inputs}
    try:
        given = {name: np.asarray(lists) for name, lists in json.loads(body).items()}
        arrays = {name: array.astype(types.get(name, array.dtype)) for name, array in given.items()}
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"the request cannot be read ({error}); send a JSON object with lists for {list(types)}") from None
    for name, array in arrays.items():
        exact = array.dtype.kind not in "biu" or np.array_equal(array, given[name])
        if given[name].dtype.kind not in "biuf" or not exact:
            raise Error(f"input {name!r} has values that are not {array.dtype}; send numbers of that type")
    return arrays


def _pack(engine: Source) -> tuple[PathLike | bytes, dict[str, Any], dict[str, int]]:
    """The source, the options of `load` and the resources. As bytes, an engine is loaded only where it runs."""
    if not isinstance(engine, Engine):
        return engine, {}, {}
    # The device is left out: Ray shows a worker only its own GPUs.
    target, resources = ("cpu", {}) if engine.target == "cpu" else ("cuda", {"num_gpus": 1})
    return engine.serialize(), engine._load_options | {"target": target}, resources


def _open(engine: Source, options: dict[str, Any]) -> Engine:
    if isinstance(engine, Engine):
        return engine
    if options.get("threads") is None and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU")
        options = options | {"threads": math.ceil(cpus) if cpus else None}
    return load(engine, **options)
