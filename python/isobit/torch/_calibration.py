"""Turns samples of a module's arguments into samples of its engines' inputs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from isobit import _core, _tensors
from isobit._core import Error
from isobit.torch._assemble import Assembly, Part
from isobit.torch._export import Arguments
from isobit.torch._runtime import Runtime
from isobit.torch._signature import Signature

Samples = list[dict[str, _core.Tensor]]


class _EnoughError(Exception):
    """The last engine has been reached."""


class _Recorder(nn.Module):
    def __init__(self, build: Callable[[], _core.Engine] | None, device: torch.device) -> None:
        super().__init__()
        self.samples: Samples = []
        self._runtime, self._device = build and Runtime(build(), torch.device("cpu")), device

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        on_host = [x.detach().cpu().resolve_neg().contiguous() for x in tensors]
        self.samples.append({f"input{i}": _tensors.host_copy(x) for i, x in enumerate(on_host)})
        if self._runtime is None:
            raise _EnoughError
        return [y.to(self._device) for y in self._runtime.run(on_host)]


def listed(calibrate: Any) -> list[Arguments]:
    """Each sample is a tensor, a tuple of positional arguments, or a dict of keyword arguments."""
    if calibrate is None:
        return []
    is_one = isinstance(calibrate, torch.Tensor | Mapping) or not isinstance(calibrate, Iterable)
    samples = []
    for given in [calibrate] if is_one else calibrate:
        # A generator may fill the same memory again for its next sample.
        sample = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), given)
        if isinstance(sample, Mapping):
            samples.append(((), dict(sample)))
        else:
            samples.append((tuple(sample) if isinstance(sample, list | tuple) else (sample,), {}))
    if not samples:
        raise Error("calibrate holds no sample; pass at least one set of arguments, or None")
    return samples


def by_engine(
    assembly: Assembly, signature: Signature, samples: Iterable[Arguments], build_on_cpu: Callable[[Part], _core.Engine]
) -> dict[str, Samples]:
    """The engines before the last one run on the CPU, in the model's own types."""
    parts = list(assembly.parts.values())
    recorders = {
        part.name: _Recorder(None if part is parts[-1] else lambda part=part: build_on_cpu(part), signature.device)  # type: ignore[misc]
        for part in parts
    }
    interpreter = fx.Interpreter(fx.GraphModule(assembly.attributes | recorders, copy.deepcopy(assembly.graph)))
    interpreter.extra_traceback = False
    for position, sample in enumerate(samples):
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(signature.device, copy=True), sample)
        try:
            with torch.no_grad():
                interpreter.run(*signature.check(signature.flatten(args, kwargs)))
        except _EnoughError:
            continue
        except Error as error:
            raise Error(f"calibrate, sample {position}: {error}") from None
    return {name: recorder.samples for name, recorder in recorders.items()}
