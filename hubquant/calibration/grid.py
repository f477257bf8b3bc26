"""The integer grid of one module, as the methods see it: a value is code x scale + bias."""

from dataclasses import dataclass

import numpy as np
import torch

from hubquant.calibration.reading import as_tensor
from hubquant.values.dtypes import CONFIG_NAMES, DTYPES
from hubquant.values.plan import Scheme, Weight
from hubquant_kernels import Packed, load_backend, pack_codes, search_affine, search_symmetric, unpack_codes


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
    """A symmetric grid has no bias of its own: its middle code is zero. `dtype` is that of the stored scales."""

    bits: int
    group: int
    symmetric: bool
    dtype: str

    @staticmethod
    def of(weight: Weight, scheme: Scheme, symmetric: bool) -> "Grid":
        return Grid(scheme.bits, scheme.group_size, symmetric, "F16" if symmetric else weight.dtype)

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def plain(self, rows: torch.Tensor) -> Rounded:
        kernels, weights = load_backend("cpu"), _as_array(rows)
        if self.symmetric:
            return self._unpack(kernels.symmetric(weights, self.bits, self.group), rows)
        return self._unpack(kernels.affine(weights, self.bits, self.group, DTYPES[self.dtype]), rows)

    def search(self, rows: torch.Tensor, importance: torch.Tensor) -> Rounded:
        """Each group's range with the least squared error, where each column counts by its importance."""
        arguments = _as_array(rows), _as_array(importance), self.bits, self.group
        packed = search_symmetric(*arguments) if self.symmetric else search_affine(*arguments, DTYPES[self.dtype])
        return self._unpack(packed, rows)

    def _unpack(self, packed: Packed, rows: torch.Tensor) -> Rounded:
        codes = torch.from_numpy(unpack_codes(packed.words, self.bits)).view(len(rows), -1, self.group)
        scales = as_tensor(packed.scales)[..., None]
        biases = -self.middle * scales if packed.biases is None else as_tensor(packed.biases)[..., None]
        return Rounded(codes.to(rows.device), scales.to(rows.device), biases.to(rows.device))

    def stored(self, numbers: torch.Tensor) -> torch.Tensor:
        """As the file will have them."""
        return numbers.to(getattr(torch, CONFIG_NAMES[self.dtype])).float()

    def pack(self, rounded: Rounded) -> Packed:
        def numbers(tensor: torch.Tensor) -> np.ndarray:
            return tensor[..., 0].cpu().numpy().astype(DTYPES[self.dtype])

        words = pack_codes(rounded.codes.flatten(1).to("cpu", torch.uint8).contiguous().numpy(), self.bits)
        return Packed(words, numbers(rounded.scales), None if self.symmetric else numbers(rounded.biases))


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32).contiguous().numpy()
