"""The checks of `hubquant plugins check`, for Python and for pytest."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hubquant.plugin_tools.checks import CHECKS, open_checks
from hubquant.plugin_tools.outcomes import Check
from hubquant.progress import Progress

__all__ = ["CHECKS", "Check", "assert_check", "check"]


def check(
    source: str | os.PathLike[str], *, only: Sequence[str] = (), shrink: Mapping[str, Any] | None = None
) -> list[Check]:
    """Run the checks named in `only`, or all that apply. `shrink` sets keys of the shrunken copy's config."""
    return list(open_checks(source, None, only, shrink or {}, Progress())[1])


def assert_check(
    source: str | os.PathLike[str], name: str, *, package: str | None = None, shrink: Mapping[str, Any] | None = None
) -> None:
    """Run one check in a pytest test. Fail the test if the check fails, and skip the test if the check cannot run.

    If `package` is given, the test also fails if another package provides the architecture.
    """
    import pytest

    __tracebackhide__ = True
    warnings: list[str] = []

    class WarningCollector(Progress):
        def warn(self, message: str) -> None:
            warnings.append(message)
            print(message)  # pytest shows the output beside a failure.

    plugin, checks = open_checks(source, None, [name], shrink or {}, WarningCollector())
    if package not in (None, plugin.package):
        remedy = " ".join(warnings) or "Install it: pip install -e ."
        raise AssertionError(f"{plugin.package} provides this architecture, and {package} does not. {remedy}")
    results = list(checks)
    if failed := [f"{result.name}: {result.detail}" for result in results if result.status == "failed"]:
        raise AssertionError("\n".join(failed))
    if results[-1].status != "passed":
        pytest.skip(f"{name} was not checked. {results[-1].detail}")
