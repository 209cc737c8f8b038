// Stands in for CUDA's header; see cuda_runtime.h.
#pragma once

#include "../../../csrc/cpu/half.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline float __half2float(__half x) { return kgscore::cpu::widen_float16(x.bits); }

// The real function returns a struct of these 32 bits.
inline uint32_t __floats2half2_rn(float low, float high) {
  return uint32_t{kgscore::cpu::narrow_float16(high)} << 16 | kgscore::cpu::narrow_float16(low);
}
