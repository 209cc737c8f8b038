// What an edge sends, and how a node combines what it gets.
//
// T holds several consecutive columns: a SIMD vector on the CPU and four floats on the GPU. Besides the functions that
// metrics.h needs, the including file defines these for T:
//   swap_pairs, firsts, seconds   turn each (re, im) into (im, re), (re, re) or (im, im)
//   negate_firsts                 turns it into (-re, im)
//   keep_equal(a, b, x)           x where a equals b, and 0 elsewhere
//   larger_or_nan                 a maximum that propagates NaN
//   add_gradient_lanes            a metric's `add_gradient`, in every column
#pragma once

#include "metrics.h"

namespace kgscore::KG_TARGET {

// A message is a function of two rows. Its `Backward` is the message that computes one row's gradient from the result's
// gradient and the other row.
struct Copy {
  using Backward = Copy;
  template <class T> KG_INLINE static T of(T x, T) { return x; }
};

struct Multiply {
  using Backward = Multiply;
  template <class T> KG_INLINE static T of(T x, T y) { return x * y; }
};

struct Add {
  using Backward = Copy;
  template <class T> KG_INLINE static T of(T x, T y) { return x + y; }
};

// On pairs (re, im): x times y, or times its conjugate.
template <bool kConjugates> struct ComplexProduct {
  using Backward = ComplexProduct<true>;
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

// A combiner is the body of the edge loop. Its `add` takes the running result, the edge's factor, the edge's kRows
// operand rows (Aggregate::x, then those of Aggregate::extra) and the node's row of Aggregate::node_rows. Its `merge`
// joins the results of two ranges of edges.
struct SumCombiner {
  static constexpr float kStart = 0;
  static constexpr bool kReadsNodeRow = false, kIsExtreme = false;
  template <class T> KG_INLINE static T merge(T a, T b) { return a + b; }
};

// Sums a metric's gradients with respect to the node's row. The dot product's gradient is the neighbour's row, so that
// case is plain aggregation.
template <class Metric> struct MetricGradientSum : SumCombiner {
  static constexpr int kRows = 1;
  static constexpr bool kReadsNodeRow = Metric::kTraits.formulation != Formulation::product;
  template <class T> KG_INLINE T add(T sum, T factor, const T* rows, T node_row) const {
    return add_gradient_lanes<Metric>(sum, factor, node_row, rows[0]);
  }
};

template <class Message> struct MessageSum : SumCombiner {
  static constexpr int kRows = 2;
  template <class T> KG_INLINE T add(T sum, T factor, const T* rows, T) const {
    return fma(factor, Message::of(rows[0], rows[1]), sum);
  }
};

// The maximum of sign * factor * message, which the loop multiplies by the sign again to get the maximum or the
// minimum. Extreme and MessageGradient choose their message at run time, to avoid compiling many more copies of the
// loop.
struct Extreme {
  static constexpr int kRows = 2;
  static constexpr float kStart = -INFINITY;
  static constexpr bool kReadsNodeRow = false, kIsExtreme = true;
  MessageKind message;
  float sign;

  template <class T> KG_INLINE static T merge(T a, T b) { return larger_or_nan(a, b); }
  template <class T> KG_INLINE T add(T best, T factor, const T* rows, T) const {
    const T sent = with_message(message, [&](auto kind) KG_LAMBDA { return kind.of(rows[0], rows[1]); });
    return merge(best, splat<T>(sign) * factor * sent);
  }
};

// The gradients of a maximum or a minimum, which flow only through the edges that attained it. Those edges are found by
// recomputing their message, bit for bit. The operands are the result's gradient, the relation, the source and the
// forward result.
struct MessageGradient : SumCombiner {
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
      return fma(factor,
                 decltype(kind)::Backward::of(share, wanted == Combination::source_gradient ? rows[1] : rows[2]), sum);
    });
  }
};

inline MessageGradient message_gradient_for(const Aggregate& op) {
  return {{}, op.message, op.combination, op.extra[2].rows.data != nullptr};
}

// Calls visit(combiner) for an op whose result is a row for each node.
template <class Visit> auto with_combination(const Aggregate& op, Visit visit) {
  if (op.combination == Combination::max || op.combination == Combination::min)
    return visit(Extreme{op.message, op.combination == Combination::max ? 1.0f : -1.0f});
  if (op.combination != Combination::sum) return visit(message_gradient_for(op));
  switch (op.message) {
    case MessageKind::copy:
      return with_metric(op.metric, [&](auto metric) { return visit(MetricGradientSum<decltype(metric)>()); });
    case MessageKind::mul:
      return visit(MessageSum<Multiply>());
    case MessageKind::add:
      return visit(MessageSum<Add>());
    case MessageKind::complex:
      return visit(MessageSum<ComplexProduct<false>>());
    case MessageKind::conjugate:
      return visit(MessageSum<ComplexProduct<true>>());
  }
  std::abort();
}

}  // namespace kgscore::KG_TARGET
