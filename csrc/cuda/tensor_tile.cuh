// What the tensor-core kernels share: rounded rows in shared memory, and the two products that a warp takes of them.
//
// A warp keeps 16 resident rows of one operand, and takes the other operand's streamed rows kStep at a time:
//   row_products   tile[r, s] = sum[r] . streamed[s]
//   WeightedSums   sums[r, :] += the sum over s of tile[r, s] * streamed[s]
// The first product leaves its result in registers in the layout that the second reads, so a tile never leaves them.
//
// In the split format a number is the sum of a high and a low float16, and a product takes three instructions. Tensor
// cores truncate their running sum, which would bias a long one. So there the high products are summed 16 at a time,
// and ordinary float32 additions do the rest.
#pragma once

#include "rows.cuh"

namespace kgscore::cuda {

constexpr int kWarpRows = 16;
// WeightedSums takes columns in groups of this many, which gives the tensor cores four independent sums to work on.
constexpr int kGroupColumns = 32;

__host__ KG_INLINE constexpr int parts_of(Format format) { return format == Format::split ? 2 : 1; }
__host__ KG_INLINE constexpr Dtype dtype_of(Format format) {
  return format == Format::bfloat16 ? Dtype::bfloat16 : Dtype::float16;
}

// The power of two that a row is divided by, so that its largest element lands in [2^14, 2^15): the top of float16.
KG_INLINE float float16_scale(float largest, float least = 0x1p-100f, float most = 0x1p127f) {
  return as_floats(as_bits(fminf(fmaxf(largest, least), most)) & 0x7f800000u) * 0x1p-14f;
}
KG_INLINE float inverse_of_scale(float scale) { return as_floats(0x7f000000u - as_bits(scale)); }  // exact

// The length of a row's record in Codes.
__host__ KG_INLINE int64_t code_words(int64_t width) {
  return kSummaryWords + ceil_div(width, kCodeStep) * kCodeStep / 2;
}

// What rounding four numbers to the float16s in `high` has lost, as four more float16s.
KG_INLINE uint2 remainders(const Quad& x, uint2 high) {
  return narrow(Dtype::float16, fma(-1, widen(Dtype::float16, high), x));
}

// Some rows in shared memory. Each has its high parts, then any low ones, then 16 spare bytes, which put the eight rows
// that `ldmatrix` reads together into different banks.
template <Format kFormat> struct StagedRows {
  char* data;
  int columns;  // a multiple of kGroupColumns

  __host__ KG_INLINE static constexpr int stride_for(int columns) { return 2 * parts_of(kFormat) * columns + 16; }
  KG_INLINE char* at(int row, int col, int part) const {
    return data + row * stride_for(columns) + 2 * (part * columns + col);
  }

  // Starts to copy `count` rows of up to kMaxColumns, with zeros past the source's edges. They are there after
  // `finish_copies` and a barrier.
  template <int kMaxColumns = kMaxFusedWidth>
  KG_INLINE void start_copy(const RoundedRows& from, int64_t first_row, int count, int64_t first_col = 0) const {
    constexpr int kRowThreads = smaller(kMaxColumns / 8, 8);  // eight read 128 contiguous bytes
    const unsigned thread = fresh_thread_index();
    const int col = thread % kRowThreads * 8, rows = smaller<int64_t>(from.rows - first_row, count);
    const int present = smaller<int64_t>(from.cols - first_col, columns) - col;
#pragma unroll 1
    for (int row = thread / kRowThreads; row < count; row += blockDim.x / kRowThreads) {
      for (int part = 0; part < parts_of(kFormat); ++part) {
        const uint16_t* source =
            pinned(from.data + (first_row + row) * from.stride + part * from.cols + first_col + col);
        for (int i = 0; i < kMaxColumns; i += 8 * kRowThreads) {
          if (i < columns - col) start_copy_16(at(row, col, part) + 2 * i, source + i, row < rows && i < present);
        }
      }
    }
  }

  // The 16 x 16 numbers from (row, col) on, as the left side of a product.
  KG_INLINE uint4 left(int row, int col, int part) const { return load_matrices<false>(by_halves(row, col, part)); }

  // The same numbers as two right operands, (x, y) and (z, w), of eight rows each, for a sum along the columns.
  KG_INLINE uint4 right_along_columns(int row, int col, int part) const {
    const unsigned lane = lane_index();
    return load_matrices<false>(at(row + lane % 8 + lane / 16 * 8, col + lane / 8 % 2 * 8, part));
  }

  // The same numbers as two right operands of eight columns each, for a sum along the rows.
  KG_INLINE uint4 right_along_rows(int row, int col, int part) const {
    return load_matrices<true>(by_halves(row, col, part));
  }

 private:
  KG_INLINE char* by_halves(int row, int col, int part) const {
    return at(row + lane_index() % 16, col + lane_index() / 16 * 8, part);
  }
};

// One thread's share of a warp's 16 x kStep floats. It covers two rows, `half` 0 and 1, which it shares with the other
// three lanes of its group of four.
template <int kStep> struct WarpTile {
  float at[kStep / 8][4];

  KG_INLINE static int row_of(int half, unsigned thread = threadIdx.x) {
    return thread / kWarp * kWarpRows + thread % kWarp / 4 + 8 * half;
  }

  // The thread of the block that holds a row's column, and that value's place in the order of `for_each`.
  KG_INLINE static int owner_of(unsigned row, unsigned col) {
    return row / kWarpRows * kWarp + row % 8 * 4 + col % 8 / 2;
  }
  KG_INLINE static int place_of(unsigned row, unsigned col) { return col / 8 * 4 + row / 8 % 2 * 2 + col % 2; }

  // Calls visit(value, half, column).
  template <class Visit> KG_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) visit(at[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
  }
};

KG_INLINE uint4 joined(uint2 a, uint2 b) { return {a.x, a.y, b.x, b.y}; }
KG_INLINE uint2 half_of(const uint4& right, int i) { return i ? uint2{right.z, right.w} : uint2{right.x, right.y}; }

// The dot products of this warp's rows of `resident` with the first kStep rows of `streamed`, over `width` columns.
// Exchanging the two operands and flipping kSwapped gives the same bits.
template <int kStep, bool kSwapped, Format kFormat>
KG_INLINE WarpTile<kStep> row_products(const StagedRows<kFormat>& resident, const StagedRows<kFormat>& streamed,
                                       int width) {
  constexpr bool kSplit = kFormat == Format::split;
  const int first_row = threadIdx.x / kWarp * kWarpRows;
  WarpTile<kStep> tile = {}, small = {};
  auto add_16_columns = [&](int col) {
    const uint4 left = resident.left(first_row, col, 0), left_low = kSplit ? resident.left(first_row, col, 1) : left;
#pragma unroll
    for (int row = 0; row < kStep; row += 16) {
      const uint4 right = streamed.right_along_columns(row, col, 0);
      const uint4 right_low = kSplit ? streamed.right_along_columns(row, col, 1) : right;
      for (int i = 0, n = row / 8; i < 2; ++i, ++n) {
        if constexpr (kSplit) {
          float high[4] = {};
          mma<false>(high, left, half_of(right, i));
          if (!kSwapped) mma<false>(small.at[n], left_low, half_of(right, i));
          mma<false>(small.at[n], left, half_of(right_low, i));
          if (kSwapped) mma<false>(small.at[n], left_low, half_of(right, i));
          for (int j = 0; j < 4; ++j) tile.at[n][j] += high[j];
        } else {
          mma<kFormat == Format::bfloat16>(tile.at[n], left, half_of(right, i));
        }
      }
    }
  };
  // Unrolled, every address is a constant offset from a register.
#pragma unroll
  for (int col = 0; col < kMaxFusedWidth; col += 32) {
    if (col + 16 >= width) break;
    add_16_columns(col), add_16_columns(col + 16);
  }
  if (const unsigned last = width - 1; last % 32 < 16) add_16_columns(last / 32 * 32);
  // An infinite element has made the small products NaN, though the true sum may be infinite.
#pragma unroll
  for (int i = 0; kSplit && i < kStep / 2; ++i) {
    float& sum = tile.at[i / 4][i % 4];
    sum += abs(sum) < INFINITY ? small.at[i / 4][i % 4] : 0;
  }
  return tile;
}

// A warp's sums of weighted rows: 16 x kMaxFusedWidth floats, which take half of its registers.
//
// Weights can have any size, and float16 has little range. So each row of sums is kept divided by a power of two that
// follows its largest weight so far, and is rescaled when that weight grows. A weight loses digits only if it is 2^28
// times smaller than the largest.
template <Format kFormat> class WeightedSums {
 public:
  // Multiplies each row's sums by its `decay`, and adds the weighted streamed rows. right(k, col, part) gives the
  // streamed rows from k on, at the 16 columns from `col` on.
  template <int kStep, class Right>
  KG_INLINE void add(WarpTile<kStep>& weights, float (&decay)[2], int width, Right right) {
    if constexpr (kScaled) rescale(weights, decay);
    if (__ballot_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) {
      sums_.for_each([&](float& sum, int half, int) { sum *= decay[half]; });
    }
    uint4 high[kStep / 16], low[kStep / 16];
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      const float *a = weights.at[2 * k], *b = weights.at[2 * k + 1];
      const Quad first{{a[0], a[1], a[2], a[3]}}, second{{b[0], b[1], b[2], b[3]}};
      const uint2 first_high = narrow(dtype_of(kFormat), first), second_high = narrow(dtype_of(kFormat), second);
      high[k] = joined(first_high, second_high);
      if (kFormat == Format::split) low[k] = joined(remainders(first, first_high), remainders(second, second_high));
    }
#pragma unroll
    for (int group = 0; group < kMaxFusedWidth; group += kGroupColumns) {
      if (group >= width) break;
#pragma unroll
      for (int i = 0; i < kStep / 16 * (kGroupColumns / 16); ++i) {
        const int k = i / (kGroupColumns / 16), col = group + i % (kGroupColumns / 16) * 16;
        const uint4 rows = right(16 * k, col, 0), rows_low = kFormat == Format::split ? right(16 * k, col, 1) : rows;
        for (int j = 0; j < 2; ++j) {
          add_product(sums_.at[col / 8 + j], high[k], low[k], half_of(rows, j), half_of(rows_low, j));
        }
      }
    }
  }

  // The half whose sums `for_each_quad` gives this thread.
  KG_INLINE static int output_half() { return lane_index() % 2; }

  // Calls visit(col, sums) for runs of four columns below `width`, which can be written in one access. Neighbouring
  // lanes trade two columns of one row for two of the other, so the whole warp must call this.
  template <class Visit> KG_INLINE void for_each_quad(int width, bool row_exists, Visit visit) const {
    const bool odd = output_half();
    const float row_scale = !kScaled ? 1 : float16_scale(odd ? largest_[1] : largest_[0]);
#pragma unroll
    for (int n = 0; n < kMaxFusedWidth / 8; ++n) {
      if (8 * n >= width) break;
      const float* sum = sums_.at[n];
      const float first = __shfl_xor_sync(kAllLanes, odd ? sum[0] : sum[2], 1);
      const float second = __shfl_xor_sync(kAllLanes, odd ? sum[1] : sum[3], 1);
      const int col = 8 * n + lane_index() % 4 / 2 * 4;
      const Quad sums{{odd ? first : sum[0], odd ? second : sum[1], odd ? sum[2] : first, odd ? sum[3] : second}};
      if (row_exists && col < width) visit(col, row_scale * sums);
    }
  }

 private:
  static constexpr bool kScaled = kFormat != Format::bfloat16;

  // Updates each row's scale for these weights, divides the weights by it, and folds the change of scale into `decay`.
  template <int kStep> KG_INLINE void rescale(WarpTile<kStep>& weights, float (&decay)[2]) {
    float largest[2] = {largest_[0] * decay[0], largest_[1] * decay[1]}, inverse[2];
    weights.for_each([&](float weight, int half, int) { largest[half] = fmaxf(largest[half], abs(weight)); });
    for (int half = 0; half < 2; ++half) {
      const float before = float16_scale(largest_[half]);
      largest_[half] = warp_max(largest[half], 4);
      inverse[half] = inverse_of_scale(float16_scale(largest_[half]));
      decay[half] = decay[half] * inverse[half] * before;
    }
    weights.for_each([&](float& weight, int half, int) { weight *= inverse[half]; });
  }

  KG_INLINE static void add_product(float (&sums)[4], const uint4& left, const uint4& left_low, uint2 right,
                                    uint2 right_low) {
    if constexpr (kFormat == Format::split) {
      float part[4] = {};
      mma<false>(part, left_low, right), mma<false>(part, left, right_low), mma<false>(part, left, right);
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else {
      mma<!kScaled>(sums, left, right);
    }
  }

  WarpTile<kMaxFusedWidth> sums_ = {};
  float largest_[2] = {};
};

}  // namespace kgscore::cuda
