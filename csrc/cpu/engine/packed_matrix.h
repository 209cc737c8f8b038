// The packed layout of the backward loop, where SIMD lanes run along a row. The matrix is cut into panels of kTileWidth
// columns, each contiguous as [rows][kTileWidth] and padded with zeros to whole vectors.
#pragma once

#include "tile.h"

namespace kgscore::KG_TARGET {

class PackedMatrix {
 public:
  // An odd row count keeps a row's pieces in different panels from falling in the same cache sets.
  PackedMatrix(int64_t rows, int64_t width)
      : rows_(rows | 1), width_(width), data_(rows_ * round_up(width, kTileWidth)) {}

  int64_t width() const { return width_; }
  KG_INLINE float* at(int64_t row, int64_t col) const {
    const int64_t lane = col & (kTileWidth - 1);
    return data_.get() + (col - lane) * rows_ + row * kTileWidth + lane;
  }

  void clear(int64_t rows) {
    for (int64_t col = 0; col < width_; col += kTileWidth) std::fill_n(at(0, col), rows * kTileWidth, 0.0f);
  }

  // Adding 0 turns -0 into +0, so that no difference of two stored values is -0 (see twice_sign).
  void set_row(int64_t row, const float* from) {
    int64_t col = 0;
    for (; col + kLanes <= width_; col += kLanes) store(at(row, col), load(from + col) + 0.0f);
    if (col < width_) store(at(row, col), load_first(from + col, width_ - col) + 0.0f);
  }

  // to = row, or to += row.
  void get_row(int64_t row, float* to, bool add) const {
    int64_t col = 0;
    for (; col + kLanes <= width_; col += kLanes) store(to + col, load(at(row, col)) + (add ? load(to + col) : Vec{}));
    const int64_t rest = width_ - col;
    if (rest) store_first(to + col, rest, load(at(row, col)) + (add ? load_first(to + col, rest) : Vec{}));
  }

  // Writes the first rows to these rows of `out`, or adds them if it is float32. `scratch` has room for one row.
  void write_rows(const Matrix& out, Range rows, bool add, float* scratch) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      get_row(row - rows.begin, has_float_rows(out) ? address<float>(out, row) : scratch, add);
      if (!has_float_rows(out)) write_row(out, row, {0, width_}, scratch);
    }
  }

  // For a metric of Pairs: applies split_pairs or join_pairs to every two vectors of the first `rows` rows. A row with
  // an odd number of vectors is first padded with one more.
  template <bool kSplits> void rearrange_pairs(int64_t rows) {
    for (int64_t col = 0; col < width_; col += 2 * kLanes) {
      for (int64_t row = 0; row < rows; ++row) {
        float* pair = at(row, col);
        Vec a = load(pair), b = !kSplits || col + kLanes < width_ ? load(pair + kLanes) : Vec{};
        kSplits ? split_pairs(a, b) : join_pairs(a, b);
        store(pair, a), store(pair + kLanes, b);
      }
    }
  }

  // row += scale * source's row.
  void add_scaled_row(int64_t row, const PackedMatrix& source, int64_t source_row, float scale) {
    for (int64_t col = 0; col < width_; col += kLanes) {
      store(at(row, col), fma(broadcast(scale), load(source.at(source_row, col)), load(at(row, col))));
    }
  }

 private:
  int64_t rows_, width_;
  Buffer<float> data_;
};

// Rows `first` onwards of a PackedMatrix.
struct PackedRows {
  PackedMatrix& matrix;
  int64_t first;
  KG_INLINE float* at(int64_t row, int64_t col) const { return matrix.at(first + row, col); }
};

struct StridedWeights {
  const float* data;
  int64_t row_stride, k_stride;
};

// What the backward tiles prefetch: the rows that a block's gradient will be written to, and the next chunk's cached
// scores.
struct BackwardPrefetcher {
  Prefetcher gradient, scores;
  KG_INLINE void step() { gradient.step(), scores.step(); }
};

// sums[i] += sum over k of weights[i, k] * terms[k], for i below `rows` and k below `depth`.
template <class Inner = Dot>
__attribute__((noinline)) void add_product(PackedRows sums, int64_t rows, StridedWeights weights, PackedRows terms,
                                           int64_t depth, BackwardPrefetcher& ahead) {
  // The rows are the inner loop, so that a panel of `terms` stays in L1.
  for (int64_t col = 0, width = sums.matrix.width(); col < width; col += kTileWidth) {
    for (int64_t row = 0; row < rows; row += kRegisterRows) {
      ahead.step();
      float* out = sums.at(row, col);
      const TileOperands in{weights.data + row * weights.row_stride, weights.row_stride, weights.k_stride,
                            terms.at(0, col), depth};
      auto add_tile = [&](auto tile_rows, auto vectors) KG_LAMBDA {
        for (int i = 0; i < tile_rows * kTileWidth; i += 16) __builtin_prefetch(out + i, 1);
        Tile<Inner, tile_rows, vectors>(in).for_each([&](int r, int lane, Vec sum)
                                                         KG_LAMBDA { add_to(out + r * kTileWidth + lane, sum); });
      };
      // In a panel of one vector, six sums are too few to hide the latency of a multiply-add.
      if (width - col <= kLanes && rows - row >= 2 * kRegisterRows) {
        add_tile(std::integral_constant<int, 2 * kRegisterRows>(), std::integral_constant<int, 1>());
        row += kRegisterRows;
      } else {
        with_tile(rows - row, width - col, add_tile);
      }
    }
  }
}

}  // namespace kgscore::KG_TARGET
