// `rank` with screening. The sweep gives each candidate an interval that contains its score. If the interval lies
// wholly above or wholly below the target's score, the candidate is counted without an exact score. Otherwise it is
// undecided, and is rescored exactly.
//
// Rescoring a pair costs about ten times as much as scoring it in the exact sweep. A well-ranked target leaves few
// candidates undecided, but a target with an average score leaves too many. So each query is first tried on a sample of
// the table, and those with too many undecided candidates take the exact path.
#pragma once

#include "../rank.h"
#include "code_engine.h"
#include "costs.h"

namespace kgscore::KG_TARGET {

// Estimates for each query how many entities of the slice the screen would leave undecided, by screening a sample.
inline std::vector<double> sample_undecided(const QuerySubset& queries, const Rank& op, const Resources& resources) {
  const Slice sample = sample_of(queries.slice());
  const double weight = static_cast<double>(queries.slice().entities.rows) / sample.entities.rows;
  const Plan plan(sample, queries.rows(), kLanes, resources);
  RowParts<int64_t> parts(plan);
  sweep_codes(sample, nullptr, plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const float target = op.target_scores[queries[row]];
    scores.for_each_reaching(target, [&](int64_t, Interval<Vec> score, uint32_t lanes) KG_LAMBDA {
      parts.at(task, row) += __builtin_popcount(lanes & lanes_not_below(broadcast(target), score.low));
    });
  });
  std::vector<double> undecided(queries.size());
  for (int64_t row = 0; row < queries.size(); ++row) undecided[row] = weight * parts.total(row);
  return undecided;
}

// Returns true for each query that should be screened. It compares three plans: screen every query, screen none, or
// screen only the easy queries, for which screening alone is cheaper. The last plan reads the table twice.
inline std::vector<bool> choose_screened(const QuerySubset& queries, const Rank& op, const Resources& resources) {
  std::vector<bool> chosen(queries.size(), true);
  if (op.screen.when == Screening::always) return chosen;
  const Costs costs(queries.slice(), op.screen);
  // Try about 32 queries first. If they are clearly easy (a trained model) or mostly hard (an untrained one), that
  // decides the whole batch, and the other queries need no sample.
  if (const int64_t step = queries.size() / 32 | 1; step > 1) {
    const auto few =
        sample_undecided(QuerySubset(queries, [&](int64_t row) { return row % step == 0; }), op, resources);
    if (std::reduce(few.begin(), few.end()) < few.size() * costs.break_even() / 5) return chosen;
    const size_t easy =
        std::count_if(few.begin(), few.end(), [&](double pairs) { return pairs < costs.break_even() / 2; });
    if (easy < few.size() / 4) return std::vector<bool>(queries.size(), false);
  }
  const std::vector<double> undecided = sample_undecided(queries, op, resources);
  double easy = 0, easy_pairs = 0, all_pairs = 0;
  for (int64_t row = 0; row < queries.size(); ++row) {
    chosen[row] = undecided[row] < costs.break_even();
    easy += chosen[row], easy_pairs += chosen[row] * undecided[row], all_pairs += undecided[row];
  }
  const double divided = costs.screened(easy, easy_pairs) + costs.exact(queries.size() - easy);
  const double all = costs.screened(queries.size(), all_pairs), none = 0.9 * costs.exact(queries.size());
  if (std::min(all, none) < divided) chosen.assign(queries.size(), all < none);
  return chosen;
}

// One query's undecided entities, collected until they fill the Rescorer's vectors.
struct RescoreQueue {
  int64_t count = 0;
  float entities[Rescorer::kMaxEntities + kLanes];  // the bits of row numbers
};

constexpr int64_t kRankRowBytes = sizeof(RankCounts) + sizeof(RescoreQueue) + Exclusions::kRowBytes;

// Writes the counts of these queries. `stride` is the number of queries in the whole call.
inline void rank_by_bounds(const QuerySubset& queries, const Rank& op, int64_t stride, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const Plan plan = plan_screen(slice, op.screen, resources, kRankRowBytes);
  Exclusions exclusions(queries, op.exclude, plan);
  RowParts<RankCounts> parts(plan);
  RowParts<RescoreQueue> queues(plan);
  const Buffer<float> query_norms = query_norms_for(slice, queries.rows(), resources);
  auto rescorers = scratch_per_task<Rescorer>(plan.tasks(), slice, query_norms.get());

  auto rescore = [&](const Task& task, int64_t row) __attribute__((noinline)) {
    RescoreQueue& queue = queues.at(task, row);
    const int64_t count = std::min(queue.count, Rescorer::kMaxEntities);
    const ScoreRow scores = rescorers[task.index](row, queue.entities + (queue.count -= count), count);
    parts.at(task, row).count(scores, op.target_scores[queries[row]]);
  };
  auto count = [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const float target = op.target_scores[queries[row]];
    const uint64_t target_column = op.targets[queries[row]] - slice.first_id - scores.first;
    auto excluded = exclusions.lanes(task, row, scores.first, scores.count);
    if (target_column < kMaxBlockEntities) excluded[target_column / kLanes] |= 1u << target_column % kLanes;
    RescoreQueue& queue = queues.at(task, row);
    int64_t above = 0;
    scores.for_each_reaching(target, [&](int64_t i, Interval<Vec> score, uint32_t lanes) KG_LAMBDA {
      lanes &= ~excluded[i / kLanes];
      const uint32_t undecided = lanes & lanes_not_below(broadcast(target), score.low);
      above += __builtin_popcount(lanes ^ undecided);
      store(queue.entities + queue.count, compress(scores.entities(i), undecided));
      if ((queue.count += __builtin_popcount(undecided)) >= Rescorer::kMaxEntities) rescore(task, row);
    });
    // Candidates below the target need no count: `all` only serves to find the NaNs, as what the other counts leave.
    parts.at(task, row) += {.above = above, .all = above};
    if (scores.first + scores.count == task.entities.end && queue.count) rescore(task, row);
  };
  sweep_codes(slice, op.screen.codes, plan, resources, count);
  write_counts(parts, queries, op.counts, stride);
  cpu::screened_queries += queries.size();
}

// Ranks all the queries, each by the faster path. Returns false, with nothing written, if the call is too small to
// screen even when few candidates (two vectors and 0.5% of the table) are undecided.
inline bool screened_rank(const Slice& slice, const Rank& op, const Resources& resources) {
  if (!screening_is_faster(slice, op.screen, 2 * kLanes + slice.entities.rows / 200.0)) return false;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * kRankRowBytes;
  for_each_batch(slice, row_bytes, resources, [&](const QuerySubset& queries) {
    const std::vector<bool> chosen = choose_screened(queries, op, resources);
    rank_by_bounds(QuerySubset(queries, [&](int64_t row) { return chosen[row]; }), op, slice.num_queries, resources);
    exact_rank(QuerySubset(queries, [&](int64_t row) { return !chosen[row]; }), op, slice.num_queries, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
