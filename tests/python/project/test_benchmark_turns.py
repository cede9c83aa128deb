"""A benchmark's rows must not use the GPU while another row is timed."""

import fcntl
import itertools
import signal
import types

import pytest

from benchmarks import measuring
from benchmarks.measuring import Settings, Turn


@pytest.fixture
def turn(tmp_path):
    yield Turn(Settings("cuda", None, "fp16", "fast", False, "torchscript", 1, 1, 1, False, 600, tmp_path))
    signal.alarm(0)


def others_may(folder):
    with (folder / "lock").open("a") as file:
        for action, mode in (("measure", fcntl.LOCK_EX), ("prepare", fcntl.LOCK_SH)):
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            return action
    return "wait"


def test_a_cold_build_leaves_the_gpu_only_while_it_compiles(turn, tmp_path):
    for event, expected in [
        (("reading the model", 0, 1), "prepare"),
        (("compiling kernels", 0, 2), "measure"),
        (("compiling kernels", 1, 2), "measure"),
        (("compiling kernels", 2, 2), "prepare"),
        (("tuning", 0, 1), "wait"),
        (("compiling kernels", 0, 1), "wait"),
    ]:
        turn.progress(*event)
        assert others_may(tmp_path) == expected, event


def test_a_warm_build_does_not_upload_during_a_measurement(turn, tmp_path):
    turn.progress("scheduling", 1, 1)
    assert others_may(tmp_path) == "prepare"
    turn.take()
    assert others_may(tmp_path) == "wait"


def test_every_wait_for_the_gpu_is_counted(turn, monkeypatch):
    monkeypatch.setattr(measuring, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__))
    turn.progress("compiling kernels", 2, 2)
    turn.take()
    turn.take()
    assert turn.waited == 2
