// The vector primitives in plain C++, for SSE2 and the emulated AVX-512. The other simd/ headers have the same ones.
#pragma once

#include "types.h"

namespace kgscore::KG_TARGET {

constexpr int kRegisters = kLanes == 16 ? 32 : 16;

template <class Lane> KG_INLINE Vec from_lanes(Lane lane) {
  Vec result{};
  KG_UNROLL for (int i = 0; i < kLanes; ++i) result[i] = lane(i);
  return result;
}

KG_INLINE Vec broadcast(float x) { return x - Vec{}; }

// The multiply-add rounds twice, since SSE2 has no fused instruction and std::fma is twenty times slower. All scores
// round alike, so ties stay ties.
KG_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

KG_INLINE Vec sqrt(Vec x) {
  return from_lanes([&](int i) { return std::sqrt(x[i]); });
}

// 1 / sqrt(x), to eleven bits or better.
KG_INLINE Vec estimate_inverse_root(Vec x) { return 1.0f / sqrt(x); }

// Bit i is lane i.
KG_INLINE uint32_t lane_bits(Mask mask) {
  uint32_t lanes = 0;
  KG_UNROLL for (int i = 0; i < kLanes; ++i) lanes |= mask[i] & (1u << i);
  return lanes;
}

// 2 * sign(x), for any x but -0.
KG_INLINE Vec twice_sign(Vec x) { return (Vec)((((Bits)x & 0x80000000u) | 0x40000000u) & (Bits)(x != 0.0f)); }

// Group g of four lanes comes from the address quad(g), which need not be aligned.
template <class Quad> KG_INLINE Vec load_quads(Quad quad) {
  Vec quads;
  KG_UNROLL for (int g = 0; g < kLanes / 4; ++g) std::memcpy(reinterpret_cast<char*>(&quads) + 16 * g, quad(g), 16);
  return quads;
}

// The first `count` lanes, from 1 to kLanes - 1, and no memory past them. The others load as zero.
KG_INLINE Vec load_first(const float* from, int64_t count) {
  return from_lanes([&](int i) { return i < count ? from[i] : 0.0f; });
}
KG_INLINE void store_first(float* to, int64_t count, Vec x) {
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

// An aligned store that may bypass the cache. Other threads see it after finish_streaming.
KG_INLINE void stream(float* to, Vec x) { *reinterpret_cast<Vec*>(to) = x; }
KG_INLINE void finish_streaming() {}

KG_INLINE Vec load_bfloat16(const uint16_t* from) {
  return from_lanes([&](int i) { return cpu::widen_bfloat16(from[i]); });
}
KG_INLINE Vec load_float16(const uint16_t* from) {
  return from_lanes([&](int i) { return cpu::widen_float16(from[i]); });
}
KG_INLINE void store_float16(uint16_t* to, Vec x) {
  for (int i = 0; i < kLanes; ++i) to[i] = cpu::narrow_float16(x[i]);
}

}  // namespace kgscore::KG_TARGET
