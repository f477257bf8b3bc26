"""The state of one call of the Python API: its token, its warnings, and the settings that it must restore.

The call is kept in a context variable, so each thread sees only its own call. `hubquant.threads` passes it on to
the threads that a call starts.
"""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock
from typing import Literal

Token = str | Literal[False] | None  # As in the Hub's client: None is the user's saved token, and False is none at all.
LOGGER = logging.getLogger("hubquant")


@dataclass(frozen=True)
class Call:
    """A running call. `shows_bars` says that its progress goes to a terminal or a notebook."""

    token: Token = field(default=None, repr=False)
    warn: Callable[[str], None] = LOGGER.warning
    shows_bars: bool = False
    thread_settings: set[Hashable] = field(default_factory=set)  # The per-thread settings that it has changed.


_NO_CALL = Call()
_current = ContextVar("current_call", default=_NO_CALL)
_lock = Lock()
_running_calls = 0
_restorers: dict[Hashable, Callable[[], object]] = {}
_thread_restorers: dict[Hashable, Callable[[], object]] = {}


def current_call() -> Call:
    """Return the call that this thread works for. Outside any call, return one with the default token."""
    return _current.get()


@contextmanager
def running(call: Call) -> Iterator[None]:
    """Make `call` the current one. When the last running call ends, however it ends, restore the process's settings."""
    global _running_calls
    with _lock:
        _running_calls += 1
    outer = _current.set(call)
    try:
        yield
    finally:
        _current.reset(outer)
        with _lock:
            _running_calls -= 1
            for setting in call.thread_settings:
                _thread_restorers[setting]()
            if not _running_calls:
                _thread_restorers.clear()
                while _restorers:
                    _restorers.popitem()[1]()


def restore_later(setting: Hashable, restore: Callable[[], object], per_thread: bool = False) -> None:
    """Call `restore` when the last running call ends, or with `per_thread` when the current call ends.

    Only the first `restore` of each setting is kept, because a later one would bring back another call's value.
    """
    if (call := current_call()) is _NO_CALL:
        return
    with _lock:
        (_thread_restorers if per_thread else _restorers).setdefault(setting, restore)
        if per_thread:
            call.thread_settings.add(setting)


def set_variable(name: str, value: str | None) -> None:
    """Set an environment variable, or with None remove it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
