// AVX2 with FMA: 16 registers of 8 floats. portable.h documents the functions on floats.
#pragma once

#define KG_LANES 8
#include "types.h"

namespace kgscore::KG_TARGET {

constexpr int kRegisters = 16;

KG_INLINE Vec broadcast(float x) { return _mm256_set1_ps(x); }
KG_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
KG_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
KG_INLINE Vec estimate_inverse_root(Vec x) { return _mm256_rsqrt_ps(x); }
KG_INLINE uint32_t lane_bits(Mask mask) { return _mm256_movemask_ps((Vec)mask); }

// 2 * sign(x) takes one integer instruction, since the bits of -2.0f are the integer negation of those of 2.0f.
KG_INLINE Vec twice_sign(Vec x) { return (Vec)_mm256_sign_epi32((__m256i)broadcast(2.0f), (__m256i)x); }

template <class Quad> KG_INLINE Vec load_quads(Quad quad) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps((const float*)quad(0))),
                              _mm_loadu_ps((const float*)quad(1)), 1);
}

KG_INLINE Vec load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, (__m256i)(Mask{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count)));
}
// AMD's masked store is slower than this.
KG_INLINE void store_first(float* to, int64_t count, Vec x) {
  __m128 rest = _mm256_castps256_ps128(x);
  if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(x, 1), to += 4;
  if (count & 2) _mm_storeu_si64(to, (__m128i)rest), rest = _mm_movehl_ps(rest, rest), to += 2;
  if (count & 1) _mm_store_ss(to, rest);
}

KG_INLINE void stream(float* to, Vec x) { _mm256_stream_ps(to, x); }
KG_INLINE void finish_streaming() { _mm_sfence(); }

KG_INLINE Vec load_bfloat16(const uint16_t* from) {
  return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)) << 16);
}
KG_INLINE Vec load_float16(const uint16_t* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
KG_INLINE void store_float16(uint16_t* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// 8-bit arithmetic, for the quantised first pass of rank and top-k. Without it, every pair is scored in float32.
#define KG_BYTE_ARITHMETIC

// Values are quantised to codes within +-kProductLevels. One side adds that much to be unsigned, and a sum of two
// products, 2 * 180 * 90, still fits in 16 bits.
constexpr int kProductLevels = 90;
// Each 16-bit half of a lane accumulates with wraparound, for this many groups of four columns. The true sum fits in
// 16 bits if the 40 codes that a half sees have a norm of at most 181 in both rows. Rounding to integers adds up to 3.2
// to that norm.
constexpr int64_t kSegmentWords = 20;
constexpr float kMaxHalfNorm = 177.5f;

inline bool has_byte_arithmetic() { return true; }

// Adds each lane's four products. `total_byte_products` makes a segment's sums into one integer a lane.
KG_INLINE Bits add_byte_products(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
  // In assembly, because GCC reorders the additions and copies each sum between registers.
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes)));
  return sums;
}
// Negates the 16-bit sums, which gives the starting value that cancels the unsigned side's offset.
KG_INLINE Bits negate_byte_products(Bits sums) { return (Bits)_mm256_sub_epi16(__m256i{}, (__m256i)sums); }
KG_INLINE Mask total_byte_products(Bits sums) { return (Mask)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

// The low byte of each lane of four vectors, in order. Bits 8 to 15 of a lane must be clear, and its sign bit set: the
// first saturating pack then turns the upper 16 bits into 0.
KG_INLINE Bits low_bytes(const Vec (&x)[4]) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi16((__m256i)x[0], (__m256i)x[1]),
                                            _mm256_packus_epi16((__m256i)x[2], (__m256i)x[3]));
  return (Bits)_mm256_permutevar8x32_epi32(bytes, (__m256i)Bits{0, 4, 1, 5, 2, 6, 3, 7});
}

// The L1 distance between the eight unsigned bytes of each 64-bit lane.
KG_INLINE Wide byte_distances(Wide a, Wide b) { return (Wide)_mm256_sad_epu8((__m256i)a, (__m256i)b); }

// Moves the lanes whose bit is set to the front, in order. The other lanes of the result are unspecified.
KG_INLINE Vec compress(Vec x, uint32_t lanes) {
  static constexpr auto kSources = [] {
    std::array<uint64_t, 256> sources{};  // a byte for each lane of the result
    for (unsigned bits = 1; bits < 256; ++bits) sources[bits] = sources[bits & (bits - 1)] << 8 | __builtin_ctz(bits);
    return sources;
  }();
  return _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_loadu_si64(&kSources[lanes])));
}

// Both give b where either is NaN.
KG_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
KG_INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
// A bit for each lane where a >= b or either is NaN.
KG_INLINE uint32_t lanes_not_below(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLT_UQ)); }

}  // namespace kgscore::KG_TARGET
