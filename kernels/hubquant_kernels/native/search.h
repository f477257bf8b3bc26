/* The search for the grid with the least importance-weighted squared error. It works on a transposed tile, with one
   group in each lane, so that every sum is taken in the same order whatever the number of lanes. */
#pragma once

#include "grids.h"

/* Vector i holds weight i of each group, and that weight's importance. */
typedef struct {
    Floats weights[MAX_GROUP_SIZE], importance[MAX_GROUP_SIZE];
    Floats total, mean; /* the sum of the importance, and the weighted mean of the weights */
    Floats anchor;      /* the weight that has the greatest importance */
    Floats per_step;    /* errors are counted in steps of RTN's grid, so that their squares stay in range */
} Tile;

/* Scale and bias are always numbers that their dtype can hold. */
typedef struct {
    Floats scale, bias, error;
} Trial;

/* A candidate moves the low end of the range `up` and the high end `down`, in steps. An anchored candidate then shifts
   until the most important weight lies exactly on a code. One input often outweighs the rest of its group, and a
   candidate that misses its weight is wasted. */
typedef struct {
    float up, down;
    bool is_anchored;
} Move;

/* Chosen one by one for the least error on real matrices. 300 candidates would lower that error by 3%. */
static const Move AFFINE_MOVES[] = {
    {0.1, -0.1, true},   {0.5, 0.3, true},  {-0.35, -0.6, true}, {0.1, 0.3, false}, {0.75, 0.75, true},
    {-0.1, 0.75, false}, {0.5, 0.1, false}, {0.1, -0.6, true},   {0.75, 1.4, true}, {0.3, 0.1, false},
};
enum { AFFINE_MOVES_UNDER_4_BITS = 10, AFFINE_MOVES_FROM_4_BITS = 7 };

/* How many steps beyond the last code a candidate puts the largest weight. The first LONG_SIDE_MOVES candidates use
   the negative side of the grid, which has one more code, as RTN does. The other candidates use the positive side. */
static const float SYMMETRIC_MOVES[] = {0, -0.5, -0.25, 0.25, 0.5, 0.8, 1.15, 1.6, 2.2, -0.2, 0.15, 0.5, 0.9, 1.5};
enum { LONG_SIDE_MOVES = 9, BOTH_SIDES_MOVES = 14, ANCHORED_SCALES = 4 };

INLINE void transpose(Floats *square) {
#if LANES == 8 /* AVX2 shuffles quickly only within each half of a vector, so just the last round crosses them. */
    Floats pairs[8], fours[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = SHUFFLE(square[i], square[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(square[i], square[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 8; i += 2) {
        int from = i / 4 * 4 + i % 4 / 2;
        fours[i] = SHUFFLE(pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[i + 1] = SHUFFLE(pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        square[i] = SHUFFLE(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        square[i + 4] = SHUFFLE(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            next[i] = EVENS(square[2 * i], square[2 * i + 1]);
            next[i + LANES / 2] = ODDS(square[2 * i], square[2 * i + 1]);
        }
        for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
#endif
}

INLINE void fill_tile(Tile *tile, const Floats *values, size_t first, Quantization job) {
    size_t vectors = job.group_size / LANES;
    for (size_t i = 0; i < vectors; i++) {
        for (int group = 0; group < LANES; group++) tile->weights[i * LANES + group] = values[group * vectors + i];
        transpose(tile->weights + i * LANES);
    }
    const uint8_t *from = job.importance + first % job.row_groups * sizeof(float);
    Floats total = {0}, moment = {0}, anchor = {0};
    for (size_t i = 0; i < job.group_size; i++, from += (job.row_groups + MAX_LANES) * sizeof(float)) {
        Floats importance = tile->importance[i] = LOAD(Floats, from);
        total += importance;
        moment += importance * tile->weights[i];
        anchor = choose(importance == 1, tile->weights[i], anchor); /* a group's greatest importance is 1 */
    }
    tile->anchor = anchor;
    tile->total = total;
    tile->mean = moment / total;
}

INLINE Floats as_stored(Floats x, Dtype dtype) { return from_dtype(to_dtype(x, dtype), dtype); }

/* Returns the nearest scale that can be stored and is no smaller than RTN allows. */
INLINE Floats as_scale(Floats x, Grid grid, Dtype dtype) {
    Floats step = maximum(absolute(x), splat(grid == AFFINE ? MIN_AFFINE_STEP : MIN_SYMMETRIC_STEP));
    return as_stored(choose(x < 0, -step, step), dtype);
}

INLINE Floats nearest_code(Floats x, Floats least, Floats most) {
    return minimum(maximum(x, least), most) + 0x1.8p23f - 0x1.8p23f;
}

/* Returns the bias nearest to `bias` that puts `anchor` exactly on a code. */
INLINE Floats anchored_bias(Floats anchor, Floats scale, Floats bias, float top) {
    return anchor - nearest_code((anchor - bias) / scale, splat(0), splat(top)) * scale;
}

/* Without a bias, only the scale can put `anchor` on a code. Returns the next such scale above `scale` for `index` 0,
   the next below it for 1, and their negatives for 2 and 3. A smaller scale clips the other weights, so a quarter of
   `scale` is the limit. */
INLINE Floats anchored_scale(Floats anchor, Floats scale, int index) {
    Floats position = absolute(anchor / scale);
    Floats code = nearest_code(position + (index % 2 - 0.5f), splat(1), splat(256));
    return (index < 2 ? scale : -scale) * maximum(position / code, splat(0.25f));
}

/* A trial that overflowed has an error of NaN or infinity, and so never wins. */
INLINE void keep_better(Trial *best, Trial trial) {
    Ints better = trial.error < best->error;
    best->scale = choose(better, trial.scale, best->scale);
    best->bias = choose(better, trial.bias, best->bias);
    best->error = choose(better, trial.error, best->error);
}

/* Tries a grid, and then the least-squares refit to its codes. Sums over the weights themselves would lose precision
   when a few columns dominate. So the sums are over rounding residuals, and codes count from `centre`. */
INLINE void try_grid(const Tile *tile, Floats scale, Floats bias, Grid grid, Quantization job, Trial *best) {
    float top = (1 << job.bits) - 1;
    Floats inverse = 1 / scale, centre = splat(1 << (job.bits - 1)), origin = {0};
    if (grid == AFFINE) {
        centre = nearest_code((tile->mean - bias) * inverse, splat(0), splat(top));
        origin = centre * scale + bias;
    }
    /* Weighted sums of the products of c, a code, and r, its rounding residual. */
    Floats least = -centre, most = top - centre, c = {0}, r = {0}, cc = {0}, cr = {0}, rr = {0};
    for (size_t i = 0; i < job.group_size; i++) {
        Floats exact = (tile->weights[i] - origin) * inverse, code = nearest_code(exact, least, most);
        Floats residual = exact - code;
        Floats weighted_code = tile->importance[i] * code, weighted_residual = tile->importance[i] * residual;
        c += weighted_code;
        r += weighted_residual;
        cc += weighted_code * code;
        cr += weighted_code * residual;
        rr += weighted_residual * residual;
    }
    Floats step_squared = scale * tile->per_step * (scale * tile->per_step);
    keep_better(best, (Trial){scale, bias, rr * step_squared});

    /* If all weights with any importance share one code, any scale fits, and the scale stays as it is. */
    Floats spread = grid == AFFINE ? cc - c * c / tile->total : cc;
    Floats stretch = choose(spread > 0, (grid == AFFINE ? cr - c * r / tile->total : cr) / spread, splat(0));
    stretch = minimum(maximum(stretch, splat(-0.5f)), splat(0.5f));
    Trial refit = {.scale = as_scale(scale + scale * stretch, grid, job.scale_dtype)};
    stretch = (refit.scale - scale) * inverse;
    Floats error = rr + stretch * (stretch * cc - 2 * cr);
    if (grid == AFFINE) {
        /* The bias is fitted after the scale is rounded, and so makes up for some of that rounding. */
        Floats residual_sum = r - stretch * c;
        refit.bias = as_stored(bias + (residual_sum / tile->total - stretch * centre) * scale, job.scale_dtype);
        Floats shift = (refit.bias - bias) * inverse + stretch * centre;
        error += shift * (shift * tile->total - 2 * residual_sum);
    }
    refit.error = error * step_squared;
    keep_better(best, refit);
}

/* Returns the exact error of the codes that would be stored, dequantized as a loader would. */
INLINE Floats exact_error(const Tile *tile, Trial trial, Grid grid, Quantization job) {
    Floats least = splat(grid == AFFINE ? 0 : -(1 << (job.bits - 1))), most = least + (float)((1 << job.bits) - 1);
    Floats error = {0};
    for (size_t i = 0; i < job.group_size; i++) {
        Floats code = nearest_code((tile->weights[i] - trial.bias) / trial.scale, least, most);
        Floats residual = (code * trial.scale + trial.bias - tile->weights[i]) * tile->per_step;
        error += tile->importance[i] * residual * residual;
    }
    return error;
}

/* Improves on `fit`, which is RTN's grid for the tile that starts at group `first`. */
INLINE Fit search_grid(const Floats *values, size_t first, Floats low, Floats high, Fit fit, Grid grid,
                       Quantization job) {
    Dtype dtype = job.scale_dtype;
    Trial rtn = {.scale = from_dtype(fit.stored_scale, dtype), .bias = from_dtype(fit.stored_bias, dtype)};
    rtn.scale = choose(rtn.scale == 0, as_scale(splat(0), grid, dtype), rtn.scale); /* a huge constant group */
    Tile tile;
    fill_tile(&tile, values, first, job);
    tile.per_step = 1 / rtn.scale;
    rtn.error = exact_error(&tile, rtn, grid, job);

    /* With few steps, each step is a large part of the range. So the candidates differ less, and clip more. */
    float reach = job.bits == 2 ? 0.65f : job.bits == 3 ? 0.9f : 1.1f, top = (1 << job.bits) - 1;
    float inwards = job.bits == 2 ? 0.45f : job.bits == 3 ? 0.2f : job.bits == 4 ? 0 : -0.1f;
    float zero = 1 << (job.bits - 1);
    Floats step = (high - low) / top, peak = choose(absolute(low) > absolute(high), low, high);
    int moves = grid != AFFINE ? BOTH_SIDES_MOVES : job.bits < 4 ? AFFINE_MOVES_UNDER_4_BITS : AFFINE_MOVES_FROM_4_BITS;
    int refinements = grid == AFFINE && job.bits >= 4 ? 1 : 2; /* These start from the best grid so far. */
    Trial best = rtn;
    for (int i = 0; grid == SYMMETRIC && i < ANCHORED_SCALES; i++)
        try_grid(&tile, as_scale(anchored_scale(tile.anchor, rtn.scale, i), grid, dtype), rtn.bias, grid, job, &best);
    for (int i = 0; i < moves + refinements; i++) {
        Floats scale = best.scale, bias = best.bias;
        if (i < moves && grid == AFFINE) {
            float up = reach * (AFFINE_MOVES[i].up + inwards), down = reach * (AFFINE_MOVES[i].down + inwards);
            scale = as_scale(step * (1 - (up + down) / top), grid, dtype);
            bias = low + step * up;
            if (AFFINE_MOVES[i].is_anchored) bias = anchored_bias(tile.anchor, scale, bias, top);
            /* Adding 0 drops the sign of -0, which depends on the order in which the range was found. */
            bias = as_stored(bias + 0.0f, dtype);
        } else if (i < moves) {
            float beyond = reach * SYMMETRIC_MOVES[i];
            scale = as_scale(peak / (i < LONG_SIDE_MOVES ? -zero - beyond : zero - 1 + beyond), grid, dtype);
        }
        try_grid(&tile, scale, bias, grid, job, &best);
    }

    /* The trials' errors are estimates, so the winner must also beat RTN by its exact error. */
    best.error = exact_error(&tile, best, grid, job);
    keep_better(&rtn, best);
    return (Fit){rtn.scale, rtn.bias, to_dtype(rtn.scale, dtype), to_dtype(rtn.bias, dtype), fit.overflow};
}

/* The search is not inlined, so that plain RTN does not pay for the search's registers and stack. */
static __attribute__((noinline)) Fit search(const Floats *values, size_t first, Floats low, Floats high, Fit fit,
                                            Quantization job) {
    return job.grid == AFFINE ? search_grid(values, first, low, high, fit, AFFINE, job)
                              : search_grid(values, first, low, high, fit, SYMMETRIC, job);
}
