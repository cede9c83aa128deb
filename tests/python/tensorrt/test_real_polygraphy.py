"""The real Polygraphy, with isobit.tensorrt as its TensorRT; and its flags, given to isobit's own commands."""

import os
import re
import sys
import warnings
from pathlib import Path

import onnx
import pytest
import typer.main

import graphs
import isobit
import native
from isobit.cli import commands, polygraphy
from paths import SUPPORT


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    onnx.save(graphs.convnet(), "convnet.onnx")
    onnx.save(graphs.dense(), "dense.onnx")


def run(line):
    program = "polygraphy" if isobit.gpu_architecture() else SUPPORT / "polygraphy_on_host.py"
    return native.run(sys.executable, "-m", "isobit.tensorrt", program, *line.split()).stdout


@pytest.mark.parametrize(
    "line",
    [
        "convnet.onnx --fp16 --atol 2e-2 --rtol 2e-2",
        "dense.onnx --trt-outputs mark all --onnx-outputs mark all --input-shapes x:[3,8] --trt-min-shapes x:[1,8] "
        "--trt-opt-shapes x:[3,8] --trt-max-shapes x:[4,8] --allocation-strategy runtime -vv",
        "convnet.onnx --int8 --fp16 --iterations 2 --check-error-stat mean --atol 0.1",
        "dense.onnx --fp16 --precision-constraints obey --layer-precisions matmul0:float32 add1:float32 relu2:float32",
    ],
)
def test_run_agrees_with_onnx_runtime(line):
    assert "Pass Rate: 100.00%" in run(f"run {line} --trt --onnxrt --builder-optimization-level 0")


def test_convert_inspect_and_run_an_engine():
    run("convert dense.onnx --fp16 --tensor-dtypes y:float16 -o dense.engine")
    assert isobit.load("dense.engine").outputs[0].dtype == "float16"
    assert "matmul0 + add1" in run("inspect model dense.engine --show layers")
    assert "PASSED" in run("run dense.engine --trt")


@pytest.mark.parametrize(("tool", "name"), [("run", "check"), ("debug reduce", "reduce")])
def test_each_flag_works_or_gets_its_reason(tool, name):
    command = typer.main.get_command(commands.app).commands[name]
    own = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", run(f"{tool} --help"), re.MULTILINE)
    flags = {flag for line in listed for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line)} - {"--check-inference"}
    assert len(flags) > 30
    ignored = polygraphy._IGNORED | polygraphy._IGNORED_BY_REDUCE
    for flag in flags:
        if polygraphy._ALIASES.get(flag, flag) not in polygraphy._REFUSED:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                words = polygraphy._rewritten([f"{flag}=x:float32"], ignored)
            assert len(caught) == 1 or words[0].partition("=")[0] in own, flag
