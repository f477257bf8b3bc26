"""How codes become files. Each format names, shapes and describes the tensors of a plan."""

from hubquant.formats.base import Format
from hubquant.formats.gptq import AutoRound, Gptq
from hubquant.formats.mlx import Mlx

__all__ = ["FORMATS", "Format"]

FORMATS: dict[str, Format] = {format.name: format for format in (Mlx(), Gptq(), AutoRound())}
