"""An assertion for tests that needs no tolerance."""

from typing import Any

from isobit._check import Report, check

__all__ = ["assert_matches"]


def assert_matches(model: Any, inputs: Any = None, candidate: Any = None, **options: Any) -> Report:
    """Raises an AssertionError with the report unless it passes. The arguments are those of `isobit.check`."""
    __tracebackhide__ = True
    report = check(model, inputs, candidate, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
