"""The command line."""

import atexit
import gc
import sys


def main() -> None:
    # Imports and plans make many objects and no garbage. Looking for it only costs time, and most of all at the exit.
    gc.set_threshold(200_000)
    atexit.register(_skip_the_last_collection)
    from hubquant.cli.process import run

    run()


def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would print a page about the objects that were not freed.
        gc.freeze()
