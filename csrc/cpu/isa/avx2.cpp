#if defined(__x86_64__)
#include "prelude.h"

#define KG_TARGET avx2
KG_BEGIN_TARGET("avx2,fma,f16c")
#include "../simd/avx2.h"
#if defined(KG_EMULATE_BFLOAT16)
#include "../../../tests/emulated_bfloat16.h"
#endif

#include "instantiate.h"
KG_END_TARGET
#endif
