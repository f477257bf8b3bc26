/* The kernels for one instruction set. The including file defines TARGET, the set's name, and LANES, the number of
   floats in a vector. On x86, X86 and X86_HALF give the names of the intrinsics for whole and half vectors. */
#include "chunk_hashes.h"
#include "codeword_sweep.h"
#include "codewords.h"
#include "decode.h"
#include "encode.h"
#include "groups.h"
#include "quantize.h"
#include "sweep.h"

#define DEFINE_NAMED(name) \
    const Kernels name##_kernels = {#name, quantize, decode, encode_floats, largest, magnitude_range, all_finite, \
                                    sweep, groups, codewords, sweep_codewords, hash_chunk}
#define DEFINE(target) DEFINE_NAMED(target)

DEFINE(TARGET);
