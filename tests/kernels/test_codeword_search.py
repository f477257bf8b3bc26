"""The search for codewords: the same on every instruction set, and nearly as good as trying every codeword."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.quants.codebook_types import CODEBOOK_TYPES
from hubquant_kernels import CodewordBlock, CodewordGrid, CodewordSearch, Signs, sweep_codewords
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


def block_for(type, rng, rows=21, columns=64):
    weights, lazy_update = rng.normal(size=(2, columns, rows)).astype(np.float32)
    feedback = np.tril(rng.normal(size=(columns, columns)), -1).astype(np.float32) / 20
    places = np.concatenate([rng.permutation(type.group_size) for _ in range(columns // type.group_size)])
    super_scale = 4 / type.codebook.codewords.max() / (2 * type.most_multiple + 1)
    super_scales = np.full((columns // type.group_size, rows), super_scale, np.float32)
    grid = CodewordGrid(type.codebook, type.group_size, 64, type.most_multiple, FACTORS, MOVES)
    return grid, CodewordBlock(weights, lazy_update / 4, feedback, places, rng.uniform(0.1, 1, columns), super_scales)


@settings(max_examples=30)
@given(st.sampled_from(list(CODEBOOK_TYPES.values())), st.integers(0, 2**16))
def test_a_sweep_is_the_same_on_every_instruction_set_and_a_group_passes_on_its_errors(type, seed):
    grid, block = block_for(type, np.random.default_rng(seed))
    (codes, errors, scales), *others = (
        sweep_codewords(grid, block, 1.0, instruction_set=name) for name in INSTRUCTION_SETS
    )
    assert all(
        np.array_equal(ours, theirs)
        for other in others
        for ours, theirs in zip((codes, errors, scales), other, strict=True)
    )
    values = (codes.astype(np.float32) - 64) * scales.repeat(type.group_size, axis=0)
    np.testing.assert_allclose(block.weights - values, errors, atol=1e-5)

    carried = block.lazy_update[32:] + block.feedback[32:, :32] @ errors[:32]
    later = block.weights[32:], carried, block.feedback[32:, 32:], block.places[32:], block.importance[32:]
    alone, _, _ = sweep_codewords(grid, CodewordBlock(*later, block.super_scales[32 // type.group_size :]), 1.0)
    assert (alone == codes[32:]).mean() > 0.97  # The sums were taken in another order.


def test_a_sweep_refuses_arguments_that_do_not_fit():
    grid, block = block_for(CODEBOOK_TYPES["IQ2_S"], np.random.default_rng(0))
    for wrong in (
        {"places": block.places + 1},
        {"super_scales": block.super_scales[1:]},
        {"importance": block.importance[1:]},
    ):
        with pytest.raises(ValueError, match=r"buffer sizes|outside its group"):
            sweep_codewords(grid, block._replace(**wrong), 1.0)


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
