// An interval that contains a pair's exact float32 metric value, computed from quantised copies ("codes") of its two
// rows. docs/screening.md derives it. `slack` widens the interval to cover the rounding here and in the exact path.
#pragma once

#include "metrics.h"

namespace kgscore::KG_TARGET {

// Wider rows are never screened: the proof needs width * 2^-24 to be small.
constexpr int64_t kMaxScreenedWidth = 1 << 14;
// Added to every norm to cover underflow, which loses less than 2^-126 in each operation.
constexpr float kTiny = 0x1p-40f;

KG_INLINE float slack_for(int64_t width) { return static_cast<float>(width + 16) * 0x1p-22f; }

// What the bounds need to know of a row x and its quantised copy c, in the metric's norm.
template <class T> struct Summary {
  T norm_bound;  // at least |x| and |c|
  T error;       // |x - c| plus slack. NaN if the metric might overflow, which leaves the row's pairs undecided.
  T base;        // L2: |x|^2. L1: how far a query lies outside the range of the codes
};

template <class T> KG_INLINE Summary<T> summarise(T norm, T distance_to_code, T base, float slack) {
  const T norm_bound = (norm + distance_to_code) * (1 + slack) + kTiny;
  return {norm_bound, norm_bound < 0x1p60f ? distance_to_code + slack * norm_bound : splat<T>(NAN), base};
}

// Both ends are NaN where nothing is known.
template <class T> struct Interval {
  T low, high;

  // Rounding is monotonic, so the shifted ends still contain the biased value.
  KG_INLINE Interval operator+(T bias) const { return {low + bias, high + bias}; }
};

template <class T> KG_INLINE T product_radius(const Summary<T>& query, const Summary<T>& entity) {
  return fma(query.norm_bound, entity.error, query.error * entity.norm_bound);
}

// There is one `bounds` overload for each metric that can be screened. `approximate` is the dot product or the L1
// distance of the two quantised rows, as the metric's ScreenKind says.
template <class T>
KG_INLINE Interval<T> bounds(Dot, T approximate, const Summary<T>& query, const Summary<T>& entity, float) {
  const T radius = product_radius(query, entity);
  return {approximate - radius, approximate + radius};
}

template <class T>
KG_INLINE Interval<T> bounds(L1, T approximate, const Summary<T>& query, const Summary<T>& entity, float) {
  const T value = L1::finish(approximate + query.base), radius = query.error + entity.error;
  return {value - radius, value + radius};
}

template <class T>
KG_INLINE Interval<T> squared_distance_bounds(T approximate, const Summary<T>& query, const Summary<T>& entity,
                                              float slack) {
  const T radius = product_radius(query, entity), norms = query.base + entity.base,
          squared = L2::expand(approximate, norms);
  const T wider = fma(splat<T>(slack), norms, radius + radius), least = squared - wider;
  return {least < 0.0f ? splat<T>(0.0f) : least, squared + wider};
}

template <class T>
KG_INLINE Interval<T> bounds(L2, T approximate, const Summary<T>& query, const Summary<T>& entity, float slack) {
  const Interval<T> squared = squared_distance_bounds(approximate, query, entity, slack);
  return {L2::finish(squared.high), L2::finish(squared.low)};
}

}  // namespace kgscore::KG_TARGET
