// For tests on a processor without AVX-512 BF16: the two instructions that avx512.h uses, in plain vector arithmetic.
// It follows Intel's description, except that it keeps subnormal numbers, which the instructions take as 0.
#pragma once

#define KG_BFLOAT16_PRODUCTS

namespace kgscore::KG_TARGET {

inline bool has_bfloat16_products() { return true; }

KG_INLINE Vec round_to_bf16x2(Vec low, Vec high) {
  auto rounded = [](Vec x) KG_LAMBDA { return x != x ? (Bits)x | 0x400000 : (Bits)x + 0x7fff + ((Bits)x >> 16 & 1); };
  return (Vec)(rounded(low) >> 16 | (rounded(high) & 0xffff0000u));
}

// The high halves are added first. A product of two bfloat16 numbers is exact in float32, so `fma` may round twice.
KG_INLINE Vec add_bf16x2_products(Vec sum, Vec a, Vec b) {
  sum = fma((Vec)((Bits)a & 0xffff0000u), (Vec)((Bits)b & 0xffff0000u), sum);
  return fma((Vec)((Bits)a << 16), (Vec)((Bits)b << 16), sum);
}

}  // namespace kgscore::KG_TARGET
