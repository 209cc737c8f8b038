// `topk` with screening. The sweep gives each entity an interval that contains its score. The k-th best lower end so
// far is a threshold that the true k-th best score must reach, so only an entity whose upper end reaches it can be in
// the result. Such entities are kept as candidates. Those that still reach the final threshold, the survivors, are
// rescored exactly.
#pragma once

#include "../topk.h"
#include "code_engine.h"
#include "costs.h"

namespace kgscore::KG_TARGET {

// One query's candidates, as the keys of their upper ends. When the list is full, it drops the keys below the current
// threshold. If it is then still over three quarters full, the query is given up, and later takes the exact path.
class Candidates {
 public:
  Candidates(uint64_t& size, uint64_t* keys, int64_t capacity) : size_(size), keys_(keys), capacity_(capacity) {}

  void clear() { size_ = 0; }
  bool given_up() const { return size_ == capacity_; }
  int64_t size() const { return size_; }
  uint32_t entity(int64_t i) const { return key_row(keys_[i]); }

  KG_INLINE void add(uint64_t key, float threshold) {
    if (given_up()) return;
    keys_[size_++] = key;
    if (size_ < capacity_) return;
    drop_below(threshold);
    if (size_ > capacity_ / 4 * 3) size_ = capacity_;
  }

  void drop_below(float threshold) {
    if (threshold != threshold) return;
    const uint64_t least = order_key(threshold, ~uint32_t{0});
    uint64_t kept = 0;
    for (uint64_t i = 0, size = size_; i < size; ++i) keys_[kept] = keys_[i], kept += keys_[i] >= least;
    size_ = kept;
  }

 private:
  uint64_t &size_, *keys_, capacity_;
};

// A starting threshold from a task's first block, or NaN if there is none. It keeps the best lower end in each lane of
// two vectors. Those belong to different entities, so k entities reach the k-th largest of them.
KG_INLINE float first_threshold(const float* lows, const EligibleBits& eligible, int64_t count, int64_t k) {
  constexpr int kVectors = 2;
  if (k > kVectors * kLanes || count < kMaxBlockEntities) return NAN;
  Vec best[kVectors];
  Bits lane_bit;
  KG_UNROLL for (int j = 0; j < kLanes; ++j) lane_bit[j] = 1u << j;
  KG_UNROLL for (Vec& vector : best) vector = broadcast(-kInfinity);
  KG_UNROLL for (int64_t i = 0; i < kMaxBlockEntities; i += kLanes) {
    const uint32_t lanes = eligible.words[i / EligibleBits::kBits] >> i % EligibleBits::kBits;
    Vec& vector = best[i / kLanes % kVectors];
    vector = (lane_bit & lanes) != 0 ? larger(load(lows + i), vector) : vector;
  }
  Mask reached[kVectors] = {};
  for (int j = 0; j < kVectors * kLanes; ++j) {
    KG_UNROLL for (int v = 0; v < kVectors; ++v) reached[v] -= best[j / kLanes][j % kLanes] >= best[v];
  }
  Vec threshold = broadcast(-kInfinity);
  KG_UNROLL for (int v = 0; v < kVectors; ++v) threshold =
      reached[v] >= static_cast<int>(k) ? larger(best[v], threshold) : threshold;
  return fold(threshold, [](float a, float b) { return std::max(a, b); });
}

constexpr int64_t kGivenUp = std::numeric_limits<int64_t>::max();

// Writes the top k of each query that is not given up. Returns how many entities each query rescored, or kGivenUp.
inline std::vector<int64_t> topk_by_bounds(const QuerySubset& queries, const TopK& op, int64_t k, int64_t capacity,
                                           const Resources& resources) {
  const Slice& slice = queries.slice();
  const SharedCodes codes(slice, op.screen, resources);
  const Plan plan = codes.plan(slice, resources, (Shortlist::slots(k) + capacity) * kKeyBytes);
  Exclusions excluded(queries, op.exclude, plan);
  const Shortlists lists(plan, k);
  const Buffer<uint64_t> sizes(plan.parts_per_row() * queries.size()),
      keys(plan.parts_per_row() * queries.size() * capacity);
  auto candidates_of = [&](int64_t part, int64_t row) {
    const int64_t list = part * queries.size() + row;
    return Candidates(sizes[list], &keys[list * capacity], capacity);
  };

  sweep_codes(slice, codes.get(), plan, resources, [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    Shortlist best = lists.at(task.part, row);
    Candidates candidates = candidates_of(task.part, row);
    const bool first_block = scores.first == task.entities.begin;
    if (first_block) best.clear(), candidates.clear();
    EligibleBits eligible(excluded, task, row, scores);
    alignas(cpu::kCacheLine) float lows[kMaxBlockEntities], highs[kMaxBlockEntities];
    float threshold = best.threshold();
    if (first_block) {
      for (int64_t i = 0; i < scores.count; i += kLanes) store(lows + i, scores.vector(i).low);
      threshold = first_threshold(lows, eligible, scores.count, k);
    }
    for (int64_t first = 0; first < scores.count; first += EligibleBits::kBits) {
      uint64_t below = 0;
      EligibleBits::for_each_vector(first, scores.count, [&](int offset) KG_LAMBDA {
        const Interval<Vec> score = scores.vector(first + offset);
        store(lows + first + offset, score.low), store(highs + first + offset, score.high);
        below |= uint64_t{lanes_above(broadcast(threshold), score.high)} << offset;
      });
      eligible.words[first / EligibleBits::kBits] &= ~below;
    }
    if (candidates.given_up()) return;
    eligible.for_each([&](int64_t i) KG_LAMBDA {
      candidates.add(order_key(highs[i], scores.first + i), threshold);
      if (lows[i] == lows[i]) best.offer(order_key(lows[i], scores.first + i));
    });
  });

  const Buffer<float> query_norms = query_norms_for(slice, queries.rows(), resources);
  auto rescorers = scratch_per_task<Rescorer>(plan.tasks(), slice, query_norms.get());
  std::vector<int64_t> survivors(queries.size(), kGivenUp);
  for_each_row(plan, resources, [&](int64_t index, int64_t row) {
    for (int64_t part = 0; part < plan.parts_per_row(); ++part) {
      if (candidates_of(part, row).given_up()) return;
    }
    survivors[row] = 0;
    Shortlist best = lists.merge(row);
    best.tighten();
    const float threshold = best.threshold();
    best.clear();
    RescoreQueue queue;
    auto rescore_queue = [&] {
      const ScoreRow scores = rescorers[index](row, queue.entities, std::exchange(queue.count, 0));
      for (int64_t i = 0; i < scores.count; ++i) {
        if (!scores.is_masked(i)) best.offer(order_key(scores[i], queue.entities[i]));
      }
    };
    for (int64_t part = 0; part < plan.parts_per_row(); ++part) {
      Candidates candidates = candidates_of(part, row);
      candidates.drop_below(threshold);
      survivors[row] += candidates.size();
      for (int64_t i = 0; i < candidates.size() && !resources.cancelled(); ++i) {
        if (queue.add(candidates.entity(i))) rescore_queue();
      }
    }
    if (queue.count) rescore_queue();
    best.write(op.scores + queries[row] * op.k, op.ids + queries[row] * op.k, op.k, slice.first_id, resources);
  });
  return survivors;
}

// Wide rows leave many survivors if they are random, and few if they are trained. If the choice of path depends on
// that, a few queries are screened as a trial, unless the trial itself would be a large part of the call.
inline bool screening_topk_is_faster(const Slice& slice, const TopK& op, int64_t k, int64_t capacity,
                                     const Resources& resources) {
  constexpr int64_t kTrialQueries = 7;
  auto is_faster = [&](double survivors) {  // tracking the k best lower ends costs about k more rescored pairs
    return screening_is_faster(slice, op.screen, survivors < capacity / 2 ? survivors + k : slice.entities.rows);
  };
  if (!is_faster(1.5 * k)) return false;
  if (is_faster(random_survivors(slice, k))) return true;
  const Costs costs(slice, op.screen);
  if (costs.screened(kTrialQueries, 0) > 0.1 * costs.exact(slice.num_queries)) return false;
  const QuerySubset trial(slice, {0, std::min(kTrialQueries, slice.num_queries)});
  std::vector<int64_t> survivors = topk_by_bounds(trial, op, k, capacity, resources);
  std::sort(survivors.begin(), survivors.end());
  return is_faster(survivors[survivors.size() / 2]);
}

// Returns false if the exact path is faster for the whole call. The exact path then overwrites any output of the trial.
inline bool screened_topk(const Slice& slice, const TopK& op, int64_t k, const Resources& resources) {
  const int64_t capacity = 8 * k + std::clamp<int64_t>(slice.entities.rows / 24, kMaxBlockEntities, 4096);
  if (!screening_topk_is_faster(slice, op, k, capacity, resources)) return false;
  const int64_t slots = Shortlist::slots(k) + capacity;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * slots * kKeyBytes;
  const int64_t rows_at_once = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, rows_at_once, [&](Range rows) {
    const QuerySubset queries(slice, rows);
    const std::vector<int64_t> survivors = topk_by_bounds(queries, op, k, capacity, resources);
    cpu::screened_queries += queries.size() - std::count(survivors.begin(), survivors.end(), kGivenUp);
    exact_topk(QuerySubset(queries, [&](int64_t row) { return survivors[row] == kGivenUp; }), op, k, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
