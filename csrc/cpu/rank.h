// Counts, for each query, the candidates that score above its target, tie with it, or compare as NaN. No score is
// stored.
#pragma once

#include "engine/query_subset.h"
#include "engine/sweep.h"

namespace kgscore::KG_TARGET {

// Scores a tile of queries against all their targets and keeps the diagonal. That wastes a little arithmetic, but it is
// the same code as in `rank`, so a row identical to the target ties with it exactly.
inline void target_scores(const Slice& slice, const TargetScores& op, const Resources& resources) {
  if (slice.entities.rows == 0) return;
  const Range all_rows{0, slice.num_queries};
  const Buffer<float> query_norms = query_norms_for(slice, all_rows, resources);
  const int64_t tasks = cpu::threads_for(4.0 * kLanes * slice.num_queries * slice.entities.cols, resources);
  auto blocks = scratch_per_task<Block>(tasks, slice, kLanes);
  auto row_of = [&](int64_t query) { return op.targets.ids[query] - slice.first_id; };
  resources.parallel(tasks, [&](int64_t index) {
    Block& block = blocks[index];
    alignas(cpu::kCacheLine) float tile[kRegisterRows * kLanes];
    Prefetcher nothing;
    for_each_piece(cpu::part_of(all_rows, index, tasks), std::min(kRegisterRows, kLanes), [&](Range rows) {
      if (resources.cancelled()) return;
      auto nearest_row = [&](int64_t i) {
        return std::clamp<int64_t>(row_of(rows.begin + i), 0, slice.entities.rows - 1);
      };
      block.gather(rows.size(), nearest_row);
      with_metric(slice.metric, [&](auto metric) {
        block.compute<decltype(metric)>(rows, query_norms.get(), tile, kLanes, nothing);
      });
      for (int64_t i = 0; i < rows.size(); ++i) {
        if (nearest_row(i) == row_of(rows.begin + i)) op.scores[rows.begin + i] = block.row(tile + i * kLanes)[i];
      }
    });
  });
}

struct RankCounts {
  int64_t above = 0, tied = 0, below = 0, all = 0;

  RankCounts& operator+=(const RankCounts& other) {
    above += other.above, tied += other.tied, below += other.below, all += other.all;
    return *this;
  }

  KG_INLINE void count(const ScoreRow scores, float target) {
    Mask higher{}, equal{}, lower{};
    for_each_vector(scores.count, [&](int64_t i, Mask valid) KG_LAMBDA {
      const Vec score = scores.vector(i);
      higher -= valid & (score > target);
      equal -= valid & (score == target);
      lower -= valid & (score < target);
    });
    // One sum across lanes serves all three counts, since each fits in ten bits.
    static_assert(kMaxBlockEntities < 1024);
    const int32_t packed = sum_lanes(higher | equal << 10 | lower << 20);
    *this += {packed & 1023, packed >> 10 & 1023, packed >> 20, scores.count};
  }

  void discount(float score, float target) {
    above -= score > target, tied -= score == target, below -= score < target, --all;
  }
};

// Writes Rank::counts for these queries. `stride` is the number of queries in the whole call.
inline void write_counts(const RowParts<RankCounts>& parts, const QuerySubset& queries, int64_t* counts,
                         int64_t stride) {
  for (int64_t row = 0; row < queries.size(); ++row) {
    const RankCounts tally = parts.total(row);
    counts[queries[row]] = tally.above;
    counts[stride + queries[row]] = tally.tied;
    counts[2 * stride + queries[row]] = tally.all - tally.above - tally.tied - tally.below;
  }
}

inline void exact_rank(const QuerySubset& queries, const Rank& op, int64_t stride, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const Plan plan(slice, queries.rows(), kLanes, resources, {sizeof(RankCounts) + Exclusions::kRowBytes});
  Exclusions excluded(queries, op.exclude, plan);
  RowParts<RankCounts> parts(plan);
  sweep(FloatEngine(slice, plan, resources), plan, resources,
        [&](const Task& task, int64_t row, const ScoreRow scores) {
          const int64_t query = queries[row];
          const float target = op.target_scores[query];
          RankCounts& tally = parts.at(task, row);
          tally.count(scores, target);

          const int64_t target_column = op.targets[query] - slice.first_id - scores.first;
          if (0 <= target_column && target_column < scores.count) tally.discount(scores[target_column], target);
          excluded.for_each(task, row, scores.first, scores.count, [&](int64_t i) {
            if (i != target_column) tally.discount(scores[i], target);
          });
        });
  write_counts(parts, queries, op.counts, stride);
}

}  // namespace kgscore::KG_TARGET
