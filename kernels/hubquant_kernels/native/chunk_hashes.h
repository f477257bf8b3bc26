/* XXH3-64 of a file's chunks, as xxHash's specification defines it for long inputs. The xxhash package gives the same
   numbers, but it keeps the GIL for inputs of this size, and so would hash a whole source on one core. */
#pragma once

#include "vectors.h"

enum { STRIPE = 64, SECRET_BYTES = 192, BLOCK_STRIPES = 16, STRIPE_VECTORS = STRIPE / sizeof(Pairs) };

static const uint64_t DEFAULT_SECRET[SECRET_BYTES / 8] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072, 0x78e5c0cc4ee679cb,
    0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0, 0xcb00c391bb52283c, 0xa32e531b8b65d088,
    0x4ef90da297486471, 0xd8acdea946ef1938, 0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a,
    0x647378d9c97e9fc8, 0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
static const uint64_t FIRST_ACCUMULATORS[8] = {0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                               0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1};

/* Multiplies each number's lower half by its upper half. */
INLINE Pairs product_of_halves(Pairs x) {
#ifdef X86
    typedef VECTOR(long long, LANES / 2) Operand;
    return (Pairs)X86(mul_epu32)((Operand)x, (Operand)(x >> 32));
#else
    return (x & 0xFFFFFFFF) * (x >> 32);
#endif
}

static uint64_t hash_chunk(const uint8_t *data, uint64_t seed) {
    uint64_t words[SECRET_BYTES / 8], accumulators[8];
    for (int i = 0; i < SECRET_BYTES / 8; i++) words[i] = DEFAULT_SECRET[i] + (i % 2 ? -seed : seed);
    const uint8_t *secret = (const uint8_t *)words, *last_key = secret + SECRET_BYTES - STRIPE;
    memcpy(accumulators, FIRST_ACCUMULATORS, sizeof accumulators);

    for (const uint8_t *end = data + HASHED_CHUNK; data < end;) {
        Pairs products[STRIPE_VECTORS] = {{0}}, sums[STRIPE_VECTORS] = {{0}};
        for (int stripe = 0; stripe < BLOCK_STRIPES; stripe++, data += STRIPE) {
            const uint8_t *key = data + STRIPE == end ? last_key - 7 : secret + 8 * stripe;
            for (int i = 0; i < STRIPE_VECTORS; i++) {
                Pairs values = LOAD(Pairs, data + i * sizeof(Pairs));
                products[i] += product_of_halves(values ^ LOAD(Pairs, key + i * sizeof(Pairs)));
                sums[i] += values;
            }
        }
        for (int i = 0; i < 8; i++) {
            uint64_t x = accumulators[i] + products[i / (LANES / 2)][i % (LANES / 2)] +
                         sums[i / (LANES / 2)][i % (LANES / 2) ^ 1];
            accumulators[i] = data == end ? x : (x ^ x >> 47 ^ LOAD(uint64_t, last_key + 8 * i)) * 0x9E3779B1;
        }
    }

    uint64_t hash = HASHED_CHUNK * FIRST_ACCUMULATORS[1];
    for (int i = 0; i < 8; i += 2) {
        __uint128_t product = (__uint128_t)(accumulators[i] ^ LOAD(uint64_t, secret + 11 + 8 * i)) *
                              (accumulators[i + 1] ^ LOAD(uint64_t, secret + 19 + 8 * i));
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9;
    return hash ^ hash >> 32;
}
