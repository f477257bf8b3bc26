/* Rounds weights to FP8 or FP4 codes against given scales, and finds the largest magnitudes, which give the scales. */
#pragma once

#include "floats.h"

/* Without the sign bit, floats sort as their bits do when read as integers. Infinity and NaN sort last. */
#define DEFINE_LARGEST(name, Bits)                                     \
    INLINE void name(const uint8_t *from, size_t count, uint8_t *to) { \
        Bits largest = 0;                                              \
        for (size_t i = 0; i < count; i++) {                           \
            Bits size = LOAD(Bits, from + i * sizeof(Bits)) & (Bits)-1 >> 1; \
            largest = size > largest ? size : largest;                 \
        }                                                              \
        STORE(to, largest);                                            \
    }
DEFINE_LARGEST(largest_short, uint16_t)
DEFINE_LARGEST(largest_word, uint32_t)

static void largest(Tiles job, uint8_t *to) {
    size_t size = size_of(job.dtype);
    for (size_t row = 0; row < job.rows; row++)
        for (size_t column = 0; column < job.columns; column += job.tile_columns, to += size) {
            size_t count = job.columns - column < job.tile_columns ? job.columns - column : job.tile_columns;
            if (job.dtype == FP32) largest_word(job.weights, count, to);
            else if (count == 16) largest_short(job.weights, 16, to); /* unrolled for NVFP4's groups */
            else largest_short(job.weights, count, to);
            job.weights += count * size;
        }
}

#define DEFINE_RANGE(name, Bits)                                             \
    INLINE Words name(const uint8_t *from, size_t count) {                   \
        Bits smallest = (Bits)-1 >> 1, largest = 0;                          \
        for (size_t i = 0; i < count; i++) {                                 \
            Bits size = LOAD(Bits, from + i * sizeof(Bits)) & (Bits)-1 >> 1; \
            smallest = size < smallest ? size : smallest;                    \
            largest = size > largest ? size : largest;                       \
        }                                                                    \
        return (Words){smallest, largest};                                   \
    }
DEFINE_RANGE(range_of_shorts, uint16_t)
DEFINE_RANGE(range_of_words, uint32_t)

static Range magnitude_range(const uint8_t *values, size_t count, Dtype dtype) {
    Floats ends = from_dtype(dtype == FP32 ? range_of_words(values, count) : range_of_shorts(values, count), dtype);
    return (Range){ends[0], ends[1]};
}

/* Writes the first `count` of LANES codes. An FP4 code of an even column takes the low nibble. */
INLINE void store_codes(uint8_t *to, Words codes, int bits, size_t count) {
    if (bits == 4) codes = EVENS(codes, codes) | ODDS(codes, codes) << 4;
    Bytes bytes = __builtin_convertvector(__builtin_convertvector(codes, Shorts), Bytes);
    memcpy(to, &bytes, count * bits / 8);
}

INLINE Words to_element(Floats x, int bits) { return bits == 4 ? to_format(x, E2M1, 6) : to_format(x, E4M3, 448); }

INLINE bool encode_as(Tiles job, Dtype dtype, int bits, const uint8_t *scales, uint8_t *codes) {
    Ints bad = {0};
    for (size_t row = 0; row < job.rows; row++)
        for (size_t column = 0; column < job.columns; column += job.tile_columns, scales += sizeof(float)) {
            float scale = LOAD(float, scales);
            size_t left = job.columns - column < job.tile_columns ? job.columns - column : job.tile_columns;
            for (; left >= LANES; left -= LANES, job.weights += LANES * size_of(dtype), codes += LANES * bits / 8) {
                Floats values = load_floats(job.weights, dtype);
                bad |= not_finite(values);
                store_codes(codes, to_element(values / scale, bits), bits, LANES);
            }
            if (left > 0) {
                uint8_t padded[sizeof(Floats)] = {0};
                Floats values = load_floats(memcpy(padded, job.weights, left * size_of(dtype)), dtype);
                bad |= not_finite(values);
                store_codes(codes, to_element(values / scale, bits), bits, left);
                job.weights += left * size_of(dtype);
                codes += left * bits / 8;
            }
        }
    return !any(bad);
}

INLINE bool encode_bits(Tiles job, int bits, const uint8_t *scales, uint8_t *codes) {
    if (job.dtype == BF16) return encode_as(job, BF16, bits, scales, codes);
    return job.dtype == FP16 ? encode_as(job, FP16, bits, scales, codes) : encode_as(job, FP32, bits, scales, codes);
}

static bool encode_floats(Tiles job, int bits, const uint8_t *scales, uint8_t *codes) {
    return bits == 8 ? encode_bits(job, 8, scales, codes) : encode_bits(job, 4, scales, codes);
}
