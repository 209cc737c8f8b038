// What the scoring kernels share: their operands, a row of scores as a reduction sees it, and one pair's score.
//
// A pair's value is accumulated in ascending k inside one thread, in every kernel. So it does not depend on the kernel
// that computes it or on its place there, and identical rows tie exactly.
//
// A reduction has operator()(WarpScores), which a whole warp calls, and pair(query, entity, score), which any thread
// may. Each pair that is not excluded reaches it once, by one way or the other.
#pragma once

#include "rows.cuh"

namespace kgscore::cuda {

struct Pairs {
  Rows queries, entities;
  Floats bias;
  int64_t first_id;

  explicit Pairs(const Slice& slice)
      : queries(float_rows(slice.queries, slice.num_queries, slice.entities.cols)),
        entities(slice.entities),
        bias(slice.bias),
        first_id(slice.first_id) {}

  // The queries, with what is known of them made plain to the compiler.
  KG_INLINE Rows float_queries() const {
    Rows rows = queries;
    rows.dtype = Dtype::float32, rows.col_stride = 1;
    return rows;
  }
};

// One query's scores against some consecutive entities, spread over a warp: a lane's i-th is that of entity(i).
template <int kScores> struct WarpScores {
  int64_t query, first_entity;
  float scores[kScores];
  bool live[kScores];  // whether the reduction is to take it

  KG_INLINE int64_t entity(int i) const { return first_entity + i * kWarp + lane_index(); }
};

// Every sum that one pair may need, accumulated side by side. The compiler drops the sums that the metric does not use.
template <class Metric> struct PairAccumulators {
  float direct = 0, dot = 0, query_norm = 0, entity_norm = 0;

  KG_INLINE void add(const Quad& query, const Quad& entity) {
    direct = accumulate_quad<Metric>(direct, query, entity);
    dot = accumulate_quad<Dot>(dot, query, entity);
    query_norm = accumulate_quad<Dot>(query_norm, query, query);
    entity_norm = accumulate_quad<Dot>(entity_norm, entity, entity);
  }

  KG_INLINE float value() const {
    if constexpr (kExpands<Metric>) {
      const float norms = query_norm + entity_norm, squared = Metric::expand(dot, norms);
      return Metric::finish(Metric::expansion_holds(squared, norms) ? squared : direct);
    } else {
      return Metric::finish(direct);
    }
  }
};

// The metric's sums for row i of `left` and row j of `right`, over four columns at every `step` from `first` on.
template <class Metric>
KG_INLINE PairAccumulators<Metric> pair_sums(const Rows& left, int64_t i, const Rows& right, int64_t j, int first = 0,
                                             int step = 4) {
  PairAccumulators<Metric> sums;
  const char *left_row = left.row_at(i), *right_row = right.row_at(j);
  auto add_columns = [&](const Rows& a, const Rows& b) {
#pragma unroll 4
    for (int col = first; col < static_cast<int>(a.cols); col += step)
      sums.add(a.load(left_row, col), b.load(right_row, col));
  };
  with_plain_case(add_columns, left, right);
  return sums;
}

// One pair's score, computed by one thread straight from global memory. It is for a few scattered pairs.
template <class Metric> KG_INLINE float pair_score(const Pairs& pairs, int64_t query, int64_t entity) {
  const float value = pair_sums<Metric>(pairs.float_queries(), query, pairs.entities, entity).value();
  return add_bias(value, value_or(pairs.bias, entity, 0));
}

}  // namespace kgscore::cuda
