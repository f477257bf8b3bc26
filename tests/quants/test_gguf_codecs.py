"""GGUF's block types, held against the `gguf` package's decoders."""

from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.quants.block_codecs import Blocks, Mxfp4Blocks
from hubquant.quants.block_types import BLOCK_TYPES
from hubquant.quants.scheme import MXFP4
from hubquant_kernels import NotFiniteError, load_backend

CPU = load_backend("cpu")
CODECS = [Blocks(each.scheme, "F16") for each in BLOCK_TYPES.values()]
FLOOR = 2e-5  # float16 has a smallest unit.
COLUMNS = 512
each_codec = pytest.mark.parametrize("codec", CODECS, ids=BLOCK_TYPES)


@st.composite
def matrices(draw):
    """Heavy tails and rows of very different sizes; zeros, a row of one sign, a constant row and a lone weight."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    rows = rng.standard_t(3, (draw(st.sampled_from([5, 19])), COLUMNS)) * 10.0 ** draw(st.integers(-4, 1))
    rows *= 10 ** rng.uniform(-draw(st.integers(0, 4)), 0, (len(rows), 1))
    rows[0], rows[1, :64], rows[2], rows[3], rows[4, 1:] = 0, 0, np.abs(rows[2]), rows[3, 0], 0
    return rows.astype(draw(st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])))


def gaussian():
    return np.random.default_rng(0).normal(size=(64, COLUMNS)).astype(np.float32)


def by_the_package(codec, packed):
    return gguf.dequantize(packed.words, gguf.GGMLQuantizationType[codec.scheme.mode])


def root_mean_square(array, axis=None):
    return np.sqrt(np.square(array, dtype=np.float64).mean(axis))


@settings(max_examples=300)
@given(st.sampled_from(CODECS), matrices())
def test_the_package_decodes_each_row_to_within_the_bound(codec, rows):
    packed, exact = codec.encode(rows, CPU), rows.astype(np.float32)
    values = by_the_package(codec, packed)
    np.testing.assert_allclose(codec.decode(packed), values, rtol=0, atol=1e-6 * np.abs(values).max())
    assert (root_mean_square(values - exact, 1) <= root_mean_square(codec.error_bound(exact, packed), 1) + FLOOR).all()
    assert np.abs(values[0]).max() < FLOOR


@given(st.sampled_from(CODECS), matrices())
def test_the_grid_that_methods_see_packs_to_the_same_bytes(codec, rows):
    importance = np.linspace(0.1, 10, COLUMNS, dtype=np.float32)
    codec = codec.fit_super_scales(rows, importance)
    packed = codec.search(rows, importance)
    assert codec.from_grid(*codec.to_grid(packed)).words.tobytes() == packed.words.tobytes()


@given(st.sampled_from(CODECS), matrices(), st.permutations(range(COLUMNS // 32)))
def test_columns_that_the_file_reorders_give_the_values_of_the_reordered_matrix(codec, rows, order):
    columns = tuple(32 * group + column for group in order for column in range(32))
    moving = replace(codec, columns=columns)
    packed = moving.encode(rows, CPU)
    assert np.array_equal(by_the_package(codec, packed), by_the_package(codec, codec.encode(rows[:, columns], CPU)))
    assert np.array_equal(moving.decode(packed)[:, columns], codec.decode(packed))


@pytest.mark.parametrize(
    ("name", "of_libggml"),
    {
        **{"Q8_0": 0.0054, "Q4_0": 0.086, "Q5_0": 0.043, "Q5_1": 0.038, "IQ4_NL": 0.077, "IQ4_XS": 0.078},
        **{"Q2_K": 0.297, "Q3_K": 0.151, "Q4_K": 0.071, "Q5_K": 0.036, "Q6_K": 0.018},
    }.items(),
)
def test_the_search_is_about_as_close_as_libggmls(name, of_libggml):
    codec, rows = Blocks(BLOCK_TYPES[name].scheme, "F16"), gaussian()
    assert root_mean_square(by_the_package(codec, codec.encode(rows, CPU)) - rows) < 1.03 * of_libggml


@each_codec
def test_importance_moves_the_error_to_the_columns_that_matter_less(codec):
    rows, importance = gaussian(), np.tile(np.array([100, 1, 1, 1, 1, 1, 1, 1], np.float32), COLUMNS // 8)
    plain, weighted = (
        root_mean_square((by_the_package(codec, packed) - rows) * np.sqrt(importance))
        for packed in (codec.encode(rows, CPU), codec.search(rows, importance))
    )
    assert weighted < 0.95 * plain


@each_codec
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_a_weight_that_no_block_can_hold_is_refused(codec, value):
    rows = gaussian()
    rows[3, 300] = value
    with pytest.raises(NotFiniteError):
        codec.encode(rows, CPU)


@given(matrices())
def test_the_package_decodes_mxfp4_as_we_do(rows):
    codec = Mxfp4Blocks(replace(MXFP4, mode="MXFP4"), "BF16")
    packed, exact = codec.encode(rows, CPU), rows.astype(np.float32)
    assert np.array_equal(by_the_package(codec, packed), codec.decode(packed))
    assert (np.abs(by_the_package(codec, packed) - exact) <= codec.error_bound(exact, packed) + FLOOR).all()
