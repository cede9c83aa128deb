import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

_Result = TypeVar("_Result")

class Error(RuntimeError): ...

class StructuralInputsError(Error):
    names: list[str]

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
    tf32 = 3

class Quantize(enum.Enum):
    none = 0
    int8 = 1
    fp8 = 2
    int4 = 3

class Tune(enum.Enum):
    none = 0
    fast = 1
    full = 2

class ShapeRange:
    def __init__(self, min: Sequence[int], opt: Sequence[int], max: Sequence[int], /) -> None: ...

class Size:
    def __init__(self, value: int, /) -> None: ...
    def __add__(self, other: Size | int, /) -> Size | int: ...
    def __radd__(self, other: Size | int, /) -> Size | int: ...
    def __sub__(self, other: Size | int, /) -> Size | int: ...
    def __rsub__(self, other: Size | int, /) -> Size | int: ...
    def __mul__(self, other: Size | int, /) -> Size | int: ...
    def __rmul__(self, other: Size | int, /) -> Size | int: ...
    def __floordiv__(self, other: Size | int, /) -> Size | int: ...
    def __rfloordiv__(self, other: Size | int, /) -> Size | int: ...
    def __mod__(self, other: Size | int, /) -> Size | int: ...
    def __rmod__(self, other: Size | int, /) -> Size | int: ...
    @staticmethod
    def min(a: Size | int, b: Size | int, /) -> Size | int: ...
    @staticmethod
    def max(a: Size | int, b: Size | int, /) -> Size | int: ...

class Plugin:
    @staticmethod
    def create(name: str, version: str, results: Callable[..., Any], prepare: Callable[..., Any], /) -> Plugin: ...
    @staticmethod
    def load(library: Path, /) -> list[Plugin]: ...

class _SharedOptions:
    target: str
    arithmetic: str
    cache: Path
    use_cache: bool
    device: int
    threads: int
    nvrtc: Sequence[Path]
    def set_plugins(self, plugins: Sequence[Plugin], /) -> None: ...

class LoadOptions(_SharedOptions):
    strict: bool

class BuildOptions(_SharedOptions):
    emulate: str
    precision: Precision
    quantize: Quantize
    shapes: Sequence[dict[str, ShapeRange]]
    outputs: Sequence[str]
    all_outputs: bool
    tune: Tune
    schedule_seed: int | None
    keep_fp32: Sequence[str]
    check_indices: bool
    overridable: list[str]
    state: dict[str, str]
    calibrate: Sequence[dict[str, Tensor]]
    engine_cache_size: int | None
    workspace: int

class Context:
    def bind(self, name: str, tensor: Tensor, /) -> None: ...
    def bind_output(self, name: str, tensor: Tensor, /) -> None: ...
    def unbind(self) -> None: ...
    def set_seeds(self, seeds: list[int]) -> None: ...
    def output(self, name: str, /) -> Tensor: ...
    def output_shape(self, name: str, /) -> list[int]: ...
    def enqueue(self, stream: int, keep_on_gpu: bool, /) -> None: ...
    def synchronize(self) -> None: ...
    def reset(self) -> None: ...
    def read_state(self, name: str, /) -> Tensor: ...
    def write_state(self, name: str, tensor: Tensor, /) -> None: ...
    def copy_state(self, source: Context, /) -> None: ...
    def time(self, samples: int, runs: int, /) -> list[float]: ...
    def time_kernels(self) -> list[float]: ...

class Engine:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    states: list[TensorInfo]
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
def refit(
    engine: Engine,
    model: Path | bytes,
    calibrate: Sequence[dict[str, Tensor]],
    message: _Message,
    progress: _Progress | None,
) -> Engine: ...
def gpu_architecture(device: int = 0) -> str | None: ...
def call_interruptibly(work: Callable[[], _Result], check: Callable[[], object], /) -> _Result: ...
def find_mixing(engine: Engine, /) -> tuple[Literal["apart", "undecided", "mixed"], str]: ...
def current_gpu() -> int: ...

class Layer:
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]

class Outline:
    layers: list[Layer]
    weights: list[TensorInfo]
    is_quantised: bool

class PortEdits:
    input_shapes: dict[str, list[int]]
    outputs: list[str]
    names: dict[str, str]
    def set_type(self, port: str, dtype: str, /) -> None: ...

def read_outline(model: Path | bytes, /) -> Outline: ...
def read_ports(
    model: Path | bytes, folder: Path, edits: PortEdits, all_outputs: bool, /
) -> tuple[list[TensorInfo], list[TensorInfo]]: ...
def build_network(
    model: Path | bytes,
    folder: Path,
    edits: PortEdits,
    options: BuildOptions,
    message: _Message,
    progress: _Progress,
    /,
) -> Engine: ...
def read_address(address: int, dtype: str, shape: Sequence[int], /) -> Tensor: ...
def diagnose(options: BuildOptions, /) -> tuple[list[tuple[str, str]], bool]: ...
def replay_instructions(architecture: str, number_format: str, a: Tensor, b: Tensor, c: Tensor, /) -> Tensor: ...
def tensor_at(address: int, port: TensorInfo, shape: Sequence[int], on_gpu: bool, /) -> Tensor: ...
def version() -> str: ...
def reference(model: bytes, inputs: dict[str, Any]) -> dict[str, NDArray[Any]]: ...

class AtenProgram:
    inputs: Sequence[int]
    outputs: Sequence[int]
    def add_variable(self, name: str, least: int, typical: int, most: int, /) -> None: ...
    def add_tensor(self, key: int, dtype: str, shape: list[Any], /) -> None: ...
    def add_weight(self, key: int, data: Tensor, /) -> None: ...
    def add_step(
        self,
        name: str,
        op: str,
        arguments: list[tuple[str, Any, bool]],
        results: Sequence[int],
        plugin_call: str | None,
        keep_fp32: bool,
        /,
    ) -> None: ...
    def refusals(self) -> list[str]: ...
    def build(self, options: BuildOptions, message: _Message, progress: _Progress | None, /) -> Engine: ...
    def refit(self, old: Engine, calibrate: Sequence[dict[str, Tensor]], message: _Message, /) -> Engine: ...
    @staticmethod
    def operators() -> list[str]: ...

class AddressCall:
    def __init__(self, engine: Engine, /) -> None: ...
    @staticmethod
    def ports_of(engine: Engine, /) -> tuple[list[str], list[tuple[str, int | None]]]: ...
    def add_shapes(self, shapes: Sequence[Sequence[int]], addresses: Sequence[int], /) -> list[list[int]]: ...
    def forget_shapes(self) -> None: ...
    def run(self, shapes: int, addresses: list[int], stream: int, times: int = 1, /) -> None: ...

LLM_MOST_TOKENS: int
LLM_MOST_ROWS: int

def build_llm(
    model: AtenProgram, longest: int, options: BuildOptions, message: _Message, progress: _Progress | None, /
) -> Engine: ...
def refit_llm(engine: Engine, model: AtenProgram, message: _Message, /) -> Engine: ...
def cache_entry(options: BuildOptions, key: str, room: int, /) -> Path | None: ...

class Ticket:
    def read(self, known: int, wanted: int, /) -> tuple[list[int], list[float], str]: ...
    def cancel(self) -> None: ...

class Spellings:
    def __init__(self, spellings: list[bytes], /) -> None: ...

class Generator:
    length: int
    def __init__(
        self,
        engine: Engine,
        vocabulary: int,
        length: int,
        cache_tokens: int | None,
        chunk: int,
        sequences: int,
        reuses_prefixes: bool,
        /,
    ) -> None: ...
    def submit(
        self,
        prompt: list[int],
        max_tokens: int,
        temperature: float,
        top_p: float,
        top_k: int,
        seed: int,
        stop: list[int],
        stop_strings: list[bytes],
        spellings: Spellings | None,
        /,
    ) -> Ticket: ...
    def score(self, tokens: list[int], /) -> Ticket: ...
    def statistics(self) -> dict[str, int]: ...

class Accumulation(enum.Enum):
    fp32 = 0
    tf32 = 1
    fp16 = 2
    int8 = 3
    fp8 = 4
    int4 = 5

class Statistic(enum.Enum):
    elemwise = 0
    max = 1
    mean = 2
    median = 3
    quantile = 4

class CheckedModel:
    inputs: list[tuple[str, str, list[int | str], int | None]]
    """Names, types, shapes, and for an index the size of what it indexes."""
    outputs: list[str]
    tensors: list[str]
    @staticmethod
    def from_file(path: Path, /) -> CheckedModel: ...
    @staticmethod
    def from_bytes(model: bytes, /) -> CheckedModel: ...

class Checker:
    def __init__(self, model: CheckedModel, inputs: dict[str, Tensor], threads: int, /) -> None: ...
    def check(
        self,
        outputs: dict[str, Tensor],
        shown: dict[str, Tensor],
        precision: Precision,
        accumulation: Accumulation,
        brief: bool,
        progress: _Progress | None,
    ) -> dict[str, Any]: ...
    def truth(self, precision: Precision, accumulation: Accumulation, /) -> dict[str, Tensor]: ...

def difference(
    actual: Tensor, expected: Tensor, atol: float, rtol: float, statistic: Statistic, quantile: float, /
) -> dict[str, Any]: ...
def shrink(producers: list[list[int]], suspect: int | None, fails: Callable[[list[int]], bool]) -> list[int]: ...
