#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define TARGET avx512
#define LANES 16
#define X86(operation) _mm512_##operation
#define X86_HALF(operation) _mm256_##operation
#include "target.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
