"""The hidden staging folder in which a conversion works. A stopped run's finished shards stay there for resuming."""

import fcntl
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hubquant.errors import InputError, NoRoomError
from hubquant.progress import Progress
from hubquant.records.receipt import SUFFIX, Receipt, parse_receipt
from hubquant.text import format_size, parse_size

STAGING = ".hubquant-partial"
SCRATCH = ".scratch"
CALIBRATION = "calibration"  # The subfolder of SCRATCH that holds the calibrated layers.
DEFAULT_CALIBRATION = "default-calibration"  # `auto` uses this subfolder, which `claim_folder` never spares.
_REFRESH = "refresh"


@contextmanager
def claim_folder(output: Path, keys: Container[str], progress: Progress, spares_calibration: bool) -> Iterator[None]:
    """Lock the output folder for the conversions with these resume keys.

    The unfinished work of other conversions is deleted. With `spares_calibration`, stopped calibrations are kept.
    """
    created = [path for path in (output, *output.parents) if not path.exists()]
    try:
        output.mkdir(parents=True, exist_ok=True)
        with lock_folder(output):
            (output / STAGING).mkdir(exist_ok=True)
            for other in (path for path in (output / STAGING).absolute().iterdir() if path.name not in keys):
                if spares_calibration and any(other.glob(f"{SCRATCH}/{CALIBRATION}/*")):
                    progress.warn(f"{other} holds a stopped calibration, and is left for its own command to resume.")
                elif other.is_dir():
                    shutil.rmtree(other)
                else:
                    other.unlink()
            yield
    except PermissionError as error:
        raise permission_error(error) from error
    finally:
        for path in (output / STAGING, *created):
            with suppress(OSError):
                path.rmdir()


@contextmanager
def refresh_scratch(
    output: Path, purpose: str, needed: int, max_disk: str | int | None, progress: Progress
) -> Iterator[Path]:
    """Lock the output folder, and yield an empty folder in it for the `needed` bytes of files that a refresh writes.

    The work of stopped conversions stays. `purpose` begins the error if the disk is too small.
    """
    stopped_work = {path.name for path in output.glob(f"{STAGING}/*")} - {_REFRESH}
    with claim_folder(output, stopped_work, progress, spares_calibration=False):
        scratch, free = output / STAGING / _REFRESH, shutil.disk_usage(output).free
        if needed > min(free, free if max_disk is None else parse_size(max_disk, "--max-disk")):
            limit = f"the disk of {output} has {format_size(free)} free" if needed > free else "--max-disk is less"
            raise NoRoomError(
                f"{purpose} takes a copy of {format_size(needed)}, and {limit}. Nothing was changed. Make room, and "
                "run the command again.",
                needed,
            )
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def staging_folder(output: Path, key: str, progress: Progress) -> Iterator[Path]:
    """Yield a conversion's staging folder, with any files from its last run. The caller has claimed `output`.

    The staging folder has a subfolder SCRATCH. The staging folder is removed once the conversion succeeds, and kept for
    the next run if the conversion fails.
    """
    staging = output.absolute() / STAGING / key  # The path is absolute because Ray workers may use it.
    (staging / SCRATCH).mkdir(parents=True, exist_ok=True)
    try:
        yield staging
    except BaseException:
        if size := size_on_disk(staging):
            progress.say(f"{format_size(size)} of finished work is kept in {output / STAGING} for the next run.")
        else:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)


def staged_receipts(output: Path, key: str) -> Iterator[Receipt]:
    """Yield the receipts of the main model's shards that a stopped run with this resume key has left."""
    with suppress(OSError):
        yield from filter(
            None, (parse_receipt(path.read_bytes()) for path in (output / STAGING / key).glob(f".*{SUFFIX}"))
        )


def holds_calibration(output: Path) -> bool:
    """Whether a stopped run has left calibrated layers in the output folder."""
    return any(output.glob(f"{STAGING}/*/{SCRATCH}/{CALIBRATION}/*"))


def permission_error(error: PermissionError) -> InputError:
    return InputError(f"{error.filename} is not accessible. Check its permissions, or use another -o.")


def leftover_bytes(output: Path) -> int:
    """Count the bytes that a stopped run left for the next run to reuse or delete, including installed shards."""
    total = size_on_disk(output / STAGING)
    for staging in output.glob(f"{STAGING}/*"):
        for receipt in staging.rglob(f".*{SUFFIX}"):
            shard = receipt.with_name(receipt.stem[1:])
            if not shard.exists() and (installed := output / shard.relative_to(staging)).exists():
                total += installed.stat().st_size
    return total


def size_on_disk(folder: Path) -> int:
    """Count the bytes that a folder's files take on the disk. An unfinished shard is a sparse file."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A writer thread may still be deleting its unfinished shard.
            if path.is_file():
                total += 512 * path.stat().st_blocks
    return total


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on the folder, or refuse if another run holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another -o.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)
