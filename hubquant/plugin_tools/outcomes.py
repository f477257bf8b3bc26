"""The outcome of a check, the exceptions that end a check, and helpers that shorten errors and names for messages."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hubquant.errors import HubquantError


@dataclass(frozen=True)
class Check:
    """The result of one check. Unless the check has passed, `detail` says what to change or to install."""

    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str


class Failed(Exception):
    """Ends a check with the status "failed": the plugin is at fault."""


class NotChecked(Exception):
    """Ends a check with the status "not checked": nothing is known either way."""


def run_check(name: str, check: Callable[[], str]) -> Check:
    """Call `check`, and turn the message that it returns, or the exception that it raises, into a `Check`."""
    try:
        return Check(name, "passed", check())
    except NotChecked as error:
        return Check(name, "not checked", str(error))
    except (Failed, HubquantError) as error:
        return Check(name, "failed", str(error))
    except Exception as error:  # Most often raised by the plugin's own code.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return Check(name, "failed", f"{summarize(error)} Mend `{frame.name}` ({place}): {frame.line}")


def summarize(error: BaseException) -> str:
    """Return an error as one line, cut short because loaders list every tensor that they miss."""
    text = " ".join(f"{type(error).__name__}: {error}".removeprefix("RuntimeError: ").split())
    return f"{text[:300]}…" if len(text) > 300 else f"{text.rstrip('.')}."


def with_wildcards(name: str) -> str:
    """Replace the numbers of layers, experts and a table's shards in a tensor's name with `*`."""
    return re.sub(r"(\.|\.shard_)\d+(?=\.)", r"\1*", name)
