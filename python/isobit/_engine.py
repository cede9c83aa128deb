"""A compiled model, and how to run it."""

import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from isobit import _core, _options, _plugins, _streams, _tensors
from isobit._core import Error
from isobit._options import Cache, PathLike, Progress
from isobit._plugins import Plugins

_STREAMS_PER_THREAD = 4
_PICKLE_FORMAT = 1


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    """NumPy's name for the type: "float32", "bfloat16", "bool"."""
    shape: tuple[int, ...]
    """-1 where a size varies between runs. If an output's rank depends on sizes, this is its shape at large ones."""


class _Contexts(threading.local):
    """A thread's contexts. Runs on two streams may overlap, so each stream needs a workspace of its own."""

    def __init__(self) -> None:
        self._by_stream: dict[int, _core.Context] = {}

    def get(self, engine: _core.Engine, stream: int) -> _core.Context:
        context = self._by_stream.pop(stream, None) or engine.create_context()
        self._by_stream[stream] = context
        if len(self._by_stream) > _STREAMS_PER_THREAD:
            del self._by_stream[next(iter(self._by_stream))]
        return context


class Engine:
    """A compiled model, from `build` or `load`. It never changes, and threads share it freely."""

    def __init__(self, engine: _core.Engine, device: int, **load_options: Any) -> None:
        """`load_options` are the arguments of `load`, such as `threads`, with which a pickle restores it."""
        self._engine, self._device = engine, device
        self._load_options = load_options
        self._contexts = _Contexts()
        self._states = {t.name: TensorInfo(t.name, t.dtype, tuple(t.shape)) for t in engine.states}
        self._inputs = {t.name: TensorInfo(t.name, t.dtype, tuple(t.shape)) for t in engine.inputs}
        self._outputs = {t.name: TensorInfo(t.name, t.dtype, tuple(t.shape)) for t in engine.outputs}

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(self._inputs.values())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(self._outputs.values())

    @property
    def states(self) -> tuple[TensorInfo, ...]:
        """The tensors that a context keeps between runs, by the names of their inputs."""
        return tuple(self._states.values())

    @property
    def context(self) -> "Context":
        """The one in which `run` keeps the state. Each thread has its own."""
        return Context(self, self._contexts.get(self._engine, _streams.DEFAULT))

    def create_context(self) -> "Context":
        """With a state of its own, which starts as zeros."""
        return Context(self, self._engine.create_context())

    @property
    def target(self) -> str:
        """Either "cpu" or a GPU architecture, such as "sm_90"."""
        return self._engine.target

    @property
    def arithmetic(self) -> str:
        return self._engine.arithmetic

    @property
    def fingerprint(self) -> str:
        """Engines with equal fingerprints give equal bits for the model's outputs."""
        return self._engine.fingerprint

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        seed: int | Iterable[int] | None = None,
    ) -> dict[str, Any]:
        """Returns every output by name: on the GPU if an input is there, and as PyTorch tensors if an input is one.

        With every tensor on the GPU the work is only queued, and they must stay alive until it is done.

        Args:
            inputs: NumPy arrays or DLPack tensors, by name.
            out: Contiguous tensors to write outputs into, by name.
            stream: A CUDA stream or its handle. By default PyTorch's current one for its tensors, else the default one.
            seed: For random operators: one seed, from which each sample gets its own, or one for each. By default 0.
        """
        return self._run(None, inputs, out, stream, seed)

    def _run(
        self,
        own: _core.Context | None,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        stream: Any,
        seed: int | Iterable[int] | None,
    ) -> dict[str, Any]:
        out = {} if out is None else out
        self._check_names(inputs, self._inputs, "input")
        self._check_names(out, self._outputs, "output")
        handle = self._stream_for(stream, [*inputs.values(), *out.values()])
        as_torch = any(map(_tensors.is_torch, inputs.values()))
        sources, targets = self._views(inputs, "input", handle), self._views(out, "output", handle)
        with self._bound(sources, handle, seed, own) as context:
            for name, tensor in targets.items():
                context.bind_output(name, tensor)
            context.enqueue(handle, any(tensor.on_gpu for tensor in sources.values()))
            results = {}
            for name in self._outputs:
                tensor = context.output(name)
                if name in targets and targets[name].shape == tensor.shape:
                    results[name] = out[name]
                else:
                    results[name] = _tensors.to_user(tensor, as_torch=as_torch, device=self._device, stream=handle)
            return results

    def output_shapes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Each output's shape for these inputs, without a run; an upper bound where it depends on their values."""
        with self._with_inputs(inputs) as context:
            return {name: tuple(context.output_shape(name)) for name in self._outputs}

    def time(self, inputs: Mapping[str, Any], *, samples: int = 15, runs: int = 10) -> list[float]:
        """Milliseconds per run: `samples` means, each over `runs` runs, without transfers to or from a GPU."""
        samples = _options.integer("samples", samples, bits=31, least=1)
        runs = _options.integer("runs", runs, bits=31, least=1)
        with self._with_inputs(inputs) as context:
            return context.time(samples, runs)

    def time_kernels(self, inputs: Mapping[str, Any]) -> list[float]:
        """Milliseconds per kernel, in the order of `describe()["kernels"]`; 0 for those of other profiles."""
        with self._with_inputs(inputs) as context:
            return context.time_kernels()

    def describe(self) -> dict[str, Any]:
        """The inputs, outputs and shape profiles, each one's kernels with what they fused, and the memory plan."""
        description: dict[str, Any] = json.loads(self._engine.describe())
        return description

    def save(self, path: PathLike) -> None:
        """Writes the engine file atomically."""
        self._engine.save(Path(path))

    def serialize(self) -> bytes:
        """The bytes of the engine file, for `load`."""
        return self._engine.serialize()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (_PICKLE_FORMAT, self.serialize(), self.target, self._load_options | {"device": self._device})

    def __copy__(self) -> "Engine":
        return self

    def __deepcopy__(self, memo: object) -> "Engine":
        return self

    def __repr__(self) -> str:
        return f"<isobit.Engine for {self.target}, arithmetic {self.arithmetic}, fingerprint {self.fingerprint}>"

    def _check_names(self, given: Mapping[str, Any], known: Mapping[str, TensorInfo], role: str) -> None:
        if not isinstance(given, Mapping):
            raise Error(f"the {role}s are of type {type(given).__name__}; pass a dict with keys from {list(known)}")
        for name in given:
            if name in self._states and role == "input":
                raise Error(f"{name!r} is state, which a context keeps; set it with engine.context.write_state")
            if name not in known:
                advice = ". To replace an initializer, build with overridable=[name]" if role == "input" else ""
                raise Error(f"the engine has no {role} {name!r}; its {role}s are {list(known)}{advice}")

    def _stream_for(self, stream: Any, values: list[Any]) -> int:
        if stream is not None:
            return _streams.handle_of(stream)
        if any(_tensors.is_torch(value) and value.is_cuda for value in values):
            return _streams.current_in_torch(self._device)
        return _streams.DEFAULT

    def _views(self, values: Mapping[str, Any], role: str, stream: int) -> dict[str, _core.Tensor]:
        views = {}
        for name, value in values.items():
            try:
                views[name] = _tensors.view(value, writable=role == "output", device=self._device, stream=stream)
            except Error as error:
                raise Error(f"{role} {name!r}: {error}") from None
        return views

    @contextmanager
    def _bound(
        self,
        tensors: Mapping[str, _core.Tensor],
        stream: int,
        seed: int | Iterable[int] | None = None,
        own: _core.Context | None = None,
    ) -> Iterator[_core.Context]:
        # A state goes with its thread from stream to stream.
        context = own or self._contexts.get(self._engine, _streams.DEFAULT if self._states else stream)
        context.set_seeds([0] if seed is None else _options.seeds(seed))
        try:
            for name, tensor in tensors.items():
                context.bind(name, tensor)
            yield context
        finally:
            context.unbind()

    @contextmanager
    def _with_inputs(self, inputs: Mapping[str, Any]) -> Iterator[_core.Context]:
        self._check_names(inputs, self._inputs, "input")
        with self._bound(self._views(inputs, "input", _streams.DEFAULT), _streams.DEFAULT) as context:
            yield context


class Context:
    """An engine's state, and the memory to run it. One thread uses it at a time."""

    def __init__(self, engine: Engine, context: _core.Context) -> None:
        self._engine, self._context = engine, context

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        seed: int | Iterable[int] | None = None,
    ) -> dict[str, Any]:
        """As `Engine.run`, on this state."""
        return self._engine._run(self._context, inputs, out, stream, seed)

    def reset(self) -> None:
        """Returns the state to zeros. An open size then follows the next run's inputs, or else is the least allowed."""
        self._context.reset()

    def read_state(self) -> dict[str, Any]:
        """Copies of it, as NumPy arrays by name."""
        return {name: _tensors.to_numpy(self._context.read_state(name)) for name in self._engine._states}

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        """Copies these tensors into the state, which takes their shapes."""
        self._engine._check_names(tensors, self._engine._states, "state")
        for name, view in self._engine._views(tensors, "state", _streams.DEFAULT).items():
            self._context.write_state(name, view)

    def copy(self) -> "Context":
        """A new context that goes on from the same state."""
        twin = self._engine.create_context()
        twin._context.copy_state(self._context)
        return twin

    __copy__ = copy


def load(
    engine: PathLike | bytes,
    *,
    target: str = "auto",
    arithmetic: str | None = None,
    strict: bool = False,
    cache: Cache = None,
    plugins: Plugins = None,
    device: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Opens a saved engine. It holds GPU code: trust it as you would a program.

    Args:
        engine: A path, or the bytes of a file.
        arithmetic: Replaces the stored arithmetic, and so the bits of 16-bit results.
        strict: Refuse to compile GPU code: the file must hold code for this GPU.

    The other arguments are those of `build`.
    """
    plugins = _plugins.listed(plugins)
    options = _core.LoadOptions()
    _options.set_shared(
        options, target=target, arithmetic=arithmetic, cache=cache, device=device, threads=threads, plugins=plugins
    )
    options.strict = bool(strict)
    return Engine(
        _core.load(_options.source(engine, "engine"), options, _options.report, progress),
        options.device,
        threads=threads,
        plugins=plugins,
    )


def restore(version: int, *fields: Any) -> Engine:
    """Stored pickles call this by its module and name. An engine for a GPU takes the GPU that is here."""
    if version > _PICKLE_FORMAT:
        raise Error("the engine was pickled by a later release of isobit; upgrade isobit, or build the engine again")
    file, target, options = fields
    on_gpu = target != "cpu" and _core.gpu_architecture(options.get("device", 0)) is not None
    return load(file, target="cuda" if on_gpu else target, **options)
