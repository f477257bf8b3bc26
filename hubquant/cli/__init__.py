"""The command line.

`process` runs a command and sets the exit status. `app` and `plugin_commands` hold the commands, and `flags` their
flags. `display` prints the results, with the lines and tables of `terminal`.
"""

import atexit
import gc
import os
import sys


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    # Imports and plans create many objects and no garbage, so garbage collection only costs time, most of all at exit.
    gc.set_threshold(200_000)
    # Otherwise torch's idle threads spin on the cores that the kernels need. OpenMP reads this when torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    atexit.register(_skip_final_collection)
    from hubquant.cli.process import run

    run()


def _skip_final_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # Triton's bindings would print a page about the objects that were not freed.
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
