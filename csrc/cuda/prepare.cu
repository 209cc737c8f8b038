// Rounds rows to float16 for the screen, and measures what that loses. kernels.h gives the layout.
//
// Float16 keeps three more bits than bfloat16, which leaves several times fewer pairs undecided. It has little range,
// so each row is first divided by a power of two.
#include "tensor_tile.cuh"

#include "../math/bounds.h"

namespace kgscore::cuda {
namespace {

// A warp per row.
__global__ void prepare_kernel(Rows rows, float* codes) {
  const int64_t row = global_warp(), words = code_words(rows.cols);
  if (row >= rows.rows) return;
  float* record = codes + row * words;
  // The limits keep the product of two scales and a sum within float32. kTiny covers the error of a smaller row, and a
  // larger row's pairs are always rescored.
  const float scale = float16_scale(row_extent(rows, row), 0x1p-46f, 0x1p60f), inverse = 1 / scale;
  float squared_norm = 0, squared_error = 0;
  for (int word = kSummaryWords + 2 * lane_index(); word < words; word += 2 * kWarp) {
    const Quad x = rows.read_quad(row, 2 * (word - kSummaryWords));
    uint32_t halves[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves[i] = narrow(Dtype::float16, x.at[i] * inverse);
      const float error = fma(-scale, widen(Dtype::float16, halves[i]), x.at[i]);
      squared_norm = fma(x.at[i], x.at[i], squared_norm), squared_error = fma(error, error, squared_error);
    }
    *reinterpret_cast<uint2*>(record + word) = make_uint2(halves[0] | halves[1] << 16, halves[2] | halves[3] << 16);
  }
  squared_norm = warp_sum(squared_norm), squared_error = warp_sum(squared_error);
  const Summary<float> summary = summarise(sqrt(squared_norm), sqrt(squared_error), squared_norm, slack_for(rows.cols));
  if (lane_index() == 0) store_quad(record, {{summary.norm_bound, summary.error, summary.base, scale}});
}

}  // namespace

int64_t record_words(int64_t width, MetricKind metric) {
  const bool screens = traits_of(metric).screen_kind == ScreenKind::product && 0 < width && width <= kMaxScreenedWidth;
  return screens ? code_words(width) : 0;
}

int prepare(const Matrix& rows, float* codes, Stream stream) {
  return launch(prepare_kernel, ceil_div(rows.rows, kWarps), 0, stream, Rows(rows), codes);
}

}  // namespace kgscore::cuda
