"""Notices that weights have changed, without reading them.

Most writes raise a tensor's version counter. Those of optimisers with kernels of their own, of batch norm and of fused
observers do not, so from the first watch on, these report what they write.
"""

import functools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import optimizer

# The operators that write some of their arguments without raising their versions.
_SILENT_WRITERS = (
    "_amp_foreach_non_finite_check_and_unscale_",
    "_amp_update_scale_",
    "_batch_norm_with_update",
    "_fused_adagrad_",
    "_fused_adam_",
    "_fused_adamw_",
    "_fused_moving_avg_obs_fq_helper",
    "_fused_sgd_",
    "_native_batch_norm_legit",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_update_stats",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "native_batch_norm",
    "rrelu_with_noise",
    "rrelu_with_noise_",
)
# Not every schema admits that these are written.
_STATISTICS = ("running_mean", "running_var")
# Every call passes this dispatch key on its way to a device's kernel, and no trace does.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW_KEY = torch._C._dispatch_keyset_full_after(_KEY)

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.Lock()


class Watch:
    """On some of a call's arguments. It keeps none of them alive."""

    def __init__(self, arguments: Sequence[Any], positions: list[int]) -> None:
        self._positions, self._stamps = positions, _stamps(arguments, positions)
        storages = [arguments[position].untyped_storage() for position in positions]
        self.storages = {storage._cdata for storage in storages}
        self.reports: list[object] = []
        # New memory may come to lie at the same address, as after `module.half().float()`.
        self._lifetimes = [weakref.ref(storage, self.reports.append) for storage in storages]
        with _lock:
            _listen()
            _watches.add(self)

    def has_changed(self, arguments: Sequence[Any]) -> bool:
        return bool(self.reports) or self._stamps != _stamps(arguments, self._positions)


def _stamps(arguments: Sequence[Any], positions: list[int]) -> list[tuple[int, tuple[int, ...], int]]:
    weights = [arguments[position] for position in positions]
    return [(x.data_ptr(), x.stride(), 0 if x.is_inference() else x._version) for x in weights]


def _report(written: Iterable[Any]) -> None:
    storages = {x.untyped_storage()._cdata for x in written if x is not None and torch._C._has_storage(x)}
    with _lock:
        for watch in _watches:
            if not watch.reports and not watch.storages.isdisjoint(storages):
                watch.reports.append("written")


@functools.cache
def _listen() -> torch.library.Library:
    # Before a step too, since an optimiser may drop the gradients that it has used.
    optimizer.register_optimizer_step_pre_hook(_on_step)
    optimizer.register_optimizer_step_post_hook(_on_step)
    library = torch.library.Library("aten", "IMPL")
    for name in _SILENT_WRITERS:
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, overload) for overload in packet.overloads()):
            arguments = overload._schema.arguments
            names = [argument.name for argument in arguments]
            if written := [x.name for x in arguments if x.name in _STATISTICS or (x.is_write and not x.is_out)]:
                kernel = functools.partial(_on_call, overload, names, written)
                library.impl(overload, kernel, _KEY.name, with_keyset=True)
    return library


@torch.compiler.disable
def _on_step(stepping: optimizer.Optimizer, *_: object) -> None:
    if _watches:
        _report(x for group in stepping.param_groups for x in group["params"] if x.grad is not None)


def _on_call(overload: Any, names: list[str], written: Sequence[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
    results = overload.redispatch(keys & _BELOW_KEY, *args, **kwargs)
    named = dict(zip(names, args, strict=False))
    if named.get("training", True):
        _report(torch.utils._pytree.tree_leaves([named[name] for name in written]))
    return results
