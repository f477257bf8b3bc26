"""Standard output and error. All that anyone prints passes through here: messages, logs and tracebacks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from hubquant.redaction import redact


class GuardedStream:
    """Hides credentials, replaces what the encoding lacks, and records a failure instead of ending the run."""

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
        """Every write is flushed already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Yields standard output."""
    # A closed stream's descriptor would go to the next file that is opened, and a library's warning into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    with os.fdopen(descriptor, "w") as nowhere:
        output, errors = GuardedStream(sys.stdout or nowhere), GuardedStream(sys.stderr or nowhere)
        with redirect_stdout(output), redirect_stderr(errors):
            yield output
