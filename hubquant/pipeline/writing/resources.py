"""The backend, threads, memory and disk that a conversion uses."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hubquant.errors import InputError
from hubquant.formats.format import Format
from hubquant.planning.planner import Plan
from hubquant.text import format_size, install_command, parse_size
from hubquant_kernels import BACKENDS, Backend, load_backend

_CGROUP = Path("/sys/fs/cgroup")  # A container's limits.
_MODEL_THREADS = 8  # torch's threads spin while they wait, and their number changes a calibration's bytes.
_LARGE_BLOCKS_MB = 80  # What large blocks add to each thread's memory.
# By backend, in MB: the most that the process takes before any work, and the most that each thread adds.
_MEMORY_MB = {"cpu": (120, 20), "torch": (400, 60), "mlx": (200, 80)}
_BYTES_PER_TENSOR = 1200
_HEADER_COPIES = 20  # As Python objects, a tokenizer takes about this many times its size in a header.
SPARE_SHARE = 0.05  # The share of a disk's free space that is left to others, where there is a choice.


@dataclass(frozen=True)
class Resources:
    """The user's limits on the machine. Each field holds the flag of that name, as the user gave it."""

    backend: str = "auto"
    device: str | None = None
    threads: int | None = None
    max_memory: str | int | None = None
    max_disk: str | int | None = None
    stream: bool = False
    ray: str | None = None
    max_time: float | None = None  # A mirror's limit for one run, in seconds.


def pick_backend(name: str) -> str:
    """Return the backend with this name. `auto` is the C kernels, which round faster than weights reach a device."""
    if name not in ("auto", *BACKENDS):
        raise InputError(f"--backend {name!r} is not a backend. Use auto, {', '.join(BACKENDS)}.")
    return "cpu" if name == "auto" else name


def pick_kernel_device(backend: str, device: str | None, runs_model: bool) -> str | None:
    """Return `--device` for the kernels, or None if the backend cannot use the device that is meant for the model."""
    if backend == "cpu":
        return None
    is_torch_device = device not in ("cpu", "gpu")
    if runs_model and (is_torch_device if backend == "mlx" else device == "gpu"):
        return None
    return device


def open_backend(name: str, device: str | None) -> Backend:
    """Load the backend on the device, or refuse with advice if either is missing."""
    try:
        return load_backend(name, device)
    except ImportError as error:
        raise InputError(
            f"The {name} backend is not installed ({error}). Use --backend cpu, or run: {install_command(name)}"
        ) from error
    except ValueError as error:
        raise InputError(f"--device: {error}") from error


def plan_memory(plan: Plan, format: Format, source_tensors: int) -> int:
    """Return the memory that a plan needs regardless of the thread count: its headers, and one module's buffer."""
    buffered = max(map(format.buffered_bytes, plan.contents))
    header = _HEADER_COPIES * plan.layout.container.shared_bytes
    tensors = source_tensors + 2 * sum(len(placed.tensors) for placed in plan.contents)
    return buffered + header + _BYTES_PER_TENSOR * tensors


def memory_needed(backend: str, threads: int, fixed_memory: int) -> int:
    """Return the most bytes that writing shards takes with this backend and this many threads."""
    base, per_thread = _MEMORY_MB[backend]
    return (base + per_thread * threads) * 10**6 + fixed_memory


def pick_threads(backend: str, threads: int | None, max_memory: str | int | None, fixed_memory: int) -> int:
    """Return the number of threads asked for, or else one for each core, but no more than fit `--max-memory`."""
    if threads is None:
        threads = max(1, min(_usable_cores(), _machine_memory() // (4 * _MEMORY_MB[backend][1] * 10**6)))
    if threads < 1:
        raise InputError(f"--threads {threads} is not possible. Use 1 or more.")
    if max_memory is None:
        return threads
    spare = parse_size(max_memory, "--max-memory") - memory_needed(backend, 0, fixed_memory)
    if (fitting := spare // (_MEMORY_MB[backend][1] * 10**6)) < 1:
        least = format_size(memory_needed(backend, 1, fixed_memory) + 10**4)
        raise InputError(
            f"--max-memory {max_memory} is too little. With the {backend} backend, allow at least {least}."
        )
    return min(threads, fitting)


def model_threads(threads: int | None, max_memory: str | int | None = None, fixed_memory: int = 0) -> int:
    """Return the number of threads that run the model: those asked for, or else one for each core up to eight."""
    picked = pick_threads("cpu", threads, max_memory, fixed_memory)
    return picked if threads else min(picked, _MODEL_THREADS)


def large_blocks_memory(resources: Resources, fixed_memory: int) -> int:
    """Return the bytes that large blocks would add to plain rounding, or 0 if it should do without them."""
    if resources.stream or resources.backend != "cpu":
        return 0
    threads = pick_threads("cpu", resources.threads, resources.max_memory, fixed_memory)
    limit = _machine_memory() if resources.max_memory is None else parse_size(resources.max_memory, "--max-memory")
    added = threads * _LARGE_BLOCKS_MB * 10**6
    return added if 4 * added <= limit - memory_needed("cpu", threads, fixed_memory) else 0


def _usable_cores() -> int:
    """Return the number of cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container without a quota has "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def _machine_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return memory


def spare_memory(resources: Resources, fixed_memory: int, model_memory: int) -> int | None:
    """Return the bytes that `--max-memory` leaves for transfers. Refuse a limit that is too small for the work.

    `model_memory` is what running the model takes, or 0 if it is not run.
    """
    threads = pick_threads(resources.backend, resources.threads, resources.max_memory, fixed_memory)
    if resources.max_memory is None:
        return None
    # A process seldom gives freed memory back, so even an upload after the work adds to the peak.
    needed = max(memory_needed(resources.backend, threads, fixed_memory), model_memory)
    return max(parse_size(resources.max_memory, "--max-memory") - needed, 0)


def download_fits(cache: Path, size: int, folder: Path, output: int, max_disk: str | int | None = None) -> bool:
    """Return whether the Hub cache can take `size` bytes, while `output` bytes are written to `folder`."""
    if max_disk is not None and size + output > parse_size(max_disk, "--max-disk"):
        return False
    is_same_disk = _nearest_existing(cache).stat().st_dev == _nearest_existing(folder).stat().st_dev
    return (size + output if is_same_disk else size) <= free_bytes(cache) * (1 - SPARE_SHARE)


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def free_bytes(folder: Path) -> int:
    """Return the free space on the disk of a folder, which need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder)).free
