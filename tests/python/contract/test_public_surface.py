"""What programs may rely on is in public_surface.txt. A release only adds to it: names, and optional arguments."""

import dataclasses
import difflib
import dis
import enum
import functools
import importlib
import inspect
import pkgutil
import re
from types import SimpleNamespace

import pytest
import typer.main

import isobit
import native
from isobit.cli import commands, polygraphy
from paths import ROOT

# Only isobit makes these, so their constructors are private.
NOT_CONSTRUCTED = {
    "CompiledModule", "DeviceTensor", "Engine", "Report", "Size", "ICudaEngine", "IExecutionContext",
    "INetworkDefinition", "ITensor", "ParserError", "ILayer", "EngineInspector", "Context", "LLM", "Request",
}  # fmt: skip
PROTOCOL = re.compile(r"__(r?(add|sub|mul|floordiv|mod)|bool|call|dlpack\w*|enter|exit|getitem|index|iter|len)__")


def signature_of(function):
    """Without annotations, which Python's versions print differently."""
    if type(function).__module__ == "nanobind":
        return re.sub(r": [\w.]+|self(, )?", "", re.search(r"\(.*?\)", function.__doc__)[0])
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return "(...)"
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def members_of(cls):
    """Those that isobit defines, with the attributes that a constructor sets."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("isobit"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(constructor := vars(base).get("__init__")):
                names |= {step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_") or PROTOCOL.fullmatch(name))


def describe(path, value):
    if isinstance(value, enum.EnumMeta):
        yield from (f"{path}.{name} = {member.value}" for name, member in value.__members__.items())
        yield from (f"{path}.{name}" for name in members_of(value) if name not in value.__members__)
    elif inspect.isclass(value):
        bases = [base.__name__ for base in value.__bases__ if base is not object and base.__name__[0] != "_"]
        made = "" if value.__name__ in NOT_CONSTRUCTED else signature_of(value)
        yield f"class {path}{made}" + "".join(f": {base}" for base in bases if base != "Object")
        for name in members_of(value):
            yield from describe(f"{path}.{name}", getattr(value, name, None))
    elif isinstance(value, SimpleNamespace):
        for name, member in sorted(vars(value).items()):
            yield from describe(f"{path}.{name}", member)
    elif callable(value):
        yield path + signature_of(value)
    else:
        yield path


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_") and found.name != "cli":
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def python_names():
    for module in public_modules(isobit):
        for name in sorted({*module.__all__, *vars(module).keys() & {"__version__"}}):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                yield from describe(f"{module.__name__}.{name}", value)
    for name in members_of(isobit.ray._Replica):
        yield from describe(f"isobit.ray.deployment().{name}", getattr(isobit.ray._Replica, name))


def torch_settings():
    from isobit.torch import _settings

    yield from (f"{field.name}={field.default!r}" for field in dataclasses.fields(_settings.Settings))
    yield from sorted([*_settings._TRANSLATED, *_settings._UNSUPPORTED, *_settings._REASONS])


def isobit_flags():
    root = typer.main.get_command(commands.app)
    for name, command in {"isobit": root, **root.commands}.items():
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                words = [parameter.metavar]
            else:
                words = [
                    *parameter.opts,
                    *([] if parameter.is_flag else ["VALUE..." if parameter.multiple else "VALUE"]),
                ]
            yield " ".join([name, *words, *(["(required)"] if parameter.required else [])])
    yield from (f"check, reduce {alias} as {flag}" for alias, flag in sorted(polygraphy._ALIASES.items()))
    yield from (f"check, reduce {flag} VALUE VALUE..." for flag in sorted(polygraphy._LISTS))
    yield from (f"check, reduce {flag} (ignored)" for flag in sorted(polygraphy._IGNORED))


def exec_flags():
    for line in native.run(native.built("isobit-exec"), "--help").stdout.splitlines():
        if flags := re.match(r" {1,10}(-[\w-]+(?:, *-[\w-]+)*)( [A-Z]{3})?", line):
            yield " ".join(re.findall(r"[\w-]+", flags[1])) + (" VALUE" if flags[2] else "")
    hidden = re.search(r"kWithoutEffect = .*?\}\);", (ROOT / "tools/exec/remarks.cpp").read_text(), re.DOTALL)[0]
    flags = ",".join(re.findall(r'\{"(--[^"]+)"', hidden)).split(",")
    yield from (f"{flag} (ignored)" for flag in sorted(flags))


def c_options():
    return re.findall(r'^ +\{"(\w+)", (?:true|false)', (ROOT / "src/c_api/options.cpp").read_text(), re.MULTILINE)


def declarations(header):
    """In their order, on which initialisers and compiled plugins depend. test_cmake_package.py ties them to exports."""
    text = re.sub(r"//.*", "", header.read_text())
    yield from re.findall(r"^#define \w+ \d+$", text, re.MULTILINE)
    text = re.sub(
        r'^#.*|^extern "C" \{|^\}\s*$|^namespace \w+ \{|\[\[nodiscard\]\]|public:', "", text, flags=re.MULTILINE
    )
    text = re.sub(r"private:[^}]*|ISOBIT_(C_)?API", "", text).replace("ISOBIT_C_RESULT", "isobit_error*")
    for statement in re.split(r"(?<=;)\n|(?<=\})\n", text):
        if statement.strip() and not re.search(r"State[>&]", statement):
            yield " ".join(statement.replace("struct State;", "").split())


SECTIONS = {
    "Python": python_names,
    "settings of isobit.torch.compile": torch_settings,
    "isobit": isobit_flags,
    "isobit-exec": exec_flags,
    "options of isobit_options_set": c_options,
} | {path.name: functools.partial(declarations, path) for path in sorted((ROOT / "include/isobit").iterdir())}


@pytest.mark.usefixtures("mocked_ray")
@pytest.mark.parametrize("section", SECTIONS)
def test_the_public_surface_is_the_listed_one(section):
    text = (ROOT / "tests/data/public_surface.txt").read_text()
    listed = dict(re.findall(r"^\[(.*)\]\n((?:.+\n)*)", text, re.MULTILINE))
    assert listed.keys() == SECTIONS.keys()
    changes = "\n".join(difflib.unified_diff(listed[section].splitlines(), [*SECTIONS[section]()], n=1, lineterm=""))
    assert not changes, f"Keep what programs may use (-). List what is new (+), or make it private.\n{changes}"
