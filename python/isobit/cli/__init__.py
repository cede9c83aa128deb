"""The command `isobit`. Exit status: 0 for success, 1 for a failed check, 2 for bad input or usage.

Its commands and flags are public. The Python names of this package are not.
"""

import logging
import sys
import traceback
import warnings

from isobit import Error, _terminal
from isobit.cli.commands import app
from isobit.cli.scripts import ScriptError


class _Notes(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _terminal.message("note: ", super().format(record))


def main() -> None:
    notes = logging.StreamHandler()
    notes.setFormatter(_Notes())
    logging.basicConfig(handlers=[notes])
    logging.getLogger("isobit").setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: _terminal.message("warning: ", message) + "\n"
    try:
        app(prog_name="isobit")
    except Exception as error:  # left to Python, it would give the status of a failed check
        print(_terminal.message("error: ", _reason(error)), file=sys.stderr)
        sys.exit(2)


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use smaller shapes"
    if isinstance(error, Error | OSError | ScriptError):
        return str(error)
    return "an unexpected failure; please report it\n" + "".join(traceback.format_exception(error)).rstrip()
