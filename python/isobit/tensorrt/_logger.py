"""Where the messages of a build or a load go."""

import enum
import sys
from collections.abc import Callable

from isobit import _terminal


class _Severity(enum.IntEnum):
    INTERNAL_ERROR = 0
    ERROR = 1
    WARNING = 2
    INFO = 3
    VERBOSE = 4


class ILogger:
    """The base of a logger of your own, which overrides `log`."""

    Severity = _Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = _Severity

    def log(self, severity: _Severity, msg: str) -> None:
        raise NotImplementedError("a subclass of ILogger must define log(severity, msg)")

    def __enter__(self) -> "ILogger":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Logger(ILogger):
    """Prints to standard error."""

    def __init__(self, min_severity: _Severity = _Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: _Severity, msg: str) -> None:
        if severity <= self.min_severity:
            print(_terminal.message(f"[isobit] [{'FEWIV'[severity]}] ", msg), file=sys.stderr)


def reporter(logger: ILogger) -> Callable[[int, str], None]:
    """The callback that the core takes."""
    return lambda severity, text: logger.log((logger.VERBOSE, logger.INFO, logger.WARNING)[severity], text)
