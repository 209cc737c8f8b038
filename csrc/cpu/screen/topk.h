// topk, screened. The k-th best low end so far is a floor under the k-th best score, so only an entity whose high end
// reaches it can matter. Those are kept as candidates, and the ones that reach the final floor are rescored.
#pragma once

#include "../topk.h"
#include "code_engine.h"
#include "costs.h"

namespace kgscore::KG_TARGET {

// A view of the keys of high ends. A query with too many that cannot be dropped is given up, for the exact path.
class Candidates {
 public:
  Candidates(uint64_t& size, uint64_t* keys, int64_t capacity) : size_(size), keys_(keys), capacity_(capacity) {}

  void clear() { size_ = 0; }
  bool given_up() const { return size_ == capacity_; }
  int64_t size() const { return size_; }
  uint32_t entity(int64_t i) const { return key_row(keys_[i]); }

  KG_INLINE void add(uint64_t key, float floor) {
    if (given_up()) return;
    keys_[size_++] = key;
    if (size_ < capacity_) return;
    drop_below(floor);
    if (size_ > capacity_ / 4 * 3) size_ = capacity_;
  }

  void drop_below(float floor) {
    if (floor != floor) return;
    const uint64_t least = order_key(floor, ~uint32_t{0});
    uint64_t kept = 0;
    for (uint64_t i = 0, size = size_; i < size; ++i) keys_[kept] = keys_[i], kept += keys_[i] >= least;
    size_ = kept;
  }

 private:
  uint64_t &size_, *keys_, capacity_;
};

// A floor that k of the block's entities reach, or NaN: each lane's best low end is another entity's.
KG_INLINE float first_floor(const float* lows, const Eligible& eligible, int64_t count, int64_t k) {
  constexpr int kVectors = 2;
  if (k > kVectors * kLanes || count < kMostBlockEntities) return NAN;
  Vec best[kVectors];
  Bits lane_bit;
  KG_UNROLL for (int j = 0; j < kLanes; ++j) lane_bit[j] = 1u << j;
  KG_UNROLL for (Vec& vector : best) vector = broadcast(-kInfinity);
  KG_UNROLL for (int64_t i = 0; i < kMostBlockEntities; i += kLanes) {
    const uint32_t lanes = eligible.words[i / Eligible::kBits] >> i % Eligible::kBits;
    Vec& vector = best[i / kLanes % kVectors];
    vector = (lane_bit & lanes) != 0 ? larger(load(lows + i), vector) : vector;
  }
  Mask reached[kVectors] = {};
  for (int j = 0; j < kVectors * kLanes; ++j) {
    KG_UNROLL for (int v = 0; v < kVectors; ++v) reached[v] -= best[j / kLanes][j % kLanes] >= best[v];
  }
  Vec floor = broadcast(-kInfinity);
  KG_UNROLL for (int v = 0; v < kVectors; ++v) floor =
      reached[v] >= static_cast<int>(k) ? larger(best[v], floor) : floor;
  return fold(floor, [](float a, float b) { return std::max(a, b); });
}

constexpr int64_t kGivenUp = std::numeric_limits<int64_t>::max();

// Gives the number of entities that each query rescored, or kGivenUp.
inline std::vector<int64_t> topk_by_bounds(const Selection& queries, const TopK& op, int64_t k, int64_t capacity,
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
    Eligible eligible(excluded, task, row, scores);
    alignas(cpu::kCacheLine) float lows[kMostBlockEntities], highs[kMostBlockEntities];
    float floor = best.threshold();
    if (first_block) {
      for (int64_t i = 0; i < scores.count; i += kLanes) store(lows + i, scores.vector(i).low);
      floor = first_floor(lows, eligible, scores.count, k);
    }
    for (int64_t first = 0; first < scores.count; first += Eligible::kBits) {
      uint64_t below = 0;
      Eligible::for_each_vector(first, scores.count, [&](int offset) KG_LAMBDA {
        const Interval<Vec> score = scores.vector(first + offset);
        store(lows + first + offset, score.low), store(highs + first + offset, score.high);
        below |= uint64_t{lanes_above(broadcast(floor), score.high)} << offset;
      });
      eligible.words[first / Eligible::kBits] &= ~below;
    }
    if (candidates.given_up()) return;
    eligible.for_each([&](int64_t i) KG_LAMBDA {
      candidates.add(order_key(highs[i], scores.first + i), floor);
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
    const float floor = best.threshold();
    best.clear();
    Waiting waiting;
    auto settle = [&] {
      const ScoreRow scores = rescorers[index](row, waiting.entities, std::exchange(waiting.count, 0));
      for (int64_t i = 0; i < scores.count; ++i) {
        if (!scores.is_masked(i)) best.offer(order_key(scores[i], waiting.entities[i]));
      }
    };
    for (int64_t part = 0; part < plan.parts_per_row(); ++part) {
      Candidates candidates = candidates_of(part, row);
      candidates.drop_below(floor);
      survivors[row] += candidates.size();
      for (int64_t i = 0; i < candidates.size() && !resources.cancelled(); ++i) {
        if (waiting.add(candidates.entity(i))) settle();
      }
    }
    if (waiting.count) settle();
    best.write(op.scores + queries[row] * op.k, op.ids + queries[row] * op.k, op.k, slice.first_id, resources);
  });
  return survivors;
}

// Wide rows leave many survivors if they are random, and few if they are trained. Where that decides the matter, a few
// queries are tried, unless the trial itself would be a large part of the call.
inline bool worth_screening_topk(const Slice& slice, const TopK& op, int64_t k, int64_t capacity,
                                 const Resources& resources) {
  constexpr int64_t kTrialQueries = 7;
  auto pays = [&](double survivors) {  // keeping the k best low ends costs about as much as rescoring k more
    return worth_screening(slice, op.screen, survivors < capacity / 2 ? survivors + k : slice.entities.rows);
  };
  if (!pays(1.5 * k)) return false;
  if (pays(random_survivors(slice, k))) return true;
  const Costs costs(slice, op.screen);
  if (costs.screened(kTrialQueries, 0) > 0.1 * costs.exact(slice.num_queries)) return false;
  const Selection trial(slice, {0, std::min(kTrialQueries, slice.num_queries)});
  std::vector<int64_t> survivors = topk_by_bounds(trial, op, k, capacity, resources);
  std::sort(survivors.begin(), survivors.end());
  return pays(survivors[survivors.size() / 2]);
}

// False if the exact path is the better one for the whole call. It then rewrites any output that a trial left.
inline bool screened_topk(const Slice& slice, const TopK& op, int64_t k, const Resources& resources) {
  const int64_t capacity = 8 * k + std::clamp<int64_t>(slice.entities.rows / 24, kMostBlockEntities, 4096);
  if (!worth_screening_topk(slice, op, k, capacity, resources)) return false;
  const int64_t slots = Shortlist::slots(k) + capacity;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * slots * kKeyBytes;
  const int64_t rows_at_once = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, rows_at_once, [&](Range rows) {
    const Selection queries(slice, rows);
    const std::vector<int64_t> survivors = topk_by_bounds(queries, op, k, capacity, resources);
    cpu::screened_queries += queries.size() - std::count(survivors.begin(), survivors.end(), kGivenUp);
    exact_topk(Selection(queries, [&](int64_t row) { return survivors[row] == kGivenUp; }), op, k, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
