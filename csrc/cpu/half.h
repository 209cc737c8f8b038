// Scalar conversions between float32 and the two 16-bit formats. Narrowing rounds to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

namespace kgscore::cpu {

inline uint32_t as_bits(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

// The name is plural because the vector version shares it.
inline float as_floats(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline float widen_bfloat16(uint16_t x) { return as_floats(uint32_t{x} << 16); }

inline uint16_t narrow_bfloat16(float x) {
  const uint32_t bits = as_bits(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float widen_float16(uint16_t x) {
  const uint32_t sign = uint32_t{x} >> 15 << 31, magnitude = x & 0x7fff;
  if (magnitude < 0x400) return as_floats(sign | as_bits(magnitude * 0x1p-24f));
  const uint32_t exponent_shift = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return as_floats(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

inline uint16_t narrow_float16(float x) {
  const uint32_t sign = as_bits(x) >> 31 << 15, magnitude = as_bits(x) & 0x7fffffff;
  if (x != x) return 0x7e00;
  if (magnitude >= as_bits(65520.0f)) return sign | 0x7c00;
  // Floats next to 0.5 are 2^-24 apart, like float16's subnormals, so the addition does the rounding.
  if (magnitude < as_bits(0x1p-14f)) return sign | (as_bits(as_floats(magnitude) + 0.5f) - as_bits(0.5f));
  // Changes the exponent's bias, and rounds away the low 13 bits, with ties to even.
  return sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace kgscore::cpu
