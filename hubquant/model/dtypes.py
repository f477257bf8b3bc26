"""The dtypes of safetensors, under the names that its headers use, and GGUF's block types."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = ("BF16", "F16", "F32")
MX_GROUP = 32  # The number of weights that share an exponent in MXFP4 and MXFP8.
CONFIG_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # As config.json spells the float types.


class Block(NamedTuple):
    """A GGUF block type: its id in a file (`number`), and the weights and the bytes in one block."""

    number: int
    weights: int
    nbytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights


BLOCKS = {
    "Q4_0": Block(2, 32, 18),
    "Q4_1": Block(3, 32, 20),
    "Q5_0": Block(6, 32, 22),
    "Q5_1": Block(7, 32, 24),
    "Q8_0": Block(8, 32, 34),
    "Q2_K": Block(10, 256, 84),
    "Q3_K": Block(11, 256, 110),
    "Q4_K": Block(12, 256, 144),
    "Q5_K": Block(13, 256, 176),
    "Q6_K": Block(14, 256, 210),
    "IQ2_XXS": Block(16, 256, 66),
    "IQ2_XS": Block(17, 256, 74),
    "IQ3_XXS": Block(18, 256, 98),
    "IQ1_S": Block(19, 256, 50),
    "IQ4_NL": Block(20, 32, 18),
    "IQ3_S": Block(21, 256, 110),
    "IQ2_S": Block(22, 256, 82),
    "IQ4_XS": Block(23, 256, 136),
    "IQ1_M": Block(29, 256, 56),
    "MXFP4": Block(39, 32, 17),
}

DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    # FP8 types are read as bytes, because only the kernels interpret them.
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), np.dtype(np.uint8)),
    # An element is a whole block, so a tensor of such a type has a column for each block of a row.
    **{name: np.dtype(f"V{block.nbytes}") for name, block in BLOCKS.items()},
}
