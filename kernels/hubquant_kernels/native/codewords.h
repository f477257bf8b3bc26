/* Rounds groups of 16 or 32 weights to a codebook (see codebooks.py). As in groups.h, each lane has one group.

   For weights x, importances w and a codeword g, the error at scale s is Σwx² - 2s Σwxg + s² Σwg². So the two sums of
   each shortlisted codeword serve several scales, and give the least-squares scale too. */
#pragma once

#include "groups.h"

enum { SIGN_RUN = 8, MAX_VECTORS = MAX_BLOCK_GROUP / 4 };

/* Σwxg and Σwg² of each codeword on one vector's shortlist, which begins at `start` in the tables. */
typedef struct {
    Floats cross[MAX_SHORTLIST], square[MAX_SHORTLIST];
    Ints start;
} Shortlist;

/* A group's codewords, as positions in the tables, with their sums. A lower `cost` is better. */
typedef struct {
    Floats cost, scale, cross, square;
    Ints positions[MAX_VECTORS];
} Choice;

/* choose(a < b, yes, no). GCC takes more instructions for that than x86 needs. */
INLINE Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
#if LANES == 16
    return _mm512_mask_mov_ps(no, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), yes);
#elif LANES == 8
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
#else
    return choose(a < b, yes, no);
#endif
}

/* Guesses the scale from both the root mean square and the largest weight, which is 1. */
INLINE Floats guess_scale(const GroupTile *tile, Codewords job) {
    Floats squares = {0}, root = splat(0.5f);
    for (size_t i = 0; i < job.groups.size; i++) squares += tile->weights[i] * tile->weights[i];
    squares = maximum(squares, splat(1)) / (float)job.groups.size;
    for (int step = 0; step < 3; step++) root = (root + squares / root) / 2; /* Newton's method needs no libm. */
    return root * job.scale_per_rms + job.scale_per_peak;
}

/* Divides the weights by their signs, and returns each run's sign bits. If a run needs an even number of minus
   signs and has an odd number, the weight that costs least gets the wrong sign, and is negative afterwards. */
INLINE void take_signs(GroupTile *tile, Floats scale, Codewords job, Ints *signs) {
    Floats lowest = scale * job.lowest;
    for (size_t run = 0; run < job.groups.size / SIGN_RUN; run++) {
        Floats *weights = tile->weights + run * SIGN_RUN, least = splat(__builtin_inff());
        Ints bits = {0}, is_odd = {0}, cheapest = {0};
        for (int i = 0; i < SIGN_RUN; i++) {
            Ints is_negative = weights[i] < 0;
            Floats size = weights[i] = absolute(weights[i]);
            Floats cost = choose(size < lowest, 4 * size * lowest, (size + lowest) * (size + lowest));
            cost *= tile->importance[run * SIGN_RUN + i];
            cheapest = (Ints)choose(cost < least, (Floats)((Ints){0} + (1 << i)), (Floats)cheapest);
            least = minimum(cost, least);
            bits |= is_negative & (1 << i), is_odd ^= is_negative;
        }
        Ints flipped = job.signs == EVEN_SIGNS ? cheapest & is_odd : (Ints){0};
        for (int i = 0; i < SIGN_RUN; i++) weights[i] = choose(flipped == (1 << i), -weights[i], weights[i]);
        signs[run] = bits ^ flipped;
    }
}

/* Finds the lattice point nearest to a vector at this scale, and takes the sums of that point's shortlist. */
INLINE void fill_shortlist(Shortlist *list, const Floats *weights, const Floats *importance, Floats scale, size_t book,
                           Codewords job, int length) {
    Floats per_step = 1 / (scale * job.step), point = splat(book);
    for (int i = 0; i < length; i++)
        point = point * (float)job.levels +
                nearest_code(weights[i] * per_step - job.lowest / job.step, splat(0), splat(job.levels - 1));
    list->start = __builtin_convertvector(point, Ints) * job.shortlist;

    int words = length / 4;
    for (int first = 0; first < job.shortlist * words; first += LANES) {
        Floats square[LANES]; /* Each lane of these holds four values of a codeword, as bytes. */
        for (int lane = 0; lane < LANES; lane++)
            square[lane] = LOAD(Floats, job.values + ((size_t)list->start[lane] * words + first) * 4);
        transpose(square);
        for (int k = 0; k < LANES / words; k++) {
            Floats crosses = {0}, squares = {0};
#pragma GCC unroll 8
            for (int i = 0; i < length; i++) {
                Ints byte = (Ints)((Words)square[k * words + i / 4] << (24 - i % 4 * 8)) >> 24;
                Floats value = __builtin_convertvector(byte, Floats), weighted = importance[i] * value;
                crosses = i ? crosses + weighted * weights[i] : weighted * weights[i];
                squares = i ? squares + weighted * value : weighted * value;
            }
            list->cross[first / words + k] = crosses, list->square[first / words + k] = squares;
        }
    }
}

/* Adds the shortlist's best codeword at each trial's scale to that trial. */
INLINE void add_best_codewords(Choice *trials, const Shortlist *list, size_t vector, int count) {
    Floats half[SCALES_PER_LIST], least[SCALES_PER_LIST], cross[SCALES_PER_LIST], square[SCALES_PER_LIST];
    Floats place[SCALES_PER_LIST];
    for (int t = 0; t < SCALES_PER_LIST; t++) {
        half[t] = trials[t].scale / 2, cross[t] = list->cross[0], square[t] = list->square[0], place[t] = splat(0);
        least[t] = half[t] * square[t] - cross[t];
    }
    for (int k = 1; k < count; k++)
        for (int t = 0; t < SCALES_PER_LIST; t++) {
            Floats cost = half[t] * list->square[k] - list->cross[k];
            cross[t] = where_less(cost, least[t], list->cross[k], cross[t]);
            square[t] = where_less(cost, least[t], list->square[k], square[t]);
            place[t] = where_less(cost, least[t], splat(k), place[t]);
            least[t] = minimum(cost, least[t]);
        }
    for (int t = 0; t < SCALES_PER_LIST; t++) {
        trials[t].cross += cross[t], trials[t].square += square[t];
        trials[t].positions[vector] = list->start + __builtin_convertvector(place[t], Ints);
    }
}

INLINE void keep_cheaper(Choice *best, const Choice *trial, size_t vectors) {
    Ints better = trial->cost < best->cost;
    best->cost = choose(better, trial->cost, best->cost), best->scale = choose(better, trial->scale, best->scale);
    best->cross = choose(better, trial->cross, best->cross), best->square = choose(better, trial->square, best->square);
    for (size_t i = 0; i < vectors; i++)
        best->positions[i] = (better & trial->positions[i]) | (~better & best->positions[i]);
}

/* Tries each of the job's `moves`. Without a `super_scale`, a move is a factor of `centre`, and a trial is judged at
   its least-squares scale. Otherwise a move counts odd multiples of `super_scale`, from the nearest to `centre`. */
INLINE Choice best_choice(const GroupTile *tile, Floats centre, const Floats *super_scale, Codewords job, int length) {
    size_t vectors = job.groups.size / length;
    Choice best = {splat(__builtin_inff()), centre, splat(0), splat(1)};
    for (size_t first = 0; first < job.move_count; first += SCALES_PER_LIST)
        for (size_t book = 0; book < job.books; book++) {
            Choice trials[SCALES_PER_LIST];
            for (int t = 0; t < SCALES_PER_LIST; t++) {
                float move = job.moves[first + t], most = job.groups.most_multiple;
                trials[t].cross = trials[t].square = splat(0);
                trials[t].scale = !super_scale ? centre * move : *super_scale *
                    (2 * nearest_code(centre / (2 * *super_scale) - 0.5f + move, splat(0), splat(most)) + 1);
            }
            for (size_t vector = 0; vector < vectors; vector++) {
                Shortlist list;
                fill_shortlist(&list, tile->weights + vector * length, tile->importance + vector * length,
                               trials[SCALES_PER_LIST / 2].scale, book, job, length);
                add_best_codewords(trials, &list, vector, job.shortlist);
            }
            for (Choice *trial = trials; trial < trials + SCALES_PER_LIST; trial++) {
                if (!super_scale) trial->scale = maximum(trial->cross / trial->square, splat(0));
                trial->cost = trial->scale * (trial->scale / 2 * trial->square - trial->cross);
                keep_cheaper(&best, trial, vectors);
            }
        }
    return best;
}

INLINE void run_codewords(Codewords job, int length) {
    Groups groups = job.groups;
    if (groups.size < MAX_LANES) __builtin_unreachable(); /* GCC would warn that the tile may stay empty. */
    size_t vectors = groups.size / length, runs = groups.size / SIGN_RUN;
    for (size_t first = 0; first < groups.groups; first += LANES) {
        size_t count = groups.groups - first < LANES ? groups.groups - first : LANES;
        GroupTile tile;
        Ints signs[MAX_BLOCK_GROUP / SIGN_RUN] = {0};
        load_groups(&tile, groups, first, count);
        Floats centre = guess_scale(&tile, job), super_scale = {0}, energy = {0};
        if (groups.super_scales) {
            centre = load_lanes(groups.scales + first, count) / tile.peak;
            /* A group of zeros has a tiny peak. The limit keeps the square of its super-scale finite. */
            super_scale = minimum(load_lanes(groups.super_scales + first, count) / tile.peak, splat(1e9f));
        }
        if (job.signs != NO_SIGNS) take_signs(&tile, centre, job, signs);
        Choice best = best_choice(&tile, centre, groups.super_scales ? &super_scale : NULL, job, length);
        store_lanes(groups.scales + first, groups.super_scales ? best.scale / super_scale : best.scale * tile.peak,
                    count);
        if (!groups.super_scales) continue;

        for (size_t i = 0; i < groups.size; i++) energy += tile.importance[i] * tile.weights[i] * tile.weights[i];
        Floats inverse = 1 / super_scale, multiple = best.scale / super_scale;
        store_lanes(job.sums + first, energy * inverse * inverse, count);
        store_lanes(job.sums + groups.groups + first, best.cross * multiple * inverse, count);
        store_lanes(job.sums + 2 * groups.groups + first, best.square * multiple * multiple, count);
        for (size_t lane = 0; lane < count; lane++) {
            for (size_t i = 0; i < vectors; i++)
                job.indices[(first + lane) * vectors + i] = job.numbers[best.positions[i][lane]];
            for (size_t i = 0; i < runs; i++) job.sign_bits[(first + lane) * runs + i] = signs[i][lane];
        }
    }
}

static void codewords(Codewords job) {
    if (job.length == 4) run_codewords(job, 4);
    else run_codewords(job, 8);
}
