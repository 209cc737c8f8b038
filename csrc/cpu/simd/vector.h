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

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <int (*kSource)(int), class V> KG_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) KG_LAMBDA {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}
template <int kKept, int kFlipped> constexpr int flipped(int lane) { return (lane & kKept) ^ kFlipped; }
template <int kFirst> constexpr int zipped(int lane) { return (lane & ~3) + kFirst + lane % 4 / 2 + lane % 2 * kLanes; }

// Within each group of four lanes: (a0, b0, a1, b1) and (a2, b2, a3, b3).
KG_INLINE Vec zip_low(Vec a, Vec b) { return shuffle<zipped<0>>(a, b); }
KG_INLINE Vec zip_high(Vec a, Vec b) { return shuffle<zipped<2>>(a, b); }

// Gives each lane the combination of all the lanes whose indices differ from its index only in kBits. They are combined
// pairwise, in a fixed order.
template <int kBits = kLanes - 1, class V, class Combine> KG_INLINE V across_lanes(V x, Combine combine) {
  constexpr int kBit = kBits & -kBits;
  if constexpr (kBit != 0) x = across_lanes<kBits - kBit>(combine(x, shuffle<flipped<~0, kBit>>(x, x)), combine);
  return x;
}
constexpr auto plus = [](auto a, auto b) KG_LAMBDA { return a + b; };
template <class V> KG_INLINE auto sum_lanes(V x) { return across_lanes(x, plus)[0]; }

// These turn each pair of lanes (a, b) into (b, a), (a, a), (b, b) and (-a, b).
KG_INLINE Vec swap_pairs(Vec x) { return shuffle<flipped<~0, 1>>(x, x); }
KG_INLINE Vec firsts(Vec x) { return shuffle<flipped<~1, 0>>(x, x); }
KG_INLINE Vec seconds(Vec x) { return shuffle<flipped<~1, 1>>(x, x); }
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

KG_INLINE Mask lane_indices() {
  Mask lane{};
  KG_UNROLL for (int j = 0; j < kLanes; ++j) lane[j] = j;
  return lane;
}
KG_INLINE Mask first_lanes(int64_t count) { return lane_indices() < static_cast<int32_t>(count); }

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
