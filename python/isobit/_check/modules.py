"""A PyTorch module as a runner, and its own export as the model. Its inner tensors are its submodules' results."""

import contextlib
import copy
import inspect
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from isobit._check.runners import Execute, Live
from isobit._check.subject import Arrays, Subject, optional, to_array
from isobit._core import Error

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _Recorder(torch.nn.Module):  # type: ignore[misc]
    """Returns a module's outputs as a flat tuple, and then a copy of the result of each submodule that has none."""

    def __init__(self, module: Any, names: Sequence[str], *, showing: bool) -> None:
        super().__init__()
        self.module, self.showing = module, showing
        self.keywords = list(names) if set(names) <= inspect.signature(module.forward).parameters.keys() else None
        self.inner_names: list[str] = []
        self.train(module.training)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        inner: dict[str, Any] = {}
        with self._recording(inner):
            results = (
                self.module(**dict(zip(self.keywords, inputs, strict=True))) if self.keywords else self.module(*inputs)
            )
        self.inner_names = list(inner)
        return (*(y for y in pytree.tree_leaves(results) if isinstance(y, torch.Tensor)), *inner.values())

    @contextlib.contextmanager
    def _recording(self, inner: dict[str, Any]) -> Iterator[None]:
        def hook_for(path: str) -> Any:
            def record(_module: Any, _arguments: Any, result: Any) -> None:
                if isinstance(result, torch.Tensor) and result.is_floating_point():
                    calls = sum(name.partition("#")[0] == path for name in inner)
                    inner[f"{path}#{calls + 1}" if calls else path] = result.clone()

            return record

        with contextlib.ExitStack() as hooks:
            for path, child in self.module.named_modules(prefix="self") if self.showing else ():
                is_leaf = child is not self.module and not any(child.children())
                if is_leaf and not isinstance(child, torch.jit.ScriptModule):
                    hooks.enter_context(child.register_forward_hook(hook_for(path)))
            yield


def name_inputs(inputs: Any) -> Arrays:
    if inputs is None:
        raise Error("a module does not declare its inputs; pass a tensor, a tuple of them or a dict")
    listed = inputs if isinstance(inputs, tuple | list) else [inputs]
    named = inputs if isinstance(inputs, Mapping) else {f"input{i}": x for i, x in enumerate(listed)}
    return {name: to_array(name, x) for name, x in named.items()}


def export(module: Any, inputs: Arrays) -> Subject:
    """The outputs are "output0", "output1" and so on, and a submodule's result has its path, such as "self.fc"."""
    onnx = optional("onnx", "checking a module")
    _expect_evaluation_mode(module)
    recorder, arguments = _Recorder(module, list(inputs), showing=True), _to_torch(inputs, module, None)
    with torch.no_grad():
        count = len(recorder(*(x.clone() for x in arguments))) - len(recorder.inner_names)
    names = [f"output{i}" for i in range(count)] + recorder.inner_names
    model = onnx.load_from_string(_export(recorder, arguments, input_names=list(inputs), output_names=names))
    del model.graph.output[count:]
    return Subject(model.SerializeToString(), type(module).__name__)


def _export(module: Any, arguments: tuple[Any, ...], **names: list[str]) -> bytes:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operators have no ONNX form
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Tracing takes a fraction of the time, but knows fewer operators.
            with contextlib.suppress(Exception):
                file = io.BytesIO()
                torch.onnx.export(
                    module, arguments, file, dynamo=False, do_constant_folding=False, opset_version=18, **names
                )
                return file.getvalue()
            program = torch.onnx.export(module, arguments, dynamo=True, optimize=False, verbose=False, **names)
            return bytes(program.model_proto.SerializeToString())
    except Exception as error:
        raise Error(
            f"the module cannot be exported ({error}); pass an ONNX file, and the module as candidate"
        ) from error
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def runner(module: Any, precision: str, all_inputs: Arrays | None = None) -> Live:
    """With `all_inputs` the model is the module's `export` on them, which drops those that it does not use."""
    _expect_evaluation_mode(module)
    dtype = _TYPES.get(precision)
    lowered = copy.deepcopy(module).to(dtype) if dtype else module

    def prepare(subject: Subject, shown: Sequence[str], _: int) -> Execute:
        def execute(given: Arrays) -> dict[str, Any]:
            inputs = {**(all_inputs or {}), **given}
            recorder = _Recorder(lowered, list(inputs), showing=bool(shown))
            with torch.no_grad():
                results = recorder(*_to_torch(inputs, lowered, dtype))
            names = subject.graph.outputs + recorder.inner_names
            if len(results) != len(names):
                raise Error(
                    f"the module returns {len(results) - len(recorder.inner_names)} tensors; "
                    f"pass one that returns the model's outputs: {', '.join(subject.graph.outputs)}"
                )
            wanted = {*subject.graph.outputs, *shown}
            return {name: y for name, y in zip(names, results, strict=True) if name in wanted}

        return execute

    return Live("pytorch", prepare, precision, can_show=all_inputs is not None)


def _expect_evaluation_mode(module: Any) -> None:
    for path, child in module.named_modules():
        if child.training and any(kind in type(child).__name__ for kind in ("Dropout", "BatchNorm")):
            raise Error(f"the module's {path or type(child).__name__} is in training mode; call module.eval() first")


def _to_torch(inputs: Arrays, module: Any, dtype: Any) -> tuple[Any, ...]:
    device = next((x.device for x in (*module.parameters(), *module.buffers())), torch.get_default_device())
    tensors = (
        torch.tensor(x.view("int16")).view(torch.bfloat16) if x.dtype.name == "bfloat16" else torch.tensor(x)
        for x in inputs.values()
    )
    return tuple(x.to(device, dtype if x.is_floating_point() else None) for x in tensors)
