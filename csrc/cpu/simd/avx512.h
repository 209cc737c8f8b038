// AVX-512 (F, VL, DQ, BW): 32 registers of 16 floats. portable.h says what each function means.
#pragma once

#define KG_LANES 16
#include "types.h"

namespace kgscore::KG_TARGET {

constexpr int kRegisters = 32;

KG_INLINE Vec broadcast(float x) { return _mm512_set1_ps(x); }
KG_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
KG_INLINE Vec sqrt(Vec x) { return _mm512_sqrt_ps(x); }
KG_INLINE Vec estimate_inverse_root(Vec x) { return _mm512_rsqrt14_ps(x); }
KG_INLINE uint32_t lane_bits(Mask mask) { return _mm512_movepi32_mask((__m512i)mask); }

KG_INLINE Vec twice_sign(Vec x) {
  const Bits signed_two = ((Bits)x & 0x80000000u) | 0x40000000u;
  return (Vec)_mm512_maskz_mov_epi32(_mm512_test_epi32_mask((__m512i)x, (__m512i)x), (__m512i)signed_two);
}

template <class Quad> KG_INLINE Vec load_quads(Quad quad) {
  Vec quads = _mm512_castps128_ps512(_mm_loadu_ps((const float*)quad(0)));
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps((const float*)quad(1)), 1);
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps((const float*)quad(2)), 2);
  return _mm512_insertf32x4(quads, _mm_loadu_ps((const float*)quad(3)), 3);
}

KG_INLINE Vec load_first(const float* from, int64_t count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
KG_INLINE void store_first(float* to, int64_t count, Vec x) { _mm512_mask_storeu_ps(to, (1u << count) - 1, x); }

KG_INLINE void stream(float* to, Vec x) { _mm512_stream_ps(to, x); }
KG_INLINE void finish_streaming() { _mm_sfence(); }

KG_INLINE Vec load_bfloat16(const uint16_t* from) {
  return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)) << 16);
}
KG_INLINE Vec load_float16(const uint16_t* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
KG_INLINE void store_float16(uint16_t* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Arithmetic on bf16x2: two bfloat16 numbers in the bits of a float. It is written in assembly, so that the compiler
// need not be allowed these instructions anywhere else.
#define KG_BFLOAT16_PRODUCTS

// On Intel's processors the instruction takes about twice as long as float32 does for the same work.
inline bool has_bfloat16_products() { return __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel"); }

// Lane i gets low[i] and high[i], rounded to nearest.
KG_INLINE Vec round_to_bf16x2(Vec low, Vec high) {
  __m512i halves;  // all of `low`, then all of `high`
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
  const Bits lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi16((__m512i)(lane | (lane + 16) << 16), halves);
}

// Adds each lane's two products.
KG_INLINE Vec add_bf16x2_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Arithmetic on bytes; avx2.h says what each name means. The sums here are 32 bits wide and need no segments.
#define KG_BYTE_ARITHMETIC
constexpr int kProductLevels = 127;
constexpr int64_t kSegmentWords = 1 << 20;
constexpr float kMaxHalfNorm = 0;

inline bool has_byte_arithmetic() { return __builtin_cpu_supports("avx512vnni"); }

// In assembly, so that the compiler need not be allowed VNNI anywhere else.
KG_INLINE Bits add_byte_products(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
KG_INLINE Bits negate_byte_products(Bits sums) { return -sums; }
KG_INLINE Mask total_byte_products(Bits sums) { return (Mask)sums; }

KG_INLINE Bits low_bytes(const Vec (&x)[4]) {
  const __m512i bytes = _mm512_packus_epi16(_mm512_packus_epi16((__m512i)x[0], (__m512i)x[1]),
                                            _mm512_packus_epi16((__m512i)x[2], (__m512i)x[3]));
  return (Bits)_mm512_permutexvar_epi32((__m512i)Bits{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, bytes);
}

KG_INLINE Wide byte_distances(Wide a, Wide b) { return (Wide)_mm512_sad_epu8((__m512i)a, (__m512i)b); }
KG_INLINE Vec compress(Vec x, uint32_t lanes) { return _mm512_mask_compress_ps(x, lanes, x); }
KG_INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
KG_INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
KG_INLINE uint32_t lanes_not_below(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ); }

}  // namespace kgscore::KG_TARGET
