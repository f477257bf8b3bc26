"""`Scheme`, by which presets, recipes and manifests name a number type. A format turns a scheme into a codec."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NotRequired, TypedDict

FLOAT = 16  # The number of bits that means "not quantized".
GROUP_SIZES = (32, 64, 128)


class Packing(TypedDict):
    """A scheme as manifests and reports write it in JSON."""

    bits: int
    group_size: int
    mode: NotRequired[str]  # Absent for the format's integer grid.


@dataclass(frozen=True)
class Scheme:
    """How a module is packed. An empty `mode` means the format's integer grid. A float weight has no scheme."""

    bits: int
    group_size: int
    mode: str = ""

    @property
    def packing(self) -> Packing:
        """The scheme as it is written in JSON."""
        packing = Packing(bits=self.bits, group_size=self.group_size)
        if self.mode:
            packing["mode"] = self.mode
        return packing


Schemes = Mapping[str, Scheme]  # By weight id.
RequestedSchemes = Mapping[str, Scheme | None]  # By weight id. None asks for float.

MXFP4, MXFP8 = Scheme(4, 32, "mxfp4"), Scheme(8, 32, "mxfp8")
NVFP4, NVFP4_W4A4 = Scheme(4, 16, "nvfp4"), Scheme(4, 16, "nvfp4-w4a4")
FP8, FP8_BLOCK = Scheme(8, -1, "fp8"), Scheme(8, 128, "fp8-block")  # A group size of -1 means a whole row.
INT8 = Scheme(8, -1, "int8")
LOSSLESS = "lossless"  # The preset that keeps the source's own values.
NAMED_PRESETS = (*(scheme.mode for scheme in (MXFP4, MXFP8, NVFP4, NVFP4_W4A4, FP8, FP8_BLOCK, INT8)), LOSSLESS)


@dataclass(frozen=True)
class InputRounding:
    """How a runtime rounds a module's inputs. The runtime computes a scale for each group of each token.

    A `group_size` of None means the whole token. NVFP4 also multiplies those scales by the stored `global_scale`.
    """

    type: str  # "int" or "float".
    bits: int
    group_size: int | None = None
    global_scale: float = 1.0


INPUT_ROUNDINGS = {
    FP8: InputRounding("float", 8),
    FP8_BLOCK: InputRounding("float", 8, 128),
    NVFP4_W4A4: InputRounding("float", 4, 16),
    INT8: InputRounding("int", 8),
}


@cache
def fitting_group(columns: int, wanted: int = GROUP_SIZES[-1]) -> int | None:
    """Return the largest of `GROUP_SIZES`, up to `wanted`, that divides `columns`, or else None."""
    limit = max(wanted, GROUP_SIZES[0])
    return max((size for size in GROUP_SIZES if size <= limit and columns % size == 0), default=None)
