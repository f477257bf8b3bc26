"""The device that runs the model."""

import ctypes
import time

import torch
import transformers

from hubquant.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # As in malloc.h.


def pick_device(name: str | None, threads: int) -> torch.device:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    _reuse_memory()
    if name in (None, "gpu"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(1, device=name).add(1).cpu().new_empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} is not available to torch. Use cpu, or one that it has, such as cuda:0."
        ) from error


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 is several times as fast where the hardware has it, and several times as slow where it is emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    side = 768 if device.type == "cpu" else 4096
    matrix, times = torch.ones(side, side, device=device, dtype=dtype), []
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 0.5 * 2 * side**3 / min(times)  # A real layer spends about half of its time outside matrix products.


def _reuse_memory() -> None:
    """glibc gives a freed tensor's pages back at once, and faulting them in for the next costs a tenth of a run."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_MMAP_THRESHOLD, 32 << 20)
        configure(_M_TRIM_THRESHOLD, 256 << 20)


def release_memory() -> None:
    """glibc keeps freed pages that lie between live ones, which would make the process grow with every layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
