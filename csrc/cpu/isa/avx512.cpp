#if defined(__x86_64__)
#include "prelude.h"

#define KG_TARGET avx512
#if defined(KG_EMULATE_AVX512)
// For tests on a host without AVX-512: the same vector width and tiles, on AVX2 instructions.
KG_BEGIN_TARGET("avx2,fma")
#define KG_LANES 16
#include "../simd/portable.h"

#include "../../../tests/emulated_bfloat16.h"
#else
KG_BEGIN_TARGET("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma,f16c")
#include "../simd/avx512.h"
#endif

#include "instantiate.h"
KG_END_TARGET
#endif
