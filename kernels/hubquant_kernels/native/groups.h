/* Fits and rounds groups of 16 or 32 weights, for block types such as GGUF's. As in search.h, a tile has one group in
   each lane. A trial takes three sums, from which the least-squares grid for its codes follows without another pass. */
#pragma once

#include "search.h"

typedef enum { EVEN, SHIFTED, TABLED } Spacing; /* levels around zero, levels with a bias, and levels from a table */

/* The weights are divided by their group's largest magnitude, so that no square leaves the range of a float. */
typedef struct {
    Floats weights[MAX_BLOCK_GROUP], importance[MAX_BLOCK_GROUP];
    Floats low, high, peak, total, mean;
    Floats anchor; /* the weight of the column that has the greatest importance */
} GroupTile;

/* How far a trial moves the low and the high end of the range inwards, in steps. The likeliest come first. */
static const float SHIFTED_MOVES[][2] = {
    {0, 0},      {0.3, 0.3},   {-0.25, 0.2}, {0.2, -0.25}, {0, 0.55},    {0.55, 0},    {-0.35, -0.35}, {0.6, 0.6},
    {-0.6, 0.1}, {0.1, -0.6},  {0.25, 0.85}, {0.85, 0.25}, {-0.4, 0.55}, {0.55, -0.4}, {-0.1, 1.2},    {1.2, -0.1},
};
/* How many steps beyond the last level a trial puts the largest weight. The second number is 1 if that weight goes
   to the grid's short side, which is the positive side and has fewer levels. */
static const float CENTRED_MOVES[][2] = {
    {0, 0},    {0.4, 0}, {-0.4, 0},  {0.1, 1},  {0.8, 0}, {-0.8, 0}, {0.2, 0},  {-0.2, 0},
    {0.5, 1},  {-0.3, 1}, {0.6, 0},  {-0.6, 0}, {1.2, 0}, {0.9, 1},  {-1.2, 0}, {1.7, 0},
};

INLINE Floats load_lanes(const float *from, size_t count) {
    if (count == LANES) return LOAD(Floats, from);
    Floats lanes = splat(1);
    memcpy(&lanes, from, count * sizeof(float));
    return lanes;
}

INLINE void store_lanes(float *to, Floats lanes, size_t count) {
    if (count == LANES) STORE(to, lanes);
    else memcpy(to, &lanes, count * sizeof(float));
}

INLINE void store_bytes(uint8_t *to, Ints codes, size_t count) {
    Bytes bytes = __builtin_convertvector(__builtin_convertvector(codes, Shorts), Bytes);
    if (count == LANES) STORE(to, bytes);
    else memcpy(to, &bytes, count);
}

/* Loads and normalizes `count` groups, and computes their importance. Further lanes repeat the first group. */
INLINE void load_groups(GroupTile *tile, Groups job, size_t first, size_t count) {
    size_t vectors = job.size / LANES, bytes = size_of(job.dtype);
    for (size_t i = 0; i < vectors; i++) {
        Floats square[LANES];
        for (size_t lane = 0; lane < LANES; lane++) {
            size_t at = (first + (lane < count ? lane : 0)) * job.size + i * LANES;
            square[lane] = load_floats(job.weights + at * bytes, job.dtype);
        }
        transpose(square);
        for (size_t lane = 0; lane < LANES; lane++) tile->weights[i * LANES + lane] = square[lane];
    }
    Floats low = tile->weights[0], high = low;
    for (size_t i = 1; i < job.size; i++) {
        low = minimum(low, tile->weights[i]);
        high = maximum(high, tile->weights[i]);
    }
    tile->peak = maximum(maximum(-low, high), splat(1e-30f));
    Floats inverse = 1 / tile->peak, squares = {0}, total = {0}, moment = {0}, anchor = {0};
    tile->low = low * inverse, tile->high = high * inverse;
    for (size_t i = 0; i < job.size; i++) {
        Floats weight = tile->weights[i] *= inverse;
        squares += weight * weight;
    }
    Floats emphasis = job.emphasis * (float)job.size / maximum(squares, splat(1));
    const float *given = job.importance ? job.importance + first % job.row_groups : NULL;
    for (size_t i = 0; i < job.size; i++) {
        Floats importance = 1 + emphasis * tile->weights[i] * tile->weights[i];
        if (given) {
            Floats of_column = LOAD(Floats, given + i * (job.row_groups + MAX_LANES));
            importance *= of_column;
            anchor = choose(of_column == 1, tile->weights[i], anchor);
        }
        tile->importance[i] = importance;
        total += importance;
        moment += importance * tile->weights[i];
    }
    tile->total = total, tile->mean = moment / total, tile->anchor = anchor;
}

INLINE Floats nearest_level(Floats x, Floats least, Floats most, Spacing spacing, const float *levels) {
    if (spacing != TABLED) return nearest_code(x, least, most);
    Floats level = least;
    for (int i = 1; i < TABLE_LEVELS; i++) level = choose(x > (levels[i - 1] + levels[i]) / 2, splat(levels[i]), level);
    return level;
}

/* Refits the scale and bias to the levels that a trial gives, and keeps the better result in `best`.
   `error` is the weighted squared error minus a constant that all trials of a group share. `deviations` has
   each weight's importance times its distance from `origin`, which is the mean if there is a bias, and else 0. */
INLINE void try_levels(const GroupTile *tile, const Floats *deviations, Floats origin, Floats scale, Floats bias,
                       Spacing spacing, Groups job, Trial *best) {
    Floats inverse = 1 / scale, least = splat(job.least), most = splat(job.most), centre = {0}, offset = {0};
    if (spacing == SHIFTED) { /* Levels count from the one nearest the mean, or the variance below would cancel. */
        centre = nearest_code((origin - bias) * inverse, least, most);
        offset = -bias * inverse - centre, least -= centre, most -= centre;
    }
    Floats sum = {0}, squares = {0}, product = {0};
    for (size_t i = 0; i < job.size; i++) {
        Floats exact = spacing == SHIFTED ? tile->weights[i] * inverse + offset : tile->weights[i] * inverse;
        Floats level = nearest_level(exact, least, most, spacing, job.levels), weighted = tile->importance[i] * level;
        if (spacing == SHIFTED) sum += weighted;
        squares += weighted * level;
        product += deviations[i] * level;
    }
    Floats mean_level = spacing == SHIFTED ? sum / tile->total : splat(0);
    Trial refit = {.scale = product / (squares - sum * mean_level)};
    refit.bias = origin - refit.scale * (mean_level + centre);
    /* A refit far from its trial has seen too few distinct levels to be trusted. This also rejects NaN. */
    Ints is_sound = absolute(refit.scale * inverse - 1) < 0.5f;
    if (job.bias == NEGATIVE_BIAS) is_sound &= refit.bias <= 0;
    refit.error = choose(is_sound, -refit.scale * product, splat(0));
    keep_better(best, refit);
}

INLINE void fit_tile(const GroupTile *tile, Spacing spacing, Groups job, size_t first, size_t count) {
    Floats origin = spacing == SHIFTED ? tile->mean : splat(0), deviations[MAX_BLOCK_GROUP];
    for (size_t i = 0; i < job.size; i++) deviations[i] = tile->importance[i] * (tile->weights[i] - origin);

    Floats low = job.bias == NEGATIVE_BIAS ? minimum(tile->low, splat(0)) : tile->low;
    Floats step = (tile->high - low) / job.most, peak = choose(-tile->low > tile->high, tile->low, tile->high);
    /* With few steps, each step is a large part of the range, so the trials move less. */
    float reach = job.most - job.least < 4 ? 0.65f : 1;
    if (spacing == TABLED) reach = (job.most - job.least) / (TABLE_LEVELS - 1);
    Trial best = spacing == SHIFTED ? (Trial){step, low} : (Trial){peak / job.least};
    if (spacing == EVEN && job.importance)
        for (int i = 0; i < ANCHORED_SCALES; i++) {
            Floats scale = anchored_scale(tile->anchor, peak / job.least, i);
            try_levels(tile, deviations, origin, scale, splat(0), spacing, job, &best);
        }
    for (int i = 0; i < job.trials; i++) {
        Floats scale = best.scale, bias = best.bias; /* The last trial starts from the best refit. */
        if (i + 1 < job.trials && spacing == SHIFTED) {
            float up = reach * SHIFTED_MOVES[i][0], down = reach * SHIFTED_MOVES[i][1];
            scale = step * (1 - (up + down) / job.most), bias = low + step * up;
        } else if (i + 1 < job.trials) {
            float beyond = reach * CENTRED_MOVES[i][0];
            scale = peak / (CENTRED_MOVES[i][1] ? job.most + beyond : job.least - beyond);
        }
        try_levels(tile, deviations, origin, scale, bias, spacing, job, &best);
    }
    /* Adding 0 drops the sign of -0. */
    store_lanes(job.scales + first, best.scale * tile->peak + 0.0f, count);
    store_lanes(job.biases + first, best.bias * tile->peak + 0.0f, count);
}

INLINE Floats squared_error(const GroupTile *tile, Floats scale, Floats bias, Spacing spacing, Groups job) {
    Floats inverse = tile->peak / scale, offset = -bias / scale, error = {0};
    for (size_t i = 0; i < job.size; i++) {
        Floats exact = spacing == SHIFTED ? tile->weights[i] * inverse + offset : tile->weights[i] * inverse;
        Floats residual = exact - nearest_level(exact, splat(job.least), splat(job.most), spacing, job.levels);
        error += tile->importance[i] * residual * residual;
    }
    return error / (inverse * inverse);
}

/* Returns the integer nearest to x for `index` 0, and then its neighbours on alternate sides. */
INLINE Floats near_integer(Floats x, int index, float least, float most) {
    Floats nearest = nearest_code(x, splat(least), splat(most)), side = choose(x < nearest, splat(-1), splat(1));
    return nearest_code(nearest + side * (float)(index % 2 ? (index + 1) / 2 : -index / 2), splat(least), splat(most));
}

/* Returns the best multiples of the super-block's scale and bias that lie near the fitted ones. A scale is never 0. */
INLINE Trial best_multiples(const GroupTile *tile, Trial fitted, Floats super_scale, Floats super_bias,
                            Spacing spacing, Groups job) {
    Floats mean_level = nearest_code((tile->mean * tile->peak - fitted.bias) / fitted.scale, splat(0), splat(job.most));
    /* An important weight needs many scales to choose from. For each scale, only two biases can fit that weight. */
    int biases = spacing != SHIFTED ? 1 : job.importance ? 2 : job.trials;
    Trial best = {0};
    for (int i = 0; i < job.trials; i++) {
        Floats multiple = near_integer(fitted.scale / super_scale, i, job.least_multiple, job.most_multiple);
        Trial trial = {choose(multiple == 0, splat(1), multiple) * super_scale};
        for (int j = 0; j < biases; j++) {
            if (spacing == SHIFTED) { /* The bias makes up for the scale's rounding, in the middle of the group. */
                Floats bias = fitted.bias + (fitted.scale - trial.scale) * mean_level;
                trial.bias = 0.0f - near_integer(-bias / super_bias, j, 0, job.most_multiple) * super_bias;
            }
            trial.error = squared_error(tile, trial.scale, trial.bias, spacing, job);
            if (i + j == 0) best = trial;
            keep_better(&best, trial);
        }
    }
    return best;
}

INLINE void round_tile(GroupTile *tile, Spacing spacing, Groups job, size_t first, size_t count) {
    Trial grid = {load_lanes(job.scales + first, count), load_lanes(job.biases + first, count)};
    if (job.super_scales) {
        Floats super_scale = load_lanes(job.super_scales + first, count);
        load_groups(tile, job, first, count);
        grid = best_multiples(tile, grid, super_scale, load_lanes(job.super_biases + first, count), spacing, job);
        store_lanes(job.scales + first, grid.scale, count);
        store_lanes(job.biases + first, grid.bias, count);
    }
    float inverses[LANES], biases[LANES];
    STORE(inverses, 1 / grid.scale);
    STORE(biases, grid.bias);
    size_t bytes = size_of(job.dtype);
    for (size_t lane = 0; lane < count; lane++)
        for (size_t at = (first + lane) * job.size; at < (first + lane + 1) * job.size; at += LANES) {
            Floats exact = (load_floats(job.weights + at * bytes, job.dtype) - biases[lane]) * inverses[lane];
            Floats level = nearest_level(exact, splat(job.least), splat(job.most), spacing, job.levels);
            store_bytes(job.codes + at, __builtin_convertvector(level - job.least, Ints), LANES);
        }
}

INLINE void run_groups(Groups job, Spacing spacing) {
    GroupTile tile;
    for (size_t first = 0; first < job.groups; first += LANES) {
        size_t count = job.groups - first < LANES ? job.groups - first : LANES;
        if (job.codes) {
            round_tile(&tile, spacing, job, first, count);
        } else {
            load_groups(&tile, job, first, count);
            fit_tile(&tile, spacing, job, first, count);
        }
    }
}

static void groups(Groups job) {
    if (job.levels) run_groups(job, TABLED);
    else if (job.bias == NO_BIAS) run_groups(job, EVEN);
    else run_groups(job, SHIFTED);
}
