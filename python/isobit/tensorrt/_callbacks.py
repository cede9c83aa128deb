"""The classes that scripts derive from, and how a build calls them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from isobit import _core
from isobit._core import Error
from isobit._options import Progress
from isobit.tensorrt._enums import CalibrationAlgoType


class IProfiler:
    """After each run it is told the time of each kernel."""

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError("a subclass of IProfiler must define report_layer_time(layer_name, ms)")


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name}: {ms:.6g}ms")


class IProgressMonitor:
    """Each stage of a build is a phase without a parent. A step that returns False ends the build."""

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


class IInt8Calibrator:
    """Only its batches are used: isobit finds the scales in its own way, and neither reads nor writes a cache."""

    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        raise NotImplementedError("a calibrator must define get_batch(names), which returns an address for each")

    def get_batch_size(self) -> int:
        return 1

    def get_algorithm(self) -> CalibrationAlgoType:
        return self._algorithm


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8EntropyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.LEGACY_CALIBRATION


class IStreamReader:
    """An engine's bytes, for `deserialize_cuda_engine`."""

    def read(self, size: int) -> bytes:
        raise NotImplementedError("a subclass of IStreamReader must define read(size)")


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> bytes:
        raise NotImplementedError("a subclass of IStreamReaderV2 must define read(num_bytes, stream)")


class IStreamWriter:
    def write(self, data: bytes) -> int:
        raise NotImplementedError("a subclass of IStreamWriter must define write(data)")


class IGpuAllocator:
    """It is never called, like the four classes that follow. Setting one says why."""


class IGpuAsyncAllocator(IGpuAllocator):
    pass


class IErrorRecorder:
    pass


class IDebugListener:
    pass


class IAlgorithmSelector:
    pass


def bytes_of(source: Any) -> bytes:
    piece = 1 << 26
    if isinstance(source, IStreamReaderV2):
        return b"".join(iter(lambda: bytes(source.read(piece, 0)), b""))
    if isinstance(source, IStreamReader):
        return b"".join(iter(lambda: bytes(source.read(piece)), b""))
    return source if isinstance(source, bytes) else memoryview(source).tobytes()


def read_batches(
    calibrator: IInt8Calibrator, inputs: Mapping[str, tuple[str, Sequence[int]]]
) -> list[dict[str, _core.Tensor]]:
    """`inputs` has each one's type and shape. A batch is copied at once, since the next may take its memory."""
    batches = []
    while addresses := calibrator.get_batch(list(inputs)):
        if len(addresses) != len(inputs) or not all(map(int, addresses)):
            raise Error(f"get_batch returned {addresses}; return an address for each of {list(inputs)}, or None")
        batches.append({x: _core.read_address(int(at), *inputs[x]) for x, at in zip(inputs, addresses, strict=True)})
    return batches


@contextlib.contextmanager
def progress_for(monitor: IProgressMonitor | None) -> Iterator[Progress]:
    phase, steps = None, 0

    def finish() -> None:
        if monitor is not None and phase is not None:
            monitor.phase_finish(phase)

    def report(stage: str, done: int, total: int) -> None:
        nonlocal phase, steps
        if monitor is None:
            return
        if stage != phase or done < steps:
            finish()
            phase, steps = stage, 0
            monitor.phase_start(stage, None, total)
        while steps < done:
            steps += 1
            if monitor.step_complete(stage, steps - 1) is False:
                raise Error("the progress monitor has ended the build; return True from step_complete to go on")

    try:
        yield report
    finally:
        finish()
