// The metrics. A pair's value is one chain of `accumulate` over its two rows, in ascending order and from zero, and
// then `finish`. `pull` adds weight * d metric(own, other) / d own, for one step of the rows.
//
// Everything in math/ is written for a type T that is a float on the GPU and a vector of floats on the CPU. The
// includer first defines KG_TARGET (a namespace), KG_INLINE and, for its T: splat, fma, abs, sqrt, quick_divide,
// add_twice_root, twice_inverse_root, as_bits and as_floats.
#pragma once

namespace kgscore::KG_TARGET {

// How the loops compute a metric and its gradient.
enum class Form {
  product,      // three matrix products
  expanded,     // the same, by way of |q|^2 + |e|^2 - 2 q.e. The gradient needs each pair's value.
  elementwise,  // any function of q - e, by its own `accumulate` and `pull`
};

// What the screen compares the coarse copies of two rows by; see bounds.h.
enum class Coarse { none, product, l1_distance };

struct Traits {
  int reals;  // in one step of the chain: 1, or 2 for a Pair
  Form form;
  Coarse coarse;
};

// The step of a metric that takes its reals two at a time. Swapping the two in both rows must not change the metric.
template <class T> struct Pair {
  T first, second;
};

struct Dot {
  static constexpr Traits kTraits{1, Form::product, Coarse::product};
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) { return fma(query, entity, sum); }
  template <class T> KG_INLINE static T finish(T sum) { return sum; }
  template <class T> KG_INLINE static T pull(T sum, T weight, T, T other) { return fma(weight, other, sum); }
};

// Negative L1 distance.
struct L1 {
  static constexpr Traits kTraits{1, Form::elementwise, Coarse::l1_distance};
  // The same bits as an addition. AMD's processors add and multiply-add in separate units, and this uses both.
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) {
    return fma(abs(query - entity), splat<T>(1.0f), sum);
  }
  template <class T> KG_INLINE static T finish(T sum) { return -sum; }
  template <class T> KG_INLINE static T pull(T sum, T weight, T own, T other) {
    const T difference = other - own;
    return difference != 0.0f ? sum + as_floats(as_bits(weight) ^ (as_bits(difference) & 0x80000000u)) : sum;
  }
};

// Negative L2 distance. The expansion costs half as much as the chain, but cancels when the two rows are close to each
// other and far from the origin. Such a pair is "near", and takes the chain.
struct L2 {
  static constexpr Traits kTraits{1, Form::expanded, Coarse::product};
  template <class T> KG_INLINE static T accumulate(T sum, T query, T entity) {
    const T difference = query - entity;
    return fma(difference, difference, sum);
  }
  template <class T> KG_INLINE static T finish(T sum) { return -sqrt(sum); }
  // The weight has been divided by the pair's distance.
  template <class T> KG_INLINE static T pull(T sum, T weight, T own, T other) { return fma(weight, other - own, sum); }

  // `norms` is |q|^2 + |e|^2.
  template <class T> KG_INLINE static T expand(T dot, T norms) { return fma(splat<T>(-2.0f), dot, norms); }

  // True where the expansion loses under three bits of the distance. False for NaN and for overflowed norms.
  template <class T> KG_INLINE static auto expansion_holds(T squared_distance, T norms) {
    return squared_distance > norms * (1.0f / 16);
  }

  // The same for the gradient's products, w e - w q in place of w (e - q). They need no entity's norm, because
  // |e| is at most |q| plus the distance.
  template <class T> KG_INLINE static auto products_hold(T value, float squared_query_norm) {
    return expansion_holds(value * value, splat<T>(2 * squared_query_norm));
  }
};

// Negative sum of |q_j - e_j| over complex numbers, each a Pair of its real and imaginary parts: RotatE's distance.
// Its roots are good to two units in the last place, and come doubled because that saves the CPU a multiplication.
struct Modulus {
  static constexpr Traits kTraits{2, Form::elementwise, Coarse::none};
  template <class T> KG_INLINE static T accumulate(T sum, Pair<T> query, Pair<T> entity) {
    const T x = query.first - entity.first, y = query.second - entity.second;
    return add_twice_root(sum, fma(x, x, y * y));
  }
  template <class T> KG_INLINE static T finish(T sum) { return -0.5f * abs(sum); }
  template <class T> KG_INLINE static Pair<T> pull(Pair<T> sum, T weight, Pair<T> own, Pair<T> other) {
    return pull_twice(sum, 0.5f * weight, own, other);
  }
  template <class T> KG_INLINE static Pair<T> pull_twice(Pair<T> sum, T weight, Pair<T> own, Pair<T> other) {
    const T x = other.first - own.first, y = other.second - own.second;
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
template <class Metric> constexpr bool kExpands = Metric::kTraits.form == Form::expanded;

// The metric whose chain a tile runs.
template <class Metric> using ChainOf = std::conditional_t<kExpands<Metric>, Dot, Metric>;

// The step that starts at this real, `stride` apart.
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
