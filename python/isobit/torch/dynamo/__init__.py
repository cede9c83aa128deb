"""The names that Torch-TensorRT has under `dynamo`."""

from collections.abc import Sequence
from typing import Any

from isobit.torch import _compile
from isobit.torch._refit import refit_module_weights
from isobit.torch.dynamo import conversion

__all__ = ["compile", "conversion", "refit_module_weights"]


def compile(exported_program: Any, inputs: Sequence[Any] | None = None, **settings: Any) -> Any:
    """As `isobit.torch.compile`. Without inputs, the program's own shapes and ranges hold."""
    return _compile.compile(exported_program, inputs=inputs, **settings)
