"""The operator `isobit::run`, by which an exported program or a TorchScript module holds and calls an engine.

Its arguments are the engine's file as a tensor of bytes, the inputs, and a description in JSON.
"""

import json
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from isobit import _core, _options
from isobit._core import Error
from isobit.torch import _plugins
from isobit.torch._layout import layout_of
from isobit.torch._runtime import Runtime
from isobit.torch._sizes import evaluate, is_variable

FORMAT = 1

# By the address of the bytes. An entry lives as long as they do, and holds their version, which load_state_dict raises.
_loaded: dict[int, tuple[int, dict[torch.device, Runtime]]] = {}
_loading = threading.Lock()


class StoredEngine(nn.Module):
    def __init__(self, code: torch.Tensor, description: str) -> None:
        super().__init__()
        self.register_buffer("code", code)
        self.description = description

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = torch.ops.isobit.run(self.code, tensors, self.description)
        return results


def parse(description: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(description)
    if fields["format"] > FORMAT:
        raise Error("the module was saved by a later release of isobit; upgrade isobit, or compile the module again")
    return fields


def _open(code: bytes, description: str, device: torch.device) -> Runtime:
    fields = parse(description)
    options = _core.LoadOptions()
    # An engine that was built to emulate needs no warning that it does.
    arithmetic = fields["arithmetic"] if fields["target"] == device.type == "cpu" else None
    threads = fields["settings"]["threads"]
    _options.set_shared(
        options, target=device.type, arithmetic=arithmetic, cache=None, device=device.index or 0, threads=threads
    )
    options.set_plugins(_plugins.handles(fields["plugins"], device))
    return Runtime(_core.load(code, options, _options.report, None), device)


def runtime_of(code: torch.Tensor, description: str, device: torch.device) -> Runtime:
    address, version = code.data_ptr(), 0 if code.is_inference() else code._version
    with _loading:
        if address not in _loaded:
            weakref.finalize(code.untyped_storage(), _loaded.pop, address)
        if address not in _loaded or _loaded[address][0] != version:
            _loaded[address] = version, {}
        runtimes = _loaded[address][1]
        if device not in runtimes:
            runtimes[device] = _open(code.cpu().numpy().tobytes(), description, device)
        return runtimes[device]


def _run(code: torch.Tensor, tensors: Sequence[torch.Tensor], description: str) -> list[torch.Tensor]:
    return runtime_of(code, description, tensors[0].device).run(tensors)


def _fake(code: torch.Tensor, tensors: Sequence[torch.Tensor], description: str) -> list[torch.Tensor]:
    fields = parse(description)
    sizes: dict[int, Any] = {}
    for tensor, (_, shape) in zip(tensors, fields["inputs"], strict=True):
        sizes |= {term[1]: size for term, size in zip(shape, tensor.shape, strict=True) if is_variable(term)}

    def variable(position: int) -> Any:
        if position not in sizes:
            sizes[position] = torch.library.get_ctx().new_dynamic_size()
        return sizes[position]

    return [
        tensors[0].new_empty([evaluate(term, variable) for term in shape], dtype=getattr(torch, dtype))
        for dtype, shape in fields["outputs"]
    ]


def _has_layout(x: torch.Tensor, axes: Sequence[int], spacings: Sequence[int]) -> torch.Tensor:
    wanted = tuple((axis, spacing) for axis, spacing in zip(axes, spacings, strict=True) if x.shape[axis] != 1)
    return torch.tensor(layout_of(x) == wanted, device="cpu")


_library = torch.library.Library("isobit", "FRAGMENT")
_library.define("run(Tensor code, Tensor[] tensors, str description) -> Tensor[]")
_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("isobit::run", _fake, lib=_library)
# A saved module cannot be compiled again for other strides, so where they matter it checks them.
_library.define("has_layout(Tensor x, int[] axes, int[] spacings) -> Tensor")
_library.impl("has_layout", _has_layout, "CompositeExplicitAutograd")
torch.library.register_fake("isobit::has_layout", lambda *_: torch.empty((), dtype=torch.bool), lib=_library)
