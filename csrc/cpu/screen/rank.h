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

struct Decided {
  uint64_t above = 0, below = 0;

  // Compares the intervals of the EligibleBits::kBits entities from `first` on with the target's score. An entity gets
  // a bit in `above` or in `below`, or in neither if it is undecided.
  template <class Row> KG_INLINE Decided(const Row& row, int64_t first, Vec target) {
    EligibleBits::for_each_vector(first, row.count, [&](int offset) KG_LAMBDA {
      const Interval<Vec> score = row.vector(first + offset);
      above |= uint64_t{lanes_above(score.low, target)} << offset;
      below |= uint64_t{lanes_above(target, score.high)} << offset;
    });
  }
};

// Estimates for each query how many entities of the slice the screen would leave undecided, by screening a sample.
inline std::vector<double> sample_undecided(const QuerySubset& queries, const Rank& op, const Resources& resources) {
  const Slice sample = sample_of(queries.slice());
  const double weight = static_cast<double>(queries.slice().entities.rows) / sample.entities.rows;
  const Plan plan(sample, queries.rows(), kLanes, resources);
  RowParts<int64_t> parts(plan);
  sweep_codes(sample, nullptr, plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const EligibleBits sampled(scores.count);
    for (int64_t first = 0; first < scores.count; first += EligibleBits::kBits) {
      const Decided decided(scores, first, broadcast(op.target_scores[queries[row]]));
      parts.at(task, row) +=
          __builtin_popcountll(sampled.words[first / EligibleBits::kBits] & ~(decided.above | decided.below));
    }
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

constexpr int64_t kRankRowBytes = sizeof(RankCounts) + sizeof(RescoreQueue) + Exclusions::kRowBytes;

// Writes the counts of these queries. `stride` is the number of queries in the whole call.
inline void rank_by_bounds(const QuerySubset& queries, const Rank& op, int64_t stride, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const SharedCodes codes(slice, op.screen, resources);
  const Plan plan = codes.plan(slice, resources, kRankRowBytes);
  Exclusions excluded(queries, op.exclude, plan);
  RowParts<RankCounts> parts(plan);
  RowParts<RescoreQueue> queues(plan);
  const Buffer<float> query_norms = query_norms_for(slice, queries.rows(), resources);
  auto rescorers = scratch_per_task<Rescorer>(plan.tasks(), slice, query_norms.get());

  auto rescore_queue = [&](const Task& task, int64_t row) __attribute__((noinline)) {
    RescoreQueue& queue = queues.at(task, row);
    const ScoreRow scores = rescorers[task.index](row, queue.entities, std::exchange(queue.count, 0));
    parts.at(task, row).count(scores, op.target_scores[queries[row]]);
  };
  sweep_codes(slice, codes.get(), plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const int64_t query = queries[row], target_column = op.targets[query] - slice.first_id - scores.first;
    // Start from every candidate of the block, and clear the ones that their interval decides.
    EligibleBits undecided(excluded, task, row, scores);
    if (0 <= target_column && target_column < scores.count) undecided.remove(target_column);
    const Vec target = broadcast(op.target_scores[query]);
    int64_t above = 0;
    for (int64_t first = 0; first < scores.count; first += EligibleBits::kBits) {
      const Decided decided(scores, first, target);
      uint64_t& word = undecided.words[first / EligibleBits::kBits];
      above += __builtin_popcountll(word & decided.above);
      word &= ~(decided.above | decided.below);
    }
    // Candidates below the target need no count: `all` only serves to find the NaNs, as what the other counts leave.
    parts.at(task, row) += {.above = above, .all = above};

    RescoreQueue& queue = queues.at(task, row);
    undecided.for_each([&](int64_t i) KG_LAMBDA {
      if (queue.add(scores.first + i)) rescore_queue(task, row);
    });
    if (scores.first + scores.count == task.entities.end && queue.count) rescore_queue(task, row);
  });
  write_counts(parts, queries, op.counts, stride);
  cpu::screened_queries += queries.size();
}

// Ranks all the queries, each by the faster path. Returns false, with nothing written, if the call is too small to
// screen even when few candidates (two vectors and 0.5% of the table) are undecided.
inline bool screened_rank(const Slice& slice, const Rank& op, const Resources& resources) {
  if (!screening_is_faster(slice, op.screen, 2 * kLanes + slice.entities.rows / 200.0)) return false;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * kRankRowBytes;
  const int64_t rows_at_once = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, rows_at_once, [&](Range rows) {
    const QuerySubset queries(slice, rows);
    const std::vector<bool> chosen = choose_screened(queries, op, resources);
    rank_by_bounds(QuerySubset(queries, [&](int64_t row) { return chosen[row]; }), op, slice.num_queries, resources);
    exact_rank(QuerySubset(queries, [&](int64_t row) { return !chosen[row]; }), op, slice.num_queries, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
