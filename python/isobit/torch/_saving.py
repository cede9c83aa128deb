"""A compiled module as a file of PyTorch's own, which `torch.export.load` or `torch.jit.load` opens too."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from isobit._core import Error
from isobit._options import PathLike
from isobit.torch import _export, _files
from isobit.torch._layout import strides_for
from isobit.torch._module import CompiledModule
from isobit.torch._settings import OUTPUT_FORMATS
from isobit.torch._signature import Port, Signature
from isobit.torch._sizes import UNBOUNDED, evaluate, is_variable


def save(
    module: Any,
    file_path: PathLike,
    *,
    output_format: str = "exported_program",
    inputs: Sequence[Any] | None = None,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    retrace: bool = False,
    dynamic_shapes: Any = None,
    pickle_protocol: int = 2,
) -> None:
    """Writes a module from `compile` or `load`, atomically.

    Args:
        output_format: "exported_program" or "torchscript". A loaded module keeps the format that it has.

    The other arguments have no effect: a compiled module knows its inputs, and is saved with their whole ranges.
    """
    if output_format not in OUTPUT_FORMATS:
        raise Error(f"output_format={output_format!r} is not known; use one of {', '.join(map(repr, OUTPUT_FORMATS))}")
    if isinstance(module, CompiledModule):
        module = module._as_script() if output_format == "torchscript" else _to_program(module._with_stored_engines())
    if not isinstance(module, ExportedProgram | torch.jit.ScriptModule):
        raise Error(f"the module is of type {type(module).__name__}; pass what compile or load returned")
    _files.write_atomically(module, Path(file_path))


def load(file_path: PathLike) -> Any:
    """An ExportedProgram, to call through `module()`, or a TorchScript module. Trust a file as you would a program."""
    try:
        with zipfile.ZipFile(file_path) as archive:
            is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile) as error:
        raise Error(f"'{file_path}' cannot be read ({error}); pass a file that isobit.torch.save wrote") from error
    with _export.quietly(), Path(file_path).open("rb") as file:
        try:
            return torch.jit._serialization.load(file) if is_script else torch.export.load(file)
        except Exception as error:
            raise Error(
                f"PyTorch cannot load '{file_path}': {error}\nImport the modules that define its custom operators; or, "
                "if isobit did not write it, compile the model again."
            ) from error


def _to_program(module: CompiledModule) -> ExportedProgram:
    signature = module._signature
    leaves, shapes = zip(*(_example(signature, port) for port in signature.ports), strict=True)
    args, kwargs = pytree.tree_unflatten(leaves, signature.in_spec)
    collection = torch.export.ShapesCollection()
    for leaf, shape in zip(leaves, shapes, strict=True):
        if shape:
            collection[leaf] = shape
    named = _export.Renamed(module, signature.names())
    program = _export.export_examples(named, args, kwargs, collection if len(collection) else None)
    program._guards_code = _export.without_size_assumptions(program._guards_code)
    return program


def _example(signature: Signature, port: Port) -> tuple[Any, dict[int, Any]]:
    """A leaf, and its dynamic axes."""
    if port.dtype is None:
        if port.shape is not None:
            raise Error(
                f"the input '{port.name}' is an integer that varies, which cannot be saved; pass it in a tensor"
            )
        return port.value, {}
    shape = [evaluate(term, lambda variable: max(signature.typical[variable], 2)) for term in port.shape or ()]
    axes = {}
    for axis, term in enumerate(port.shape or ()):
        if not isinstance(term, int):
            least, most = signature.ranges[term[1]] if is_variable(term) else (0, UNBOUNDED)
            axes[axis] = Dim.AUTO(min=least, max=max(most, 3))
    example = torch.empty_strided(shape, strides_for(shape, port.layout), dtype=port.dtype, device=port.device)
    example.untyped_storage().fill_(0)  # the file holds it
    return example, axes
