// Stands in for CUDA's header; see cuda_runtime.h.
#pragma once

#include "../../../csrc/cpu/half.h"

// The real function returns a struct of these 32 bits.
inline uint32_t __floats2bfloat162_rn(float low, float high) {
  return uint32_t{kgscore::cpu::narrow_bfloat16(high)} << 16 | kgscore::cpu::narrow_bfloat16(low);
}
