// Rounds rows for the tensor cores, a warp to a row; kernels.h gives the layouts.
//   round_rows  to bfloat16, or to one or two float16s, for the fused losses and the split product
//   prepare     to float16 for the screen, measuring what that loses. Float16 keeps three more bits than bfloat16,
//               which leaves several times fewer pairs undecided.
// Float16 has little range, so each row is first divided by a power of two.
#include "tensor_tile.cuh"

#include "../math/bounds.h"

namespace kgscore::cuda {
namespace {

// Calls visit(col, four columns) for this lane's part of a row that is padded with zeros to `padded` columns.
template <class Visit> KG_INLINE void for_each_quad(const Rows& rows, int64_t row, int padded, Visit visit) {
  const char* from = rows.row_at(row);
#pragma unroll 1
  for (int col = 4 * lane_index(); col < padded; col += 4 * kWarp) visit(col, rows.load(from, col));
}

// Every lane gets the largest magnitude in the row.
KG_INLINE float row_extent(const Rows& rows, int64_t row) {
  float extent = 0;
  for_each_quad(rows, row, rows.cols, [&](int, Quad x) {
    for (const float element : x.at) extent = fmaxf(extent, abs(element));
  });
  return warp_max(extent);
}

__global__ void round_rows_kernel(Rows rows, Floats bias, Format format, RoundedRows out) {
  const int64_t row = global_warp();
  if (row >= rows.rows) return;
  const float scale = format == Format::bfloat16 ? 1 : float16_scale(row_extent(rows, row));
  // A masked row becomes zeros. Otherwise it could round to infinity, and its weights of 0 would give NaN.
  const bool masked = value_or(bias, row, 0) == -INFINITY;
  if (lane_index() == 0) out.row_scales[row] = scale;
  for_each_quad(rows, row, out.cols, [&](int col, Quad x) {
    x = masked ? Quad{} : inverse_of_scale(scale) * x;
    uint16_t* to = out.data + row * out.stride + col;
    const uint2 high = narrow(dtype_of(format), x);
    store_global(to, high);
    if (format == Format::split) store_global(to + out.cols, remainders(x, high));
  });
}

__global__ void prepare_kernel(Rows rows, float* codes, int words) {
  const int64_t row = global_warp();
  if (row >= rows.rows) return;
  float* record = codes + row * words;
  // The limits keep the product of two scales and a sum within float32. kTiny covers the error of a smaller row, and a
  // larger row's pairs are always rescored.
  const float scale = float16_scale(row_extent(rows, row), 0x1p-46f, 0x1p60f);
  float squared_norm = 0, squared_error = 0;
  for_each_quad(rows, row, 2 * (words - kSummaryWords), [&](int col, Quad x) {
    const uint2 code = narrow(Dtype::float16, inverse_of_scale(scale) * x);
    const Quad error = fma(-scale, widen(Dtype::float16, code), x);
    squared_norm = accumulate_quad<Dot>(squared_norm, x, x);
    squared_error = accumulate_quad<Dot>(squared_error, error, error);
    store_global(record + kSummaryWords + col / 2, code);
  });
  squared_norm = warp_sum(squared_norm), squared_error = warp_sum(squared_error);
  const Summary<float> summary = summarise(sqrt(squared_norm), sqrt(squared_error), squared_norm, slack_for(rows.cols));
  if (lane_index() == 0) store_quad(record, {{summary.norm_bound, summary.error, summary.base, scale}});
}

}  // namespace

void round_rows(const Matrix& rows, const Floats& bias, Format format, const RoundedRows& out, Stream stream) {
  launch(round_rows_kernel, ceil_div(rows.rows, kWarps), 0, stream, Rows(rows), bias, format, out);
}

int64_t record_words(int64_t width, MetricKind metric) {
  const bool screens = traits_of(metric).screen_kind == ScreenKind::product && 0 < width && width <= kMaxScreenedWidth;
  return screens ? code_words(width) : 0;
}

void prepare(const Matrix& rows, float* codes, Stream stream) {
  launch(prepare_kernel, ceil_div(rows.rows, kWarps), 0, stream, Rows(rows), codes, code_words(rows.cols));
}

}  // namespace kgscore::cuda
