// One optimiser step on the rows that a gradient names, by the rules of math/training.h.
//
// The ids are sorted, so one thread meets all of a row's gradients, and adds them in the order in which they were
// given. The row and its state are read and written once, in place. Nothing has the size of the table.
#pragma once

#include "lookups.h"

namespace kgscore::KG_TARGET {

// The positions of the ids, stably sorted by id. It is a radix sort, because a comparison sort of a batch's few
// thousand ids would take as long as updating their rows.
inline std::vector<int64_t> sorted_positions(const int64_t* ids, int64_t count, int64_t limit) {
  constexpr int kBits = 8, kBuckets = 1 << kBits;
  std::vector<int64_t> order(count), moved(count);
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; shift < 63 && (limit - 1) >> shift > 0; shift += kBits) {
    std::array<int64_t, kBuckets + 1> starts{};
    for (int64_t i = 0; i < count; ++i) ++starts[(ids[i] >> shift) % kBuckets + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t position : order) moved[starts[(ids[position] >> shift) % kBuckets]++] = position;
    order.swap(moved);
  }
  return order;
}

template <class Rule> KG_INLINE void update_row(const RowUpdate op, int64_t row, const float* gradient) {
  const int64_t first = row * op.table.cols;
  float *weights = static_cast<float*>(op.table.data) + first, *squares = op.squares + first;
  for_each_row_vector(op.table.cols, [&](auto at) KG_LAMBDA {
    Vec square = at.from(squares), mean = Rule::kHasMeans ? at.from(op.means + first) : Vec{};
    at.to(weights, at.from(weights) - Rule::update(op, op.sign * at.from(gradient), square, mean));
    at.to(squares, square);
    if constexpr (Rule::kHasMeans) at.to(op.means + first, mean);
  });
}

// Updates each row whose first gradient lies in this range of the sorted positions.
template <class Rule> void update_sorted(const RowUpdate& op, const int64_t* order, Range range, float* sum) {
  constexpr int64_t kAhead = 4;
  const int64_t count = op.gradient.rows, width = op.table.cols;
  auto id_at = [&](int64_t i) { return op.ids[order[i]]; };
  for (int64_t i = range.begin; i < range.end; ++i) {
    if (i + kAhead < count) prefetch_row(address<float>(op.gradient, order[i + kAhead]), 4 * width);
    if (i + kAhead < count && id_at(i + kAhead) != id_at(i + kAhead - 1)) {
      const int64_t later = id_at(i + kAhead) * width;
      prefetch_row(static_cast<float*>(op.table.data) + later, 4 * width), prefetch_row(op.squares + later, 4 * width);
      if constexpr (Rule::kHasMeans) prefetch_row(op.means + later, 4 * width);
    }
    if (i > 0 && id_at(i) == id_at(i - 1)) continue;
    const float* gradient = address<float>(op.gradient, order[i]);
    for (int64_t next = i + 1; next < count && id_at(next) == id_at(i); ++next) {
      const float* more = address<float>(op.gradient, order[next]);
      for_each_row_vector(width, [&](auto at) KG_LAMBDA { at.to(sum, at.from(gradient) + at.from(more)); });
      gradient = sum;
    }
    update_row<Rule>(op, id_at(i), gradient);
  }
}

inline void update_rows(const RowUpdate& op, const Resources& resources) {
  const std::vector<int64_t> order = sorted_positions(op.ids, op.ids ? op.gradient.rows : 0, op.table.rows);
  with_rule(op.optimizer, [&]<class Rule>(Rule) {
    for_each_run_of_rows(op.gradient.rows, op.table.cols, 1, resources, [&](Range rows, float* sum) {
      if (op.ids) return update_sorted<Rule>(op, order.data(), rows, sum);
      for (int64_t row = rows.begin; row < rows.end; ++row) update_row<Rule>(op, row, address<float>(op.gradient, row));
    });
  });
}

}  // namespace kgscore::KG_TARGET
