/* GPTQ's inner loop. Rows are independent, so the compiler can vectorize across them and keep the order of each sum. */
#pragma once

#include "vectors.h"

enum { SWEPT_ROWS = 64 }; /* their errors stay in the first-level cache */

INLINE void sweep_rows(Sweep job, size_t first, size_t count) {
    float top = (1 << job.bits) - 1, errors[MAX_GROUP_SIZE][SWEPT_ROWS] = {0};
    for (size_t k = 0; k < job.columns; k++) {
        float pull[SWEPT_ROWS] = {0};
        for (size_t j = 0; j < k; j++)
            for (size_t r = 0; r < SWEPT_ROWS; r++) pull[r] += job.feedback[k * job.columns + j] * errors[j][r];

        const float *scales = job.scales + first, *biases = job.biases + first;
        size_t at = k * job.rows + first;
        float exact[SWEPT_ROWS], codes[SWEPT_ROWS];
        for (size_t r = 0; r < count; r++) {
            float weight = job.errors[at + r] - biases[r];
            exact[r] = (weight + job.carried[at + r] + pull[r]) / scales[r];
            float steps = exact[r] + 0x1.8p23f - 0x1.8p23f;
            steps = steps > 0 ? steps : 0; /* also for NaN */
            codes[r] = steps < top ? steps : top;
            errors[k][r] = weight;
        }
        for (size_t i = 0; i < job.level_count; i++) {
            float level = job.levels[i], below = job.levels[i ? i - 1 : 0];
            for (size_t r = 0; r < count; r++) codes[r] = i == 0 || 2 * exact[r] > below + level ? level : codes[r];
        }
        for (size_t r = 0; r < count; r++) job.errors[at + r] = errors[k][r] -= codes[r] * scales[r];
        for (size_t r = 0; r < count; r++) job.codes[at + r] = (int32_t)codes[r];
    }
}

static void sweep(Sweep job) {
    for (size_t first = 0; first < job.rows; first += SWEPT_ROWS)
        sweep_rows(job, first, job.rows - first < SWEPT_ROWS ? job.rows - first : SWEPT_ROWS);
}
