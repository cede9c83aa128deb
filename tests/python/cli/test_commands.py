"""The command `isobit`, the demo and the benchmark, each run as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits
from paths import ROOT

X = seeded.normal("x", (3, 8))


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    onnx.save(graphs.dense(), "dense.onnx")
    np.save("x.npy", X)
    np.savez("inputs.npz", x=X)


def python(*arguments, status=0):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def command(line, status=0):
    return python("-m", "isobit", *line.split(), status=status)


def test_build_then_run(target):
    built = json.loads(command(f"build dense.onnx --target {target} --precision fp16 --json").stdout)
    engine = isobit.build("dense.onnx", target=target, precision="fp16")
    expected = engine.run({"x": X})["y"]
    assert (built["file"], built["fingerprint"]) == ("dense.isobit", engine.fingerprint)
    ran = json.loads(command(f"run dense.isobit --target {target} --inputs inputs.npz -o y.npz --json").stdout)
    assert ran["outputs"] == [{"name": "y", "dtype": "float32", "shape": [3, 5], "digest": isobit.digest(expected)}]
    assert_same_bits(np.load("y.npz")["y"], expected)
    Path("dense.isobit").rename("dense.engine")
    assert isobit.digest(expected) in command(f"run dense.engine --target {target} --inputs x=x.npy").stdout


def test_random_inputs_take_the_profile_and_say_so():
    result = command("run dense.onnx --target cpu --shapes x=1x8,4x8,9x8 --outputs matmul0_out --json")
    shapes = {y["name"]: y["shape"] for y in json.loads(result.stdout)["outputs"]}
    assert shapes == {"y": [4, 5], "matmul0_out": [4, 5]}
    assert "random" in result.stderr


def test_the_seed_of_random_operators():
    g = graphs.Graph()
    onnx.save(g.model(y=g.RandomNormalLike(g.input("x", ["n", 8]))), "noise.onnx")
    command("run noise.onnx --inputs inputs.npz --seed 7 --save y.npy")
    assert_same_bits(np.load("y.npy"), isobit.build("noise.onnx", target="cpu").run({"x": X}, seed=7)["y"])


def test_inspect():
    line = "inspect dense.onnx --target cpu --shapes x=2x8 --shapes x=4x8,5x8,6x8"
    engine = isobit.build("dense.onnx", target="cpu", shapes=[{"x": (2, 8)}, {"x": [(4, 8), (5, 8), (6, 8)]}])
    assert json.loads(command(f"{line} --json").stdout) == engine.describe()
    text = command(line).stdout
    for part in ("Inputs", "Outputs", "[6, 8]", "Kernels", "matmul0", "relu2", "Memory plan"):
        assert part in text


def test_inspect_compares_two_engines():
    model = graphs.convnet()
    for name, options in {"a": {}, "seeded": {"schedule_seed": 1}, "half": {"precision": "fp16"}}.items():
        isobit.build(model, target="cpu", **options).save(f"{name}.isobit")
    text = command("inspect a.isobit a.isobit --target cpu").stdout
    assert "must give the same bits" in text
    assert "No kernel differs" in text
    compared = json.loads(command("inspect a.isobit seeded.isobit --target cpu --json").stdout)
    kernels = isobit.load("seeded.isobit", target="cpu").describe()["kernels"]
    differing = [kernel for difference in compared["differences"] for kernel in difference["b"]]
    assert compared["same_bits"]
    assert differing
    assert all(kernel == kernels[kernel["index"]] | {"index": kernel["index"]} for kernel in differing)
    assert "the precision is model and fp16" in command("inspect a.isobit half.isobit --target cpu", status=1).stdout
    text = command("inspect a.isobit dense.onnx --target cpu", status=1).stdout
    assert "nodes or weights differ" in text
    assert "matmul0" in text


def test_bench(target):
    line = f"bench dense.onnx --target {target} --samples 3 --runs 2 --profile"
    result = json.loads(command(f"{line} --json").stdout)
    assert sorted(result["samples_ms"])[1] == result["median_ms"] > 0
    assert {"floor_ms" in kernel for kernel in result["kernels"]} == {target == "cuda"}
    assert "MatMul" in command(line).stdout


def test_bench_writes_a_trace(target):
    onnx.save(graphs.encoder(), "encoder.onnx")
    line = f"bench encoder.onnx --target {target} --tune none --samples 1 --runs 1 --profile --trace trace.json --json"
    kernels = json.loads(command(line).stdout)["kernels"]
    events = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    microseconds = [1e3 * kernel["ms"] for kernel in kernels]
    assert [event["cat"] for event in events] == [kernel["kind"] for kernel in kernels]
    assert [event["dur"] for event in events] == pytest.approx(microseconds, abs=1e-3)
    assert [event["ts"] for event in events] == pytest.approx(np.cumsum([0, *microseconds[:-1]]), abs=0.1)
    assert any("MatMul" in event["name"] for event in events)


def test_calibration_reads_every_sample_and_names_the_nodes():
    np.save("large.npy", X * 1e6)
    line = "build dense.onnx --target cpu --precision fp16 --calibrate inputs.npz --calibrate x=large.npy --json"
    result = command(f"{line} --calibrate x=x.npy")
    engine = isobit.build("dense.onnx", target="cpu", precision="fp16", calibrate={"x": X * 1e6})
    assert json.loads(result.stdout)["fingerprint"] == engine.fingerprint
    assert "'matmul0' (MatMul)" in result.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build absent.onnx", "absent.onnx"),
        ("build dense.onnx --save dense.onnx", "overwrite"),
        ("build dense.onnx --precision fp8", "fp8"),
        ("build dense.onnx --shapes x=3by8", "NAME=1x3x224x224"),
        ("build dense.onnx --workspace lots", "--workspace"),
        ("build dense.onnx --frobnicate", "frobnicate"),
        ("build dense.onnx --precision fp16 --calibrate x.npy", "--calibrate"),
        ("bench dense.onnx --trace absent/trace.json", "absent"),
        ("run dense.isobit --precision fp16", "--precision"),
        ("run dense.onnx --inputs x.npy", "NAME=FILE.npy"),
        ("run dense.onnx --inputs x=absent.npy", "absent.npy"),
        ("run dense.onnx --inputs x=dense.onnx", "NumPy"),
        ("run dense.onnx --inputs x=x.npy --shapes x=2x8", "[3, 8]"),
    ],
)
def test_bad_input_has_status_2(line, cause):
    result = command(line, status=2)
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout


def test_the_demo_reads_digits_with_neither_torch_nor_onnx(monkeypatch):
    for package in ("torch", "onnx"):
        Path(f"{package}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    text = python(ROOT / "examples/demo.py").stdout
    assert int(text.partition(" of 200 held-out")[0].split()[-1]) >= 190
    assert "Every build and every batch size gives the same bits" in text
    assert "ROUNDING: isobit differs" in text
    assert "<h1>Rounding</h1>" in Path("report.html").read_text()


@pytest.mark.parametrize("shape", [("batch", 8), (3, 8)], ids=["dynamic", "static"])
def test_the_demo_takes_another_model(shape):
    onnx.save(graphs.dense(shape), "own.onnx")
    assert "gives the same bits" in python(ROOT / "examples/demo.py", "own.onnx").stdout


def test_the_benchmark_measures_isobit_and_a_peer(target):
    arguments = f"-m benchmarks lenet5 --target {target} --batches 2 --samples 1 --profile --json results.json"
    text = python(*arguments.split()).stdout
    rows = {row["runner"]: row for row in json.loads(Path("results.json").read_text())["rows"]}
    assert rows.keys() == {"isobit", {"cpu": "onnxruntime", "cuda": "eager"}[target]}
    assert rows["isobit"]["kernels"]
    assert "geometric mean" in text


def test_the_benchmark_outlives_a_failing_row():
    text = python(
        *["-m", "benchmarks", "lenet5", "--target", "cpu", "--batches", "1", "--tune", "wrongly"], status=1
    ).stdout
    assert "isobit: FAILED" in text
    assert "onnxruntime: FAILED" not in text
