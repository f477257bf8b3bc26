"""Copies between the host and a device, which do not make the host wait.

On CUDA, an asynchronous copy needs pinned host memory. torch's allocator reuses that memory once the copy has finished.
All copies go on the model's own stream, which keeps them in order with its work. Other devices get ordinary copies.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

T = TypeVar("T")


def start_download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying contiguous tensors to the host. Any thread may call the returned function to wait for them."""
    device = tensors[0].device
    if device.type != "cuda":
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
    for tensor, copy in zip(tensors, copies, strict=True):
        copy.copy_(tensor, non_blocking=True)
    arrived = torch.cuda.Event(blocking=True)
    arrived.record(torch.cuda.current_stream(device))

    def wait() -> list[Tensor]:
        arrived.synchronize()
        return copies

    return wait


def on_current_stream(action: Callable[[], T], device: torch.device | None) -> Callable[[], T]:
    """Bind an action to this thread's CUDA stream. In another thread, its copies would go on the default stream."""
    if device is None or device.type != "cuda":
        return action
    stream = torch.cuda.current_stream(device)

    def run() -> T:
        with torch.cuda.stream(stream):
            return action()

    return run


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor in memory from which the device can copy it without the host's help."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # Otherwise a new thread would create a CUDA context on the first GPU.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copy_on_host(pinned, tensor)
    return pinned


def upload(values: Sequence[object] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put numbers on the device. `torch.tensor` would first wait until the device has finished all its work."""
    on_host = staged(torch.tensor(values, dtype=dtype, device="cpu"), device)
    return on_host.to(device, non_blocking=device.type != "mps")  # MPS might read the numbers after they are freed.


def copy_on_host(target: Tensor, source: Tensor) -> None:
    """Copy with numpy. torch would start a second thread pool beside the pool that runs the model."""
    same_size = _INTEGERS[source.element_size()]  # numpy lacks bfloat16, and a view as bytes takes only some strides.
    np.copyto(target.view(same_size).numpy(), source.view(same_size).numpy())
