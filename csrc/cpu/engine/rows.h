// Copies part of a Matrix row, of any dtype and stride, to and from contiguous floats.
#pragma once

#include "../simd/vector.h"

#include "../../math/metrics.h"

namespace kgscore::KG_TARGET {

using cpu::Buffer;
using cpu::ceil_div;
using cpu::for_each_piece;
using cpu::Plan;
using cpu::Range;
using cpu::Resources;
using cpu::round_up;
using cpu::Task;

inline int64_t element_bytes(const Matrix& matrix) { return matrix.dtype == Dtype::float32 ? 4 : 2; }
inline bool has_float_rows(const Matrix& matrix) { return matrix.dtype == Dtype::float32 && matrix.col_stride == 1; }

template <class T> T* address(const Matrix& matrix, int64_t row, int64_t col = 0) {
  const int64_t offset = row * matrix.row_stride + col * matrix.col_stride;
  return reinterpret_cast<T*>(static_cast<char*>(matrix.data) + offset * element_bytes(matrix));
}

inline float value_or(const Floats& values, int64_t i, float missing) {
  return values.data ? values.data[i * values.stride] : missing;
}

__attribute__((noinline)) inline void read_row(const Matrix& matrix, int64_t row, Range cols, float* __restrict to) {
  const int64_t count = cols.size(), step = matrix.col_stride;
  if (matrix.dtype == Dtype::float32) {
    const float* from = address<float>(matrix, row, cols.begin);
    if (step == 1) return void(std::copy_n(from, count, to));
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * step];
    return;
  }
  const uint16_t* from = address<uint16_t>(matrix, row, cols.begin);
  const bool bfloat = matrix.dtype == Dtype::bfloat16;
  if (step == 1 && count >= kLanes) {
    if (bfloat)
      return for_each_overlapping_vector(count, [&](int64_t i) KG_LAMBDA { store(to + i, load_bfloat16(from + i)); });
    return for_each_overlapping_vector(count, [&](int64_t i) KG_LAMBDA { store(to + i, load_float16(from + i)); });
  }
  for (int64_t i = 0; i < count; ++i)
    to[i] = bfloat ? cpu::widen_bfloat16(from[i * step]) : cpu::widen_float16(from[i * step]);
}

// The whole row as floats: in place if it is stored so, or else in `scratch`.
inline const float* float_row(const Matrix& matrix, int64_t row, float* scratch) {
  if (has_float_rows(matrix)) return address<float>(matrix, row);
  read_row(matrix, row, {0, matrix.cols}, scratch);
  return scratch;
}

// `float_row` for the backward loop, which reads a masked entity as zeros. Its weights are 0, but a large row can
// overflow in a distance or when it is rounded, and 0 * inf would make every query's gradient NaN.
KG_INLINE const float* row_for_gradient(const Slice& slice, int64_t entity, float* scratch) {
  if (value_or(slice.bias, entity, 0) != -kInfinity) return float_row(slice.entities, entity, scratch);
  std::fill_n(scratch, slice.entities.cols, 0.0f);
  return scratch;
}

// Outputs always have a unit column stride.
__attribute__((noinline)) inline void write_row(const Matrix& matrix, int64_t row, Range cols,
                                                const float* __restrict from) {
  const int64_t count = cols.size();
  if (matrix.dtype == Dtype::float32) return void(std::copy_n(from, count, address<float>(matrix, row, cols.begin)));
  uint16_t* to = address<uint16_t>(matrix, row, cols.begin);
  const bool bfloat = matrix.dtype == Dtype::bfloat16;
  if (count >= kLanes) {
    if (bfloat)
      return for_each_overlapping_vector(count, [&](int64_t i) KG_LAMBDA { store_bfloat16(to + i, load(from + i)); });
    return for_each_overlapping_vector(count, [&](int64_t i) KG_LAMBDA { store_float16(to + i, load(from + i)); });
  }
  for (int64_t i = 0; i < count; ++i) to[i] = bfloat ? cpu::narrow_bfloat16(from[i]) : cpu::narrow_float16(from[i]);
}

// One element of the metric, for loops whose lanes run along a row. For a metric of Pairs, each lane takes its float as
// `first` and its neighbour's as `second`. Each lane then gets the gradient of its float, and a sum over the lanes
// counts every element twice.
template <class Metric> KG_INLINE auto lane_step(Vec x) {
  const Vec reals[] = {x, swap_pairs(x)};
  return step_at<Metric>(reals);
}

template <class Metric> KG_INLINE Vec accumulate_lanes(Vec sum, Vec self, Vec other) {
  return Metric::accumulate(sum, lane_step<Metric>(self), lane_step<Metric>(other));
}

template <class Metric> KG_INLINE Vec add_gradient_lanes(Vec sum, Vec weight, Vec self, Vec other) {
  Vec reals[2];
  store_step(reals,
             Metric::add_gradient(lane_step<Metric>(sum), weight, lane_step<Metric>(self), lane_step<Metric>(other)));
  return reals[0];
}

inline void prefer_huge_pages(const Matrix& output) {
  if (output.data) cpu::prefer_huge_pages(output.data, output.rows * output.row_stride * element_bytes(output));
}

// Prefetches rows a few cache lines at a time, so that the memory traffic overlaps the arithmetic.
class Prefetcher {
 public:
  Prefetcher() = default;

  // Spreads the rows over about `steps` calls of step().
  Prefetcher(const Matrix& matrix, Range rows, int64_t steps) {
    if (!matrix.data || matrix.col_stride != 1 || rows.size() <= 0 || steps == 0) return;
    row_ = address<char>(matrix, rows.begin);
    rows_left_ = rows.size();
    row_bytes_ = matrix.cols * element_bytes(matrix);
    row_step_ = matrix.row_stride * element_bytes(matrix);
    lines_ = std::min(ceil_div(rows_left_ * ceil_div(row_bytes_, cpu::kCacheLine), steps), kMaxLines);
  }

  KG_INLINE void step() {
    for (int64_t line = 0; line < lines_ && rows_left_; ++line) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      if ((offset_ += cpu::kCacheLine) < row_bytes_) continue;
      offset_ = 0;
      if (--rows_left_) row_ += row_step_;
    }
  }

 private:
  static constexpr int64_t kMaxLines = 32;  // a longer burst fills the miss queue and stalls the arithmetic
  const char* row_ = nullptr;
  int64_t rows_left_ = 0, row_bytes_ = 0, row_step_ = 0, offset_ = 0, lines_ = 0;
};

}  // namespace kgscore::KG_TARGET
