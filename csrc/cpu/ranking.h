// The entry points of rank, topk and prepare. They screen where the instruction set allows it and screening is faster.
#pragma once

#include "rank.h"
#include "topk.h"

#if defined(KG_BYTE_ARITHMETIC)
#include "screen/rank.h"
#include "screen/topk.h"
#endif

namespace kgscore::KG_TARGET {

#if !defined(KG_BYTE_ARITHMETIC)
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
  const int64_t k = std::max<int64_t>(std::min(op.k, slice.entities.rows), 1);
  if (screened_topk(slice, op, k, resources)) return;
  for_each_batch(slice, resources.threads * Shortlist::slots(k) * kKeyBytes, resources,
                 [&](const QuerySubset& queries) { exact_topk(queries, op, k, resources); });
}

}  // namespace kgscore::KG_TARGET
