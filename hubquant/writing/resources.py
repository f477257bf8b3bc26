"""The backend, threads, memory and disk that a conversion uses."""

import os
import platform
import shutil
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.values.plan import Plan
from hubquant.values.text import format_size, parse_size
from hubquant_kernels import BACKENDS, Backend, load_backend

BLOCK_WEIGHTS = 1 << 20  # Small enough to stay in the processor's cache between reading and rounding.
_MOST_THREADS = 8  # Beyond this, the one thread that writes is the limit.
# Upper bounds on the process before any work, and on what each thread adds, in MB.
_MEMORY = {"cpu": (120, 20), "torch": (400, 60), "mlx": (200, 80)}
_BYTES_PER_TENSOR = 1200


def pick_backend(name: str, device: str | None) -> str:
    if name not in ("auto", *BACKENDS):
        raise InputError(f"--backend {name!r} is not a backend. Use auto, {', '.join(BACKENDS)}.")
    if name != "auto":
        return name
    if device not in (None, "cpu"):
        return "mlx" if device == "gpu" else "torch"
    apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "mlx" if apple_silicon and device is None and find_spec("mlx") else "cpu"


def open_backend(name: str, device: str | None) -> Backend:
    try:
        return load_backend(name, device)
    except ImportError as error:
        raise InputError(
            f"The {name} backend is not installed ({error}). Install hubquant with its [{name}] extra, "
            "or use --backend cpu."
        ) from error
    except ValueError as error:
        raise InputError(f"--device: {error}") from error


def bytes_held(plan: Plan, format: Format, source_tensors: int) -> int:
    """The memory that depends on the model: its headers and, in a transposed format, its largest packed module."""
    buffered = max((job.nbytes for job in plan.jobs if job.scheme and format.transposed), default=0)
    return buffered + _BYTES_PER_TENSOR * (source_tensors + 2 * sum(len(job.tensors) for job in plan.jobs))


def memory_needed(backend: str, threads: int, held: int) -> int:
    base, per_thread = _MEMORY[backend]
    return (base + per_thread * threads) * 10**6 + held


def pick_threads(backend: str, threads: int | None, max_memory: str | int | None, held: int) -> int:
    """As many as were asked for, or as there are cores, less what does not fit the memory."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = min(cores or 1, _MOST_THREADS)
    if threads < 1:
        raise InputError(f"--threads {threads} is not possible. Use 1 or more.")
    if max_memory is None:
        return threads
    spare = parse_size(max_memory, "--max-memory") - memory_needed(backend, 0, held)
    if (fitting := spare // (_MEMORY[backend][1] * 10**6)) < 1:
        least = format_size(memory_needed(backend, 1, held) + 10**4)
        raise InputError(
            f"--max-memory {max_memory} is too little. With the {backend} backend, allow at least {least}."
        )
    return min(threads, fitting)


def check_disk(needs: Iterable[tuple[Path, int]]) -> None:
    """Needs add up where their folders share a file system."""
    totals: Counter[int] = Counter()
    for folder, size in needs:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        device = existing.stat().st_dev
        totals[device] += size
        if size and totals[device] > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"The disk of {folder} has {format_size(free)} free, and the conversion needs "
                f"{format_size(totals[device])} there. Free some space, or choose another disk "
                "(-o for the output, HF_HUB_CACHE for downloads)."
            )
