/* GPTQ's inner loop on a codebook. Unlike in sweep.h, a whole group of columns is rounded at once. Its errors then
   correct the later groups. Each lane has a row. */
#pragma once

#include "codewords.h"

/* Fills the tile with the group's weights as they would be after GPTQ's corrections, if its own rounding were exact.
   `updates` has what each column takes of the earlier groups' errors. */
INLINE void load_corrected(GroupTile *tile, CodewordSweep job, const Floats *weights, const Floats *updates,
                           size_t start) {
    size_t size = job.search.groups.size;
    Floats moves[MAX_BLOCK_GROUP];
    tile->peak = splat(1e-30f);
    for (size_t j = 0; j < size; j++) {
        const float *feedback = job.block.feedback + (start + j) * job.block.columns + start;
        Floats move = updates[start + j];
        for (size_t k = 0; k < j; k++) move -= feedback[k] * moves[k];
        moves[j] = move;
        size_t place = job.places[start + j];
        tile->weights[place] = job.gain * (weights[j] + move);
        tile->importance[place] = splat(job.search.groups.importance[start + j]);
        tile->peak = maximum(absolute(tile->weights[place]), tile->peak);
    }
    Floats inverse = 1 / tile->peak;
    for (size_t i = 0; i < size; i++) tile->weights[i] *= inverse;
}

/* Returns the signed value of each lane's chosen codeword at one place of the group. */
INLINE Ints value_at(size_t place, const Choice *choice, const Ints *signs, Codewords job, int length) {
    Ints values, at = choice->positions[place / length] * length + (int)(place % length);
    for (int lane = 0; lane < LANES; lane++) values[lane] = job.values[at[lane]];
    Ints minus = -((signs[place / SIGN_RUN] >> (int)(place % SIGN_RUN)) & 1);
    return (values ^ minus) - minus;
}

INLINE void sweep_codeword_rows(CodewordSweep job, size_t first, size_t count, int length) {
    Sweep block = job.block;
    Codewords search = job.search, fit = job.search;
    fit.moves = job.factors, fit.move_count = job.factor_count;
    size_t size = search.groups.size;
    if (size < MAX_LANES) __builtin_unreachable(); /* GCC would warn that the tile may stay empty. */
    Floats updates[MAX_GROUP_SIZE];
    for (size_t j = 0; j < block.columns; j++)
        updates[j] = load_lanes(block.lazy_update + j * block.rows + first, count);

    for (size_t start = 0; start < block.columns; start += size) {
        size_t group = start / size * block.rows + first;
        GroupTile tile;
        Floats weights[MAX_BLOCK_GROUP], errors[MAX_BLOCK_GROUP];
        Ints signs[MAX_BLOCK_GROUP / SIGN_RUN] = {0};
        for (size_t j = 0; j < size; j++)
            weights[j] = load_lanes(block.weights + (start + j) * block.rows + first, count);
        load_corrected(&tile, job, weights, updates, start);

        Floats super_scale = load_lanes(search.groups.super_scales + group, count), guess = guess_scale(&tile, search);
        Floats relative_super_scale = minimum(maximum(super_scale / tile.peak, splat(1e-9f)), splat(1e9f));
        if (search.signs != NO_SIGNS) take_signs(&tile, guess, search, signs);
        Floats fitted = best_choice(&tile, guess, NULL, fit, length).scale;
        Choice best = best_choice(&tile, fitted, &relative_super_scale, search, length);
        Floats scale = super_scale * nearest_code(best.scale / relative_super_scale, splat(1), splat(255));
        store_lanes(search.groups.scales + group, scale, count);

        for (size_t j = 0; j < size; j++) {
            size_t at = (start + j) * block.rows + first;
            Ints values = value_at(job.places[start + j], &best, signs, search, length);
            errors[j] = weights[j] - scale * __builtin_convertvector(values, Floats);
            store_lanes(block.result + at, errors[j], count);
            store_bytes(block.codes + at, values + job.zero, count);
        }
        for (size_t j = start + size; j < block.columns; j++)
            for (size_t k = 0; k < size; k++) updates[j] += block.feedback[j * block.columns + start + k] * errors[k];
    }
}

static void sweep_codewords(CodewordSweep job) {
    for (size_t first = 0; first < job.block.rows; first += LANES) {
        size_t count = job.block.rows - first < LANES ? job.block.rows - first : LANES;
        if (job.search.length == 4) sweep_codeword_rows(job, first, count, 4);
        else sweep_codeword_rows(job, first, count, 8);
    }
}
