// The metrics. The value of a (query, entity) pair is `finish` of a sum that starts at zero and calls `accumulate` on
// the two rows' elements in ascending order. `add_gradient` adds weight * d metric(self, other) / d self for one
// element.
//
// Everything in math/ is written for a type T that is a float on the GPU and a vector of floats on the CPU. The
// includer first defines KG_TARGET (a namespace), KG_INLINE and, for its T: splat, fma, abs, sqrt, quick_divide,
// add_twice_root, twice_inverse_root, as_bits and as_floats.
#pragma once

namespace kgscore::KG_TARGET {

// How the loops compute a metric and its gradient.
enum class Formulation {
  product,      // a matrix product for the values, and one for each gradient
  expanded,     // matrix products too, through |q|^2 + |e|^2 - 2 q.e. The gradient needs each pair's value.
  elementwise,  // any function of q - e, through the metric's `accumulate` and `add_gradient`
};

// What the screen computes from the quantised copies of two rows; see bounds.h.
enum class ScreenKind { none, product, l1_distance };

struct Traits {
  int reals;  // floats in one element, the step of `accumulate`: 1, or 2 for a Pair
  Formulation formulation;
  ScreenKind screen_kind;
};

// The element of a metric that takes its floats two at a time. Swapping the two in both rows must not change the
// metric.
template <class T> struct Pair {
  T first, second;
};

struct Dot {
  static constexpr Traits kTraits{1, Formulation::product, ScreenKind::product};
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) { return fma(query, entity, sum); }
  template <class T> KG_INLINE static T finish(T sum) { return sum; }
  template <class T> KG_INLINE static T add_gradient(T sum, T weight, T, T other) { return fma(weight, other, sum); }
};

// Negative L1 distance.
struct L1 {
  static constexpr Traits kTraits{1, Formulation::elementwise, ScreenKind::l1_distance};
  // A multiply-add by 1 gives the same bits as an addition. AMD's processors run the two in separate units, so this
  // keeps both busy.
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) {
    return fma(abs(query - entity), splat<T>(1.0f), sum);
  }
  template <class T> KG_INLINE static T finish(T sum) { return -sum; }
  template <class T> KG_INLINE static T add_gradient(T sum, T weight, T self, T other) {
    const T difference = other - self;
    return difference != 0.0f ? sum + as_floats(as_bits(weight) ^ (as_bits(difference) & 0x80000000u)) : sum;
  }
};

// Negative L2 distance. The expansion |q|^2 + |e|^2 - 2 q.e costs half as much as the direct sum of squared
// differences, but cancels when the two rows are close to each other and far from the origin. Such a "near pair" takes
// the direct sum.
struct L2 {
  static constexpr Traits kTraits{1, Formulation::expanded, ScreenKind::product};
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) {
    const T difference = query - entity;
    return fma(difference, difference, sum);
  }
  template <class T> KG_INLINE static T finish(T sum) { return -sqrt(sum); }
  // The caller has already divided the weight by the pair's distance.
  template <class T> KG_INLINE static T add_gradient(T sum, T weight, T self, T other) {
    return fma(weight, other - self, sum);
  }

  // `norms` is |q|^2 + |e|^2.
  template <class T> KG_INLINE static T expand(T dot, T norms) { return fma(splat<T>(-2.0f), dot, norms); }

  // True where the expansion loses under three bits of the distance. False for NaN and for overflowed norms.
  template <class T> KG_INLINE static auto expansion_holds(T squared_distance, T norms) {
    return squared_distance > norms * (1.0f / 16);
  }

  // True where the gradient can be computed as w e - w q, in place of w (e - q), with as little loss. The test needs no
  // entity norm, because |e| is at most |q| plus the distance.
  template <class T> KG_INLINE static auto products_hold(T value, float squared_query_norm) {
    return expansion_holds(value * value, splat<T>(2 * squared_query_norm));
  }
};

// Negative sum of |q_j - e_j| over complex numbers, each a Pair of its real and imaginary parts: RotatE's distance.
// Its roots are good to two units in the last place, and come doubled because that saves the CPU a multiplication.
struct Modulus {
  static constexpr Traits kTraits{2, Formulation::elementwise, ScreenKind::none};
  template <class T> KG_INLINE static T accumulate(T sum, Pair<T> query, Pair<T> entity) {
    const T x = query.first - entity.first, y = query.second - entity.second;
    return add_twice_root(sum, fma(x, x, y * y));
  }
  template <class T> KG_INLINE static T finish(T sum) { return -0.5f * abs(sum); }
  template <class T> KG_INLINE static Pair<T> add_gradient(Pair<T> sum, T weight, Pair<T> self, Pair<T> other) {
    return add_gradient_twice(sum, 0.5f * weight, self, other);
  }
  template <class T> KG_INLINE static Pair<T> add_gradient_twice(Pair<T> sum, T weight, Pair<T> self, Pair<T> other) {
    const T x = other.first - self.first, y = other.second - self.second;
    // The tiny term keeps the ratio finite for two equal numbers, whose x and y then make their gradient 0.
    const T ratio = weight * twice_inverse_root(fma(x, x, fma(y, y, splat<T>(FLT_MIN))));
    return {fma(ratio, x, sum.first), fma(ratio, y, sum.second)};
  }
};

// Calls visit(Metric()). This is the only dispatch on a MetricKind, and it does not compile with one left out.
#pragma GCC diagnostic error "-Wswitch"
template <class Visit> auto with_metric(MetricKind metric, Visit visit) {
  switch (metric) {
    case MetricKind::dot:
      return visit(Dot());
    case MetricKind::l1:
      return visit(L1());
    case MetricKind::l2:
      return visit(L2());
    case MetricKind::modulus:
      return visit(Modulus());
  }
  std::abort();
}

inline Traits traits_of(MetricKind kind) {
  return with_metric(kind, [](auto metric) { return decltype(metric)::kTraits; });
}

template <class Metric> constexpr int kReals = Metric::kTraits.reals;
template <class Metric> constexpr bool kExpands = Metric::kTraits.formulation == Formulation::expanded;

// The metric that a tile accumulates: the dot product for an expanded metric, and otherwise the metric itself.
template <class Metric> using TileMetric = std::conditional_t<kExpands<Metric>, Dot, Metric>;

// Reads one element of the metric: a float, or a Pair whose two floats are `stride` apart.
template <class Metric, class T> KG_INLINE auto step_at(const T* reals, int stride = 1) {
  if constexpr (kReals<Metric> == 1) {
    return reals[0];
  } else {
    return Pair<T>{reals[0], reals[stride]};
  }
}

template <class T> KG_INLINE void store_step(T* reals, T step) { reals[0] = step; }
template <class T> KG_INLINE void store_step(T* reals, Pair<T> step) { reals[0] = step.first, reals[1] = step.second; }

}  // namespace kgscore::KG_TARGET
