"""From importances to the weights of columns, and what a search makes of them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.model.importances import Importance
from hubquant.model.weights import Piece
from hubquant.output.source_checks import _are_alike
from hubquant.quants.block_codecs import Blocks
from hubquant.quants.block_types import BLOCK_TYPES
from hubquant.quants.integers import Affine, Symmetric
from hubquant.quants.scheme import NVFP4, Scheme
from hubquant.quants.small_floats import Nvfp4
from hubquant_kernels import load_backend

COLUMNS = 256
CODECS = [
    *(grid(Scheme(bits, 64), dtype) for grid in (Affine, Symmetric) for bits in (2, 4, 8) for dtype in ("BF16", "F16")),
    *(Blocks(block_type.scheme, "F16") for block_type in BLOCK_TYPES.values()),
    Nvfp4(NVFP4, "BF16"),
]


def column_weights(sums, tokens):
    pieces = tuple(Piece(f"expert.{number}", 0, 8) for number in range(len(sums)))
    importance = Importance(pieces, np.array(sums, np.float32), np.array(tokens))
    return [importance.column_weights(piece) for piece in pieces]


def with_peak_at(column):
    return np.where(np.arange(COLUMNS) == column, 100.0, 1.0)


def squared_errors(codec, packed, rows):
    return np.square(codec.decode(packed) - rows).mean(axis=0)


@st.composite
def any_sums(draw):
    """Sums of any size and spread, of which none, some or all are dead or invalid."""
    rng, spread = np.random.default_rng(draw(st.integers(0, 2**16))), draw(st.sampled_from([0, 2, 10, 80]))
    exponents = draw(st.integers(-45, 38)) + rng.uniform(-spread, spread, COLUMNS)
    sums = 10 ** exponents.clip(-46, 38.5)
    share = draw(st.sampled_from([0, 0.02, 0.5, 0.98, 1]))
    sums[rng.random(COLUMNS) < share] = draw(st.sampled_from([0, 0, 0, -1, np.nan, np.inf]))
    return sums


@settings(max_examples=400)
@given(
    st.sampled_from(CODECS), st.lists(st.tuples(any_sums(), st.sampled_from([-1, 0, 1, 10**9])), min_size=1, max_size=3)
)
def test_any_importances_give_finite_rows_that_resemble_the_source(codec, experts):
    rows = (0.02 * np.random.default_rng(0).standard_t(4, (8, COLUMNS))).astype(ml_dtypes.bfloat16)
    codec, exact = codec.with_peak(float(np.abs(rows).max())), rows.astype(np.float64)
    sums, tokens = zip(*experts, strict=True)
    is_usable = any(np.isfinite(each).all() and each.min() >= 0 and each.any() for each in np.float32(sums))
    for weights in column_weights(sums, tokens):
        assert (weights is not None) == is_usable
        if is_usable:
            assert ((weights > 0) & (weights < np.inf)).all()
            values = codec.decode(codec.search(rows, weights))
            assert np.isfinite(values).all()
            assert _are_alike(values.astype(np.float64), exact).all()


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_channels_that_the_text_left_unused_are_not_sacrificed(codec):
    rng = np.random.default_rng(0)
    rows, is_dead = rng.standard_normal((64, COLUMNS), np.float32), rng.random(COLUMNS) < 0.9
    codec, (weights,) = codec.with_peak(float(np.abs(rows).max())), column_weights([~is_dead], [512])
    searched, plain = codec.search(rows, weights), codec.encode(rows, load_backend("cpu"))
    assert squared_errors(codec, searched, rows)[is_dead].mean() < 1.3 * squared_errors(codec, plain, rows).mean()


def test_the_fewer_tokens_an_expert_saw_the_more_it_leans_on_its_layer():
    common, own = with_peak_at(0), with_peak_at(1)
    *_, many, few, none, overflowed = column_weights(
        [*[common] * 5, own, own, 0 * own, np.inf * own], [*[1000] * 5, 1000, 2, 0, 1000]
    )
    assert many[1] > 20 * many[0]
    assert few[0] > few[1] > 5 * few[2]
    assert none[0] > 50 * none[1]
    assert np.array_equal(none, overflowed)


def test_an_expert_does_not_inherit_the_large_neurons_of_others():
    *_, unseen = column_weights([*map(with_peak_at, range(4)), np.zeros(COLUMNS)], [100, 100, 100, 100, 0])
    assert np.ptp(unseen) == 0


@pytest.mark.parametrize(
    "codec", [Symmetric(Scheme(3, 64), "F16"), Blocks(BLOCK_TYPES["Q3_K"].scheme, "F16")], ids=["symmetric", "Q3_K"]
)
def test_a_small_weight_on_a_massive_input_does_not_round_to_zero(codec):
    rows = np.random.default_rng(0).uniform(-1, 1, (32, COLUMNS)).astype(np.float32)
    rows[:, 5] = 0.09  # About a third of a step.
    values = codec.decode(codec.search(rows, np.float32(with_peak_at(5) ** 3)))
    np.testing.assert_allclose(values[:, 5], 0.09, rtol=0.1)
