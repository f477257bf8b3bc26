"""The compiled kernels of native/module.c, which fill the buffers that they are given.

A kernel returns False if a value was not finite, or if a code did not fit its bits.
"""

from mmap import mmap

from numpy import ndarray

def instruction_sets() -> tuple[str, ...]: ...
def magnitude_range(instruction_set: str, dtype: int, values: ndarray, /) -> tuple[float, float]: ...
def all_finite(instruction_set: str, dtype: int, values: ndarray, /) -> bool: ...
def decode(
    instruction_set: str,
    bits: int,
    columns: int,
    tile_columns: int,
    codes: ndarray,
    scales: ndarray,
    values: ndarray,
    /,
) -> bool: ...
def encode(
    instruction_set: str,
    bits: int,
    dtype: int,
    columns: int,
    tile_columns: int,
    weights: ndarray,
    scales: ndarray,
    codes: ndarray,
    /,
) -> bool: ...
def largest(
    instruction_set: str, dtype: int, columns: int, tile_columns: int, weights: ndarray, magnitudes: ndarray, /
) -> bool: ...
def quantize(
    instruction_set: str,
    grid: int,
    bits: int,
    group_size: int,
    dtype: int,
    scale_dtype: int,
    weights: ndarray,
    words: ndarray,
    scales: ndarray,
    biases: ndarray,
    importance: ndarray = ...,
    /,
) -> bool: ...
def sweep(
    instruction_set: str,
    bits: int,
    columns: int,
    groups: int,
    feedback: ndarray,
    scales: ndarray,
    biases: ndarray,
    weights: ndarray,
    lazy_update: ndarray,
    errors: ndarray,
    codes: ndarray,
    levels: bytes,
    /,
) -> bool: ...
def update(
    instruction_set: str, columns: int, feedback: ndarray, weights: ndarray, lazy_update: ndarray, updated: ndarray, /
) -> bool: ...
def groups(
    instruction_set: str,
    dtype: int,
    bias: int,
    size: int,
    trials: int,
    least: float,
    most: float,
    least_multiple: float,
    most_multiple: float,
    emphasis: float,
    weights: ndarray,
    levels: ndarray,
    importance: ndarray,
    super_scales: ndarray,
    super_biases: ndarray,
    scales: ndarray,
    biases: ndarray,
    codes: ndarray,
    /,
) -> bool: ...
def codewords(
    instruction_set: str,
    signs: int,
    size: int,
    length: int,
    levels: int,
    shortlist: int,
    lowest: float,
    step: float,
    scale_per_rms: float,
    scale_per_peak: float,
    most_multiple: float,
    values: ndarray,
    moves: ndarray,
    dtype: int,
    weights: ndarray,
    importance: ndarray,
    numbers: ndarray,
    super_scales: ndarray,
    scales: ndarray,
    indices: ndarray,
    sign_bits: ndarray,
    sums: ndarray,
    /,
) -> bool: ...
def sweep_codewords(
    instruction_set: str,
    signs: int,
    size: int,
    length: int,
    levels: int,
    shortlist: int,
    lowest: float,
    step: float,
    scale_per_rms: float,
    scale_per_peak: float,
    most_multiple: float,
    values: ndarray,
    moves: ndarray,
    zero: int,
    gain: float,
    factors: ndarray,
    places: ndarray,
    importance: ndarray,
    super_scales: ndarray,
    feedback: ndarray,
    weights: ndarray,
    lazy_update: ndarray,
    scales: ndarray,
    errors: ndarray,
    codes: ndarray,
    /,
) -> bool: ...
def pack_codes(bits: int, codes: ndarray, words: ndarray, /) -> bool: ...
def unpack_codes(bits: int, words: ndarray, codes: ndarray, /) -> bool: ...
def pack_field(
    bits: int, low: int, count: int, run: int, offset: int, numbers: ndarray, blocks: ndarray, /
) -> bool: ...
def sum_of_hashes(instruction_set: str, data: memoryview, first: int, /) -> int: ...
def suits_mapping(descriptor: int, /) -> bool: ...
def write_mapped(mapping: mmap, offset: int, data: memoryview, /) -> bool: ...
