"""The examples build outside the tree against the installed package, and run with neither Python nor NVRTC."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import isobit
import native
from bits import assert_same_bits
from paths import ROOT

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
COMPILERS = [
    ("cc", "c++"),
    *(pytest.param(pair, marks=pytest.mark.full) for pair in [("gcc-11", "g++-11"), ("clang", "clang++")]),
]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    native.built("isobit-exec")
    folder = tmp_path_factory.mktemp("installed")
    native.run(CMAKE, "--install", native.BUILD, "--component", "native", "--prefix", folder / "first", "--strip")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module", params=COMPILERS, ids=lambda pair: pair[1])
def examples(request, prefix, tmp_path_factory):
    if not all(map(shutil.which, request.param)):
        pytest.skip(f"{request.param[1]} is not installed")
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", folder / "source")
    strict = "-Wall -Wextra -Wpedantic -Werror"
    tools = {"CC": request.param[0], "CXX": request.param[1], "CFLAGS": f"-std=c99 {strict}", "CXXFLAGS": strict}
    native.run(CMAKE, "-S", folder / "source", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", env=os.environ | tools)
    native.run(CMAKE, "--build", folder)
    return folder


def check_example(program, target, folder):
    engine = isobit.build(native.LENET, target=target, precision="fp16", tune="none")
    engine.save(folder / "lenet5.isobit")
    image = np.zeros((1, 1, 28, 28), np.float32)
    image[0, 0, 4:24, 13:16] = 1
    environment = os.environ | {"LD_DEBUG": "files", "ISOBIT_CACHE": str(folder / "empty")}
    result = native.run(program, folder / "lenet5.isobit", target, env=environment)
    verdict, *scores = result.stdout.splitlines()
    assert verdict == f"read as 1 on {engine.target}"
    assert_same_bits(np.float32([list(map(float.fromhex, scores))]), engine.run({"image": image})["scores"])
    loaded = {Path(file).name for file in re.findall(r"file=(\S+)", result.stderr)}
    assert any(name.startswith("libisobit.so") for name in loaded)
    assert ("libcuda.so.1" in loaded) == (target == "cuda")
    assert not [name for name in loaded if "python" in name or "nvrtc" in name]
    assert "missing.isobit" in native.run(program, "missing.isobit", status=2).stderr


@pytest.mark.parametrize("name", ["classify_c", "classify_cpp"])
def test_an_example_runs_a_saved_engine(examples, name, target, tmp_path):
    check_example(examples / name, target, tmp_path)


def test_a_project_in_c_alone_finds_a_later_release_than_it_asks_for(prefix, tmp_path):
    shutil.copy(ROOT / "examples/classify.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(service C)\nfind_package(isobit 0.0.1 REQUIRED)\n"
        "add_executable(service classify.c)\ntarget_link_libraries(service isobit::isobit)\n"
    )
    native.run(CMAKE, "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    native.run(CMAKE, "--build", tmp_path / "build")
    check_example(tmp_path / "build/service", "cpu", tmp_path)


def test_the_package_holds_nothing_else(prefix):
    files = {path.name for path in prefix.rglob("*") if path.is_file() and not path.is_symlink()}
    headers = {path.name for path in (ROOT / "include/isobit").iterdir()}
    config = {name for name in files if re.fullmatch(r"isobit-config.*\.cmake", name)}
    assert files - config == {*headers, "isobit-exec", f"libisobit.so.{isobit.__version__}"}
    targets = re.findall(r"add_library\((\S+)", next(prefix.rglob("isobit-config.cmake")).read_text())
    assert targets == ["isobit::isobit"]
    assert native.run(prefix / "bin/isobit-exec", "--version").stdout == f"isobit-exec {isobit.__version__}\n"


def test_the_library_exports_what_the_headers_declare_and_nothing_else(prefix):
    library = next(prefix.rglob("libisobit.so"))
    table = native.run("nm", "--dynamic", "--demangle", library).stdout
    assert not re.findall(r" U (isobit.*)", table)
    exported = {re.sub(r"\[abi:\w+\]|\(.*", "", name) for name in re.findall(r"^\w+ \w (.*)", table, re.MULTILINE)}

    declared = {f"{what} for isobit::Error" for what in ("typeinfo", "typeinfo name", "vtable")}
    declared |= set(re.findall(r"^ISOBIT_C_.*?(\w+)\(", (prefix / "include/isobit/isobit.h").read_text(), re.MULTILINE))
    for header in prefix.rglob("*.hpp"):
        text = re.sub(r" *//.*", "", header.read_text())
        declared |= {f"isobit::{name}" for name in re.findall(r"^ISOBIT_API .*?(\w+)\(", text, re.MULTILINE)}
        for owner, body in re.findall(r"ISOBIT_API (\w+) \{(.*?)^\};", text, re.MULTILINE | re.DOTALL):
            members = re.findall(r"^  (?! )[^{;(]*?(operator=|~?\w+)\([^;{]*?\)[ a-z]*;", body, re.MULTILINE)
            declared |= {f"isobit::{owner}::{name}" for name in members}
    assert exported == declared
    dynamic = native.run("readelf", "--dynamic", library).stdout
    assert "NODELETE" in dynamic
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    assert all(name.startswith(native.SYSTEM_LIBRARIES) for name in needed)
