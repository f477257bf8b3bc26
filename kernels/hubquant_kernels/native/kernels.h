/* The kernels that module.c calls, and their arguments. target.h implements them once for each instruction set. */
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

/* The arguments of `quantize`. Rows do not appear, because a row holds whole groups and a group fills whole words. */
typedef struct {
    Grid grid;
    Dtype dtype, scale_dtype;
    int bits;
    size_t group_size, groups;
    const uint8_t *weights;
    uint8_t *words, *scales, *biases;
    /* NULL for round-to-nearest (RTN). For a search, float32 [group_size, row_groups + MAX_LANES]. Column g is for
       group g % row_groups of a row, so that any tile finds its groups side by side. */
    const uint8_t *importance;
    size_t row_groups;
} Quantization;

/* The arguments of `decode`. Each tile of a row has one float32 scale. */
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

/* One block of columns for GPTQ (see sweep.h). `feedback` is [columns, columns], with R[k, j] / R[j, j] at [j, k].
   `scales` and `biases` are [groups, rows], and the rest is [columns, rows]. `result` gets W - Q. If `codes` is NULL,
   nothing is rounded, and `result` gets the updated W as [rows, columns]. */
typedef struct {
    int bits;
    size_t rows, columns, group_size;
    const float *feedback, *scales, *biases, *weights, *lazy_update;
    float *result;
    uint8_t *codes;
    const uint8_t *levels; /* The allowed codes, in rising order. An empty list allows every code. */
    size_t level_count;
} Sweep;

/* Groups of a block type, in which a weight is level * scale + bias. If `codes` is NULL, the kernel fits the scales and
   biases. Otherwise the kernel writes the codes. If `super_scales` and `super_biases` are given too, the scales and
   biases are first rounded to their multiples. */
typedef struct {
    Dtype dtype;
    Bias bias;
    int trials;
    float least, most, least_multiple, most_multiple;
    float emphasis; /* a weight's importance grows by this, times its square over its group's mean square */
    size_t size, groups, row_groups;
    const uint8_t *weights;
    const float *levels;     /* NULL if every integer is a level */
    const float *importance; /* laid out as in Quantization, or NULL for equal importance */
    const float *super_scales, *super_biases; /* the super-block's d and dmin for each group, or NULL */
    float *scales, *biases;
    uint8_t *codes; /* each weight's level minus `least` */
} Groups;

typedef enum { NO_SIGNS, ANY_SIGNS, EVEN_SIGNS } Signs; /* as in codebooks.py */

enum { MAX_SHORTLIST = 32, SCALES_PER_LIST = 3 };

/* Groups that are rounded to codewords of `length` weights. Without `groups.super_scales`, the kernel only fits the
   scales. With them, it replaces each fitted scale by an odd multiple, and fills `indices`, `sign_bits` and `sums`. */
typedef struct {
    Groups groups;
    Signs signs;
    int length, levels, shortlist;
    float lowest, step;                  /* the lattice has `levels` values on each axis */
    float scale_per_rms, scale_per_peak; /* for the first guess of a group's scale */
    size_t books, move_count;
    const float *moves;
    const int8_t *values;    /* [books, lattice points, shortlist, length] */
    const uint16_t *numbers; /* [books, lattice points, shortlist] */
    uint16_t *indices;
    uint8_t *sign_bits;
    float *sums; /* [3, groups] */
} Codewords;

/* One block of GPTQ on a codebook. `search` has the codebook, the moves among multiples, and in `groups` the
   super-scales [groups, rows], the importances [columns] and room for the scales [groups, rows]. A code is a
   codeword's value + `zero`. */
typedef struct {
    Sweep block;
    Codewords search;
    int zero;
    float gain; /* what the corrected weights are multiplied by before they are rounded */
    size_t factor_count;
    const float *factors;  /* the trials that fit a group's scale */
    const uint8_t *places; /* each column's place in its group, since the block has them in GPTQ's order */
} CodewordSweep;

typedef struct {
    float smallest, largest;
} Range;

enum { HASHED_CHUNK = 1 << 16 }; /* the bytes that `hash_chunk` takes */

/* A bool result tells whether every value was finite. No pointer to bytes needs to be aligned. */
typedef struct {
    const char *name;
    bool (*quantize)(Quantization job);
    bool (*decode)(Decoding job);
    bool (*encode)(Tiles job, int bits, const uint8_t *scales, uint8_t *codes);
    void (*largest)(Tiles job, uint8_t *magnitudes);
    Range (*magnitude_range)(const uint8_t *values, size_t count, Dtype dtype);
    bool (*all_finite)(const uint8_t *values, size_t count, Dtype dtype);
    void (*sweep)(Sweep job);
    void (*groups)(Groups job);
    void (*codewords)(Codewords job);
    void (*sweep_codewords)(CodewordSweep job);
    uint64_t (*hash_chunk)(const uint8_t *data, uint64_t seed);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

/* `count` codes must fill whole bytes. pack_codes returns whether every code fitted its bits. */
bool pack_codes(const uint8_t *codes, size_t count, int bits, uint8_t *stream);
void unpack_codes(const uint8_t *stream, size_t count, int bits, uint8_t *codes);

/* A bit field of a GGUF block type. It holds `bits` bits (1, 2 or 4), from bit `low` up, of each of a block's `count`
   numbers. The first `run` numbers go into the lowest bits of `run` bytes, the next `run` numbers into the next bits,
   and so on. `packed` points at the field in the first block. */
typedef struct {
    size_t blocks, block_bytes, count, run;
    int bits, low;
    const uint8_t *numbers;
    uint8_t *packed;
} Field;

void pack_field(Field job);
