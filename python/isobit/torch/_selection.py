"""Which nodes the entries of a setting such as `torch_executed_ops` name."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import fx

# Torch-TensorRT sees some operators under other names than isobit does, and so do its users.
_SYNONYMS = (
    ("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"),
    ("layer_norm", "native_layer_norm"),
    ("group_norm", "native_group_norm"),
    ("softmax", "_softmax"),
    ("log_softmax", "_log_softmax"),
    ("max_pool2d", "max_pool2d_with_indices"),
    ("max_pool3d", "max_pool3d_with_indices"),
    ("adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    ("view", "_unsafe_view", "reshape"),
)
_LOWERED = {"linear": ("addmm",), "matmul": ("mm", "bmm"), "adaptive_avg_pool2d": ("mean", "mean.dim")}


def _names_of(operator: Any) -> set[str]:
    """With and without the overload."""
    packet, _, overload = str(operator).rpartition(".")
    names = {packet, f"{packet}.{overload}"}
    if packet.startswith("aten."):
        own = packet.removeprefix("aten.")
        others = [name for group in _SYNONYMS if own in group for name in group] + list(_LOWERED.get(own, ()))
        names |= {f"aten.{name}{suffix}" for name in others if name != own for suffix in ("", ".default")}
        names |= {f"{packet}_", f"{packet}_.{overload}"}  # the graph is functional
    return names


class Selection:
    def __init__(self, setting: str, entries: Iterable[str]) -> None:
        self._setting, self._entries = setting, set(entries)
        self._unmatched = set(self._entries)

    def names_operator(self, operator: Any) -> bool:
        return bool(self._entries) and not self._entries.isdisjoint(_names_of(operator))

    def has_operator_of(self, node: fx.Node) -> bool:
        return bool(self._entries) and self._match(_names_of(node.target))

    def has_module_of(self, node: fx.Node) -> bool:
        """By the module's path or by its class."""
        return self._match({str(name) for entry in node.meta.get("nn_module_stack", {}).values() for name in entry})

    def warn_of_unmatched(self) -> None:
        if self._unmatched:
            listed = ", ".join(sorted(self._unmatched))
            warnings.warn(f"{self._setting} names {listed}, which the model does not have.", stacklevel=2)

    def _match(self, names: set[str]) -> bool:
        self._unmatched -= names
        return not self._entries.isdisjoint(names)
