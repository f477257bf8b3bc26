/* The kernels for one instruction set. The including file defines TARGET and LANES, the floats in a vector. */
#include "decode.h"
#include "quantize.h"

#define DEFINE_NAMED(name) const Kernels name##_kernels = {#name, quantize, decode, all_finite}
#define DEFINE(target) DEFINE_NAMED(target)

DEFINE(TARGET);
