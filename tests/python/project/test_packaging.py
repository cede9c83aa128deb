"""Installed outside the checkout, from a wheel or from a git URL, isobit builds and runs a model."""

import os
import subprocess
import sys
import zipfile

import pytest

from native import SYSTEM_LIBRARIES
from paths import ROOT

pytestmark = pytest.mark.full


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def install_and_use(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    run("venv/bin/pip", "install", requirement, folder=folder)
    run("venv/bin/isobit", "build", ROOT / "examples/lenet5/lenet5.onnx", "-o", "lenet5.isobit", folder=folder)
    assert "scores" in run("venv/bin/isobit", "run", "lenet5.isobit", folder=folder)


def test_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, folder=tmp_path)  # by way of the source archive
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert all(name.startswith(("isobit/", "isobit-")) for name in names)
    (entry_points,) = (zipfile.ZipFile(wheel).read(name) for name in names if name.endswith("entry_points.txt"))
    assert b"[torch_dynamo_backends]\nisobit = isobit.torch._backend:backend" in entry_points
    (extension,) = (name for name in names if name.endswith(".so"))
    dynamic = run("readelf", "--dynamic", zipfile.ZipFile(wheel).extract(extension, tmp_path / "unpacked"), folder=ROOT)
    needed = [line.partition("[")[2] for line in dynamic.splitlines() if "NEEDED" in line]
    assert needed
    assert all(library.startswith(SYSTEM_LIBRARIES) for library in needed)
    install_and_use(f"{wheel}[cu13]", tmp_path)
    run("venv/bin/isobit", "build", "lenet5.isobit", "--target", "sm_90", "-o", "gpu.isobit", folder=tmp_path)


def test_from_a_git_url(tmp_path):
    commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
    install_and_use(f"git+{ROOT.as_uri()}@{commit}", tmp_path)
