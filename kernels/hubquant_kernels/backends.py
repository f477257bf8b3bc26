"""Finds a backend by name. torch and mlx are slow to import, so each is imported only when asked for."""

from .cpu import CpuBackend
from .interface import Backend

BACKENDS = ("cpu", "torch", "mlx")


def load_backend(name: str, device: str | None = None) -> Backend:
    """Without a device, torch and mlx take a GPU if there is one.

    Raises ImportError if the backend's library is missing, and ValueError if the device is unknown or absent.
    """
    if name == "cpu":
        if device not in (None, "cpu"):
            raise ValueError(f"the cpu backend has no device {device!r}; for a GPU use the torch or mlx backend")
        return CpuBackend()
    if name == "torch":
        from .torch_backend import TorchBackend

        return TorchBackend(device)
    if name == "mlx":
        from .mlx_backend import MlxBackend

        return MlxBackend(device)
    raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(BACKENDS)}")
