// The entry points of rank, topk and prepare. They screen where the instruction set allows it and screening is faster.
#pragma once

#include "rank.h"
#include "topk.h"

#if defined(KG_BYTE_ARITHMETIC)
#include "screen/rank.h"
#include "screen/topk.h"
#endif

namespace kgscore::KG_TARGET {

#if defined(KG_BYTE_ARITHMETIC)
inline int64_t prepared_size(int64_t rows, int64_t cols, MetricKind metric) {
  return can_screen(rows, cols, metric) ? CodeLayout(cols, CodeRole::entities).floats_for(rows) : 0;
}

inline void prepare(const Matrix& entities, MetricKind metric, float* codes, const Resources& resources) {
  cpu::prefer_huge_pages(codes, prepared_size(entities.rows, entities.cols, metric) * sizeof(float));
  quantise_table(entities, metric, codes, resources);
}
#else
inline int64_t prepared_size(int64_t, int64_t, MetricKind) { return 0; }
inline void prepare(const Matrix&, MetricKind, float*, const Resources&) {}
inline bool screened_rank(const Slice&, const Rank&, const Resources&) { return false; }
inline bool screened_topk(const Slice&, const TopK&, int64_t, const Resources&) { return false; }
#endif

inline void rank(const Slice& slice, const Rank& op, const Resources& resources) {
  if (screened_rank(slice, op, resources)) return;
  exact_rank(QuerySubset(slice, {0, slice.num_queries}), op, slice.num_queries, resources);
}

inline void topk(const Slice& slice, const TopK& op, const Resources& resources) {
  const int64_t k = std::min(op.k, slice.entities.rows);
  if (k == 0) {
    std::fill_n(op.scores, slice.num_queries * op.k, -kInfinity);
    std::fill_n(op.ids, slice.num_queries * op.k, -1);
    return;
  }
  if (screened_topk(slice, op, k, resources)) return;
  const int64_t row_bytes = resources.threads * Shortlist::slots(k) * kKeyBytes;
  const int64_t rows_at_once = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, rows_at_once,
                 [&](Range rows) { exact_topk(QuerySubset(slice, rows), op, k, resources); });
}

}  // namespace kgscore::KG_TARGET
