"""The links of the README and the docs lead somewhere, and their snippets run as a reader would run them."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import isobit
import mxnet_files
import native
from benchmarks import seeded, serving_client
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
X = seeded.normal("image", (1, 3, 224, 224))
# Commands that something else runs.
ELSEWHERE = {
    "make ": ".ci/run",
    "pip install": "test_packaging.py",
    "isobit_tests ": "ctest, but for the sweeps",
} | ({} if shutil.which("nvcc") and isobit.gpu_architecture() else {"nvcc ": "a machine with a GPU"})
if not isobit.gpu_architecture():
    ELSEWHERE["python tests/python/support/fuzz.py --count 2000 --target cuda"] = "a machine with a GPU"
# Its snippets need a Ray cluster, which test_ray.py keeps from the network.
ON_RAY = "production.md"
SERVE = "isobit serve "


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def classifier(scale=1.0):
    g = graphs.Graph()
    features = g.Relu(g.Conv(g.input("x", ["batch", 3, 224, 224]), g.weights(8, 3, 8, 8, fan_in=192), strides=[8, 8]))
    return g.model(y=g.linear(g.Mul(g.Flatten(g.GlobalAveragePool(features)), scale), 8, 1000))


def write_files(folder):
    """A checkout, and what the pages take for the reader's own files."""
    for name in native.run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    onnx.save(classifier(2.0), folder / "model.onnx")
    onnx.save(classifier(3.0), folder / "retrained.onnx")
    np.savez(folder / "inputs.npz", x=X)
    X.tofile(folder / "typical.bin")
    g = graphs.Graph()
    features = g.Conv(g.input("x", ["batch", 3, 224, 224]), g.weights(8, 3, 7, 7, fan_in=147), strides=[7, 7])
    onnx.save(g.model(y=g.Squeeze(features)), folder / "squeezed.onnx")
    g = graphs.Graph()
    onnx.save(g.model(audio=g.RandomNormalLike(g.input("text", ["batch", 5]))), folder / "voice.onnx")
    pool = mxnet_files.node("Pooling", "pool", 0, global_pool=True, pool_type="avg", kernel=(1, 1))
    nodes = [mxnet_files.variable("data"), pool, mxnet_files.node("softmax", "softmax", 1, axis=1)]
    mxnet_files.checkpoint(folder, nodes)
    native.run(
        "c++", "-shared", "-fPIC", "-Iinclude", "-xc++", "examples/plugin/reglu.cu", "-o", "libmine.so", cwd=folder
    )
    shutil.copy(folder / "libmine.so", folder / "libreglu.so")
    (folder / "bin").mkdir()
    (folder / "bin/isobit").write_text(f'#!/bin/sh\nexec {sys.executable} -m isobit "$@"\n')
    (folder / "bin/isobit").chmod(0o755)
    (folder / "bin/isobit-exec").symlink_to(native.built("isobit-exec"))


def names_for(page):
    """What the pages take for the reader's own variables."""
    import torch

    names = {"isobit": isobit, "np": np, "torch": torch, "x": X, "x0": X, "x1": -X, "images": X.repeat(8, axis=0)}
    names |= {"batch_of_1": X, "batch_of_2": X.repeat(2, axis=0)}
    names["three_texts"] = {"text": np.zeros((3, 5), np.float32)}
    names["engine"] = isobit.build("model.onnx", tune="none")
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    names["model"] = (
        classifier() if page.name == "operators.md" else torch.nn.Sequential(*layers, torch.nn.Linear(8, 1000))
    )
    return names


def run_shell(text):
    lines = [line for line in text.splitlines() if not line.startswith((*ELSEWHERE, SERVE))]
    native.run("bash", "-ec", "\n".join(lines))


def run_block(language, text, names, servers):
    """A server stays for the rest of its page, on a free port that stands in for the page's own."""
    if language == "python":
        exec(text.replace("127.0.0.1:8000", f"127.0.0.1:{names.get('_port')}"), names)
    elif language == "sh":
        run_shell(text)
        for line in re.findall(f"^{SERVE}(.*)", text, re.MULTILINE):
            names["_port"] = servers.enter_context(serving_client.running(*shlex.split(line, comments=True))).port
    elif language in ("c", "cpp"):
        compiler = ["cc", "-std=c99", "-xc"] if language == "c" else ["c++", "-std=c++20", "-xc++"]
        link = ["-shared", "-fPIC", f"-L{native.BUILD}", "-lisobit", "-Wl,--no-undefined", "-o", "snippet.so"]
        native.run(*compiler, "-Wall", "-Werror", "-Iinclude", "-", *link, input=text)
    elif language == "cmake":
        Path("service").mkdir()
        start = (
            "cmake_minimum_required(VERSION 3.22)\nproject(service C)\nadd_executable(service ../examples/classify.c)\n"
        )
        Path("service/CMakeLists.txt").write_text(start + text)
        run_shell('cmake -S service -B service -DCMAKE_PREFIX_PATH="$HOME/.local"\ncmake --build service')
    else:
        assert language in ("proto", "text", "json"), f"nothing runs a block of {language}"


@pytest.mark.full
@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p) and p.name != ON_RAY], ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
    names = names_for(page)
    with contextlib.ExitStack() as servers:
        for language, text in blocks_of(page):
            run_block(language, text, names, servers)
