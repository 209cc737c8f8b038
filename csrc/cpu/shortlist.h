// Top-k's running result: the best k keys (math/order.h) that a query has seen so far.
#pragma once

#include "engine/rows.h"

#include "../math/order.h"

namespace kgscore::KG_TARGET {

constexpr int64_t kKeyBytes = sizeof(uint64_t);

// A view of `slots(k)` words of storage. A list with a small k is kept sorted by insertion. A list with a large k
// collects 2k keys and is then cut back to k, which costs O(1) a key.
class Shortlist {
 public:
  static int64_t slots(int64_t k) { return kHeader + (k <= kMaxSorted ? k : 2 * k); }

  Shortlist(uint64_t* storage, int64_t k)
      : threshold_key_(storage[0]), size_(storage[1]), keys_(storage + kHeader), k_(k) {}

  void clear() { threshold_key_ = kNoKey, size_ = 0; }

  // The score that a later entity must exceed to enter. It is NaN until the list is full, so `score <= threshold`
  // rejects nothing.
  float threshold() const { return key_score(threshold_key_); }

  KG_INLINE void offer(uint64_t key) {
    if (key <= threshold_key_) return;
    if (k_ > kMaxSorted) {
      keys_[size_++] = key;
      if (size() == 2 * k_) cut();
      return;
    }
    int64_t at = size() < k_ ? size_++ : k_ - 1;
    for (; at > 0 && keys_[at - 1] < key; --at) keys_[at] = keys_[at - 1];
    keys_[at] = key;
    if (size() == k_) threshold_key_ = keys_[k_ - 1];
  }

  void absorb(const Shortlist& other) {
    for (int64_t i = 0; i < other.size(); ++i) offer(other.keys_[i]);
  }

  // Raises the threshold of a long list to its k-th key.
  void tighten() {
    if (k_ > kMaxSorted && size() >= k_) cut();
  }

  void write(float* scores, int64_t* ids, int64_t slots, int64_t first_id, const Resources& resources) {
    tighten();
    if (k_ > kMaxSorted) sort(keys_, size(), resources);
    for (int64_t i = 0; i < slots; ++i) {
      scores[i] = i < size() ? key_score(keys_[i]) : -kInfinity;
      ids[i] = i < size() ? first_id + key_row(keys_[i]) : -1;
    }
  }

 private:
  static constexpr int64_t kHeader = 2, kMaxSorted = 64;

  int64_t size() const { return size_; }

  // Sorting millions of keys takes seconds, so they are split around their median until a cancelled call can stop.
  static void sort(uint64_t* keys, int64_t count, const Resources& resources) {
    if (resources.cancelled()) return;
    if (count <= 1 << 20) return std::sort(keys, keys + count, std::greater<>());
    std::nth_element(keys, keys + count / 2, keys + count, std::greater<>());
    sort(keys, count / 2, resources), sort(keys + count / 2, count - count / 2, resources);
  }

  void cut() {
    std::nth_element(keys_, keys_ + k_ - 1, keys_ + size(), std::greater<>());
    threshold_key_ = keys_[k_ - 1], size_ = k_;
  }

  uint64_t &threshold_key_, &size_;
  uint64_t* keys_;
  int64_t k_;
};

// A Shortlist for each row and each task that sees the row. All are uninitialised.
class Shortlists {
 public:
  Shortlists(const cpu::Plan& plan, int64_t k)
      : k_(k),
        rows_(plan.rows().size()),
        parts_(plan.parts_per_row()),
        stride_(Shortlist::slots(k)),
        storage_(parts_ * rows_ * stride_) {}

  Shortlist at(int64_t part, int64_t row) const { return Shortlist(start(part, row), k_); }

  // Merges the tasks' lists for this query into the first, and returns that list.
  Shortlist merge(int64_t row) const {
    Shortlist best = at(0, row);
    for (int64_t part = 1; part < parts_; ++part) best.absorb(at(part, row));
    return best;
  }

 private:
  uint64_t* start(int64_t part, int64_t row) const { return &storage_[(part * rows_ + row) * stride_]; }

  int64_t k_, rows_, parts_, stride_;
  Buffer<uint64_t> storage_;
};

}  // namespace kgscore::KG_TARGET
