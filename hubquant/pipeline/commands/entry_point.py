"""What all functions of the Python API share: `token`, `progress`, numpy's values, and the warnings in `notes`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, cast

import numpy as np

from hubquant.current_call import LOGGER, Call, Token, current_call, running
from hubquant.errors import InputError
from hubquant.options import F
from hubquant.progress import Progress
from hubquant.records.results import Comparison, Ladder, LadderPlan, Pushed, Result
from hubquant.redaction import redact
from hubquant.text import group_notes, printable


def entry_point(function: F) -> F:
    """Wrap a function of the Python API, to handle its `token` and `progress` and to collect its warnings.

    The function declares both keywords. It never receives `token`, and its `progress` is always a `Progress`.
    """

    @wraps(function)
    def call(*arguments: Any, token: object = None, progress: object = None, **keywords: Any) -> Any:
        listener = _Listener(progress)
        with running(Call(_checked_token(token), listener.warn, listener.shows_bars)):
            result = function(*_without_numpy(arguments), progress=listener, **_without_numpy(keywords))
            listener.add_notes_of(result)
        if isinstance(result, Pushed):
            return Pushed(result, listener.notes)
        return replace(result, notes=listener.notes)

    return cast(F, call)


def progress_of(given: Progress | bool | None) -> Progress:
    """Return the `progress` of an entry point with the type that it has inside the function."""
    assert isinstance(given, Progress)
    return given


def notes_so_far(progress: Progress) -> list[str]:
    """Return the warnings that an entry point's `progress` has received so far."""
    assert isinstance(progress, _Listener)
    return list(progress.notes)


def _checked_token(token: object) -> Token:
    """Return the token for a call. A plugin's call inside another call inherits the outer token by default."""
    if token is None or token is True:
        return current_call().token
    if token is False:
        return token
    # An empty token is refused, because falling back to the saved one could publish under another account.
    if not isinstance(token, str) or not (token := token.strip()) or not (token.isascii() and token.isprintable()):
        raise InputError(
            "`token` is empty, is not text, or has an invalid character such as a smart quote. Give a Hugging Face "
            "token, False to send none, or leave it out to use your saved one."
        )
    return token


def _without_numpy(value: Any) -> Any:
    """Replace numpy's scalars and arrays, also in lists and dicts, with the Python values that they print as."""
    match value:
        case np.floating():
            return float(str(value))  # `item` would turn a float32 of 0.1 into 0.10000000149.
        case np.generic():
            return value.item()
        case np.ndarray():
            return [*map(_without_numpy, value)] if value.ndim else _without_numpy(value[()])
        case list():
            return [*map(_without_numpy, value)]
        case tuple():
            return (*map(_without_numpy, value),)
        case Mapping():
            return {_without_numpy(key): _without_numpy(item) for key, item in value.items()}
    return value


class _Listener(Progress):
    """Passes a call's events on to the caller's `progress` and to the logger, and keeps the warnings."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Progress | bool | None):
            raise InputError(f"`progress` must be True or an instance of hubquant.Progress. It is {given!r:.80}.")
        self.notes: list[str] = []
        self._given = given
        if given is True:
            from hubquant.terminal_progress import TerminalProgress  # rich takes a while to import.

            given = TerminalProgress()
        self._progress = given or Progress()
        self.shows_bars = getattr(given, "shows_bars", False)

    def say(self, message: str) -> None:
        self._progress.say(message := redact(message))
        if not isinstance(self._given, _Listener):
            LOGGER.info(printable(message))

    def warn(self, message: str) -> None:
        self._progress.warn(message := redact(message))
        self._note(message)

    @contextmanager
    def stage(self, title: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
        with self._progress.stage(title, total, unit) as advance:
            yield advance

    def add_notes_of(self, result: Result) -> None:
        """Add the warnings that only the result holds. The command line prints those with the result."""
        for title, note in _notes_in(result):
            if not any(redact(note) in known for known in self.notes):
                report = self.warn if self._given is True else self._note
                report(redact(f"{title}: {note}" if title else note))

    def _note(self, message: str) -> None:
        if message in self.notes:
            return
        self.notes.append(message)
        # Without a handler, `logging` would print what a `progress` has already shown. A nested call leaves logging to
        # the outer call.
        if not self._given or (LOGGER.hasHandlers() and not isinstance(self._given, _Listener)):
            LOGGER.warning(printable(message))


def _notes_in(result: Result) -> Iterator[tuple[str, str]]:
    """Yield each note in a result, after the title of the parts that it is about. The title is empty for all parts."""
    yield from (("", note) for note in result.notes)
    match result:
        case LadderPlan():
            parts = [(plan.title, plan.notes) for plan in result.plans]
        case Ladder():
            parts = [(conversion.plan.title, conversion.notes) for conversion in result.conversions]
        case Comparison():
            parts = [(each.model, each.evaluation.notes) for each in result.results]
        case _:
            return
    yield from group_notes(parts)
    if not isinstance(result, Comparison):
        yield from ((f"{failure.title} failed", failure.error) for failure in result.failures)
