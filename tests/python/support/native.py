"""The programs and the library that `make test` builds beside the extension."""

import os
import subprocess

import pytest

from paths import ROOT

BUILD = ROOT / os.environ.get("ISOBIT_BUILD", "build")
LENET = ROOT / "examples/lenet5/lenet5.onnx"
COUNTING_DRIVER = "tests/driver/libcounting_driver.so"
SYSTEM_LIBRARIES = ("libc.", "libm.", "libdl.", "libpthread.", "libstdc++.", "libgcc_s.", "ld-linux")


def built(name):
    if not (BUILD / name).exists():
        pytest.skip(f"{BUILD / name} is not built; `make test` builds it")
    return BUILD / name


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, (result.stdout + result.stderr)[-4000:]
    return result
