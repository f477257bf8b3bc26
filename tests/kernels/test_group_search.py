"""The search for groups of 16 and 32 weights, and the packing of their fields."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hubquant_kernels import Bias, GroupGrid, GroupSearch, pack_field
from hubquant_kernels.cpu import INSTRUCTION_SETS

UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GRIDS = [
    GroupGrid(16, -4, 3, multiples=(-32, 31)),
    GroupGrid(32, 0, 31, Bias.ANY),
    GroupGrid(32, 0, 15, Bias.NEGATIVE, multiples=(1, 63)),
    GroupGrid(32, -127, 113, levels=UNEVEN, multiples=(-32, 31)),
]
seeds = st.integers(0, 2**16)


def weights_of(seed):
    """The number of groups is no multiple of any vector's width."""
    return np.random.default_rng(seed).standard_t(4, (7, 96)).astype(np.float32)


@given(st.sampled_from(GRIDS), seeds, st.booleans())
def test_every_instruction_set_gives_the_same_bytes(grid, seed, has_importance):
    importance = np.linspace(0.1, 5, 96, dtype=np.float32) if has_importance else None

    def searched(instruction_set):
        search = GroupSearch(grid, weights_of(seed), importance, 0.5, instruction_set)
        scales, biases = search.fit(9)
        super_scales = np.full_like(scales, np.abs(scales).max() / 31), np.full_like(scales, 0.1)
        rounded = search.on_multiples(scales, biases, *super_scales, 3) if grid.multiples else ()
        return [array.tobytes() for array in (scales, biases, search.codes(scales, biases), *rounded)]

    first, *others = map(searched, INSTRUCTION_SETS)
    assert all(other == first for other in others)


@given(st.sampled_from(GRIDS), seeds)
def test_each_weight_gets_its_nearest_level(grid, seed):
    search = GroupSearch(grid, weights := weights_of(seed))
    scales, biases = search.fit(7)
    chosen = search.codes(scales, biases).astype(np.float32) + grid.least
    scales, biases = scales.repeat(grid.size, 1), biases.repeat(grid.size, 1)
    levels = np.array(grid.levels or range(grid.least, grid.most + 1))
    least = np.abs(levels[:, None, None] * scales + biases - weights).min(axis=0)
    assert np.isin(chosen, levels).all()
    np.testing.assert_allclose(np.abs(chosen * scales + biases - weights), least, atol=1e-5)


@given(st.sampled_from([1, 2, 4]), st.integers(0, 4), st.sampled_from([1, 4, 8, 16, 32]), seeds)
def test_a_field_fills_its_own_bytes_with_its_own_bits(bits, low, run, seed):
    numbers = np.random.default_rng(seed).integers(0, 256, (3, 256), np.uint8)
    blocks = np.full((3, 5 + 32 * bits + 3), 0xAA, np.uint8)
    expected = blocks.copy()
    expected[:, 5:-3] = 0
    for place in range(256):
        stretch, within = divmod(place, run * 8 // bits)
        field = numbers[:, place] >> low & (1 << bits) - 1
        expected[:, 5 + stretch * run + within % run] |= field << within // run * bits
    pack_field(numbers, bits, low, run, blocks, 5)
    assert np.array_equal(blocks, expected)


def test_a_field_that_overruns_its_block_is_refused():
    with pytest.raises(ValueError, match="sizes"):
        pack_field(np.zeros((2, 32), np.uint8), 4, 0, 16, np.zeros((2, 18), np.uint8), 3)
