// Compiles the CPU kernels for the instructions that every processor has: SSE2 on x86-64, NEON on Arm.
#include "prelude.h"

#define KG_TARGET baseline
#if defined(__aarch64__)
#include "../simd/neon.h"
#else
#define KG_LANES 4
#include "../simd/portable.h"
#endif

#include "instantiate.h"
