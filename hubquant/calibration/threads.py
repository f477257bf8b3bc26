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
    caller = get_ident()

    def call(item: T) -> R:
        # The number of threads is a setting of each thread, so the caller keeps its own.
        if get_ident() != caller and torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        with torch.no_grad():
            return function(item)

    return on_all_threads(call, items)
