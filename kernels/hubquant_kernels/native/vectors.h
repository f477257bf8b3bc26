/* The vector extensions that GCC and Clang share, and the few operations that they lack.
   A cast between vector types keeps the bits. A comparison gives -1 in the lanes where it holds, else 0. */
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))

typedef VECTOR(float, LANES) Floats;
typedef VECTOR(int32_t, LANES) Ints;
typedef VECTOR(uint32_t, LANES) Words;
typedef VECTOR(uint64_t, LANES / 2) Pairs;
typedef VECTOR(uint16_t, LANES) Shorts;
typedef VECTOR(int8_t, LANES) Bytes;
typedef VECTOR(uint8_t, LANES / 2) HalfBytes;

#define LOAD(Type, from) ({ Type loaded; memcpy(&loaded, from, sizeof loaded); loaded; })
#define STORE(to, value) ({ __typeof__(value) stored = (value); memcpy(to, &stored, sizeof stored); })

#define SIGN 0x80000000u

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & ~SIGN); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

INLINE bool any(Ints mask) {
    int32_t found = 0;
    for (int lane = 0; lane < LANES; lane++) found |= mask[lane];
    return found != 0;
}

/* minimum and maximum return b if a is NaN. WIDEN extends each element of a narrow vector in memory. */
#ifdef X86 /* GCC takes several instructions for each of the generic forms. */
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
#define WIDEN(Wide, Narrow, from, instruction) ({                              \
    VECTOR(long long, sizeof(Narrow) > 16 ? 4 : 2) narrow = {0};               \
    if (sizeof(Narrow) < 16) {                                                 \
        long long scalar = 0;                                                  \
        memcpy(&scalar, from, sizeof(Narrow) < 8 ? sizeof(Narrow) : 8);        \
        narrow[0] = scalar;                                                    \
    } else memcpy(&narrow, from, sizeof narrow);                               \
    (Wide)instruction(narrow); })
#else
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
#define WIDEN(Wide, Narrow, from, instruction) __builtin_convertvector(LOAD(Narrow, from), Wide)
#endif

INLINE Words load_shorts(const uint8_t *from) { return WIDEN(Words, Shorts, from, X86(cvtepu16_epi32)); }
INLINE Shorts load_signed_bytes(const uint8_t *from) { return WIDEN(Shorts, Bytes, from, X86_HALF(cvtepi8_epi16)); }

INLINE Words load_nibbles(const uint8_t *from) {
    Pairs bytes = WIDEN(Pairs, HalfBytes, from, X86(cvtepu8_epi64));
    return (Words)(bytes | bytes << 28) & 15;
}

#define EVERY_OTHER_4(i) i, i + 2, i + 4, i + 6
#define EVERY_OTHER_8(i) EVERY_OTHER_4(i), EVERY_OTHER_4(i + 8)
#define EVERY_OTHER_16(i) EVERY_OTHER_8(i), EVERY_OTHER_8(i + 16)
#define PASTE(a, b) a##b
#define EVERY_OTHER(lanes, first) PASTE(EVERY_OTHER_, lanes)(first)
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

/* The even or the odd lanes of a, followed by those of b. */
#define EVENS(a, b) SHUFFLE(a, b, EVERY_OTHER(LANES, 0))
#define ODDS(a, b) SHUFFLE(a, b, EVERY_OTHER(LANES, 1))
