"""The files that commands write. They are checked first, so that a wrong name does not cost a build."""

from pathlib import Path

from isobit import Error

# Any other suffix, such as .plan or .out, says nothing about a file's format.
_KNOWN_SUFFIXES = {
    ".isobit", ".onnx", ".pb", ".npy", ".npz", ".json", ".html", ".htm", ".csv", ".tsv", ".txt", ".md", ".xml", ".yaml",
    ".yml", ".pt", ".pth", ".pkl", ".safetensors", ".h5", ".mat", ".parquet", ".xlsx", ".raw", ".pdf", ".png", ".jpg",
    ".svg", ".gz", ".zip",
}  # fmt: skip


def expect(flag: str, path: Path | None, *suffixes: str) -> None:
    """Raises unless the folder exists and the name promises no other format than those of `suffixes`."""
    if path is None:
        return
    if not path.parent.is_dir():
        raise Error(f"the folder {path.parent} does not exist; create it, or name another file with {flag}")
    if path.suffix.lower() in _KNOWN_SUFFIXES.difference(suffixes):
        raise Error(f"{flag} cannot write a {path.suffix} file; end its name with {' or '.join(suffixes)}")
