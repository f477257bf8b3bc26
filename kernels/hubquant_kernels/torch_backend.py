"""The backend that runs round-to-nearest in torch, and the conversion of numpy's arrays to tensors."""

import re

import numpy as np
import torch

from .array_backend import ArrayBackend, round_and_pack
from .interface import BFLOAT16, GridKind


class TorchLibrary:
    """torch as the `ArrayLibrary` that array_backend.py computes with."""

    xp = torch

    def cast(self, array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return array.to(dtype)

    def extremes(self, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)


class TorchBackend(ArrayBackend):
    """The `Backend` for one torch device."""

    def __init__(self, device: str | None = None) -> None:
        self.device = _find_device(device)

    def compute(self, groups: np.ndarray, grid: GridKind, bits: int, scale_dtype: np.dtype) -> list[np.ndarray]:
        on_device = as_tensor(np.ascontiguousarray(groups)).to(self.device)
        results = round_and_pack(TorchLibrary(), on_device, grid, bits, scale_dtype.name)
        return [result.cpu().numpy() for result in results]


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Convert an array to a tensor. `torch.from_numpy` takes neither read-only memory nor bfloat16."""
    array = np.require(array, requirements=["A", "W"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _find_device(name: str | None) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name is None:
        return torch.device(present[0])
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError(f"the torch backend has no device {name!r}; choose cpu, cuda, cuda:N or mps")
    # A bare "cuda" would mean each thread's own current device.
    device = "cuda:0" if name == "cuda" else name
    if device not in present:
        raise ValueError(f"torch finds no device {name!r} on this machine; it finds {', '.join(present)}")
    return torch.device(device)
