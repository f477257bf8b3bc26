"""Decodes a copy's matrices on a device, so that the host moves their codes and not four bytes for each weight.

The arithmetic is that of `quants/decoding.py`, in the same order, so both give the same float32. Only a
codebook's values can differ, in their last bits.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hubquant.calibration.transfers import staged, upload
from hubquant.quants.block_codecs import BlockCodec
from hubquant.quants.codec import Codec
from hubquant.quants.decoding import decode_scales, unpack_floats
from hubquant.quants.int8 import Int8
from hubquant.quants.integers import Affine, Symmetric
from hubquant.quants.small_floats import Fp8, Microscaled, Nvfp4, Nvfp4W4a4
from hubquant_kernels import Packed, all_finite, pack_codes
from hubquant_kernels.torch_backend import as_tensor

_WEIGHTS_AT_ONCE = 1 << 24  # Unpacking takes about 20 bytes for each weight.
_SIGNED_BYTES = (*range(128), *range(-128, 0))


@dataclass(frozen=True)
class CodedMatrix:
    """A matrix in host memory, in which a weight is levels[code] × scale + bias.

    `stream` is uint8, with a little-endian bit stream of codes for each row. `scales` and `biases` are (rows, groups).
    The last group of a row may be short.
    """

    stream: Tensor
    bits: int
    levels: tuple[float, ...]
    group_size: int
    scales: Tensor
    biases: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.stream), self.stream.shape[1] * 8 // self.bits

    def staged(self, device: torch.device) -> "CodedMatrix":
        """Return the matrix in memory from which the device can copy it without the host's help."""
        biases = None if self.biases is None else staged(self.biases, device)
        return replace(self, stream=staged(self.stream, device), scales=staged(self.scales, device), biases=biases)

    def decode_into(self, values: Tensor) -> None:
        """Decode into a float32 matrix on a device, without making the host wait."""
        (rows, columns), device = self.shape, values.device
        lower, upper, shifts, levels = _tables(self.bits, self.levels, device)

        def by_weight(by_group: Tensor) -> Tensor:
            on_device = by_group.to(device, non_blocking=True).float()
            return on_device[..., None].expand(-1, -1, self.group_size).flatten(1)[:, :columns]

        step = max(1, _WEIGHTS_AT_ONCE // columns)
        for span in (slice(first, first + step) for first in range(0, rows, step)):
            # Eight codes fill `bits` bytes, and each code lies within a pair of bytes.
            eights = self.stream[span].to(device, non_blocking=True).view(-1, self.bits).int()
            pairs = eights.index_select(1, lower) + 256 * eights.index_select(1, upper)
            codes = pairs.bitwise_right_shift_(shifts).bitwise_and_((1 << self.bits) - 1)
            block = levels.index_select(0, codes.flatten()).view(-1, columns).mul_(by_weight(self.scales[span]))
            values[span] = block if self.biases is None else block.add_(by_weight(self.biases[span]))


def coded_matrix(codec: Codec, packed: Packed) -> CodedMatrix | None:
    """Convert packed rows to the form that a device decodes. Return None for an unknown codec or for damaged scales.

    The host then decodes the rows, or reports the damage. Types are compared exactly, because a subclass may lay its
    bytes out differently.
    """
    kind, bits, group_size = type(codec), codec.scheme.bits, codec.scheme.group_size
    words, scales, biases = packed.words, packed.scales, packed.biases
    if isinstance(codec, BlockCodec):  # Each of GGUF's types has its own order of bits, which the host undoes.
        codes, scales, biases = codec.to_grid(packed)
        bits, group_size = codec.top.bit_length(), codes.shape[1] // scales.shape[1]
        words, levels = pack_codes(codes, bits), _integers(bits, 0)
    elif kind in (Affine, Symmetric):
        levels = _integers(bits, 1 << bits - 1 if kind is Symmetric else 0)
    elif kind is Microscaled:
        levels, scales = _floats(bits), decode_scales(scales, "F8_E8M0")
    elif kind in (Nvfp4, Nvfp4W4a4):
        levels, scales = _floats(bits), decode_scales(scales, "F8_E4M3") / packed.global_scales
    elif kind is Fp8:
        levels, group_size = _floats(bits), words[0].nbytes if codec.block_rows == 1 else group_size
    elif kind is Int8:
        levels, group_size = _SIGNED_BYTES, words[0].nbytes
    else:
        return None
    if words[0].nbytes % bits or not all(all_finite(array) for array in (scales, biases) if array is not None):
        return None
    stream = as_tensor(np.ascontiguousarray(words).view(np.uint8))
    by_group = [as_tensor(array) for array in (scales, biases) if array is not None]
    return CodedMatrix(stream, bits, levels, group_size, *by_group)


@cache
def _integers(bits: int, zero: int) -> tuple[float, ...]:
    return tuple(float(code - zero) for code in range(1 << bits))


@cache
def _floats(bits: int) -> tuple[float, ...]:
    return tuple(unpack_floats(pack_codes(np.arange(1 << bits, dtype=np.uint8)[None], bits), bits)[0].tolist())


@cache
def _tables(bits: int, levels: tuple[float, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Return the two bytes in which each of eight codes lies, the bit at which it starts, and the levels."""
    lower, shifts = zip(*(divmod(code * bits, 8) for code in range(8)), strict=True)
    places = upload([lower, [min(byte + 1, bits - 1) for byte in lower], shifts], torch.int32, device)
    return *places.unbind(), upload(levels, torch.float32, device)
