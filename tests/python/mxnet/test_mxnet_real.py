"""Against the real MXNet 1.9.1, which needs an environment of its own with Python 3.11."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import isobit
from bits import assert_same_bits, relative_error
from mxnet_files import OPERATOR_CASES, assert_matches_mxnet, recording
from paths import SUPPORT

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """ISOBIT_MXNET names a folder that mxnet_checkpoints.py has filled, for a machine that cannot install MXNet."""
    if "ISOBIT_MXNET" in os.environ:
        return Path(os.environ["ISOBIT_MXNET"])
    python = shutil.which("python3.11") or pytest.skip("MXNet needs python3.11")
    folder = tmp_path_factory.mktemp("mxnet")
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv" / "bin" / "python"
    for packages in (["mxnet==1.9.1", "numpy<1.24"], ["--no-deps", "mlxtend==0.25.0"]):
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
    subprocess.run([python, SUPPORT / "mxnet_checkpoints.py", folder], check=True)
    shutil.rmtree(folder / "venv")
    return folder


def test_operators(folder):
    for case in OPERATOR_CASES:
        assert_matches_mxnet(folder / case, "cpu")


@pytest.mark.parametrize("name", ["lenet5", "resnet18_v2"])
def test_networks_match_mxnet(target, folder, name, record_property):
    inputs, expected = recording(folder / name)
    [(output, values)] = expected.items()
    path = folder / f"{name}-symbol.json"
    actual = isobit.build(path, target=target, tune="none").run(inputs)
    record_property("relative error", error := relative_error(actual[output], values))
    assert error < 1e-5
    assert_same_bits(isobit.build(path, target="cpu", shapes={"data": inputs["data"].shape}).run(inputs), actual)


def test_a_trained_lenet5_keeps_its_accuracy_in_float16(target, folder, record_property):
    inputs, expected = recording(folder / "lenet5")
    labels = np.load(folder / "labels.npy")
    actual = isobit.build(folder / "lenet5-symbol.json", target=target, precision="fp16", tune="none").run(inputs)
    ours, theirs = (int((outputs["softmax_output"].argmax(1) == labels).sum()) for outputs in (actual, expected))
    record_property("right", f"{ours} in float16 and {theirs} in MXNet, of {len(labels)}")
    assert theirs > 0.9 * len(labels)
    assert abs(ours - theirs) <= 0.001 * len(labels)
