"""The folders in which a mirror makes its copies, and in which unfinished work waits for the next run."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hubquant.cache import cache_folder
from hubquant.errors import InputError
from hubquant.mirroring.wanted import Copy
from hubquant.output.staging import holds_calibration, lock_folder, size_on_disk
from hubquant.pipeline.writing.resources import free_bytes
from hubquant.progress import Progress
from hubquant.text import parse_size


def work_folder(copy: Copy) -> Path:
    """Return the folder in which a copy is made."""
    return _root() / f"{copy.repo} {copy.variant}".strip()


def make_room(
    in_use: Collection[Path], together: int, alone: Sequence[int], max_disk: str | int | None, progress: Progress
) -> str | int | None:
    """Delete other copies' unfinished work to make room for conversions. Return `max_disk` less the work that is kept.

    The conversions need `together` bytes to share one reading of their source. `alone` has each one's need by itself.
    A paused calibration may hold hours of work. So it is deleted last, and only if that lets a conversion run at all.
    """
    idle_sizes = {}
    for folder in _root().glob("*/*"):
        if folder not in in_use:
            # A locked folder belongs to another run on this machine, which has a limit of its own.
            with suppress(InputError, OSError), lock_folder(folder):
                idle_sizes[folder] = size_on_disk(folder)
    max_bytes = None if max_disk is None else parse_size(max_disk, "--max-disk")
    limit = free_bytes(_root()) + sum(idle_sizes.values()) + sum(map(size_on_disk, in_use))
    limit = limit if max_bytes is None else min(limit, max_bytes)
    largest_possible = max((size for size in alone if size <= limit), default=None)
    for folder in sorted(idle_sizes, key=holds_calibration):
        is_calibration = holds_calibration(folder)
        needed = largest_possible if is_calibration else together
        if needed is not None and needed + sum(idle_sizes.values()) > limit:
            with suppress(InputError, OSError), lock_folder(folder):
                shutil.rmtree(folder)
                if is_calibration:
                    progress.warn(
                        f"The paused calibration in {folder} was deleted to make room. It will go on from its uploaded "
                        "shards."
                    )
            del idle_sizes[folder]
    kept_bytes = sum(idle_sizes.values())
    if max_bytes is None or not kept_bytes or largest_possible is None:  # If nothing fits, the error quotes the flag.
        return max_disk
    return max_bytes - kept_bytes


def _root() -> Path:
    return cache_folder() / "work"
