// rank, screened: a rival whose interval lies above or below the target's score is counted unseen, and the others
// are rescored. A target in the middle of the pack leaves too many others, so a sample first sorts such queries out.
#pragma once

#include "../rank.h"
#include "code_engine.h"
#include "costs.h"

namespace kgscore::KG_TARGET {

struct Sides {
  uint64_t above = 0, below = 0;

  // Of the Eligible::kBits entities from `first` on.
  template <class Row> KG_INLINE Sides(const Row& row, int64_t first, Vec target) {
    Eligible::for_each_vector(first, row.count, [&](int offset) KG_LAMBDA {
      const Interval<Vec> score = row.vector(first + offset);
      above |= uint64_t{lanes_above(score.low, target)} << offset;
      below |= uint64_t{lanes_above(target, score.high)} << offset;
    });
  }
};

// For each query, an estimate of the entities that the screen would leave undecided.
inline std::vector<double> sample_undecided(const Selection& queries, const Rank& op, const Resources& resources) {
  const Slice sample = sample_of(queries.slice());
  const double weight = static_cast<double>(queries.slice().entities.rows) / sample.entities.rows;
  const Plan plan(sample, queries.rows(), kLanes, resources);
  RowParts<int64_t> parts(plan);
  sweep_codes(sample, nullptr, plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const Eligible sampled(scores.count);
    for (int64_t first = 0; first < scores.count; first += Eligible::kBits) {
      const Sides sides(scores, first, broadcast(op.target_scores[queries[row]]));
      parts.at(task, row) +=
          __builtin_popcountll(sampled.words[first / Eligible::kBits] & ~(sides.above | sides.below));
    }
  });
  std::vector<double> undecided(queries.size());
  for (int64_t row = 0; row < queries.size(); ++row) undecided[row] = weight * parts.total(row);
  return undecided;
}

// Which queries to screen. Each path reads the whole table, so dividing them has a price too.
inline std::vector<bool> choose_screened(const Selection& queries, const Rank& op, const Resources& resources) {
  std::vector<bool> chosen(queries.size(), true);
  if (op.screen.when == Screening::always) return chosen;
  const Costs costs(queries.slice(), op.screen);
  // A few dozen queries tell a well-trained model from an untrained one.
  if (const int64_t step = queries.size() / 32 | 1; step > 1) {
    const auto few = sample_undecided(Selection(queries, [&](int64_t row) { return row % step == 0; }), op, resources);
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

constexpr int64_t kRankRowBytes = sizeof(Rivals) + sizeof(Waiting) + Exclusions::kRowBytes;

inline void rank_by_bounds(const Selection& queries, const Rank& op, int64_t stride, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const SharedCodes codes(slice, op.screen, resources);
  const Plan plan = codes.plan(slice, resources, kRankRowBytes);
  Exclusions excluded(queries, op.exclude, plan);
  RowParts<Rivals> parts(plan);
  RowParts<Waiting> lists(plan);
  const Buffer<float> query_norms = query_norms_for(slice, queries.rows(), resources);
  auto rescorers = scratch_per_task<Rescorer>(plan.tasks(), slice, query_norms.get());

  auto settle = [&](const Task& task, int64_t row) __attribute__((noinline)) {
    Waiting& waiting = lists.at(task, row);
    const ScoreRow scores = rescorers[task.index](row, waiting.entities, std::exchange(waiting.count, 0));
    parts.at(task, row).count(scores, op.target_scores[queries[row]]);
  };
  sweep_codes(slice, codes.get(), plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    const int64_t query = queries[row], own = op.targets[query] - slice.first_id - scores.first;
    Eligible rivals(excluded, task, row, scores);
    if (0 <= own && own < scores.count) rivals.remove(own);
    const Vec target = broadcast(op.target_scores[query]);
    int64_t above = 0;
    for (int64_t first = 0; first < scores.count; first += Eligible::kBits) {
      const Sides sides(scores, first, target);
      uint64_t& word = rivals.words[first / Eligible::kBits];
      above += __builtin_popcountll(word & sides.above);
      word &= ~(sides.above | sides.below);
    }
    parts.at(task, row) += {above, 0, 0, above};

    Waiting& waiting = lists.at(task, row);
    rivals.for_each([&](int64_t i) KG_LAMBDA {
      if (waiting.add(scores.first + i)) settle(task, row);
    });
    if (scores.first + scores.count == task.entities.end && waiting.count) settle(task, row);
  });
  write_counts(parts, queries, op.counts, stride);
  cpu::screened_queries += queries.size();
}

// False, with nothing done, if the exact path is the better one for the whole call.
inline bool screened_rank(const Slice& slice, const Rank& op, const Resources& resources) {
  if (!worth_screening(slice, op.screen, 2 * kLanes + slice.entities.rows / 200.0)) return false;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * kRankRowBytes;
  const int64_t rows_at_once = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, rows_at_once, [&](Range rows) {
    const Selection queries(slice, rows);
    const std::vector<bool> chosen = choose_screened(queries, op, resources);
    rank_by_bounds(Selection(queries, [&](int64_t row) { return chosen[row]; }), op, slice.num_queries, resources);
    exact_rank(Selection(queries, [&](int64_t row) { return !chosen[row]; }), op, slice.num_queries, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
