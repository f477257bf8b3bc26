"""The dtypes of safetensors, by the names that its headers use."""

import ml_dtypes
import numpy as np

FLOATS = ("BF16", "F16", "F32")
MX_GROUP = 32  # Weights that share an exponent in MXFP4 and MXFP8.
CONFIG_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    # Read as bytes: only the kernels interpret them.
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), np.dtype(np.uint8)),
}
