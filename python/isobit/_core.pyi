import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

class Error(RuntimeError): ...

class Tensor:
    @staticmethod
    def view(source: object, writable: bool, /) -> Tensor: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def on_gpu(self) -> bool: ...
    def as_bfloat16(self) -> Tensor: ...
    def capsule(self, device: int, /) -> object: ...
    def numpy(self) -> NDArray[Any]: ...

class TensorInfo:
    name: str
    dtype: str
    shape: list[int]

class Precision(enum.Enum):
    model = 0
    fp16 = 1
    bf16 = 2

class Tune(enum.Enum):
    none = 0
    fast = 1
    full = 2

class ShapeRange:
    def __init__(self, min: Sequence[int], opt: Sequence[int], max: Sequence[int], /) -> None: ...

class _SharedOptions:
    target: str
    arithmetic: str
    cache: Path
    use_cache: bool
    device: int
    threads: int
    nvrtc: Sequence[Path]

class LoadOptions(_SharedOptions):
    strict: bool

class BuildOptions(_SharedOptions):
    emulate: str
    precision: Precision
    shapes: Sequence[dict[str, ShapeRange]]
    outputs: Sequence[str]
    all_outputs: bool
    tune: Tune
    schedule_seed: int | None
    keep_fp32: Sequence[str]
    calibrate: Sequence[dict[str, Tensor]]
    workspace: int

class Context:
    def bind(self, name: str, tensor: Tensor, /) -> None: ...
    def unbind(self) -> None: ...
    def output(self, name: str, /) -> Tensor: ...
    def output_shape(self, name: str, /) -> list[int]: ...
    def enqueue(self, stream: int, keep_on_gpu: bool, /) -> None: ...
    def time(self, samples: int, runs: int, /) -> list[float]: ...
    def time_kernels(self) -> list[float]: ...

class Engine:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    target: str
    arithmetic: str
    fingerprint: str
    def describe(self) -> str: ...
    def create_context(self) -> Context: ...
    def save(self, path: Path, /) -> None: ...
    def serialize(self) -> bytes: ...

_Message = Callable[[int, str], None]
_Progress = Callable[[str, int, int], None]

def build(model: Path | bytes, options: BuildOptions, message: _Message, progress: _Progress | None) -> Engine: ...
def load(engine: Path | bytes, options: LoadOptions, message: _Message, progress: _Progress | None) -> Engine: ...
def gpu_architecture(device: int = 0) -> str | None: ...
def version() -> str: ...
def reference(model: bytes, inputs: dict[str, Any]) -> dict[str, NDArray[Any]]: ...
