"""The device that runs the model: choosing it, measuring its memory, and sizing batches to fit."""

import ctypes
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch
import transformers

from hubquant.calibration.batching import CPU_TOKENS, Batching
from hubquant.calibration.memory_estimates import Estimate, Workload, free_host_memory
from hubquant.current_call import restore_later
from hubquant.errors import InputError

_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "can't allocate memory",
    "Unable to allocate",
    "ALLOC_FAILED",
    "Invalid buffer size",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # As in malloc.h.
_GROWTH_BEFORE_RELEASE = 128 << 20

# The fractions of the free memory to use. The host's is lower, because running out there kills the process.
_HOST_SHARE, _DEVICE_SHARE = 0.5, 0.8
_MOST_ELEMENTS = 1 << 30  # The limit for a batch's largest tensor. Some kernels count elements in 32 bits.
_FEW_EXPERTS = 8  # Batches of more experts gain less than keeping the hidden states in memory does.


def pick_device(name: str | None, threads: int) -> torch.device:
    """Set torch up for the current call, and return the device of this name. The default is a GPU if torch has one."""
    logger = transformers.logging.get_logger()
    restore_later("transformers' log level", partial(logger.setLevel, logger.level))
    restore_later("torch's threads", partial(torch.set_num_threads, torch.get_num_threads()), per_thread=True)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if name in (None, "gpu"):
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        # Without an index, other threads would take the first GPU, and not the caller's current one.
        return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
    try:
        tried = torch.empty(1, device=name)
        tried.add(1).cpu()  # Some devices, such as meta, allocate tensors and cannot compute.
        return tried.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} is not available to torch. Use cpu, or one that it has, such as cuda:0."
        ) from error


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if the hardware has it, and otherwise float32. Emulated bf16 is several times as slow."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for its current device.
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device) -> int:
    """Return the device's free bytes, or the host's if the two share their memory."""
    if has_own_memory(device):
        module = torch.get_device_module(device)
        module.empty_cache()
        return int(module.mem_get_info(device)[0])
    return free_host_memory()


def has_own_memory(device: torch.device) -> bool:
    """Tell whether the device's memory is separate from the host's."""
    return hasattr(torch.get_device_module(device), "mem_get_info")


def peak_memory(device: torch.device) -> int:
    """Return this process's peak use of the device's memory, or of the host's if the two share it."""
    if has_own_memory(device):
        return int(torch.get_device_module(device).max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether an error means that memory ran out.

    Only CUDA's allocator has an exception class for that. torch's other allocators raise a plain `RuntimeError`.
    """
    has_known_text = any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
    return has_known_text or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each freed tensor's pages. Faulting them in again costs a tenth of a run."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_MMAP_THRESHOLD, 32 << 20)
        configure(_M_TRIM_THRESHOLD, 256 << 20)


_resident_after_release = 0


def release_memory() -> None:
    """Make glibc return freed pages to the system. Otherwise the process grows with every layer.

    Nothing is returned until the process has grown, because the next layer would fault the same pages in again.
    """
    global _resident_after_release
    trim, process = getattr(ctypes.CDLL(None), "malloc_trim", None), psutil.Process()
    if trim and process.memory_info().rss > _resident_after_release + _GROWTH_BEFORE_RELEASE:
        trim(0)
        _resident_after_release = process.memory_info().rss


@dataclass(frozen=True)
class Budget:
    """The memory that a pass may use. `max_memory` limits host memory only, and not a GPU's own memory."""

    device: torch.device
    max_memory: int | None

    def batching(self, workload: Workload, estimate: Callable[[Batching], Estimate]) -> Batching:
        """Return the largest batching that fits. The settings that gain the most speed per byte are raised first."""
        free = free_memory(torch.device("cpu"))
        host_limit = _HOST_SHARE * free if self.max_memory is None else min(self.max_memory, free)
        host_limit = max(host_limit, estimate(Batching()).host)  # A small host must not keep a large device idle.
        device_limit = _DEVICE_SHARE * free_memory(self.device) if has_own_memory(self.device) else None
        max_tokens = _MOST_ELEMENTS // workload.longest_side
        max_experts = _MOST_ELEMENTS // workload.longest_side_in_experts**2
        if self.device.type == "cpu":  # Small batches suit a CPU's caches, so long as each thread has work.
            max_tokens, max_experts = CPU_TOKENS, torch.get_num_threads()
        max_experts = min(max_experts, workload.experts)

        def fits(batching: Batching) -> bool:
            needs = estimate(batching)
            if device_limit is None:
                return needs.memory <= host_limit
            return needs.device <= device_limit and needs.host <= host_limit

        def grown(batching: Batching, samples: int, experts: int) -> Batching:
            """Double the experts and then the samples, up to these limits, for as long as they fit."""
            while batching.experts < experts and fits(larger := batching.with_twice_the_experts(experts)):
                batching = larger
            while batching.samples < samples and fits(larger := batching.with_twice_the_samples(samples)):
                batching = larger
            return batching

        samples = min(workload.samples, max_tokens // workload.seq_len)
        # Heads come first, because reading them for every few tokens would take most of an evaluation's time.
        batching = Batching(holds_heads=fits(Batching(holds_heads=True)))
        batching = grown(batching, min(samples, CPU_TOKENS // workload.seq_len), min(max_experts, _FEW_EXPERTS))
        if fits(larger := replace(batching, holds_states=True)):
            batching = larger
        batching = grown(batching, samples, max_experts)
        if not fits(batching := replace(batching, holds_layers=True)):
            return replace(batching, holds_layers=False)
        # The two layers that the estimate counts for the host may lie on the device instead.
        with_layers = estimate(batching).device + 2 * workload.layer_size * workload.stored_itemsize
        return replace(batching, uploads_layers=device_limit is not None and with_layers <= device_limit)

    def memory(self, needs: Estimate) -> int:
        """Return the bytes of an estimate that count against the device's memory."""
        return needs.device if has_own_memory(self.device) else needs.memory
