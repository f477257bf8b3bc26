"""The search for codewords: the same on every instruction set, and nearly as good as trying every codeword."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.quants.codebook_types import CODEBOOK_TYPES
from hubquant_kernels import CodewordSearch, Signs
from hubquant_kernels.cpu import INSTRUCTION_SETS

FACTORS, MOVES = (0.8, 1.0, 1.2), (-1, 0, 1)


def search_for(type, rows, importance, **settings):
    return CodewordSearch(type.codebook, type.group_size, rows, importance.astype(np.float32), **settings)


@settings(max_examples=60)
@given(
    st.sampled_from(list(CODEBOOK_TYPES.values())),
    st.integers(0, 2**16),
    st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
)
def test_every_instruction_set_gives_the_same_numbers(type, seed, dtype):
    rng = np.random.default_rng(seed)
    rows = (rng.standard_t(3, (7, 96)) * 10 ** rng.uniform(-6, 1, (7, 1))).astype(dtype)  # The last tile is not full.
    rows[0], rows[1, 1:] = 0, 0
    importance = rng.lognormal(0, 4, 96) * (rng.random(96) < 0.9)
    results = []
    for name in INSTRUCTION_SETS:
        search = search_for(type, rows, importance, instruction_set=name)
        scales = search.fit(FACTORS)
        rounded = search.on_multiples(scales, np.maximum(scales / 9, 1e-8), type.most_multiple, MOVES)
        assert np.isfinite(rounded.sums).all()
        results.append([array.tobytes() for array in (scales, *rounded)])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("name", ["IQ3_S", "IQ2_S", "IQ1_M"])
def test_the_shortlist_is_nearly_as_good_as_every_codeword(name):
    type, rng = CODEBOOK_TYPES[name], np.random.default_rng(0)
    book, importance = type.codebook.codewords.astype(np.float32), rng.lognormal(0, 0.5, 32)
    rows = (rng.normal(size=(64, 32)) * np.sqrt(np.square(book).mean())).astype(np.float32)
    ones = np.ones((64, 32 // type.group_size))
    rounded = search_for(type, rows, importance).on_multiples(ones, ones, 0, MOVES)
    vectors = (rows if type.signs is Signs.NONE else np.abs(rows)).reshape(64, -1, 1, type.length)
    errors = (np.square(vectors - book) * importance.reshape(-1, 1, type.length)).sum(axis=3)
    chosen = np.take_along_axis(errors, rounded.indices[:, :, None].astype(int), axis=2)
    assert chosen.sum() < 1.03 * errors.min(axis=2).sum()


def test_arguments_that_do_not_fit_are_refused():
    search = search_for(CODEBOOK_TYPES["IQ2_XS"], np.ones((2, 32), np.float32), np.ones(32))
    with pytest.raises(ValueError, match="buffer sizes"):
        search.fit((1.0, 1.1))
    with pytest.raises(ValueError, match="buffer sizes"):
        search.on_multiples(np.ones((2, 2)), np.ones(3), 15, MOVES)
    with pytest.raises(ValueError, match="buffer sizes"):
        replace(search, codebook=replace(search.codebook, values=search.codebook.values[:, :9])).fit(FACTORS)
    with pytest.raises(ValueError, match="do not divide"):
        replace(search, weights=search.weights[:, :24]).fit(FACTORS)
