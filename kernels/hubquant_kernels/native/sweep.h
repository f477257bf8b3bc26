/* GPTQ's inner loop: the loop over j in Algorithm 1 of Frantar et al., 2022 (arXiv:2210.17323), for one block of
   columns. The paper updates W in place by the Cholesky factor of H^-1. With H = R R^T and R upper triangular, that is

       Q[:, j] = quant(W[:, j] + sum over k < j of (W - Q)[:, k] * R[k, j] / R[j, j])

   Rows are independent, so each lane has a row, and the order of each sum does not depend on the number of lanes. */
#pragma once

#include "groups.h"

/* The errors of this many rows stay in the first-level cache, and their sums stay in registers. */
enum { SWEPT_VECTORS = 4, SWEPT_ROWS = SWEPT_VECTORS * LANES };

typedef Floats Column[SWEPT_VECTORS];

/* Sets `sums` to what column j takes of the block's earlier columns. */
INLINE void feed_back(Sweep job, size_t j, const Column *earlier, Column sums) {
    for (size_t v = 0; v < SWEPT_VECTORS; v++) sums[v] = splat(0);
    for (size_t k = 0; k < j; k++)
        for (size_t v = 0; v < SWEPT_VECTORS; v++) sums[v] += job.feedback[j * job.columns + k] * earlier[k][v];
}

/* Returns how many lanes of vector v have one of the `count` rows. */
INLINE size_t lanes_of(size_t v, size_t count) { return count - v * LANES < LANES ? count - v * LANES : LANES; }

INLINE void sweep_rows(Sweep job, size_t first, size_t count) {
    Floats top = splat((1 << job.bits) - 1);
    Column errors[MAX_GROUP_SIZE], update;
    if (count < SWEPT_ROWS) memset(errors, 0, sizeof errors);
    for (size_t j = 0; j < job.columns; j++) {
        feed_back(job, j, errors, update); /* `lazy_update` is the rest of the sum, from earlier blocks. */
        size_t of_group = j / job.group_size * job.rows;
        const float *scales = job.scales + of_group, *biases = job.biases + of_group;
        for (size_t v = 0; v < SWEPT_VECTORS && v * LANES < count; v++) {
            size_t lanes = lanes_of(v, count), row = first + v * LANES, at = j * job.rows + row;
            Floats scale = load_lanes(scales + row, lanes);
            Floats weight = load_lanes(job.weights + at, lanes) - load_lanes(biases + row, lanes);
            Floats position = (weight + load_lanes(job.lazy_update + at, lanes) + update[v]) / scale;
            Floats code = job.level_count ? splat(job.levels[0]) : nearest_code(position, splat(0), top);
            for (size_t i = 1; i < job.level_count; i++)
                code = choose(2 * position > (float)(job.levels[i - 1] + job.levels[i]), splat(job.levels[i]), code);
            store_lanes(job.result + at, errors[j][v] = weight - code * scale, lanes);
            store_bytes(job.codes + at, __builtin_convertvector(code, Ints), lanes);
        }
    }
}

/* Computes the paper's W as the block begins, which is the Q that the sweep would give if rounding were exact. */
INLINE void update_rows(Sweep job, size_t first, size_t count) {
    Column errors[MAX_GROUP_SIZE], update;
    if (count < SWEPT_ROWS) memset(errors, 0, sizeof errors);
    for (size_t j = 0; j < job.columns; j++) {
        feed_back(job, j, errors, update);
        const float *lazy_update = job.lazy_update + j * job.rows + first;
        for (size_t v = 0; v < SWEPT_VECTORS && v * LANES < count; v++)
            errors[j][v] = -load_lanes(lazy_update + v * LANES, lanes_of(v, count)) - update[v];
    }
    for (size_t v = 0; v < SWEPT_VECTORS && v * LANES < count; v++)
        for (size_t j = 0; j < job.columns; j += LANES) {
            size_t lanes = lanes_of(v, count), row = first + v * LANES;
            Floats square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = load_lanes(job.weights + (j + i) * job.rows + row, lanes) - errors[j + i][v];
            transpose(square);
            for (size_t i = 0; i < lanes; i++) STORE(job.result + (row + i) * job.columns + j, square[i]);
        }
}

INLINE void run_rows(Sweep job, size_t first, size_t count) {
    if (job.codes) sweep_rows(job, first, count);
    else update_rows(job, first, count);
}

static void sweep(Sweep job) {
    size_t first = 0;
    for (; first + SWEPT_ROWS <= job.rows; first += SWEPT_ROWS) run_rows(job, first, SWEPT_ROWS);
    if (first < job.rows) run_rows(job, first, job.rows - first);
}
