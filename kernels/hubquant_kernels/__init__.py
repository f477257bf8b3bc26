"""Quantization kernels: numpy arrays in, numpy arrays out."""

from .backends import BACKENDS, load_backend
from .codes import pack_codes, unpack_codes
from .cpu import all_finite, decode, encode, largest_magnitudes, search_affine, search_symmetric, sweep_group
from .groups import Bias, GroupGrid, GroupSearch, pack_field
from .interface import Backend, NotFiniteError, Packed
from .unpack import unpack_affine, unpack_microscaled, unpack_symmetric

__all__ = [
    "BACKENDS",
    "Backend",
    "Bias",
    "GroupGrid",
    "GroupSearch",
    "NotFiniteError",
    "Packed",
    "all_finite",
    "decode",
    "encode",
    "largest_magnitudes",
    "load_backend",
    "pack_codes",
    "pack_field",
    "search_affine",
    "search_symmetric",
    "sweep_group",
    "unpack_affine",
    "unpack_codes",
    "unpack_microscaled",
    "unpack_symmetric",
]
