#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define TARGET avx2
#define LANES 8
#define X86(operation) _mm256_##operation
#define X86_HALF(operation) _mm_##operation
#include "target.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
