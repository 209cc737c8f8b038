// Divides the B x N pairs among threads. The division depends only on the shape and the resources, so results are
// reproducible.
#pragma once

#include <algorithm>
#include <vector>

#include "../kernels.h"

namespace kgscore::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Calls visit on consecutive pieces of `size` elements; the last may be shorter.
template <class Visit> void for_each_piece(Range range, int64_t size, Visit visit) {
  for (int64_t at = range.begin; at < range.end; at += size) visit(Range{at, std::min(at + size, range.end)});
}

// The piece size, at most `most` (or one unit) and a multiple of `unit`, that cuts `total` most evenly.
inline int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(ceil_div(total, unit), 1);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

// Part `index` of `parts` near-equal ones, cut at multiples of `unit`.
inline Range part_of(Range whole, int64_t index, int64_t parts, int64_t unit = 1) {
  const int64_t units = ceil_div(whole.size(), unit);
  auto cut = [&](int64_t i) { return std::min(whole.begin + units * i / parts * unit, whole.end); };
  return {cut(index), cut(index + 1)};
}

// How many threads to use for `work` multiply-adds. Waking a thread takes a few microseconds.
inline int64_t threads_for(double work, const Resources& resources) {
  constexpr double kMinWork = 1 << 18;
  return static_cast<int64_t>(std::clamp<double>(work / kMinWork, 1, resources.threads));
}

struct Task {
  int64_t index;
  Range rows, entities;
  int64_t part;  // which of a row's partial results this task writes
};

// What one task allocates, which limits the number of tasks to what the workspace holds.
struct TaskBytes {
  int64_t merged = 0;  // bytes of partial results, for each query or entity of the shorter axis
  int64_t blocks = 1;  // float32 copies of a block of entities
};

// A block of entities has this many floats, unless its rows are so wide that it would have under kMinBlockEntities.
constexpr int64_t kBlockFloats = 32 * 1024, kMinBlockEntities = 128;

// The tasks of one sweep. They split the longer of B and N, or B if `by_rows`, so that the partial results to be merged
// lie along the shorter axis.
class Plan {
 public:
  Plan(const Slice& slice, Range rows, int64_t lanes, const Resources& resources, TaskBytes bytes = {},
       bool by_rows = false)
      : rows_(rows),
        entities_{0, slice.entities.rows},
        by_rows_(by_rows || rows.size() > entities_.size()),
        lanes_(lanes) {
    // Packing an entity costs about as much as scoring it for eight queries, and reducing a pair as 16 columns.
    const double work = (rows.size() + 8.0) * entities_.size() * (slice.entities.cols + 16.0);
    const int64_t merged_bytes = bytes.merged * std::min(rows.size(), entities_.size());
    // Reading a block stages up to two more vectors of rows.
    const int64_t block_rows = std::min(kMinBlockEntities, round_up(entities_.size(), 4 * lanes)) + 2 * lanes;
    const int64_t block_bytes = 4 * bytes.blocks * std::max(kBlockFloats, block_rows * slice.entities.cols);
    // The tasks get half the workspace. The other half is for what a call shares among them, such as kept scores.
    const int64_t fitting = resources.workspace / 2 / (merged_bytes + block_bytes);
    const int64_t units = by_rows_ ? rows.size() : ceil_div(entities_.size(), lanes);
    tasks_ = std::max<int64_t>(std::min({threads_for(work, resources), fitting, units}), 1);
  }

  int64_t tasks() const { return tasks_; }
  bool shares_entities() const { return by_rows_ && tasks_ > 1; }
  int64_t parts_per_row() const { return by_rows_ ? 1 : tasks_; }
  Range rows() const { return rows_; }

  Task task(int64_t index) const {
    if (by_rows_) return {index, part_of(rows_, index, tasks_), entities_, 0};
    return {index, rows_, part_of(entities_, index, tasks_, lanes_), index};
  }

 private:
  Range rows_, entities_;
  bool by_rows_;
  int64_t lanes_, tasks_;
};

}  // namespace kgscore::cpu
