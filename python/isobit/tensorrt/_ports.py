"""An engine's inputs and outputs, by the names of TensorRT 10 and by the binding indices of TensorRT 8."""

import json
from typing import NamedTuple

from isobit import _core
from isobit._core import Error
from isobit.tensorrt._values import Dims


class Port(NamedTuple):
    name: str
    info: _core.TensorInfo
    is_input: bool
    axes_from_data: list[int]


class Ports:
    """The inputs, then the outputs. TensorRT 8 repeats all of them for each profile."""

    def __init__(self, engine: _core.Engine) -> None:
        self.description = json.loads(engine.describe())
        from_data = self.description["data_dependent"]
        distinct = {y.name: y for y in engine.outputs}  # a model may list an output twice
        self.inputs = [Port(x.name, x, True, []) for x in engine.inputs]
        self.outputs = [Port(name, y, False, from_data.get(name, [])) for name, y in distinct.items()]
        self.all = self.inputs + self.outputs
        self.by_name = {port.name: port for port in self.all}
        self.profiles = self.description["profiles"] or [{}]
        if shared := {x.name for x in self.inputs} & {y.name for y in self.outputs}:
            raise Error(f"{min(shared)!r} is both an input and an output; put an Identity between them in the model")

    def named(self, name: str) -> Port:
        if name not in self.by_name:
            raise Error(f"the engine has no tensor {name!r}; its tensors are {list(self.by_name)}")
        return self.by_name[name]

    def binding_names(self) -> list[str]:
        suffixes = ["", *(f" [profile {profile}]" for profile in range(1, len(self.profiles)))]
        return [port.name + suffix for suffix in suffixes for port in self.all]

    def binding(self, key: int | str) -> Port:
        count = len(self.all) * len(self.profiles)
        if isinstance(key, str):
            return self.named(key if key in self.by_name else key.rpartition(" [profile ")[0] or key)
        if not 0 <= key < count:
            raise Error(f"the engine has no binding {key}; pass an index below {count}")
        return self.all[key % len(self.all)]

    def check_profile(self, profile: int) -> int:
        if not 0 <= profile < len(self.profiles):
            raise Error(f"the engine has no profile {profile}; pass an index below {len(self.profiles)}")
        return profile

    def range_of(self, port: Port, profile: int) -> list[Dims]:
        """min, opt and max. A size that the profile does not bound is -1."""
        if not port.is_input:
            raise Error(f"{port.name!r} is an output, whose shape follows from the inputs; name an input")
        given = self.profiles[self.check_profile(profile)].get(port.name)
        return [Dims(given[bound] if given else port.info.shape) for bound in ("min", "opt", "max")]
