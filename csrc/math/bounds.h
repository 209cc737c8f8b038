// An interval that holds a pair's float32 metric value, from coarse copies ("codes") of its two rows.
// docs/screening.md derives it. The arithmetic here may round; `slack` pays for that and for the exact path's rounding.
#pragma once

#include "metrics.h"

namespace kgscore::KG_TARGET {

// Wider rows are never screened: the proof needs width * 2^-24 to be small.
constexpr int64_t kMostScreenedWidth = 1 << 14;
// Covers underflow, which takes away under 2^-126 a step.
constexpr float kTiny = 0x1p-40f;

KG_INLINE float slack_for(int64_t width) { return static_cast<float>(width + 16) * 0x1p-22f; }

// What the bounds need to know of a row x and its coarse copy c, in the metric's own norm.
template <class T> struct Summary {
  T reach;  // at least |x| and |c|
  T error;  // |x - c|, and slack; NaN where the metric might overflow, which leaves each of the row's pairs undecided
  T base;   // L2: |x|^2. L1: how far a query lies outside the range of the codes
};

template <class T> KG_INLINE Summary<T> summarise(T norm, T distance_to_code, T base, float slack) {
  const T reach = (norm + distance_to_code) * (1 + slack) + kTiny;
  return {reach, reach < 0x1p60f ? distance_to_code + slack * reach : splat<T>(NAN), base};
}

// Both ends are NaN where nothing is known.
template <class T> struct Interval {
  T low, high;

  // Rounding is monotonic, so the ends still hold the biased value.
  KG_INLINE Interval operator+(T bias) const { return {low + bias, high + bias}; }
};

template <class T> KG_INLINE T product_radius(const Summary<T>& query, const Summary<T>& entity) {
  return fma(query.reach, entity.error, query.error * entity.reach);
}

// There is one `bounds` for each metric that has a screen. `coarse` is what its Traits::coarse makes of the two copies.
template <class T>
KG_INLINE Interval<T> bounds(Dot, T coarse, const Summary<T>& query, const Summary<T>& entity, float) {
  const T radius = product_radius(query, entity);
  return {coarse - radius, coarse + radius};
}

template <class T>
KG_INLINE Interval<T> bounds(L1, T coarse, const Summary<T>& query, const Summary<T>& entity, float) {
  const T value = L1::finish(coarse + query.base), radius = query.error + entity.error;
  return {value - radius, value + radius};
}

template <class T>
KG_INLINE Interval<T> bounds(L2, T coarse, const Summary<T>& query, const Summary<T>& entity, float slack) {
  const T radius = product_radius(query, entity), norms = query.base + entity.base, squared = L2::expand(coarse, norms);
  const T wider = fma(splat<T>(slack), norms, radius + radius), least = squared - wider;
  return {L2::finish(squared + wider), L2::finish(least < 0.0f ? splat<T>(0.0f) : least)};
}

}  // namespace kgscore::KG_TARGET
