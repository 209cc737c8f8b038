// out = left * right, with float32's accuracy, from three float16 products on the tensor cores. It stands in for
// cuBLAS where rows are too wide for the fused loss kernels.
//
// `left` is float32 with any strides, and is split in registers. A block computes kSplitRows rows by kMaxFusedWidth
// columns of one partial sum.
#include "tensor_tile.cuh"

namespace kgscore::cuda {
namespace {

constexpr int kStep = 32;
static_assert(kSplitRows == kWarps * kWarpRows);
using Staged = StagedRows<Format::split>;

template <bool kTransposed> __host__ KG_INLINE int stage_bytes() {
  return kTransposed ? kMaxFusedWidth * Staged::stride_for(kStep) : kStep * Staged::stride_for(kMaxFusedWidth);
}

// Splitting turns an infinite product into NaN. This recomputes such an element as a plain float32 sum.
KG_INLINE float plain_element(const SplitProduct& op, int64_t row, int64_t col) {
  const float* left = static_cast<const float*>(op.left.data) + row * op.left.row_stride;
  const uint16_t* right = op.right.data + col * op.right.stride;
  float sum = 0;
#pragma unroll 1
  for (int64_t k = 0; k < op.left.cols; ++k) {
    sum = fma(left[k * op.left.col_stride], widen(Dtype::float16, right[k]) * op.right.row_scales[col], sum);
  }
  return sum;
}

template <bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1) split_product_kernel(SplitProduct op, Rows out) {
  const int64_t rows = op.left.rows, down = ceil_div(rows, kSplitRows), across = ceil_div(out.cols, kMaxFusedWidth);
  const int64_t first_row = blockIdx.x % down * kSplitRows, first_col = blockIdx.x / down % across * kMaxFusedWidth;
  const int64_t part = blockIdx.x / (down * across), steps = ceil_div(op.left.cols, kStep);
  const int begin = steps * part / op.parts, end = steps * (part + 1) / op.parts;
  const int width = smaller<int64_t>(out.cols - first_col, kMaxFusedWidth);
  auto staged = [&](int step) {
    return Staged{&shared_as<char>() + step % 2 * stage_bytes<kTransposed>(), kTransposed ? kStep : kMaxFusedWidth};
  };
  auto terms_of = [&](int step) -> int { return smaller<int64_t>(op.left.cols - int64_t{step} * kStep, kStep); };

  WarpTile<kStep> next;
  auto fetch = [&](int step) {
    const int64_t first = int64_t{step} * kStep;
    if (kTransposed) {
      staged(step).template start_copy<kStep>(op.right, first_col, ceil_div(width, kGroupColumns) * kGroupColumns,
                                              first);
    } else {
      staged(step).start_copy(op.right, first, kStep, first_col);
    }
    next.for_each([&](float& weight, int half, int k) {
      const int64_t row = smaller(first_row + next.row_of(half), rows - 1);
      const float* left =
          static_cast<const float*>(op.left.data) + row * op.left.row_stride + first * op.left.col_stride;
      weight = k < terms_of(step) ? left[k * op.left.col_stride] : 0;
    });
  };
  WeightedSums<Format::split> sums;
  if (begin < end) fetch(begin);
#pragma unroll 1
  for (int step = begin; step < end; ++step) {
    WarpTile<kStep> weights = next;
    weights.for_each([&](float& weight, int, int k) {
      if (!kTransposed && k < terms_of(step)) weight *= op.right.row_scales[int64_t{step} * kStep + k];
    });
    finish_copies();
    __syncthreads();  // this step's rows are there, and no warp still reads the stage that the next one overwrites
    if (step + 1 < end) fetch(step + 1);
    float decay[2] = {1, 1};
    const Staged right = staged(step);
    sums.add(weights, decay, width, [&](int k, int col, int low) {
      return kTransposed ? right.right_along_columns(col, k, low) : right.right_along_rows(k, col, low);
    });
  }

  const int64_t row = first_row + next.row_of(sums.output_half());
  char* out_row = out.row_at(part * rows + row);
  bool unordered = false;
  sums.for_each_quad(width, row < rows, [&](int col, Quad quad) {
    if constexpr (kTransposed) {
      quad = quad * from_columns([&](int i) { return col + i < width ? op.right.row_scales[first_col + col + i] : 0; });
      for (const float sum : quad.at) unordered |= sum != sum;
    } else if (op.add) {
      quad = quad + out.load(out_row, first_col + col);
    }
    out.store(out_row, first_col + col, quad);
  });
  for (int col = 0; kTransposed && unordered && col < width; ++col) {
    const bool is_this_lanes = col % 8 / 4 == lane_index() % 4 / 2;
    if (is_this_lanes && out.read(row, first_col + col) != out.read(row, first_col + col)) {
      out.write(row, first_col + col, plain_element(op, row, first_col + col));
    }
  }
}

}  // namespace

void split_product(const SplitProduct& op, Stream stream) {
  if (op.transposed && (op.add || op.parts != 1)) throw Failure{cudaErrorInvalidValue};
  const int64_t blocks = ceil_div(op.left.rows, kSplitRows) * ceil_div(op.out.cols, kMaxFusedWidth) * op.parts;
  launch(op.transposed ? split_product_kernel<true> : split_product_kernel<false>, blocks,
         2 * (op.transposed ? stage_bytes<true>() : stage_bytes<false>()), stream, op, Rows(op.out));
}

}  // namespace kgscore::cuda
