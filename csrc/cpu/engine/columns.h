// Reads kLanes rows of a Matrix as columns: a vector for each k, with a row in each lane.
#pragma once

#include "rows.h"

namespace kgscore::KG_TARGET {

// Transposes kGroupCount groups of kLanes rows; row(i) gives a pointer to the i-th. 16-bit rows are transposed two
// elements at a time, and must be at least kStep wide.
template <Dtype kDtype, class Row, int kGroupCount = 1> struct Columns {
  using Pointer = std::invoke_result_t<Row, int>;
  static constexpr bool kFloats = kDtype == Dtype::float32;
  static constexpr int kStep = kFloats ? 4 : 8, kGroups = kGroupCount;

  Row row;
  int64_t width;
  Pointer ahead;  // optional: the start of a later group of contiguous rows, to prefetch meanwhile

  // Calls visit(k, column, group), in ascending k for each group.
  template <class Visit> KG_INLINE void for_each(Visit visit) const {
    const Columns local = *this;  // a copy, so the compiler knows that the visitor's stores do not change it
    Vec columns[kStep];
    // Prefetching is fastest along several long streams at once. Short rows would make short streams, so they are
    // prefetched as one.
    const bool one_run = local.width < 32 * kStep;
    const int64_t across = one_run ? kStep : local.width, along = one_run ? kGroups * kLanes : 4;
    int64_t k = 0;
    for (; k + kStep <= local.width; k += kStep) {
      if (local.ahead) {
        KG_UNROLL for (int i = 0; i < kGroups * kLanes; i += 4)
            __builtin_prefetch(local.ahead + i * across + k * along);
      }
      KG_UNROLL for (int group = 0; group < kGroups; ++group) {
        local.read(group, k, columns);
        KG_UNROLL for (int j = 0; j < kStep; ++j) visit(k + j, columns[j], group);
      }
    }
    if (k == width) return;
    KG_UNROLL for (int group = 0; group < kGroups; ++group) {
      if (k > 0) {
        read(group, width - kStep, columns);
        KG_UNROLL for (int j = 1; j < kStep; ++j) {
          if (width - kStep + j >= k) visit(width - kStep + j, columns[j], group);
        }
      } else if constexpr (kFloats) {
        Vec column{};
        for (int64_t j = 0; j < width; visit(j++, column, group)) {
          for (int i = 0; i < kLanes; ++i) column[i] = row(group * kLanes + i)[j];
        }
      }
    }
  }

  KG_INLINE void read(int group, int64_t k, Vec (&columns)[kStep]) const {
    Vec quads[4];
    KG_UNROLL for (int i = 0; i < 4; ++i) {
      quads[i] = load_quads([&](int quad) KG_LAMBDA { return row(group * kLanes + 4 * quad + i) + k; });
    }
    const Vec even_low = zip_low(quads[0], quads[2]), even_high = zip_high(quads[0], quads[2]);
    const Vec odd_low = zip_low(quads[1], quads[3]), odd_high = zip_high(quads[1], quads[3]);
    columns[0] = zip_low(even_low, odd_low), columns[1] = zip_high(even_low, odd_low);
    columns[2] = zip_low(even_high, odd_high), columns[3] = zip_high(even_high, odd_high);
    if constexpr (!kFloats) {
      KG_UNROLL for (int j = 3; j >= 0; --j) {
        const Bits pair = as_bits(columns[j]);
        if constexpr (kDtype == Dtype::bfloat16) {
          columns[2 * j] = as_floats(pair << 16), columns[2 * j + 1] = as_floats(pair & 0xffff0000u);
        } else {
          columns[2 * j] = widen_float16(pair), columns[2 * j + 1] = widen_float16(pair >> 16);
        }
      }
    }
  }
};

// Reads the rows of a table of any dtype and stride, and calls visit(first lane, Columns) for each kLanes of them. The
// last group is padded with rows of zeros.
class ColumnReader {
 public:
  ColumnReader(const Matrix& table, bool only_floats)
      : table_(table),
        reads_pairs_(!only_floats && table.col_stride == 1 && table.cols >= 8),
        rows_ahead_(std::max<int64_t>(2 * kLanes, kFloatsAhead / std::max<int64_t>(table.cols, 1))),
        staging_(2 * kLanes * table.cols) {}

  // Reads a range of rows: in place and kGroups groups at a time where possible, and the rest through `scattered`.
  template <int kGroups = 1, class Visit> KG_INLINE void consecutive(Range rows, Visit visit) {
    int64_t at = rows.begin;
    auto in_place = [&]<Dtype kDtype>() KG_LAMBDA {
      using T = std::conditional_t<kDtype == Dtype::float32, float, uint16_t>;
      for (const int64_t stride = table_.row_stride; at + kGroups * kLanes <= rows.end; at += kGroups * kLanes) {
        const T* first = address<T>(table_, at);
        auto row = [first, stride](int i) KG_LAMBDA { return first + i * stride; };
        // The hardware prefetcher cannot follow this many rows that are read side by side.
        const bool ahead = stride == table_.cols && at + kGroups * kLanes + rows_ahead_ <= table_.rows;
        visit(at - rows.begin, Columns<kDtype, decltype(row), kGroups>{row, table_.cols,
                                                                       ahead ? first + rows_ahead_ * stride : nullptr});
      }
    };
    if (has_float_rows(table_)) in_place.template operator()<Dtype::float32>();
    if (reads_pairs_ && table_.dtype == Dtype::bfloat16) in_place.template operator()<Dtype::bfloat16>();
    if (reads_pairs_ && table_.dtype == Dtype::float16) in_place.template operator()<Dtype::float16>();
    scattered({at - rows.begin, rows.size()}, [&](int64_t i) { return rows.begin + i; }, visit);
  }

  // Reads the rows row_of(i), for i in `places`, one or two groups at a time.
  template <int kGroups = 1, class RowOf, class Visit>
  KG_INLINE void scattered(Range places, RowOf row_of, Visit visit) {
    constexpr int kRows = kGroups * kLanes;
    const int64_t width = table_.cols;
    for (int64_t at = places.begin; at < places.end; at += kRows) {
      const int64_t count = std::min<int64_t>(places.end - at, kRows);
      const float* rows[kRows];
      for (int64_t i = 0; i < count; ++i) rows[i] = float_row(table_, row_of(at + i), staging_.get() + i * width);
      float* zeros = staging_.get() + (kRows - 1) * width;
      if (count < kRows) std::fill_n(zeros, width, 0.0f);
      std::fill(rows + count, rows + kRows, zeros);
      auto row = [&rows](int i) KG_LAMBDA { return rows[i]; };
      visit(at, Columns<Dtype::float32, decltype(row), kGroups>{row, width, nullptr});
    }
  }

 private:
  static constexpr int64_t kFloatsAhead = 6 * 1024;

  Matrix table_;
  bool reads_pairs_;
  int64_t rows_ahead_;
  Buffer<float> staging_;
};

}  // namespace kgscore::KG_TARGET
