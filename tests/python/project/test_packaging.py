"""Installed outside the checkout, from a wheel or from a git URL, isobit builds and runs a model."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from native import LENET, SYSTEM_LIBRARIES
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
    run("venv/bin/isobit", "build", LENET, "-o", "lenet5.isobit", folder=folder)
    assert "scores" in run("venv/bin/isobit", "run", "lenet5.isobit", folder=folder)
    assert "PASSED" in run("venv/bin/isobit-exec", "--loadEngine=lenet5.isobit", "--duration=0", folder=folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """What `make wheel` makes of the source archive; or $ISOBIT_WHEEL, to test one that is about to be released."""
    if given := os.environ.get("ISOBIT_WHEEL"):
        return Path(given).absolute()
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, folder=folder)
    run("tar", "--extract", "--strip-components=1", "--file", *folder.glob("*.tar.gz"), folder=folder)
    run("make", "wheel", f"PYTHON={sys.executable}", folder=folder)
    (made,) = folder.glob("dist/*.whl")
    return made


def test_from_a_wheel(wheel, tmp_path):
    assert "-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked := tmp_path / "unpacked")
        assert all(name.startswith(("isobit/", "isobit-")) for name in archive.namelist())
    entry_points = next(unpacked.glob("*/entry_points.txt")).read_text()
    assert "[torch_dynamo_backends]\nisobit = isobit.torch._backend:backend" in entry_points
    binaries = [path for path in unpacked.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")]
    assert sorted(path.name.partition(".")[0] for path in binaries) == ["_core", "isobit-exec", "libisobit"]
    # Only the core holds the GPU's kernel templates.
    assert [path.name for path in binaries if b"__syncthreads" in path.read_bytes()] == ["libisobit.so"]
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", *binaries, folder=ROOT))
    assert {library for library in needed if not library.startswith(SYSTEM_LIBRARIES)} == {"libisobit.so"}

    install_and_use(f"{wheel}[cu13,serve]", tmp_path)
    run("venv/bin/isobit", "build", "lenet5.isobit", "--target", "sm_90", "-o", "gpu.isobit", folder=tmp_path)
    run("venv/bin/isobit-exec", f"--onnx={LENET}", "--target=sm_90", "--skipInference", folder=tmp_path)
    run("venv/bin/python", "-c", "import isobit._serve.server, httptools, uvloop", folder=tmp_path)
    prefix = run("venv/bin/isobit", "--prefix", folder=tmp_path).strip()
    cmake = Path(sys.executable).with_name("cmake")
    run(cmake, "-S", ROOT / "examples", "-B", "examples", f"-DCMAKE_PREFIX_PATH={prefix}", folder=tmp_path)
    run(cmake, "--build", "examples", folder=tmp_path)
    for program in ("classify_c", "classify_cpp"):
        assert "read as 1" in run(f"examples/{program}", "lenet5.isobit", "cpu", folder=tmp_path)


def test_from_a_git_url(tmp_path):
    commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
    install_and_use(f"git+{ROOT.as_uri()}@{commit}", tmp_path)
