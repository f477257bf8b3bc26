/* The Python entry points. They check every size, pick the instruction set by name, and release the GIL. */
#include <Python.h>
#include <string.h>
#ifdef __linux__
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#endif

#include "kernels.h"

/* The kernels that this processor can run, fastest first. The list is written once, on import. */
static const Kernels *supported[3];
static int supported_count;

static void detect(void) {
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        supported[count++] = &avx512_kernels;
    /* Older compilers cannot ask for F16C, but every processor with AVX2 has it. */
    if (__builtin_cpu_supports("avx2")) supported[count++] = &avx2_kernels;
#endif
    supported[count++] = &portable_kernels;
    supported_count = count;
}

/* An "O&" converter from an instruction set's name to its kernels. */
static int to_kernels(PyObject *name, void *kernels) {
    for (int i = 0; i < supported_count && PyUnicode_Check(name); i++)
        if (PyUnicode_CompareWithASCIIString(name, supported[i]->name) == 0) {
            *(const Kernels **)kernels = supported[i];
            return 1;
        }
    PyErr_Format(PyExc_ValueError, "this processor has no instruction set %R", name);
    return 0;
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* Returns whether the buffer has exactly `count` items of `size` bytes. */
static bool holds(const Py_buffer *buffer, size_t count, size_t size) {
    size_t total;
    return !__builtin_mul_overflow(count, size, &total) && total == (size_t)buffer->len;
}

static bool is_float(int dtype) { return dtype == BF16 || dtype == FP16 || dtype == FP32; }

static bool is_scheme(int grid, int bits, int group_size, int scale_dtype) {
    if (bits < 2 || bits > 8 || (group_size != 32 && group_size != 64 && group_size != MAX_GROUP_SIZE)) return false;
    if (grid == MICROSCALED) return (bits == 4 || bits == 8) && scale_dtype == E8M0;
    return (grid == SYMMETRIC || grid == AFFINE) && is_float(scale_dtype);
}

/* Releases the NULL-terminated `buffers`. Returns `finite` as a bool, or NULL if the arguments were refused. */
static PyObject *finish(bool valid, bool finite, Py_buffer **buffers) {
    while (*buffers) PyBuffer_Release(*buffers++);
    return valid ? PyBool_FromLong(finite) : NULL;
}

static PyObject *quantize(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int grid, bits, group_size, dtype, scale_dtype;
    Py_buffer weights, words, scales, biases, importance = {0};
    if (!PyArg_ParseTuple(args, "O&iiiiiy*w*w*w*|y*", to_kernels, &kernels, &grid, &bits, &group_size, &dtype,
                          &scale_dtype, &weights, &words, &scales, &biases, &importance))
        return NULL;

    bool finite = false;
    bool valid = require(is_float(dtype) && is_scheme(grid, bits, group_size, scale_dtype), "unsupported scheme");
    size_t groups = valid ? weights.len / (group_size * size_of(dtype)) : 0;
    valid = valid && require(holds(&weights, groups, group_size * size_of(dtype)) &&
                             holds(&words, groups, group_size * bits / 8) &&
                             holds(&scales, groups, size_of(scale_dtype)) &&
                             holds(&biases, grid == AFFINE ? groups : 0, size_of(scale_dtype)),
                             "buffer sizes do not match");
    size_t table_columns = valid ? importance.len / (group_size * sizeof(float)) : 0;
    if (valid && importance.obj)
        valid = require(grid != MICROSCALED, "unsupported scheme") &&
                require(table_columns > MAX_LANES && holds(&importance, table_columns, group_size * sizeof(float)),
                        "buffer sizes do not match");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        finite = kernels->quantize((Quantization){grid, dtype, scale_dtype, bits, group_size, groups,
                                                  weights.buf, words.buf, scales.buf, biases.buf,
                                                  importance.buf, table_columns - MAX_LANES});
        Py_END_ALLOW_THREADS
    }
    return finish(valid, finite, (Py_buffer *[]){&weights, &words, &scales, &biases, &importance, NULL});
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int bits;
    Py_ssize_t columns, tile_columns;
    Py_buffer codes, scales, values;
    if (!PyArg_ParseTuple(args, "O&inny*y*w*", to_kernels, &kernels, &bits, &columns, &tile_columns, &codes, &scales,
                          &values))
        return NULL;

    bool finite = false;
    bool valid = require(columns > 0 && tile_columns > 0 &&
                         (bits == 8 || (bits == 4 && columns % 2 == 0 && tile_columns % 2 == 0)),
                         "codes must have 4 or 8 bits, and rows and tiles must fill whole bytes");
    size_t rows = valid ? values.len / sizeof(float) / columns : 0;
    valid = valid && require(holds(&values, rows * columns, sizeof(float)) &&
                             holds(&codes, rows, columns / (8 / bits)) &&
                             holds(&scales, rows * ((columns - 1) / tile_columns + 1), sizeof(float)),
                             "buffer sizes do not match");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        finite = kernels->decode((Decoding){bits, rows, columns, tile_columns, codes.buf, scales.buf, values.buf});
        Py_END_ALLOW_THREADS
    }
    return finish(valid, finite, (Py_buffer *[]){&codes, &scales, &values, NULL});
}

/* Checks the sizes of a matrix, and counts its tiles. */
static bool require_tiles(Tiles *job, const Py_buffer *weights, Py_ssize_t columns, Py_ssize_t tile_columns, int dtype,
                          size_t *count) {
    if (!require(is_float(dtype) && columns > 0 && tile_columns > 0, "not a matrix of floats in tiles")) return false;
    *job = (Tiles){dtype, weights->len / size_of(dtype) / columns, columns, tile_columns, weights->buf};
    *count = job->rows * ((columns - 1) / tile_columns + 1);
    return require(holds(weights, job->rows * columns, size_of(dtype)), "buffer sizes do not match");
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int bits, dtype;
    Py_ssize_t columns, tile_columns;
    Py_buffer weights, scales, codes;
    if (!PyArg_ParseTuple(args, "O&iinny*y*w*", to_kernels, &kernels, &bits, &dtype, &columns, &tile_columns, &weights,
                          &scales, &codes))
        return NULL;

    Tiles job;
    size_t tiles;
    bool finite = false;
    bool valid = require(bits == 8 || (bits == 4 && columns % 2 == 0 && tile_columns % 2 == 0),
                         "codes must have 4 or 8 bits, and rows and tiles must fill whole bytes") &&
                 require_tiles(&job, &weights, columns, tile_columns, dtype, &tiles) &&
                 require(holds(&scales, tiles, sizeof(float)) && holds(&codes, job.rows, columns / (8 / bits)),
                         "buffer sizes do not match");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        finite = kernels->encode(job, bits, scales.buf, codes.buf);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, finite, (Py_buffer *[]){&weights, &scales, &codes, NULL});
}

static PyObject *largest(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int dtype;
    Py_ssize_t columns, tile_columns;
    Py_buffer weights, magnitudes;
    if (!PyArg_ParseTuple(args, "O&inny*w*", to_kernels, &kernels, &dtype, &columns, &tile_columns, &weights,
                          &magnitudes))
        return NULL;

    Tiles job;
    size_t tiles;
    bool finite = false;
    bool valid = require_tiles(&job, &weights, columns, tile_columns, dtype, &tiles) &&
                 require(holds(&magnitudes, tiles, size_of(dtype)), "buffer sizes do not match");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        kernels->largest(job, magnitudes.buf);
        finite = kernels->all_finite(magnitudes.buf, tiles, dtype);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, finite, (Py_buffer *[]){&weights, &magnitudes, NULL});
}

static PyObject *magnitude_range(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int dtype;
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "O&iy*", to_kernels, &kernels, &dtype, &values)) return NULL;

    Range range = {0};
    bool valid = require(is_float(dtype) && values.len && values.len % size_of(dtype) == 0, "not a buffer of floats");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        range = kernels->magnitude_range(values.buf, values.len / size_of(dtype), dtype);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    return valid ? Py_BuildValue("dd", range.smallest, range.largest) : NULL;
}

static PyObject *all_finite(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int dtype;
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "O&iy*", to_kernels, &kernels, &dtype, &values)) return NULL;

    bool finite = false;
    bool valid = require(is_float(dtype) && values.len % size_of(dtype) == 0, "not a buffer of floats");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        finite = kernels->all_finite(values.buf, values.len / size_of(dtype), dtype);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, finite, (Py_buffer *[]){&values, NULL});
}

/* Checks the buffers that `sweep` and `update` share, and puts them into the job, whose `columns` are set. */
static bool take_block(Sweep *job, Py_buffer *feedback, Py_buffer *weights, Py_buffer *lazy_update, Py_buffer *result) {
    if (!require(job->columns && job->columns <= MAX_GROUP_SIZE, "unsupported scheme")) return false;
    job->rows = weights->len / sizeof(float) / job->columns;
    job->feedback = feedback->buf, job->weights = weights->buf, job->lazy_update = lazy_update->buf;
    job->result = result->buf;
    return require(holds(feedback, job->columns * job->columns, sizeof(float)) &&
                   holds(weights, job->rows * job->columns, sizeof(float)) && lazy_update->len == weights->len &&
                   result->len == weights->len, "buffer sizes do not match");
}

static PyObject *sweep(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int bits, columns, groups;
    Py_buffer feedback, scales, biases, weights, lazy_update, errors, codes, levels;
    if (!PyArg_ParseTuple(args, "O&iiiy*y*y*y*y*w*w*y*", to_kernels, &kernels, &bits, &columns, &groups, &feedback,
                          &scales, &biases, &weights, &lazy_update, &errors, &codes, &levels))
        return NULL;

    Sweep job = {.bits = bits, .columns = columns, .scales = scales.buf, .biases = biases.buf, .codes = codes.buf,
                 .levels = levels.buf, .level_count = levels.len};
    bool valid = require(bits >= 1 && bits <= 8 && groups > 0 && columns % groups == 0, "unsupported scheme") &&
                 take_block(&job, &feedback, &weights, &lazy_update, &errors) &&
                 require(holds(&scales, job.rows, groups * sizeof(float)) && biases.len == scales.len &&
                         holds(&codes, job.rows, columns), "buffer sizes do not match");
    if (valid) {
        job.group_size = columns / groups;
        Py_BEGIN_ALLOW_THREADS
        kernels->sweep(job);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&feedback, &scales, &biases, &weights, &lazy_update, &errors, &codes,
                                               &levels, NULL});
}

static PyObject *update(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    int columns;
    Py_buffer feedback, weights, lazy_update, updated;
    if (!PyArg_ParseTuple(args, "O&iy*y*y*w*", to_kernels, &kernels, &columns, &feedback, &weights, &lazy_update,
                          &updated))
        return NULL;

    Sweep job = {.columns = columns};
    bool valid = take_block(&job, &feedback, &weights, &lazy_update, &updated) &&
                 require(columns % MAX_LANES == 0, "unsupported scheme");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        kernels->sweep(job);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&feedback, &weights, &lazy_update, &updated, NULL});
}

static const void *unless_empty(const Py_buffer *buffer) { return buffer->len ? buffer->buf : NULL; }

static PyObject *groups(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    Groups job;
    int dtype, bias, size;
    Py_buffer weights, levels, importance, super_scales, super_biases, scales, biases, codes;
    if (!PyArg_ParseTuple(args, "O&iiiifffffy*y*y*y*y*w*w*w*", to_kernels, &kernels, &dtype, &bias, &size, &job.trials,
                          &job.least, &job.most, &job.least_multiple, &job.most_multiple, &job.emphasis, &weights,
                          &levels, &importance, &super_scales, &super_biases, &scales, &biases, &codes))
        return NULL;

    size_t count = scales.len / sizeof(float), table_columns = size > 0 ? importance.len / sizeof(float) / size : 0;
    bool valid = require(is_float(dtype) && (size == 16 || size == MAX_BLOCK_GROUP) && job.trials <= MAX_TRIALS &&
                         (!levels.len || holds(&levels, TABLE_LEVELS, sizeof(float))), "unsupported scheme") &&
                 require(holds(&weights, count, size * size_of(dtype)) && holds(&biases, count, sizeof(float)) &&
                         (!codes.len || holds(&codes, count, size)) && super_scales.len == super_biases.len &&
                         (!super_scales.len || holds(&super_scales, count, sizeof(float))) &&
                         (!importance.len || table_columns > MAX_LANES), "buffer sizes do not match");
    if (valid) {
        job.dtype = dtype, job.bias = bias, job.size = size, job.groups = count;
        job.weights = weights.buf, job.scales = scales.buf, job.biases = biases.buf;
        job.levels = unless_empty(&levels), job.codes = codes.len ? codes.buf : NULL;
        job.importance = unless_empty(&importance), job.row_groups = table_columns - MAX_LANES;
        job.super_scales = unless_empty(&super_scales), job.super_biases = unless_empty(&super_biases);
        Py_BEGIN_ALLOW_THREADS
        kernels->groups(job);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&weights, &levels, &importance, &super_scales, &super_biases,
                                               &scales, &biases, &codes, NULL});
}

/* The arguments that `codewords` and `sweep_codewords` begin with. */
#define CODEBOOK_FORMAT "iiiiifffffy*y*"
#define CODEBOOK_ARGUMENTS(job) &signs, &size, &job.length, &job.levels, &job.shortlist, &job.lowest, &job.step, \
    &job.scale_per_rms, &job.scale_per_peak, &job.groups.most_multiple, &values, &moves

static bool holds_trials(const Py_buffer *moves) {
    return moves->len && moves->len % (SCALES_PER_LIST * sizeof(float)) == 0;
}

/* Checks the CODEBOOK_ARGUMENTS, and fills the job's fields that parsing has not set. */
static bool take_codebook(Codewords *job, int signs, int size, Py_buffer *values, Py_buffer *moves) {
    if (!require((size == 16 || size == MAX_BLOCK_GROUP) && (job->length == 4 || job->length == 8) &&
                 job->levels >= 2 && job->levels <= (job->length == 4 ? 8 : 3) &&
                 (job->shortlist == MAX_LANES || job->shortlist == MAX_SHORTLIST), "unsupported scheme"))
        return false;
    size_t book_bytes = job->shortlist * job->length;
    for (int i = 0; i < job->length; i++) book_bytes *= job->levels;
    job->signs = signs, job->groups.size = size, job->books = values->len / book_bytes, job->values = values->buf;
    job->moves = moves->buf, job->move_count = moves->len / sizeof(float);
    return require((job->books == 1 || job->books == 2) && holds(values, job->books, book_bytes) && holds_trials(moves),
                   "buffer sizes do not match");
}

static PyObject *codewords(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    Codewords job = {0};
    int dtype, signs, size;
    Py_buffer values, moves, weights, importance, numbers, super_scales, scales, indices, sign_bits, sums;
    if (!PyArg_ParseTuple(args, "O&" CODEBOOK_FORMAT "iy*y*y*y*w*w*w*w*", to_kernels, &kernels, CODEBOOK_ARGUMENTS(job),
                          &dtype, &weights, &importance, &numbers, &super_scales, &scales, &indices, &sign_bits,
                          &sums))
        return NULL;

    bool valid = take_codebook(&job, signs, size, &values, &moves) && require(is_float(dtype), "unsupported scheme");
    size_t count = scales.len / sizeof(float), rounded = super_scales.len ? count : 0;
    size_t table_columns = valid ? importance.len / sizeof(float) / size : 0;
    valid = valid && require(holds(&numbers, values.len / job.length, sizeof(uint16_t)) &&
                             holds(&weights, count, size * size_of(dtype)) && table_columns > MAX_LANES &&
                             holds(&super_scales, rounded, sizeof(float)) && holds(&sign_bits, rounded, size / 8) &&
                             holds(&indices, rounded, size / job.length * sizeof(uint16_t)) &&
                             holds(&sums, rounded, 3 * sizeof(float)), "buffer sizes do not match");
    if (valid) {
        job.groups.dtype = dtype, job.groups.groups = count, job.groups.weights = weights.buf;
        job.groups.importance = importance.buf, job.groups.row_groups = table_columns - MAX_LANES;
        job.groups.super_scales = unless_empty(&super_scales), job.groups.scales = scales.buf;
        job.numbers = numbers.buf, job.indices = indices.buf, job.sign_bits = sign_bits.buf, job.sums = sums.buf;
        Py_BEGIN_ALLOW_THREADS
        kernels->codewords(job);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&values, &moves, &weights, &importance, &numbers, &super_scales,
                                               &scales, &indices, &sign_bits, &sums, NULL});
}

static PyObject *sweep_codewords(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    CodewordSweep job = {0};
    int signs, size;
    Py_buffer values, moves, factors, places, importance, super_scales, feedback, weights, lazy_update;
    Py_buffer scales, errors, codes;
    if (!PyArg_ParseTuple(args, "O&" CODEBOOK_FORMAT "ify*y*y*y*y*y*y*w*w*w*", to_kernels, &kernels,
                          CODEBOOK_ARGUMENTS(job.search), &job.zero, &job.gain, &factors, &places, &importance,
                          &super_scales, &feedback, &weights, &lazy_update, &scales, &errors, &codes))
        return NULL;

    size_t columns = job.block.columns = places.len;
    bool valid = take_codebook(&job.search, signs, size, &values, &moves) &&
                 take_block(&job.block, &feedback, &weights, &lazy_update, &errors) &&
                 require(columns % size == 0 && holds_trials(&factors) && holds(&importance, columns, sizeof(float)) &&
                         holds(&super_scales, job.block.rows, columns / size * sizeof(float)) &&
                         scales.len == super_scales.len && holds(&codes, job.block.rows, columns),
                         "buffer sizes do not match");
    job.places = places.buf;
    for (size_t j = 0; valid && j < columns; j++) valid = require(job.places[j] < size, "a place is outside its group");
    if (valid) {
        job.factors = factors.buf, job.factor_count = factors.len / sizeof(float), job.block.codes = codes.buf;
        job.search.groups.importance = importance.buf;
        job.search.groups.super_scales = super_scales.buf, job.search.groups.scales = scales.buf;
        Py_BEGIN_ALLOW_THREADS
        kernels->sweep_codewords(job);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&values, &moves, &factors, &places, &importance, &super_scales,
                                               &feedback, &weights, &lazy_update, &scales, &errors, &codes, NULL});
}

static bool require_stream(const Py_buffer *words, const Py_buffer *codes, int bits) {
    return require(bits >= 1 && bits <= 8, "codes must have 1 to 8 bits") &&
           require((size_t)codes->len * bits == (size_t)words->len * 8, "buffer sizes do not match");
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *args) {
    int bits;
    Py_buffer codes, words;
    if (!PyArg_ParseTuple(args, "iy*w*", &bits, &codes, &words)) return NULL;

    bool fitted = false, valid = require_stream(&words, &codes, bits);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        fitted = pack_codes(codes.buf, codes.len, bits, words.buf);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, fitted, (Py_buffer *[]){&codes, &words, NULL});
}

static PyObject *unpack(PyObject *Py_UNUSED(module), PyObject *args) {
    int bits;
    Py_buffer words, codes;
    if (!PyArg_ParseTuple(args, "iy*w*", &bits, &words, &codes)) return NULL;

    bool valid = require_stream(&words, &codes, bits);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        unpack_codes(words.buf, codes.len, bits, codes.buf);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&words, &codes, NULL});
}

static PyObject *field(PyObject *Py_UNUSED(module), PyObject *args) {
    int bits, low, count, run, offset;
    Py_buffer numbers, packed;
    if (!PyArg_ParseTuple(args, "iiiiiy*w*", &bits, &low, &count, &run, &offset, &numbers, &packed)) return NULL;

    size_t blocks = count > 0 ? numbers.len / count : 0, block_bytes = blocks ? packed.len / blocks : 0;
    bool valid = require((bits == 1 || bits == 2 || bits == 4) && low >= 0 && low <= 8 - bits && run > 0 &&
                         run <= count && count % ((size_t)run * 8 / bits) == 0, "unsupported field") &&
                 require(holds(&numbers, blocks, count) && holds(&packed, blocks, block_bytes) && offset >= 0 &&
                         (!blocks || (size_t)offset + count / (8 / bits) <= block_bytes), "buffer sizes do not match");
    if (valid && blocks) {
        Py_BEGIN_ALLOW_THREADS
        pack_field((Field){blocks, block_bytes, count, run, bits, low, numbers.buf, (uint8_t *)packed.buf + offset});
        Py_END_ALLOW_THREADS
    }
    return finish(valid, true, (Py_buffer *[]){&numbers, &packed, NULL});
}

static PyObject *sum_of_hashes(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernels *kernels;
    Py_buffer data;
    unsigned long long seed, sum = 0;
    if (!PyArg_ParseTuple(args, "O&y*K", to_kernels, &kernels, &data, &seed)) return NULL;

    bool valid = require(data.len % HASHED_CHUNK == 0, "not a buffer of whole chunks");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < data.len; at += HASHED_CHUNK)
            sum += kernels->hash_chunk((const uint8_t *)data.buf + at, seed++);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    return valid ? PyLong_FromUnsignedLongLong(sum) : NULL;
}

static PyObject *suits_mapping(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor;
    if (!PyArg_ParseTuple(args, "i", &descriptor)) return NULL;
#ifdef __linux__
    enum { XFS_MAGIC = 0x58465342 }; /* Older headers lack it. */
    struct statfs disk;
    if (!fstatfs(descriptor, &disk))
        return PyBool_FromLong(disk.f_type == TMPFS_MAGIC || disk.f_type == EXT4_SUPER_MAGIC ||
                               disk.f_type == XFS_MAGIC || disk.f_type == OVERLAYFS_SUPER_MAGIC);
#endif
    Py_RETURN_FALSE;
}

static PyObject *write_mapped(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer mapping, data;
    Py_ssize_t offset;
    if (!PyArg_ParseTuple(args, "w*ny*", &mapping, &offset, &data)) return NULL;

    bool written = false, valid = require(offset >= 0 && offset <= mapping.len - data.len, "outside the mapping");
#ifdef __linux__
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        /* The kernel copies, because memcpy would end the process with SIGBUS on a full disk. */
        struct iovec from = {data.buf, data.len}, to = {(uint8_t *)mapping.buf + offset, data.len};
        written = process_vm_writev(getpid(), &from, 1, &to, 1, 0) == data.len;
        /* A fault may map a whole folio of the file, so the pages around the written ones are released too. */
        enum { LARGEST_FOLIO = 1 << 21 };
        Py_ssize_t first = offset - offset % LARGEST_FOLIO, stop = offset + data.len + LARGEST_FOLIO - 1;
        stop = Py_MIN(stop - stop % LARGEST_FOLIO, mapping.len);
        madvise((uint8_t *)mapping.buf + first, stop - first, MADV_DONTNEED);
        Py_END_ALLOW_THREADS
    }
#endif
    return finish(valid, written, (Py_buffer *[]){&mapping, &data, NULL});
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(supported_count);
    for (int i = 0; names && i < supported_count; i++) {
        PyObject *name = PyUnicode_FromString(supported[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"quantize", quantize, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"largest", largest, METH_VARARGS, NULL},
    {"magnitude_range", magnitude_range, METH_VARARGS, NULL},
    {"all_finite", all_finite, METH_VARARGS, NULL},
    {"sweep", sweep, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {"groups", groups, METH_VARARGS, NULL},
    {"codewords", codewords, METH_VARARGS, NULL},
    {"sweep_codewords", sweep_codewords, METH_VARARGS, NULL},
    {"pack_codes", pack, METH_VARARGS, NULL},
    {"unpack_codes", unpack, METH_VARARGS, NULL},
    {"pack_field", field, METH_VARARGS, NULL},
    {"sum_of_hashes", sum_of_hashes, METH_VARARGS, NULL},
    {"suits_mapping", suits_mapping, METH_VARARGS, NULL},
    {"write_mapped", write_mapped, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hubquant_kernels._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    detect();
    return PyModuleDef_Init(&definition);
}
