"""A custom operator with a fake implementation needs no registration, so these only check that it is one."""

from collections.abc import Callable
from typing import Any

import torch

from isobit._core import Error
from isobit.torch import _plugins

__all__ = ["custom_op", "generate_plugin", "generate_plugin_converter"]


def custom_op(
    op_name: str,
    capability_validator: Callable[..., bool] | None = None,
    priority: Any = None,
    supports_dynamic_shapes: bool = False,
    requires_output_allocator: bool = False,
) -> None:
    """`op_name` is "namespace::name". Every plugin takes dynamic shapes, and the last three options have no effect."""
    if capability_validator is not None:
        raise Error("capability_validator is not supported; name the operator in torch_executed_ops to leave it out")
    _plugins.find_operator(op_name)
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op_name, "Meta") or _lacks_fake(op_name):
        raise Error(f"the custom operator {op_name} has no fake implementation; give it one with register_fake")


def _lacks_fake(name: str) -> bool:
    definition = torch._library.custom_ops._maybe_get_opdef(name)
    return definition is not None and definition._abstract_fn is None


def generate_plugin(plugin_name: str) -> None:
    custom_op(plugin_name)


def generate_plugin_converter(plugin_id: str, *arguments: Any, **options: Any) -> None:
    custom_op(plugin_id, *arguments, **options)
