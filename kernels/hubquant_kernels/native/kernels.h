/* What module.c may call. target.h implements it once for each instruction set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels assume a little-endian processor."
#endif

/* Numbered as in cpu.py and interface.py. */
typedef enum { BF16, FP16, FP32, E8M0 } Dtype;
typedef enum { AFFINE, SYMMETRIC, MICROSCALED } Grid;

typedef enum { NO_BIAS, ANY_BIAS, NEGATIVE_BIAS } Bias; /* as in groups.py */

enum { MAX_GROUP_SIZE = 128, MAX_LANES = 16, MAX_BLOCK_GROUP = 32, TABLE_LEVELS = 16, MAX_TRIALS = 17 };

static inline size_t size_of(Dtype dtype) { return dtype == FP32 ? 4 : dtype == E8M0 ? 1 : 2; }

/* Rows do not appear: they hold whole groups, and a group fills whole words. */
typedef struct {
    Grid grid;
    Dtype dtype, scale_dtype;
    int bits;
    size_t group_size, groups;
    const uint8_t *weights;
    uint8_t *words, *scales, *biases;
    /* For a search, else NULL: float32 [group_size, row_groups + MAX_LANES]. Column g is for group g % row_groups of a
       row, so any tile finds its groups side by side. */
    const uint8_t *importance;
    size_t row_groups;
} Quantization;

typedef struct {
    int bits;
    size_t rows, columns, tile_columns;
    const uint8_t *codes, *scales;
    uint8_t *values;
} Decoding;

/* A matrix whose rows are cut into tiles. A row's last tile may be shorter. */
typedef struct {
    Dtype dtype;
    size_t rows, columns, tile_columns;
    const uint8_t *weights;
} Tiles;

/* One group of columns. `feedback` is [columns, columns], `scales` and `biases` are [rows], the rest [columns, rows]. */
typedef struct {
    int bits;
    size_t rows, columns;
    const float *feedback, *scales, *biases, *carried;
    float *errors;
    uint8_t *codes;
    const uint8_t *levels; /* The codes that may be used, in rising order. With none, all up to 2^bits - 1 may. */
    size_t level_count;
} Sweep;

/* Groups of a block type, in which a value is level * scale + bias. Without `codes`, the scales and biases are fitted.
   With them, the groups are rounded: first scales and biases to multiples of the units if there are any, then weights. */
typedef struct {
    Dtype dtype;
    Bias bias;
    int trials;
    float least, most, least_multiple, most_multiple;
    float emphasis; /* a weight's importance grows by this, times its square over its group's mean square */
    size_t size, groups, row_groups;
    const uint8_t *weights;
    const float *levels, *importance; /* NULL for all integers, and for equal importance. Else as in Quantization */
    const float *scale_units, *bias_units;
    float *scales, *biases;
    uint8_t *codes; /* a level less `least` */
} Groups;

/* A bool tells whether all that was read and written was finite. No pointer to bytes needs to be aligned. */
typedef struct {
    const char *name;
    bool (*quantize)(Quantization job);
    bool (*decode)(Decoding job);
    bool (*encode)(Tiles job, int bits, const uint8_t *scales, uint8_t *codes);
    void (*largest)(Tiles job, uint8_t *magnitudes);
    bool (*all_finite)(const uint8_t *values, size_t count, Dtype dtype);
    void (*sweep)(Sweep job);
    void (*groups)(Groups job);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

/* `count` codes must fill whole bytes. pack_codes returns whether every code fitted its bits. */
bool pack_codes(const uint8_t *codes, size_t count, int bits, uint8_t *stream);
void unpack_codes(const uint8_t *stream, size_t count, int bits, uint8_t *codes);

/* `bits` bits (1, 2 or 4), from bit `low` up, of each block's `count` numbers. Each `run` of them takes the next bits of
   `run` bytes. `packed` points at the field in the first block. */
typedef struct {
    size_t blocks, block_bytes, count, run;
    int bits, low;
    const uint8_t *numbers;
    uint8_t *packed;
} Field;

void pack_field(Field job);
