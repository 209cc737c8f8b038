// Top-k's order as one integer: a larger key is a better entity. NaN comes first, and ties go to the lower row.
#pragma once

namespace kgscore::KG_TARGET {

// No entity has this key, so it marks an empty slot.
constexpr uint64_t kNoKey = 0;

KG_INLINE uint64_t order_key(float score, int64_t row) {
  const uint32_t bits = as_bits(score + 0.0f);  // adding 0 makes -0 tie with +0
  const uint32_t ordered = score != score ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(row);
}

// NaN for kNoKey.
KG_INLINE float key_score(uint64_t key) {
  const uint32_t ordered = static_cast<uint32_t>(key >> 32);
  return as_floats(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

KG_INLINE int64_t key_row(uint64_t key) { return ~static_cast<uint32_t>(key); }

}  // namespace kgscore::KG_TARGET
