// Top-k from float32 scores; screen/topk.h is the 8-bit path.
// Each thread keeps a shortlist of every query's best entities so far, and compares each vector of scores with the
// k-th best so far; after the first blocks almost none passes. No score is stored beyond the shortlists.
#pragma once

#include "engine/query_subset.h"
#include "engine/sweep.h"

#include "../math/order.h"

namespace kgscore::KG_TARGET {

constexpr int64_t kKeyBytes = sizeof(uint64_t);

// The best k keys (math/order.h) that a query has seen so far. A list with a small k is kept sorted by insertion. A
// list with a large k collects 2k keys and is then cut back to k, which costs O(1) a key.
class Shortlist {
 public:
  static int64_t slots(int64_t k) { return k <= kMaxSorted ? k : 2 * k; }

  Shortlist() = default;
  // `keys` has room for slots(k).
  Shortlist(uint64_t* keys, int64_t k) : keys_(keys), k_(k) {}

  // The score that a later entity must exceed to enter. It is NaN until the list is full, so `score <= threshold`
  // rejects nothing.
  float threshold() const { return key_score(threshold_key_); }

  KG_INLINE void offer(uint64_t key) {
    if (key <= threshold_key_) return;
    if (k_ > kMaxSorted) {
      keys_[size_++] = key;
      if (size_ == 2 * k_) cut();
      return;
    }
    int64_t at = size_ < k_ ? size_++ : k_ - 1;
    for (; at > 0 && keys_[at - 1] < key; --at) keys_[at] = keys_[at - 1];
    keys_[at] = key;
    if (size_ == k_) threshold_key_ = keys_[k_ - 1];
  }

  Shortlist& operator+=(const Shortlist& other) {
    for (int64_t i = 0; i < other.size_; ++i) offer(other.keys_[i]);
    return *this;
  }

  // Writes the result of one query of the whole call.
  void write(const TopK& op, int64_t query, int64_t first_id, const Resources& resources) {
    if (size_ > k_) cut();
    if (k_ > kMaxSorted) sort(keys_, size_, resources);
    for (int64_t i = 0; i < op.k; ++i) {
      op.scores[query * op.k + i] = i < size_ ? key_score(keys_[i]) : -kInfinity;
      op.ids[query * op.k + i] = i < size_ ? first_id + key_row(keys_[i]) : -1;
    }
  }

 private:
  static constexpr int64_t kMaxSorted = 64;

  // Sorting millions of keys takes seconds, so they are split around their median until a cancelled call can stop.
  static void sort(uint64_t* keys, int64_t count, const Resources& resources) {
    if (resources.cancelled()) return;
    if (count <= 1 << 20) return std::sort(keys, keys + count, std::greater<>());
    std::nth_element(keys, keys + count / 2, keys + count, std::greater<>());
    sort(keys, count / 2, resources), sort(keys + count / 2, count - count / 2, resources);
  }

  void cut() {
    std::nth_element(keys_, keys_ + k_ - 1, keys_ + size_, std::greater<>());
    threshold_key_ = keys_[k_ - 1], size_ = k_;
  }

  uint64_t *keys_, threshold_key_ = kNoKey;
  int64_t k_, size_ = 0;
};

// Calls visit(task index, row) for each query, in parallel.
template <class Visit> void for_each_row(const Plan& plan, const Resources& resources, Visit visit) {
  resources.parallel(plan.tasks(), [&](int64_t index) {
    const Range rows = cpu::part_of(plan.rows(), index, plan.tasks());
    for (int64_t row = rows.begin; row < rows.end && !resources.cancelled(); ++row) visit(index, row);
  });
}

// `k` is op.k, or the number of entities if that is smaller, but at least 1.
inline void exact_topk(const QuerySubset& queries, const TopK& op, int64_t k, const Resources& resources) {
  if (queries.size() == 0) return;
  const Slice& slice = queries.slice();
  const Plan plan(slice, queries.rows(), kLanes, resources, {Shortlist::slots(k) * kKeyBytes});
  const Buffer<uint64_t> keys(plan.parts_per_row() * queries.size() * Shortlist::slots(k));
  RowParts<Shortlist> lists(plan);
  Exclusions exclusions(queries, op.exclude, plan);

  sweep(FloatEngine(slice, plan, resources), plan, resources,
        [&](const Task& task, int64_t row, const ScoreRow scores) {
          Shortlist& best = lists.at(task, row);
          if (scores.first == task.entities.begin)
            best = Shortlist(&keys[(task.part * queries.size() + row) * Shortlist::slots(k)], k);
          const auto excluded = exclusions.lanes(task, row, scores.first, scores.count);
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

  for_each_row(plan, resources,
               [&](int64_t, int64_t row) { lists.total(row).write(op, queries[row], slice.first_id, resources); });
}

}  // namespace kgscore::KG_TARGET
