// NEON on AArch64: 32 registers of 4 floats. portable.h says what each function means.
#pragma once

#define KG_LANES 4
#include "types.h"

namespace kgscore::KG_TARGET {

constexpr int kRegisters = 32;

KG_INLINE Vec broadcast(float x) { return vdupq_n_f32(x); }
KG_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
KG_INLINE Vec sqrt(Vec x) { return vsqrtq_f32(x); }
KG_INLINE Vec estimate_inverse_root(Vec x) { return 1.0f / sqrt(x); }
KG_INLINE uint32_t lane_bits(Mask mask) { return vaddvq_u32((uint32x4_t)(mask & Mask{1, 2, 4, 8})); }

KG_INLINE Vec twice_sign(Vec x) { return (Vec)((((Bits)x & 0x80000000u) | 0x40000000u) & (Bits)((Bits)x != 0)); }

template <class Quad> KG_INLINE Vec load_quads(Quad quad) { return (Vec)vld1q_u8((const uint8_t*)quad(0)); }

KG_INLINE Vec load_first(const float* from, int64_t count) {
  return Vec{from[0], count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f, 0.0f};
}
KG_INLINE void store_first(float* to, int64_t count, Vec x) {
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

KG_INLINE void stream(float* to, Vec x) { vst1q_f32(to, x); }
KG_INLINE void finish_streaming() {}

KG_INLINE Vec load_bfloat16(const uint16_t* from) { return (Vec)vshll_n_u16(vld1_u16(from), 16); }
KG_INLINE Vec load_float16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
KG_INLINE void store_float16(uint16_t* to, Vec x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

}  // namespace kgscore::KG_TARGET
