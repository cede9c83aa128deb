"""What `compile` returns."""

import copy
import hashlib
import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from isobit import _engine
from isobit._core import Error
from isobit.torch import _files, _stored, _to_script
from isobit.torch._export import Arguments
from isobit.torch._layout_variants import LayoutVariants
from isobit.torch._runtime import Runtime
from isobit.torch._settings import Settings
from isobit.torch._signature import Signature


class EngineCall(nn.Module):
    def __init__(self, runtime: Runtime, description: str) -> None:
        super().__init__()
        self.runtime, self.description = runtime, description

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if torch.compiler.is_exporting():
            return self.stored().forward(tensors)
        return self.runtime.update(tensors)

    __call__ = forward  # hooks would cost more than the call

    def stored(self) -> _stored.StoredEngine:
        code = torch.frombuffer(bytearray(self.runtime.engine.serialize()), dtype=torch.uint8)
        return _stored.StoredEngine(code, self.description)

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error("a compiled module cannot be pickled; use isobit.torch.save")

    def __deepcopy__(self, memo: object) -> "EngineCall":
        return EngineCall(self.runtime, self.description)


def only_engine(root: fx.GraphModule) -> tuple[EngineCall] | None:
    """The engine, if the graph just passes its inputs to it and returns its outputs. A tuple is no submodule."""
    inputs, results = root.graph.find_nodes(op="placeholder"), root.graph.output_node().args[0]
    call, *rest = list(root.graph.nodes)[len(inputs) :]
    if call.op != "call_module" or list(call.args[0]) != inputs or list(results) != rest[:-1]:
        return None
    picks = all(node.target is operator.getitem and node.args == (call, i) for i, node in enumerate(results))
    engine = getattr(root, call.target)
    return (engine,) if picks and isinstance(engine, EngineCall) else None


class CompiledModule(nn.Module):
    """Takes the arguments of the module that it was compiled from. Its results have no gradients.

    Attributes:
        summary: One line on what runs in engines, and what runs in PyTorch and why.
    """

    def __init__(
        self,
        root: fx.GraphModule,
        signature: Signature,
        summary: str,
        settings: Settings,
        arguments: Arguments | None,
        variants: LayoutVariants | None = None,
    ) -> None:
        super().__init__()
        self._root, self.summary = root, summary
        self._signature, self._settings, self._arguments = signature, settings, arguments
        self._variants = variants
        self._only = only_engine(root) if signature.takes_only_tensors() and variants is None else None
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)
        if torch._C._is_tracing():
            raise Error("torch.jit.trace cannot see into an engine; use save(..., output_format='torchscript')")
        if not torch.compiler.is_exporting():
            return self._run(args, kwargs)
        leaves = self._signature.flatten(args, kwargs)
        self._signature.verify(leaves)
        for port, leaf in zip(self._signature.ports, leaves, strict=True):
            if port.needs_layout:
                torch._assert_async(torch.ops.isobit.has_layout(leaf, *port.layout_lists()), port.layout_message())
        return self._signature.unflatten(self._root(*leaves))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = self._signature
        if self._only is not None and not kwargs:
            try:
                return signature.unflatten(tuple(self._only[0].runtime.run(args, signature.verify_arguments)))
            except AttributeError:
                signature.verify_arguments(args)  # names the argument that is no tensor
                raise
        leaves = signature.check(signature.flatten(args, kwargs))
        variant = None if self._variants is None else self._variants.module_for(leaves)
        return signature.unflatten((variant or self)._modules["_root"].forward(*leaves))

    @property
    def engines(self) -> tuple[_engine.Engine, ...]:
        """In the order in which they run."""
        return tuple(_engine.Engine(runtime.engine, runtime.device.index or 0) for runtime in self._runtimes())

    @property
    def fingerprint(self) -> str:
        """Of the engines and the cuts. Equal ones mean equal bits, where PyTorch and plugins give equal bits."""
        digest = hashlib.blake2b(self._root.code.encode(), digest_size=16)
        for runtime in self._runtimes():
            digest.update(runtime.engine.fingerprint.encode())
        for tensor in self._root.buffers():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def save(self, path: Any, _extra_files: Any = None) -> None:
        """As TorchScript, which is what `torch.jit.save` asks of a module."""
        if _extra_files:
            raise Error("_extra_files is not supported; keep those files beside the module's")
        _files.write_atomically(self._as_script(), Path(path))

    def _as_script(self) -> torch.jit.ScriptModule:
        return _to_script.script(self._with_stored_engines()._root, self._signature)

    def _with_stored_engines(self) -> "CompiledModule":
        root = fx.GraphModule(self._root, copy.deepcopy(self._root.graph))
        for name, child in root.named_children():
            if isinstance(child, EngineCall):
                setattr(root, name, child.stored())
        return CompiledModule(root, self._signature, self.summary, self._settings, self._arguments)

    def _runtimes(self) -> list[Runtime]:
        calls = (getattr(self._root, node.target) for node in self._root.graph.nodes if node.op == "call_module")
        return [call.runtime for call in calls]

    def extra_repr(self) -> str:
        return self.summary
