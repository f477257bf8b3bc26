/* 128-bit vectors, which every 64-bit processor has: NEON on arm64, SSE2 on x86-64. */
#define TARGET portable
#define LANES 4
#include "target.h"
