"""Controls torch's threads, and runs independent pieces of work side by side on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import get_ident
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """Give torch this many threads for a while. Its threads spin as they wait, so they must not share cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_all_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function over the items on as many threads as torch has. The function should release the GIL."""
    threads = torch.get_num_threads()
    return list(map(function, items) if 1 in (threads, len(items)) else _pool(threads).map(function, items))


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def one_thread_each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that calls torch over the items, with each call wholly on one thread.

    Many small operations gain little from torch's own threads, which split each operation and then wait for each other.
    """
    caller, threads, new_workers = get_ident(), torch.get_num_threads(), []

    def call(item: T) -> R:
        if get_ident() != caller and torch.get_num_threads() > 1:  # torch keeps this setting for each thread.
            new_workers.append(get_ident())
            torch.set_num_threads(1)
        with torch.no_grad():
            return function(item)

    try:
        return on_all_threads(call, items)
    finally:
        if new_workers:  # New threads begin with the last value that any thread has set, so restore that value.
            torch.set_num_threads(threads)
