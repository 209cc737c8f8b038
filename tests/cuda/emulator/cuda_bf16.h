// Stands in for CUDA's header; see cuda_runtime.h.
#pragma once

#include "../../../csrc/cpu/half.h"

struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return {kgscore::cpu::narrow_bfloat16(x)}; }
