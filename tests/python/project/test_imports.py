"""No module of the package imports itself by way of others, not even inside a function or for its types."""

import ast
import graphlib

import pytest

from paths import ROOT


def imports_of_each_module(folder):
    """`from package import name` is an import of that submodule if there is one, and otherwise of the package."""
    files = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*.py")
    }
    modules = {*files, f"{folder.name}._core"}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in modules else node.module for name in names)

    return {name: modules.intersection(imported(path)) for name, path in files.items()}


def test_the_package_has_no_circle():
    imports = imports_of_each_module(ROOT / "python/isobit")
    assert "isobit._engine" in imports["isobit._build"]
    graphlib.TopologicalSorter(imports).prepare()


def test_a_circle_through_a_function_is_found(tmp_path):
    (tmp_path / "a.py").write_text(f"from {tmp_path.name} import b")
    (tmp_path / "b.py").write_text(f"def f():\n    from {tmp_path.name}.a import g")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of_each_module(tmp_path)).prepare()
