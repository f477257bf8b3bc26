/* FP8 or FP4 codes times their tile's scale. */
#pragma once

#include "floats.h"

INLINE Floats load_elements(const uint8_t *from, int bits) {
    return bits == 8 ? from_format(load_bytes(from), E4M3) : from_format(load_nibbles(from), E2M1);
}

/* Checking the products is enough: a NaN code or a scale that is not finite spoils every product that it enters. */
INLINE bool decode_width(Decoding job, int bits) {
    Ints bad = {0};
    for (size_t row = 0; row < job.rows; row++)
        for (size_t column = 0; column < job.columns; column += job.tile_columns, job.scales += sizeof(float)) {
            float scale = LOAD(float, job.scales);
            size_t left = job.columns - column < job.tile_columns ? job.columns - column : job.tile_columns;
            for (; left >= LANES; left -= LANES, job.codes += LANES * bits / 8, job.values += sizeof(Floats)) {
                Floats values = load_elements(job.codes, bits) * scale;
                bad |= not_finite(values);
                STORE(job.values, values);
            }
            if (left > 0) {
                uint8_t padded[LANES] = {0};
                Floats values = load_elements(memcpy(padded, job.codes, left * bits / 8), bits) * scale;
                bad |= not_finite(values);
                memcpy(job.values, &values, left * sizeof(float));
                job.codes += left * bits / 8;
                job.values += left * sizeof(float);
            }
        }
    return !any(bad);
}

static bool decode(Decoding job) { return job.bits == 8 ? decode_width(job, 8) : decode_width(job, 4); }
