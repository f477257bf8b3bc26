"""Quantization kernels, which take arrays and return arrays. They know nothing of models or file formats.

cpu.py, groups.py, codebooks.py, packing.py and files.py wrap the C code in native/. array_backend.py has
round-to-nearest for torch and MLX. stacks.py, stacks_triton.py and codebook_stacks.py have the calibrated methods'
inner loops for a GPU.
"""

from .codebooks import Codebook, CodewordBlock, CodewordGrid, CodewordSearch, Signs, sweep_codewords
from .cpu import (
    CpuBackend,
    all_finite,
    decode,
    encode,
    largest_magnitudes,
    magnitude_range,
    search_affine,
    search_symmetric,
    sweep_group,
    updated_weights,
)
from .groups import Bias, GroupGrid, GroupSearch
from .interface import Backend, NotFiniteError, Packed
from .packing import pack_codes, pack_field, unpack_codes

__all__ = [
    "BACKENDS",
    "Backend",
    "Bias",
    "Codebook",
    "CodewordBlock",
    "CodewordGrid",
    "CodewordSearch",
    "GroupGrid",
    "GroupSearch",
    "NotFiniteError",
    "Packed",
    "Signs",
    "all_finite",
    "decode",
    "encode",
    "largest_magnitudes",
    "load_backend",
    "magnitude_range",
    "pack_codes",
    "pack_field",
    "search_affine",
    "search_symmetric",
    "sweep_codewords",
    "sweep_group",
    "unpack_codes",
    "updated_weights",
]

BACKENDS = ("cpu", "torch", "mlx")


def load_backend(name: str, device: str | None = None) -> Backend:
    """Return the backend of this name. Without a `device`, torch and mlx take a GPU if there is one.

    torch and mlx are slow to import, so each is imported only here. Raise ImportError if the backend's library is
    missing, and ValueError if the device is unknown or absent.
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
