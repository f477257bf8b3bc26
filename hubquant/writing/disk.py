"""What fits on the disk."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from hubquant.errors import InputError
from hubquant.values.reports import PlanReport
from hubquant.values.text import format_size, parse_size
from hubquant.writing.staging import STAGING, size_of

_SPARE = 0.05  # The share of a disk's free space that is left to others, where there is a choice.


def room_for_shards(
    reports: Sequence[PlanReport], folder: Path | None, max_disk: str | int | None, relayed: bool
) -> int:
    """How many bytes of shards may wait in `folder` at once. Shards that are `relayed` leave it for the Hub.

    There is no folder if they are made on other machines.
    """
    # What the last run left is either used or removed.
    free = _free(folder) + size_of(folder / STAGING) if folder else sys.maxsize
    largest = sum(_largest_shard(report) for report in reports)
    needed = sum(report.min_disk_bytes if relayed else report.disk_bytes for report in reports)
    if not relayed:
        remedy = f"With --push --max-disk SIZE and no --eval, {format_size(reports[0].min_disk_bytes)} is enough."
    elif needed > largest:
        remedy = "Calibration keeps its codes on the disk; --method rtn needs room for the largest shard only."
    else:
        remedy = "That is the largest shard; --shard-size makes it smaller, unless it is one tensor."
    limit = free if max_disk is None else parse_size(max_disk, "--max-disk")
    if max_disk is not None and needed > limit:
        raise InputError(
            f"--max-disk {max_disk} is too little: this needs {format_size(needed)} ({needed} bytes). {remedy}"
        )
    if needed > free:
        raise InputError(
            f"The disk of {folder} has {format_size(free)} free, and the conversion needs {format_size(needed)} there. "
            f"Free some space, or choose another disk. {remedy}"
        )
    return max(largest, min(limit, int(free * (1 - _SPARE))) - (needed - largest)) if relayed else needed


def _largest_shard(report: PlanReport) -> int:
    return max(size for artifact in report.artifacts for size in artifact.shards.values())


def download_fits(cache: Path, size: int, folder: Path, output: int, max_disk: str | int | None = None) -> bool:
    """Whether the Hub cache can take `size` bytes, beside the `output` that goes to `folder`."""
    if max_disk is not None and size + output > parse_size(max_disk, "--max-disk"):
        return False
    shared = _existing(cache).stat().st_dev == _existing(folder).stat().st_dev
    return size + output * shared <= _free(cache) * (1 - _SPARE)


def _existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def _free(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free
