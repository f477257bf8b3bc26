"""The command line."""

import atexit
import gc


def main() -> None:
    # Imports and plans make many objects and no garbage. Looking for it only costs time, and most of all at the exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from hubquant.cli.app import run

    run()
