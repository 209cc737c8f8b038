// Top-k from float32 scores; screen/topk.h is the 8-bit path.
// Each thread keeps a shortlist of every query's best entities so far, and compares each vector of scores with the
// k-th best so far; after the first blocks almost none passes. No score is stored beyond the shortlists.
#pragma once

#include "engine/query_subset.h"
#include "engine/sweep.h"
#include "shortlist.h"

namespace kgscore::KG_TARGET {

// Calls visit(task index, row) for each query, in parallel.
template <class Visit> void for_each_row(const Plan& plan, const Resources& resources, Visit visit) {
  resources.parallel(plan.tasks(), [&](int64_t index) {
    const Range rows = cpu::part_of(plan.rows(), index, plan.tasks());
    for (int64_t row = rows.begin; row < rows.end && !resources.cancelled(); ++row) visit(index, row);
  });
}

// `k` is op.k, or the number of entities if that is smaller.
inline void exact_topk(const QuerySubset& queries, const TopK& op, int64_t k, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const Plan plan(slice, queries.rows(), kLanes, resources, {Shortlist::slots(k) * kKeyBytes});
  const Shortlists lists(plan, k);
  Exclusions exclusions(queries, op.exclude, plan);

  sweep(FloatEngine(slice, plan, resources), plan, resources,
        [&](const Task& task, int64_t row, const ScoreRow scores) {
          Shortlist best = lists.at(task.part, row);
          if (scores.first == task.entities.begin) best.clear();
          uint32_t excluded[kMaxBlockEntities / kLanes] = {};
          exclusions.for_each(task, row, scores.first, scores.count,
                              [&](int64_t i) { excluded[i / kLanes] |= 1u << i % kLanes; });
          Vec threshold = broadcast(best.threshold());
          for_each_vector(scores.count, [&](int64_t i, Mask valid) KG_LAMBDA {
            // The comparison is negated so that a NaN score passes too.
            uint32_t lanes = lane_bits(valid & ~(scores.vector(i) <= threshold));
            if (__builtin_expect(lanes == 0, 1)) return;
            for (lanes &= ~excluded[i / kLanes]; lanes; lanes &= lanes - 1) {
              const int64_t at = i + __builtin_ctz(lanes);
              if (!scores.is_masked(at)) best.offer(order_key(scores[at], scores.first + at));
            }
            threshold = broadcast(best.threshold());
          });
        });

  for_each_row(plan, resources, [&](int64_t, int64_t row) {
    lists.merge(row).write(op.scores + queries[row] * op.k, op.ids + queries[row] * op.k, op.k, slice.first_id,
                           resources);
  });
}

}  // namespace kgscore::KG_TARGET
