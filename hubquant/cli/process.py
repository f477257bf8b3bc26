"""The process around a command: its standard streams, its signals, its error message and its exit status."""

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

from hubquant.cli.app import RungsFailed, app
from hubquant.cli.flags import refuse_misplaced_flags, repeated_flag_warnings, rewrite_for_typer
from hubquant.cli.terminal import print_json
from hubquant.current_call import LOGGER
from hubquant.errors import HubquantError
from hubquant.redaction import redact
from hubquant.terminal_progress import TerminalProgress
from hubquant.text import printable

_INTERRUPTED = 130  # The exit status into which typer turns Ctrl-C.


def run() -> None:
    """Run the command in `sys.argv` with guarded streams, and exit."""
    with _guard_streams() as output, _without_logging():
        try:
            _run_command(sys.argv[1:])
        except SystemExit as exit:
            if not output.failure:
                raise
            if not isinstance(output.failure, BrokenPipeError):  # A reader such as `head` may close the pipe early.
                TerminalProgress().error(f"Standard output could not be written ({output.failure.strerror}).")
            sys.exit(exit.code or 1)


@contextmanager
def _without_logging() -> Iterator[None]:
    """Keep the warnings from being printed twice, if some library gives `logging` a handler."""
    LOGGER.disabled = True
    try:
        yield
    finally:
        LOGGER.disabled = False


def _run_command(arguments: list[str]) -> None:
    """Run a command, and turn any exception into a message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A terminated job cleans up as after Ctrl-C.
    try:
        words = rewrite_for_typer(arguments)
        refuse_misplaced_flags(words)
        for warning in repeated_flag_warnings(words):
            TerminalProgress().warn(warning)
        app(words, prog_name="hubquant")
    except RungsFailed as failure:
        sys.exit(failure.exit_status)
    except SystemExit as exit:
        if exit.code == _INTERRUPTED:
            _fail("Interrupted. Run the same command again: it goes on from what is finished.", _INTERRUPTED, arguments)
        if exit.code == 2 and "--json" in arguments:  # typer has already printed the usage error.
            print_json({"ok": False, "error": "The command line is wrong: see standard error."})
        raise
    except HubquantError as error:
        _fail(str(error), error.exit_status, arguments)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(f"The disk is full{place}. Free some space and run the same command again.", 2, arguments)
        cause = os.strerror(error.errno) if error.errno else str(error)
        _fail(f"{cause}{place}.", 2 if error.filename else 1, arguments)
    except Exception as error:
        _fail(
            f"Unexpected {error!r}. Please report it, with the output of the same command with --debug.", 1, arguments
        )


def _fail(message: str, status: int, arguments: list[str]) -> NoReturn:
    """Print an error, also as JSON or with its traceback if the arguments ask for that, and exit."""
    if "--debug" in arguments:
        print(printable(traceback.format_exc()), file=sys.stderr)
    TerminalProgress().error(message)
    if "--json" in arguments:
        print_json({"ok": False, "error": message})
    if status == _INTERRUPTED and any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate()):
        os._exit(status)  # Python would first wait for the uploads that the Hub's client has begun.
    sys.exit(status)


class GuardedStream:
    """A standard stream that hides credentials, and replaces the characters that its encoding lacks.

    A write that fails is recorded in `failure`, and does not end the run.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # typer writes bytes to learn whether a stream is binary.
            raise TypeError("a text stream takes str")
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(redact(text).encode(encoding, "replace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            self.failure = self.failure or error
            with suppress(OSError):  # Python would otherwise fail on the buffered text again as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Do nothing, because `write` has already flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _guard_streams() -> Iterator[GuardedStream]:
    """Pass all messages, logs and tracebacks through a `GuardedStream`, and yield the one for standard output."""
    # Point any closed standard descriptor at /dev/null. Otherwise the next opened file would receive stray output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    with os.fdopen(descriptor, "w") as devnull:
        output, errors = GuardedStream(sys.stdout or devnull), GuardedStream(sys.stderr or devnull)
        with redirect_stdout(output), redirect_stderr(errors):
            yield output
