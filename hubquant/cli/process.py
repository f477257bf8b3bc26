"""Runs a command, and ends the process as its failure asks."""

import errno
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from hubquant.cli import display
from hubquant.cli.app import RungsFailed, app
from hubquant.cli.arguments import for_typer, refuse_misplaced_flags, repeated_flag_notes
from hubquant.cli.progress import TerminalProgress
from hubquant.cli.streams import guarded_streams
from hubquant.errors import HubquantError
from hubquant.text import printable


def run() -> None:
    with guarded_streams() as output:
        try:
            _run(sys.argv[1:])
        except SystemExit as exit:
            if not output.failure:
                raise
            if not isinstance(output.failure, BrokenPipeError):  # A reader such as `head` has seen enough.
                TerminalProgress().error(f"Standard output could not be written ({output.failure.strerror}).")
            sys.exit(exit.code or 1)


def _run(arguments: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a stopped job cleans up too.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would fill a log.
    try:
        refuse_misplaced_flags(words := for_typer(arguments))
        for note in repeated_flag_notes(words):
            TerminalProgress().warn(note)
        app(words, prog_name="hubquant")
    except RungsFailed as failure:
        sys.exit(failure.args[0])
    except SystemExit as exit:
        if exit.code == 130:  # typer turns Ctrl-C into this.
            _fail("Interrupted. Run the same command again: it goes on from what is finished.", 130, arguments)
        if exit.code == 2 and "--json" in arguments:  # It has printed its own message.
            display.as_json({"ok": False, "error": "The command line is wrong: see standard error."})
        raise
    except HubquantError as error:
        _fail(str(error), error.exit_status, arguments)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(
                f"The disk is full{place}. Free some space and run the same command again.",
                2,
                arguments,
            )
        cause = os.strerror(error.errno) if error.errno else str(error)
        _fail(f"{cause}{place}.", 2 if error.filename else 1, arguments)
    except Exception as error:
        _fail(
            f"Unexpected {error!r}. Please report it, with the output of the same command with --debug.", 1, arguments
        )


def _fail(message: str, status: int, arguments: list[str]) -> NoReturn:
    if "--debug" in arguments:
        print(printable(traceback.format_exc()), file=sys.stderr)
    TerminalProgress().error(message)
    if "--json" in arguments:
        display.as_json({"ok": False, "error": message})
    if status == 130 and any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate()):
        os._exit(status)  # Python would first wait for the uploads that the Hub's client has begun.
    sys.exit(status)
