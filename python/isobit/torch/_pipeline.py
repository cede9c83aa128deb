"""The way from a module to a compiled one."""

import dataclasses
import functools
import inspect
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from isobit import _core, _options
from isobit._core import Error
from isobit.torch import _calibration, _export, _in_place, _plugins, _report, _stored
from isobit.torch._assemble import Assembly, Part
from isobit.torch._export import Arguments
from isobit.torch._input import Input
from isobit.torch._layout import layout_of
from isobit.torch._layout_variants import LayoutVariants
from isobit.torch._module import CompiledModule, EngineCall
from isobit.torch._partition import Partition
from isobit.torch._runtime import Runtime
from isobit.torch._selection import Selection
from isobit.torch._settings import Settings
from isobit.torch._signature import Port, Signature
from isobit.torch._sizes import Sizes, is_variable


def compile_module(
    module: Any,
    examples: Arguments | None,
    settings: Settings,
    old: list[Runtime] | None = None,
    progress: _options.Progress | None = None,
    samples: Sequence[Arguments] = (),
) -> Any:
    device = _export.choose_device(module, examples, settings.device)
    arguments = None if examples is None else _export.describe(examples)
    program = _export.to_program(module, arguments, device)
    return compile_program(program, arguments, _parameters(module, program), device, settings, old, progress, samples)


def compile_program(
    program: ExportedProgram,
    arguments: Arguments | None,
    parameters: list[str],
    device: torch.device,
    settings: Settings,
    old: list[Runtime] | None = None,
    progress: _options.Progress | None = None,
    samples: Sequence[Arguments] = (),
) -> Any:
    """With `old`, each engine is a refit of the one in its place."""
    kept = [Selection("", settings.torch_executed_ops)]
    with _export.quietly():
        functional = _export.decompose(program, kept)
        source = functional.module(check_guards=False)
    drop_idle_nodes(source.graph)
    sizes = Sizes(source.graph, functional.range_constraints)
    if arguments is not None:
        _apply_ranges(source.graph, sizes, functional.call_spec.in_spec, arguments)
    partition = Partition(source.graph, sizes, device, settings)

    summary = _report.summary(partition)
    if settings.dryrun:
        _tell(_report.details(partition), settings.dryrun)
    if settings.require_full_compilation and partition.fallbacks():
        raise Error(f"require_full_compilation is set, and PyTorch would run {_report.fallbacks(partition)}.")
    if settings.dryrun:
        return source
    if _report.is_surprising(partition):
        warnings.warn(summary, stacklevel=2)
    logging.getLogger("isobit").info("%s", summary)

    assembly = Assembly(source, partition, device)
    parts = list(assembly.parts.values())
    if old is not None and len(old) != len(parts):
        raise Error(f"the new module has {len(parts)} engines and the old one {len(old)}; compile it instead")
    deciding = _in_place.inputs_whose_layout_matters(program)
    signature, variants = _signature(program, partition, parameters, device, deciding), None
    on_cpu = functools.partial(_build_for_samples, assembly, settings)
    seen = _calibration.by_engine(assembly, signature, samples, on_cpu) if samples and parts else {}
    calls = {
        part.name: _build_part(
            assembly, part, device, settings, old[i] if old else None, progress, seen.get(part.name, [])
        )
        for i, part in enumerate(parts)
    }
    root = fx.GraphModule(assembly.attributes | calls, assembly.graph)
    if deciding:
        again = functools.partial(
            compile_program,
            arguments=None,
            parameters=parameters if samples else [],
            device=device,
            settings=settings,
            samples=samples,
        )
        frozen = [node.target for node in partition.weights]
        variants = LayoutVariants(program, frozen, signature, list(deciding), again)
    return CompiledModule(root, signature, summary, settings, arguments, variants)


def _tell(text: str, dryrun: bool | str) -> None:
    print(text)
    if isinstance(dryrun, str):
        Path(dryrun).write_text(text + "\n", encoding="utf-8")


def _parameters(module: Any, program: ExportedProgram) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]]
    if isinstance(module, ExportedProgram):
        return list(program.module_call_graph[0].signature.forward_arg_names or ())
    parameters = inspect.signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def drop_idle_nodes(graph: fx.Graph) -> None:
    """Aliases, and checks that repeat the types of the trace, which every call is checked against."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _apply_ranges(graph: fx.Graph, sizes: Sizes, in_spec: Any, arguments: Arguments) -> None:
    """An Input with a range narrows the trace's. An example of one shape only says what is typical."""
    try:
        specs = in_spec.flatten_up_to(arguments)
    except ValueError as error:
        raise Error(f"the inputs are not those that the program was exported with: {error} Pass such ones.") from None
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs, strict=True):
        if not isinstance(spec, Input):
            continue
        traced, name = node.meta["val"], spec.name or node.name
        if not isinstance(traced, torch.Tensor) or traced.dtype != spec.dtype or traced.dim() != len(spec.opt_shape):
            raise Error(f"input '{name}' is given as {spec}, and was exported as {traced}; export it again")
        for axis, term in enumerate(sizes.shape(traced)):
            least, typical, most = spec.min_shape[axis], spec.opt_shape[axis], spec.max_shape[axis]
            variable = sizes.variables[term[1]] if is_variable(term) else None
            if variable is None and not isinstance(term, int):
                continue
            low, high = (term, term) if variable is None else (variable.least, variable.most)
            if max(least, min(low, 1)) < low or most > high:
                raise Error(
                    f"axis {axis} of input '{name}' is to go from {least} to {most}, and the trace of the module holds "
                    f"only from {low} to {high}. Narrow the Input, or export the module with that axis dynamic."
                )
            if variable is not None:
                variable.typical = typical
                if least != most:
                    variable.least, variable.most = least, most


def _build_for_samples(assembly: Assembly, settings: Settings, part: Part) -> _core.Engine:
    cpu = torch.device("cpu")
    options = Settings(threads=settings.threads).build_options(cpu)
    options.set_plugins(_plugins.handles(assembly.plugins(part), cpu))
    return assembly.program(part).build(options, _options.report, None)


def _build_part(
    assembly: Assembly,
    part: Part,
    device: torch.device,
    settings: Settings,
    old: Runtime | None,
    progress: _options.Progress | None,
    samples: _calibration.Samples,
) -> EngineCall:
    program, plugins = assembly.program(part), assembly.plugins(part)
    engine: _core.Engine
    if old is None:
        options = settings.build_options(device)
        options.state = assembly.state(part)
        options.set_plugins(_plugins.handles(plugins, device))
        options.calibrate = samples
        engine = program.build(options, _options.report, progress)
    else:
        engine = program.refit(old.engine, samples, _options.report)
    description = {
        "format": _stored.FORMAT,
        "inputs": assembly.types(part.inputs),
        "outputs": assembly.types(part.outputs),
        "plugins": plugins,
        "target": device.type,
        "arithmetic": engine.arithmetic,
        "settings": dataclasses.asdict(dataclasses.replace(settings, engine_cache_dir=None)),
    }
    return EngineCall(Runtime(engine, device), json.dumps(description))


def _signature(
    program: ExportedProgram,
    partition: Partition,
    parameters: list[str],
    device: torch.device,
    deciding: dict[int, bool],
) -> Signature:
    sizes = partition.sizes
    ports: list[Port] = []
    for node in partition.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            port = Port(node.name, value.dtype, sizes.shape(value), value.device, is_mutated=node in partition.mutated)
            ports.append(
                dataclasses.replace(port, layout=layout_of(value), needs_layout=deciding.get(len(ports), False))
            )
        elif isinstance(value, torch.SymInt):
            ports.append(Port(node.name, shape=[sizes.term(value)] if sizes.has_term(value) else []))
        else:
            ports.append(Port(node.name, value=value))
    ranges = {position: (variable.least, variable.most) for position, variable in enumerate(sizes.variables)}
    with _export.quietly():
        guards = getattr(program.module(), "_guards_fn", None) if program._guards_code else None
    in_spec, out_spec = program.call_spec
    typical = {position: variable.typical for position, variable in enumerate(sizes.variables)}
    return Signature(ports, ranges, typical, device, in_spec, out_spec, parameters, guards)
