"""How a run tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Ignores every event. Subclass it to show them."""

    def say(self, message: str) -> None:
        """A step has begun or ended."""

    def warn(self, message: str) -> None:
        """The result will differ from what the user may expect."""

    @contextmanager
    def stage(self, title: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
        """Work through `total` bytes or layers. The run calls the yielded function with each amount it finishes."""
        yield lambda amount: None
