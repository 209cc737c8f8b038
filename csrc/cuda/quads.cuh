// math/messages.h, instantiated on a thread's four columns.
#pragma once

#include "rows.cuh"

namespace kgscore::cuda {

KG_INLINE Quad operator-(Quad x) { return {{-x.at[0], -x.at[1], -x.at[2], -x.at[3]}}; }
KG_INLINE Quad swap_pairs(Quad x) { return {{x.at[1], x.at[0], x.at[3], x.at[2]}}; }
KG_INLINE Quad firsts(Quad x) { return {{x.at[0], x.at[0], x.at[2], x.at[2]}}; }
KG_INLINE Quad seconds(Quad x) { return {{x.at[1], x.at[1], x.at[3], x.at[3]}}; }
KG_INLINE Quad negate_firsts(Quad x) { return {{-x.at[0], x.at[1], -x.at[2], x.at[3]}}; }

KG_INLINE Quad keep_equal(Quad a, Quad b, Quad x) {
  return from_columns([&](int i) { return a.at[i] == b.at[i] ? x.at[i] : 0; });
}
KG_INLINE Quad larger_or_nan(Quad a, Quad b) {
  return from_columns([&](int i) { return b.at[i] > a.at[i] || b.at[i] != b.at[i] ? b.at[i] : a.at[i]; });
}

template <class Metric> KG_INLINE Quad add_gradient_lanes(Quad sum, Quad weight, Quad self, Quad other) {
  add_gradient_quad<Metric>(sum, weight.at[0], self, other);
  return sum;
}

}  // namespace kgscore::cuda

#define KG_LAMBDA
#include "../math/messages.h"
