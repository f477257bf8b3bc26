"""Runs network and disk work in background threads. The threads are daemons, so Ctrl-C does not wait for them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import partial
from threading import Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start(action: Callable[[], R]) -> Future[R]:
    """Run `action` in a new daemon thread that belongs to the current call, and return a future for its result."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


def result(future: Future[R]) -> R:
    """Wait for a future and return its result.

    The wait wakes regularly. Otherwise it would miss a Ctrl-C that the system delivered to another thread.
    """
    while not future.done():
        wait([future], timeout=0.2)
    return future.result()


def map_ahead(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """Yield `function(item)` for each item, while computing the next `count` results in the background."""
    started: deque[Future[R]] = deque()
    for item in items:
        is_full = len(started) >= count
        if is_full:
            result(started[0])  # Wait first, so that no more than `count` threads run at once.
        started.append(start(partial(function, item)))
        if is_full:
            yield result(started.popleft())
    while started:
        yield result(started.popleft())
