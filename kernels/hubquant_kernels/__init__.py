"""Quantization kernels: numpy arrays in, numpy arrays out."""

from .backends import BACKENDS, load_backend
from .cpu import all_finite, decode
from .interface import Backend, NotFiniteError, Packed
from .unpack import unpack_affine, unpack_microscaled, unpack_symmetric

__all__ = [
    "BACKENDS",
    "Backend",
    "NotFiniteError",
    "Packed",
    "all_finite",
    "decode",
    "load_backend",
    "unpack_affine",
    "unpack_microscaled",
    "unpack_symmetric",
]
