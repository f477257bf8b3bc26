"""Copies between the host and a device that run beside the device's other work.

On CUDA that takes pinned host memory, and a stream apart from the one that runs the model. torch's allocator reuses
pinned memory, and knows when a copy has finished with it. On other devices these are ordinary copies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor


def start_download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying contiguous tensors to the host. The function that is returned waits for them, in any thread."""
    device = tensors[0].device
    if device.type != "cuda":
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies
    stream, arrived = _stream(device, "downloads"), torch.cuda.Event(blocking=True)
    stream.wait_stream(torch.cuda.current_stream(device))
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
    with torch.cuda.stream(stream):
        for tensor, copy in zip(tensors, copies, strict=True):
            copy.copy_(tensor, non_blocking=True)
            tensor.record_stream(stream)  # Its memory must not be reused before it is copied.
        arrived.record(stream)

    def wait() -> list[Tensor]:
        arrived.synchronize()
        return copies

    return wait


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor in memory from which the device can copy it without the host's help."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # Or a new thread would take memory on the first GPU, for a context.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copy_on_host(pinned, tensor)
    return pinned


def copy_on_host(target: Tensor, source: Tensor) -> None:
    """Copy with numpy. torch would start a second thread pool beside the pool that runs the model."""
    np.copyto(target.view(torch.uint8).numpy(), source.contiguous().view(torch.uint8).numpy())


@contextmanager
def uploading(device: torch.device) -> Iterator[list[Tensor]]:
    """Run this thread's device operations beside the model's, and wait for them at the end.

    Add the tensors that are made in the context and used after it to the list that is yielded.
    """
    made: list[Tensor] = []
    if device.type != "cuda":
        yield made
        return
    stream = _stream(device, "uploads")
    with torch.cuda.stream(stream):
        yield made
    for tensor in made:  # The next upload must not reuse its memory while the model still reads it.
        tensor.record_stream(torch.cuda.default_stream(device))
    stream.synchronize()


@cache
def _stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
