"""Runs independent pieces of torch work side by side on a CPU."""

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import TypeVar

import torch

from hubquant.calibration.devices import on_all_threads

T = TypeVar("T")
R = TypeVar("R")


def one_thread_each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that calls torch over the items, with each call wholly on one thread.

    Many small operations gain little from torch's own threads, which split each operation and then wait for each other.
    """
    caller, threads, new_workers = get_ident(), torch.get_num_threads(), []

    def call(item: T) -> R:
        if get_ident() != caller and torch.get_num_threads() > 1:  # Each thread has its own number.
            new_workers.append(get_ident())
            torch.set_num_threads(1)
        with torch.no_grad():
            return function(item)

    try:
        return on_all_threads(call, items)
    finally:
        if new_workers:  # The last number that any thread has set is also the one that new threads begin with.
            torch.set_num_threads(threads)
