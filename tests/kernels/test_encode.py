"""The FP8 and FP4 encoders, against ml_dtypes' own rounding, and symmetric grids with any scale dtype."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hubquant_kernels import NotFiniteError, encode, largest_magnitudes, load_backend, magnitude_range
from hubquant_kernels.interface import FLOATS
from support.unpacking import unpack_symmetric

ELEMENTS = {4: (ml_dtypes.float4_e2m1fn, 6), 8: (ml_dtypes.float8_e4m3fn, 448)}
shapes = st.tuples(st.integers(1, 5), st.integers(1, 90).map(lambda half: 2 * half))
tiles = st.sampled_from([2, 16, 32, 128, 1000])


def weights_of(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    ties = rng.integers(-50, 50, shape) / 4
    return np.where(rng.random(shape) < 0.3, ties, rng.standard_cauchy(shape).clip(-6e4, 6e4)).astype(dtype)


@given(shapes, tiles, st.sampled_from(FLOATS), st.sampled_from([4, 8]), st.integers(0, 99))
def test_each_code_is_the_nearest_number_to_its_scaled_weight(instruction_set, shape, tile, dtype, bits, seed):
    weights, (element, limit) = weights_of(shape, dtype, seed), ELEMENTS[bits]
    scales = np.random.default_rng(seed).choice(np.float32([1, 0.5, 0.013, 70]), (shape[0], -(-shape[1] // tile)))
    scaled = weights.astype(np.float32) / scales.repeat(tile, 1)[:, : shape[1]]
    expected = scaled.clip(-limit, limit).astype(element).view(np.uint8)
    if bits == 4:
        expected = expected[:, ::2] | expected[:, 1::2] << 4
    assert np.array_equal(encode(weights, bits, scales, tile, instruction_set=instruction_set), expected)


@given(shapes, tiles, st.sampled_from(FLOATS), st.integers(0, 99))
def test_the_largest_magnitude_of_each_tile_is_found(instruction_set, shape, tile, dtype, seed):
    weights = weights_of(shape, dtype, seed)
    expected = np.maximum.reduceat(np.abs(weights.astype(np.float32)), range(0, shape[1], tile), axis=1)
    assert np.array_equal(largest_magnitudes(weights, tile, instruction_set=instruction_set), expected)


@given(shapes, st.sampled_from(FLOATS), st.integers(0, 99), st.sampled_from([1, 1e-7]))
def test_the_range_of_magnitudes_is_found(instruction_set, shape, dtype, seed, factor):
    values = (weights_of(shape, np.float32, seed) * factor).astype(dtype)
    magnitudes = np.abs(values.astype(np.float32))
    assert magnitude_range(values, instruction_set=instruction_set) == (magnitudes.min(), magnitudes.max())


@given(st.sampled_from(FLOATS), st.sampled_from([np.nan, -np.inf]), st.integers(0, 3 * 38 - 1))
def test_nan_and_infinity_are_refused(instruction_set, dtype, value, position):
    weights = np.ones((3, 38), dtype)
    weights.flat[position] = value
    with pytest.raises(NotFiniteError):
        largest_magnitudes(weights, 16, instruction_set=instruction_set)
    with pytest.raises(NotFiniteError):
        magnitude_range(weights, instruction_set=instruction_set)
    with pytest.raises(NotFiniteError):
        encode(weights, 8, np.ones((3, 3)), 16, instruction_set=instruction_set)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
def test_every_backend_gives_the_same_symmetric_grid_within_a_step(backend, bits, scale_dtype):
    weights = np.random.default_rng(bits).normal(0, 1, (9, 128)).astype(np.float32)
    packed, usual = (each.symmetric(weights, bits, 32, scale_dtype) for each in (backend, load_backend("cpu")))
    assert packed.scales.dtype == scale_dtype
    assert (packed.words.tobytes(), packed.scales.tobytes()) == (usual.words.tobytes(), usual.scales.tobytes())
    errors = np.abs(unpack_symmetric(packed, bits, 32) - weights).reshape(9, 4, 32).max(-1)
    assert (errors <= 1.5 * np.abs(packed.scales.astype(np.float32))).all()
