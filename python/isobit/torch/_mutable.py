"""A module that compiles itself, and follows changes to its weights and its inputs."""

from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit.torch import _settings
from isobit.torch._module import CompiledModule
from isobit.torch._pipeline import compile_module

_OWN_KEYWORDS = ("strict", "allow_complex_guards_as_runtime_asserts", "prefer_deferred_runtime_asserts_over_guards")
_KEPT_KINDS = 8


class MutableTorchTensorRTModule:
    """Stands in for `pytorch_model`, whose attributes it shows. The settings are those of `compile`.

    A call compiles for shapes that it has not seen, and refits if a parameter or a buffer was written or replaced.
    A write through `.data` leaves no trace: call `refit_gm` after one.
    """

    def __init__(self, pytorch_model: nn.Module, **settings: Any) -> None:
        parsed = _settings.parse({name: value for name, value in settings.items() if name not in _OWN_KEYWORDS})
        vars(self).update(pytorch_model=pytorch_model, _settings=parsed, _compiled={})

    def __getattr__(self, name: str) -> Any:
        if "pytorch_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self.pytorch_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.pytorch_model, name, value)
        self._compiled.clear()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [*self.pytorch_model.named_parameters(), *self.pytorch_model.named_buffers()]
        modules = tuple((id(module), module.training) for module in self.pytorch_model.modules())
        kind = structure, tuple(map(_kind_of, leaves)), modules, tuple((name, _kind_of(x)) for name, x in tensors)
        # The tensors are kept, so that no other can take the address of one.
        weights = [(x.data_ptr(), 0 if x.is_inference() else x._version) for _, x in tensors]
        compiled: CompiledModule | None
        compiled, built_with, _ = self._compiled.get(kind, (None, None, None))
        if compiled is None or built_with != weights:
            old = () if compiled is None else (compiled._runtimes(),)
            compiled = compile_module(self.pytorch_model, (args, kwargs), self._settings, *old)
            self._compiled[kind] = compiled, weights, [x.detach() for _, x in tensors]
            if len(self._compiled) > _KEPT_KINDS:
                del self._compiled[next(iter(self._compiled))]
        return compiled(*args, **kwargs)

    __call__ = forward

    def refit_gm(self) -> None:
        """The next call takes the weights as they are then."""
        self._compiled.update({kind: (entry[0], None, None) for kind, entry in self._compiled.items()})

    def set_expected_dynamic_shape_range(self, *ranges: object, **more: object) -> None:
        raise Error("this module compiles for each shape; for a range, use compile with an Input, and refit that")

    def save(self, path: object) -> None:
        raise Error("this module cannot be saved; save what compile returns, which refit_module_weights takes too")


def _kind_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return type(value), repr(value)
