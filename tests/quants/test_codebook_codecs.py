"""GGUF's codebook types, held against the decoders of the `gguf` package and of llama.cpp."""

import ctypes
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hubquant.calibration.codebook_grids import grids_of
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments, importance_of
from hubquant.methods.gptq import Gptq
from hubquant.methods.gptq_solver import factorize, sweep
from hubquant.model.dtypes import BLOCKS
from hubquant.quants.codebook_codec import CodebookBlocks
from hubquant.quants.codebook_types import CODEBOOK_TYPES, D
from hubquant_kernels import NotFiniteError, Packed, load_backend
from support.gguf_judges import require_llama_cpp

CPU = load_backend("cpu")
CODECS = [CodebookBlocks(type.scheme, "F16") for type in CODEBOOK_TYPES.values()]
FLOOR = 2e-5  # float16 has a smallest unit.
COLUMNS = 512
each_codec = pytest.mark.parametrize("codec", CODECS, ids=CODEBOOK_TYPES)
codecs, generators = st.sampled_from(CODECS), st.integers(0, 2**16).map(np.random.default_rng)


@st.composite
def matrices(draw):
    """Heavy tails and rows of very different sizes; zeros, one sign, a constant, a lone weight and a sparse row."""
    rng = draw(generators)
    rows = rng.standard_t(3, (9, COLUMNS)) * 10.0 ** draw(st.integers(-8, 2))
    rows *= 10 ** rng.uniform(-draw(st.integers(0, 4)), 0, (len(rows), 1))
    rows[0], rows[1, :64], rows[2], rows[3], rows[4] = 0, 0, np.abs(rows[2]), rows[3, 0], np.roll(rows[4], 1)
    rows[4] *= np.arange(COLUMNS) == rng.integers(COLUMNS)
    rows[5] *= rng.random(COLUMNS) < 0.1
    return rows.astype(draw(st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])))


def gaussian():
    return np.random.default_rng(0).normal(size=(64, COLUMNS)).astype(np.float32)


def by_the_package(codec, packed):
    return gguf.dequantize(packed.words, gguf.GGMLQuantizationType[codec.scheme.mode])


@cache
def libggml():
    require_llama_cpp()
    programs = Path(shutil.which("llama-debug")).resolve().parent
    files = (file for folder in (programs, programs.parent / "lib") for file in sorted(folder.glob("libggml-base.*")))
    return ctypes.CDLL(str(next(files, None) or pytest.skip("This llama.cpp has no shared library.")))


def by_llama_cpp(codec, packed):
    values = np.empty((len(packed.words), COLUMNS), np.float32)
    decode = getattr(libggml(), f"dequantize_row_{codec.scheme.mode.lower()}")
    decode(ctypes.c_void_p(packed.words.ctypes.data), ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(values.size))
    return values


def is_within_bound(codec, values, rows):
    bound = codec.error_bound(rows, None) + FLOOR
    return np.linalg.norm(values - rows, axis=1) <= np.linalg.norm(bound, axis=1)


@pytest.mark.parametrize("decoder", [by_the_package, by_llama_cpp])
@given(codecs, matrices(), generators)
def test_others_decode_exactly_what_we_do_even_with_dead_channels(decoder, codec, rows, rng):
    importance = (rng.lognormal(0, 5, COLUMNS) * (rng.random(COLUMNS) < rng.choice([0, 0.1, 1]))).astype(np.float32)
    packed = codec.search(rows, importance)
    values = decoder(codec, packed)
    assert np.array_equal(codec.decode(packed), values)
    assert np.isfinite(values).all()
    assert not values[0].any()


@given(codecs, generators)
def test_any_bytes_unpack_as_the_package_reads_them_and_pack_again(codec, rng):
    numbers = codec.type.unpack(rng.integers(0, 256, (4, BLOCKS[codec.scheme.mode].nbytes), np.uint8))
    numbers[D] &= 0xBFFF  # This keeps d finite.
    packed = Packed(blocks := codec.type.pack(numbers), np.empty(0))
    assert all(np.array_equal(array, numbers[kind]) for kind, array in codec.type.unpack(blocks).items())
    assert np.array_equal(codec.decode(packed), by_the_package(codec, packed))


@settings(max_examples=300)
@given(codecs, matrices(), st.sampled_from([0, 20]))
def test_each_row_is_within_the_bound(codec, rows, layer):
    codec = replace(codec, layer=layer)
    assert is_within_bound(codec, codec.decode(codec.encode(rows, CPU)), rows.astype(np.float32)).all()


@each_codec
def test_the_bound_fails_for_zeros_another_row_a_wrong_scale_and_wrong_signs(codec):
    values = codec.decode(codec.encode(rows := gaussian(), CPU))
    for wrong in (0 * values, np.roll(values, 1, axis=0), 2.2 * values, np.abs(values)):
        assert not is_within_bound(codec, wrong, rows).any()


@given(codecs, matrices(), st.permutations(range(COLUMNS // 32)), generators)
def test_columns_that_the_file_reorders_take_their_importances_along(codec, rows, order, rng):
    columns = [32 * group + column for group in order for column in range(32)]
    moving, importance = replace(codec, columns=tuple(columns)), rng.lognormal(0, 2, COLUMNS).astype(np.float32)
    packed = moving.search(rows, importance)
    assert np.array_equal(packed.words, codec.search(rows[:, columns], importance[columns]).words)
    assert np.array_equal(moving.decode(packed)[:, columns], codec.decode(packed))


@given(codecs, matrices(), st.permutations(range(COLUMNS // 32)), generators)
def test_others_decode_the_values_that_gptq_went_on_with(codec, rows, order, rng):
    columns = [32 * group + column for group in order for column in range(32)]
    inputs = rng.normal(size=(64, COLUMNS)) * (rng.random(COLUMNS) < 0.9)  # Some channels are dead.
    moments = [Moments(torch.tensor(inputs.T @ inputs, dtype=torch.float32), 64, experts_per_token=4)]
    weights, moving = torch.tensor(rows.astype(np.float32))[None], replace(codec, columns=tuple(columns))
    grids = grids_of([moving], torch.device("cpu")).for_matrices(weights, importance_of(moments))
    rounded = sweep(weights, factorize(moments, grids.group, MethodSettings()), grids)
    (packed,), values = grids.start_packing(rounded)(), rounded.values()[0].numpy()
    assert np.isfinite(values).all()
    assert not values[0].any()
    np.testing.assert_allclose(by_the_package(codec, packed), values[:, columns], rtol=2e-5)
    assert np.array_equal(moving.to_grid(packed)[0], rounded.codes[0].flatten(1))


@each_codec
def test_codes_that_form_no_codeword_are_refused(codec):
    codec = codec.fit_super_scales(rows := gaussian(), None)
    codes, scales, biases = codec.to_grid(codec.encode(rows, CPU))
    with pytest.raises(ValueError, match="no codeword"):
        codec.from_grid(np.random.default_rng(0).permuted(codes, axis=1), scales, biases)


@each_codec
def test_importance_moves_the_error_to_the_columns_that_matter_less(codec):
    rows, importance = gaussian(), np.where(np.arange(COLUMNS) % 8, 1, 30).astype(np.float32)
    plain, weighted = (
        codec.decode(packed) - rows for packed in (codec.encode(rows, CPU), codec.search(rows, importance))
    )
    assert np.square(weighted[:, ::8]).sum() < 0.5 * np.square(plain[:, ::8]).sum()


@each_codec
def test_the_first_layers_are_not_shrunk(codec):
    rows = gaussian()
    first, later = (codec.decode(replace(codec, layer=layer).encode(rows, CPU)) for layer in (0, 20))
    assert (later * rows).sum() < (first * rows).sum() == pytest.approx((rows * rows).sum(), rel=1e-3)


@each_codec
def test_gptq_hardly_shrinks_the_first_layers(codec):
    weights, moments = torch.tensor(gaussian())[None], [Moments(torch.eye(COLUMNS), 10_000)]

    def kept_share(layer):
        grids = grids_of([replace(codec, layer=layer)], torch.device("cpu")).for_matrices(weights, None)
        rounded = Gptq().round_stack(weights, factorize(moments, grids.group, MethodSettings()), grids)
        return float((rounded.values() * weights).sum() / weights.square().sum())

    assert abs(1 - kept_share(0)) < 0.4 * (1 - kept_share(20))


@pytest.mark.slow
@each_codec
def test_the_weighted_error_is_lower_than_llama_cpps(codec):
    rows, importance = gaussian(), np.random.default_rng(1).lognormal(0, 0.5, COLUMNS).astype(np.float32)
    ours = codec.search(rows, importance)
    theirs = Packed(np.zeros_like(ours.words), np.empty(0))
    source, target, weights = (ctypes.c_void_p(array.ctypes.data) for array in (rows, theirs.words, importance))
    sizes = map(ctypes.c_int64, (0, *rows.shape))
    libggml().ggml_quantize_chunk(BLOCKS[codec.scheme.mode].number, source, target, *sizes, weights)
    our_error, their_error = ((np.square(codec.decode(each) - rows) * importance).sum() for each in (ours, theirs))
    assert our_error < their_error


@each_codec
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9, 3e38])
def test_a_weight_that_no_block_can_hold_is_refused(codec, value):
    rows = gaussian()[:2]
    rows[1, 300] = value
    with pytest.raises(NotFiniteError):
        codec.encode(rows, CPU)
