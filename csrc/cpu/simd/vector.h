// Vector operations that need no intrinsics, on top of one instruction set's header.
#pragma once

namespace kgscore::KG_TARGET {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

using cpu::as_bits;
using cpu::as_floats;
KG_INLINE float sqrt(float x) { return std::sqrt(x); }
KG_INLINE float abs(float x) { return std::abs(x); }
KG_INLINE Bits as_bits(Vec x) { return (Bits)x; }
KG_INLINE Vec as_floats(Bits x) { return (Vec)x; }

template <class T> KG_INLINE T splat(float x) { return broadcast(x); }
KG_INLINE Vec quick_divide(Vec a, Vec b) { return a / b; }
KG_INLINE Vec abs(Vec x) { return as_floats(as_bits(x) & 0x7fffffffu); }

typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
KG_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
KG_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
KG_INLINE void add_to(float* to, Vec x) { store(to, load(to) + x); }

// Returns sum + 2 sqrt(x). An estimate and one Newton step are faster than the square-root instruction. The first
// FLT_MIN keeps the estimate finite for x = 0, which then adds exactly 0. The second keeps it above 0 for x = inf,
// which then adds -inf and not NaN, so the caller must take the final sum's magnitude.
KG_INLINE Vec add_twice_root(Vec sum, Vec x) {
  const Vec inverse = estimate_inverse_root(x + FLT_MIN) + FLT_MIN, root = x * inverse;
  return fma(root, fma(-root, inverse, broadcast(3)), sum);
}

// 2 / sqrt(x), for finite x above 0.
KG_INLINE Vec twice_inverse_root(Vec x) {
  const Vec inverse = estimate_inverse_root(x);
  return inverse * fma(-(x * inverse), inverse, broadcast(3));
}

// Exchanges lanes 0 and 1, 2 and 3, and so on.
template <int... kLane> KG_INLINE Vec swap_pairs(Vec x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ 1)...);
}
KG_INLINE Vec swap_pairs(Vec x) { return swap_pairs(x, std::make_integer_sequence<int, kLanes>()); }

// Each pair's first real, or its second, in both of its lanes.
template <int kWhich, int... kLane> KG_INLINE Vec repeat_in_pairs(Vec x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane / 2 * 2 + kWhich)...);
}
KG_INLINE Vec firsts(Vec x) { return repeat_in_pairs<0>(x, std::make_integer_sequence<int, kLanes>()); }
KG_INLINE Vec seconds(Vec x) { return repeat_in_pairs<1>(x, std::make_integer_sequence<int, kLanes>()); }
KG_INLINE Vec negate_firsts(Vec x) { return (Vec)((Wide)x ^ 0x80000000u); }

KG_INLINE Vec keep_equal(Vec a, Vec b, Vec x) { return (Vec)((a == b) & (Mask)x); }
KG_INLINE Vec larger_or_nan(Vec a, Vec b) { return (Vec)((Mask)(b > a ? b : a) | (b != b)); }  // all ones is a NaN

// split_pairs turns two vectors of interleaved (re, im) into one of real parts and one of imaginary parts. join_pairs
// is its inverse.
KG_INLINE void join_pairs(Vec& a, Vec& b) {
  const Vec low = zip_low(a, b);
  b = zip_high(a, b), a = low;
}
KG_INLINE void split_pairs(Vec& a, Vec& b) { join_pairs(a, b), join_pairs(a, b); }

// Folds the lanes pairwise, in a fixed order.
template <int kCount = kLanes, int kFirst = 0, class V, class Combine> KG_INLINE auto fold(V x, Combine combine) {
  if constexpr (kCount == 1) {
    return x[kFirst];
  } else {
    return combine(fold<kCount / 2, kFirst>(x, combine), fold<kCount / 2, kFirst + kCount / 2>(x, combine));
  }
}

template <class V> KG_INLINE auto sum_lanes(V x) { return fold(x, std::plus<>()); }

KG_INLINE Mask first_lanes(int64_t count) {
  Mask lane{};
  KG_UNROLL for (int j = 0; j < kLanes; ++j) lane[j] = j;
  return lane < static_cast<int32_t>(count);
}

// Calls visit(i, valid) for i = 0, kLanes, ... below count. Only the last vector pays for its mask.
template <class Visit> KG_INLINE void for_each_vector(int64_t count, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(i, ~Mask{});
  if (i < count) visit(i, first_lanes(count - i));
}

// Calls visit(i) on whole vectors that cover `count` lanes, at least kLanes. The last may overlap the one before.
template <class Visit> KG_INLINE void for_each_overlapping_vector(int64_t count, Visit visit) {
  for (int64_t i = 0; i + kLanes < count; i += kLanes) visit(i);
  visit(count - kLanes);
}

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

// Widens the float16 in each lane's low half.
KG_INLINE Vec widen_float16(Bits x) {
  uint16_t halves[kLanes];
  *reinterpret_cast<Halves*>(halves) = __builtin_convertvector(x, Halves);
  return load_float16(halves);
}

// cpu::narrow_bfloat16 in each lane.
KG_INLINE void store_bfloat16(uint16_t* to, Vec x) {
  const Bits rounded = x != x ? Bits{} + 0x7fc0 : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
  *reinterpret_cast<Halves*>(to) = __builtin_convertvector(rounded, Halves);
}

KG_INLINE Vec zero_unless(Mask keep, Vec x) { return (Vec)(keep & (Mask)x); }

// Calls visit with `count` (1 to kMax) as a compile-time constant.
template <int kMax, class Visit> KG_INLINE void with_constant(int64_t count, Visit visit) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMax>());
}

// Treats subnormal floats as zero on this thread while it lives. Tiny probabilities times small weights reach that
// range, where x86 is a hundred times slower.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#else
  FlushSubnormals() {}
#endif
};

}  // namespace kgscore::KG_TARGET
