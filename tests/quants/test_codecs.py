"""Properties that every codec must have, over weights of any scale."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.quants.integers import Affine, Symmetric
from hubquant.quants.scheme import FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Scheme
from hubquant.quants.small_floats import Fp8, Microscaled, Nvfp4
from hubquant_kernels import NotFiniteError, load_backend

GRIDS = [
    *(Affine(Scheme(bits, 32), "BF16") for bits in (2, 5, 8)),
    *(Symmetric(Scheme(bits, 64), dtype) for bits in range(2, 9) for dtype in ("BF16", "F16")),
    Nvfp4(NVFP4, "BF16"),
]
CODECS = [
    *GRIDS,
    *(Fp8(scheme, dtype) for scheme in (FP8, FP8_BLOCK) for dtype in ("BF16", "F16", "F32")),
    *(Microscaled(scheme, "BF16") for scheme in (MXFP4, MXFP8)),
]
FLOOR = 2e-5  # Integer grids have a smallest step.


@st.composite
def matrices(draw):
    """Heavy tails, rows of very different sizes, and a row and a group of zeros."""
    rng, count = np.random.default_rng(draw(st.integers(0, 2**16))), draw(st.sampled_from([2, 7, 130]))
    rows = rng.standard_t(3, (count, 256)) * 10.0 ** draw(st.integers(-4, 1))
    rows *= 10 ** rng.uniform(-draw(st.integers(0, 4)), 0, (count, 1))
    rows[0], rows[1, :64] = 0, 0
    return rows.astype(draw(st.sampled_from([np.float32, ml_dtypes.bfloat16])))


def ready(codec, rows):
    return codec.with_peak(float(np.abs(rows.astype(np.float32)).max()))


@settings(max_examples=300)
@given(st.sampled_from(CODECS), matrices())
def test_every_weight_stays_within_the_bound_and_zero_stays_zero(codec, rows):
    codec, exact = ready(codec, rows), rows.astype(np.float32)
    packed = codec.encode(rows, load_backend("cpu"))
    values = codec.decode(packed)
    assert (np.abs(values - exact) <= codec.error_bound(exact, packed) + FLOOR).all()
    assert not values[0].any()
    assert not codec.overflows(packed)


@given(st.sampled_from(GRIDS), matrices())
def test_the_grid_that_methods_see_is_what_a_loader_decodes(codec, rows):
    codec = ready(codec, rows)
    packed = codec.encode(rows, load_backend("cpu"))
    codes, scales, biases = codec.to_grid(packed)
    size, values = codec.scheme.group_size, codec.decode(packed)
    on_grid = codes * scales.repeat(size, 1) + biases.repeat(size, 1)
    np.testing.assert_allclose(on_grid, values, rtol=1e-5, atol=1e-5 * np.abs(values).max())
    np.testing.assert_array_equal(codec.decode(codec.from_grid(codes, scales, biases)), values)


@given(st.sampled_from(GRIDS), matrices())
def test_the_search_is_no_worse_than_plain_rounding(codec, rows):
    rows, importance = rows.astype(np.float32), np.random.default_rng(0).gamma(0.5, size=256).astype(np.float32)
    codec = ready(codec, rows)
    plain, searched = codec.encode(rows, load_backend("cpu")), codec.search(rows, importance)
    errors = [(np.square(codec.decode(each) - rows, dtype=np.float64) * importance).sum() for each in (searched, plain)]
    assert errors[0] <= 1.001 * errors[1]


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_is_refused(codec, value):
    rows = np.ones((2, 128), np.float32)
    rows[1, 77] = value
    with pytest.raises(NotFiniteError):
        codec.encode(rows, load_backend("cpu"))
