// What an edge sends, and how a node combines what it gets.
//
// T is a run of columns: a vector on the CPU and four floats on the GPU. Beyond what metrics.h asks, the includer
// defines these for it: swap_pairs, firsts and seconds (each pair's first or second real, twice), negate_firsts,
// keep_equal(a, b, x) (x where a equals b, and else 0), larger_or_nan, and pull_lanes (a metric's `pull`).
#pragma once

#include "metrics.h"

namespace kgscore::KG_TARGET {

// A message is a function of two rows. Its Back is the message that gives either row's gradient, from the result's
// gradient and the other row.
struct Copy {
  using Back = Copy;
  template <class T> KG_INLINE static T of(T x, T) { return x; }
};

struct Multiply {
  using Back = Multiply;
  template <class T> KG_INLINE static T of(T x, T y) { return x * y; }
};

struct Add {
  using Back = Copy;
  template <class T> KG_INLINE static T of(T x, T y) { return x + y; }
};

// On pairs (re, im): x times y, or times its conjugate.
template <bool kConjugates> struct ComplexProduct {
  using Back = ComplexProduct<true>;
  template <class T> KG_INLINE static T of(T x, T y) {
    const T crossed = negate_firsts(swap_pairs(x) * seconds(y));
    return fma(x, firsts(y), kConjugates ? -crossed : crossed);
  }
};

// Calls visit(Message()).
template <class Visit> KG_INLINE auto with_message(MessageKind kind, Visit visit) {
  switch (kind) {
    case MessageKind::copy:
      return visit(Copy());
    case MessageKind::mul:
      return visit(Multiply());
    case MessageKind::add:
      return visit(Add());
    case MessageKind::complex:
      return visit(ComplexProduct<false>());
    case MessageKind::conjugate:
      return visit(ComplexProduct<true>());
  }
  __builtin_unreachable();
}

// A combination is the step of the edge loop. `add` takes an edge's factor, its kRows rows (Aggregate::x and the first
// of Aggregate::further) and the node's own row. `merge` joins the results of two runs of edges.
struct Summing {
  static constexpr float kStart = 0;
  static constexpr bool kReadsOwn = false, kIsExtreme = false;
  template <class T> KG_INLINE static T merge(T a, T b) { return a + b; }
};

// The sum of a metric's gradients. The dot product's is the neighbour's row itself, which makes plain aggregation.
template <class Metric> struct Pulled : Summing {
  static constexpr int kRows = 1;
  static constexpr bool kReadsOwn = Metric::kTraits.form != Form::product;
  template <class T> KG_INLINE T add(T sum, T factor, const T* rows, T own) const {
    return pull_lanes<Metric>(sum, factor, own, rows[0]);
  }
};

template <class Message> struct Summed : Summing {
  static constexpr int kRows = 2;
  template <class T> KG_INLINE T add(T sum, T factor, const T* rows, T) const {
    return fma(factor, Message::of(rows[0], rows[1]), sum);
  }
};

// The maximum of sign * factor * message. Multiplied by the sign again, it is the maximum or the minimum.
// This and Selected take their message at run time, which spares the compiler many copies of the loop.
struct Extreme {
  static constexpr int kRows = 2;
  static constexpr float kStart = -INFINITY;
  static constexpr bool kReadsOwn = false, kIsExtreme = true;
  MessageKind message;
  float sign;

  template <class T> KG_INLINE static T merge(T a, T b) { return larger_or_nan(a, b); }
  template <class T> KG_INLINE T add(T best, T factor, const T* rows, T) const {
    const T sent = with_message(message, [&](auto kind) KG_LAMBDA { return kind.of(rows[0], rows[1]); });
    return merge(best, splat<T>(sign) * factor * sent);
  }
};

// The gradients of an extreme, which pass only through the edges that reached it: their message is computed again, to
// the same bits. The rows are the result's gradient, the relation, the source and the extreme.
struct Selected : Summing {
  static constexpr int kRows = 4;
  MessageKind message;
  Combination wanted;
  bool selects;  // false for the weights' gradient under a sum, where every edge counts

  template <class T> KG_INLINE T add(T sum, T factor, const T* rows, T) const {
    return with_message(message, [&](auto kind) KG_LAMBDA {
      const T sent = kind.of(rows[2], rows[1]), upstream = wanted == Combination::ties ? splat<T>(1.0f) : rows[0];
      const T share = selects ? keep_equal(factor * sent, rows[3], upstream) : upstream;
      if (wanted == Combination::ties) return sum + share;
      if (wanted == Combination::weight_gradient) return fma(share, sent, sum);
      return fma(factor, decltype(kind)::Back::of(share, wanted == Combination::source_gradient ? rows[1] : rows[2]),
                 sum);
    });
  }
};

inline Selected selected_for(const Aggregate& op) {
  return {{}, op.message, op.combination, op.further[2].rows.data != nullptr};
}

// Calls visit(combination) for an op whose result is a row for each node.
template <class Visit> auto with_combination(const Aggregate& op, Visit visit) {
  switch (op.combination) {
    case Combination::sum:
      switch (op.message) {
        case MessageKind::copy:
          return with_metric(op.metric, [&](auto metric) { return visit(Pulled<decltype(metric)>()); });
        case MessageKind::mul:
          return visit(Summed<Multiply>());
        case MessageKind::add:
          return visit(Summed<Add>());
        case MessageKind::complex:
          return visit(Summed<ComplexProduct<false>>());
        case MessageKind::conjugate:
          return visit(Summed<ComplexProduct<true>>());
      }
      break;
    case Combination::max:
    case Combination::min:
      return visit(Extreme{op.message, op.combination == Combination::max ? 1.0f : -1.0f});
    case Combination::ties:
    case Combination::source_gradient:
    case Combination::relation_gradient:
      return visit(selected_for(op));
    case Combination::weight_gradient:
      break;
  }
  std::abort();
}

}  // namespace kgscore::KG_TARGET
