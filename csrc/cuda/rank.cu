// Counts, for each query, the candidates that score above its target, tie with it, or compare as NaN. No score is
// stored. The counts are integers, so adding them with atomics is exact and reproducible.
#include "screen.cuh"

namespace kgscore::cuda {
namespace {

// A thread per query.
template <class Metric> __global__ void target_scores_kernel(Pairs pairs, IdSets targets, float* scores) {
  const int64_t query = global_thread();
  if (query >= pairs.queries.rows) return;
  assert_well_formed(targets, query, 0, 1);
  const int64_t entity = targets.ids[query] - pairs.first_id;
  if (0 <= entity && entity < pairs.entities.rows) scores[query] = pair_score<Metric>(pairs, query, entity);
}

struct RankCounter {
  Rank op;
  int64_t num_queries, first_id;

  // The row of the counts that a candidate belongs in, or -1 if it scores below the target.
  KG_INLINE static int kind(float score, float target) {
    return score > target ? 0 : score == target ? 1 : score < target ? -1 : 2;
  }

  KG_INLINE void add(int kind, int64_t query, int count) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(op.counts + kind * num_queries + query), count);
  }

  // The target's interval contains its score, so the screen never counts the target as above itself.
  static constexpr bool kCountsAbove = true;
  KG_INLINE float threshold(int64_t query) const { return op.target_scores[query]; }
  KG_INLINE void count_above(int64_t query, int count) const { add(0, query, count); }
  KG_INLINE void pair(int64_t query, int64_t entity, float score) const {
    const int which = kind(score, threshold(query));
    if (which >= 0 && entity != op.targets[query] - first_id) add(which, query, 1);
  }

  template <int kScores> KG_INLINE void operator()(const WarpScores<kScores>& row) const {
    const float target = op.target_scores[row.query];
    const int64_t target_entity = op.targets[row.query] - first_id;
    // The three counts, each at most 128, share one sum across the warp.
    int packed = 0;
    for (int i = 0; i < kScores; ++i) {
      const int which = kind(row.scores[i], target);
      packed += row.live[i] && row.entity(i) != target_entity && which >= 0 ? 1 << 8 * which : 0;
    }
    packed = warp_sum(packed);
    const int lane = lane_index(), count = lane < 3 ? packed >> 8 * lane & 255 : 0;
    if (count) add(lane, row.query, count);
  }
};

}  // namespace

void target_scores(const Slice& slice, const TargetScores& op, Stream stream) {
  with_metric(slice.metric, [&](auto metric) {
    launch(target_scores_kernel<decltype(metric)>, ceil_div(slice.num_queries, kThreads), 0, stream, Pairs(slice),
           op.targets, op.scores);
  });
}

void rank(const Slice& slice, const Codes& codes, const Rank& op, Stream stream) {
  screened_sweep(slice, codes, op.exclude, RankCounter{op, slice.num_queries, slice.first_id}, stream);
}

}  // namespace kgscore::cuda
