"""The command `isobit`. Exit status: 0 for success, 1 for a failed check, 2 for bad input or usage.

Its commands and flags are public. The Python names of this package are not.
"""

import logging
import sys
import warnings

from isobit import Error
from isobit.cli.commands import app


def main() -> None:
    logging.basicConfig(format="note: %(message)s")
    logging.getLogger("isobit").setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="isobit")
    except (Error, OSError, MemoryError) as error:
        reason = "out of memory; use smaller shapes" if isinstance(error, MemoryError) else error
        print(f"error: {reason}", file=sys.stderr)
        sys.exit(2)
