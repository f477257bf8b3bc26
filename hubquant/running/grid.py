"""The grid of one matrix, as the methods see it: a value is code x scale + bias."""

from dataclasses import dataclass

import numpy as np
import torch

from hubquant.codecs.base import GridArrays, GridCodec
from hubquant.codecs.fp8 import LARGEST_FP8
from hubquant.model.dtypes import CONFIG_NAMES
from hubquant_kernels import Packed, load_backend


@dataclass(frozen=True)
class Rounded:
    """`codes` is (rows, groups, group size), and `scales` and `biases` are (rows, groups, 1)."""

    codes: torch.Tensor
    scales: torch.Tensor
    biases: torch.Tensor

    def values(self) -> torch.Tensor:
        return torch.addcmul(self.biases, self.codes, self.scales).flatten(-2)


@dataclass(frozen=True)
class Grid:
    """A codec, on torch tensors. Rows are float32, of the shape (rows, columns)."""

    codec: GridCodec

    @property
    def group(self) -> int:
        return self.codec.scheme.group_size

    @property
    def top(self) -> int:
        """The highest code."""
        return self.codec.top

    @property
    def steps(self) -> int:
        """The number of gaps between codes. It is less than `top` where some codes do not exist, as in FP4."""
        return len(self.codec.levels) - 1 if self.codec.levels else self.top

    def for_matrix(self, rows: torch.Tensor, importance: torch.Tensor | None) -> "Grid":
        """The grid of these very rows, on which each group can be fitted alone."""
        if not self.codec.shares_units:
            return self
        return Grid(self.codec.for_matrix(_as_array(rows), None if importance is None else _as_array(importance)))

    def for_group(self, number: int) -> "Grid":
        """The grid of one group of the matrix's columns."""
        return Grid(self.codec.for_group(number))

    def plain(self, rows: torch.Tensor) -> Rounded:
        """RTN."""
        return self._rounded(self.codec.to_grid(self.codec.encode(_as_array(rows), load_backend("cpu"))), rows)

    def search(self, rows: torch.Tensor, importance: torch.Tensor) -> Rounded:
        """Each group's range with the least squared error, where each column counts by its importance."""
        return self._rounded(self.codec.search_grid(_as_array(rows), _as_array(importance)), rows)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        """The nearest code to each position, which is (value - bias) / scale."""
        return self.code_at(self.in_steps(positions).round().clamp_(0, self.steps))

    def in_steps(self, positions: torch.Tensor) -> torch.Tensor:
        """Positions on a scale on which neighbouring codes are 1 apart."""
        if not self.codec.levels:
            return positions
        levels = positions.new_tensor(self.codec.levels)
        below = torch.bucketize(positions.contiguous(), levels[1:-1])
        return below + (positions - levels[below]) / levels.diff()[below]

    def code_at(self, steps: torch.Tensor) -> torch.Tensor:
        return steps.new_tensor(self.codec.levels)[steps.long()] if self.codec.levels else steps

    def stored(self, numbers: torch.Tensor, are_biases: bool = False) -> torch.Tensor:
        """Scales or biases, as the file will have them."""
        if self.codec.multiples:
            units, (least, most) = self.codec.multiples
            own = numbers.new_tensor(-units[1] if are_biases else units[0]).view(numbers.shape)
            return (numbers / own).round_().clamp_(0 if are_biases else least, most).mul_(own)
        dtype, unit = self.codec.scale_storage
        if dtype in CONFIG_NAMES:
            return numbers.to(getattr(torch, CONFIG_NAMES[dtype])).float()
        return (numbers / unit).clamp_(0, LARGEST_FP8).to(torch.float8_e4m3fn).float() * unit

    def pack(self, rounded: Rounded) -> Packed:
        codes = rounded.codes.flatten(1).to("cpu", torch.uint8).contiguous().numpy()
        if codes.max() > self.top:  # It would spill into its neighbours' bits.
            raise ValueError(f"a method gave a code outside 0 to {self.top}")
        return self.codec.from_grid(codes, _as_array(rounded.scales[..., 0]), _as_array(rounded.biases[..., 0]))

    def _rounded(self, arrays: GridArrays, rows: torch.Tensor) -> Rounded:
        codes, scales, biases = (torch.from_numpy(array).to(rows.device) for array in arrays)
        return Rounded(codes.view(len(rows), -1, self.group), scales[..., None], biases[..., None])


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32).contiguous().numpy()
