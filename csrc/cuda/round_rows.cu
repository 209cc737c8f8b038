// Rounds rows for the tensor cores: to bfloat16, or to one or two float16s after dividing the row by a power of two.
// kernels.h gives the layout.
#include "tensor_tile.cuh"

namespace kgscore::cuda {
namespace {

// A warp per row.
__global__ void round_rows_kernel(Rows rows, Floats bias, Format format, RoundedRows out) {
  const int64_t row = global_warp();
  if (row >= rows.rows) return;
  const float row_scale = format == Format::bfloat16 ? 1 : float16_scale(row_extent(rows, row)),
              inverse = 1 / row_scale;
  // A masked row becomes zeros. Otherwise it could round to infinity, and its weights of 0 would give NaN.
  const bool masked = value_or(bias, row, 0) == -INFINITY;
  if (lane_index() == 0) out.row_scales[row] = row_scale;
  for (int64_t col = 4 * lane_index(); col < out.cols; col += 4 * kWarp) {
    const Quad x = masked ? Quad{} : rows.read_quad(row, col);
    const float a = x.at[0] * inverse, b = x.at[1] * inverse, c = x.at[2] * inverse, d = x.at[3] * inverse;
    const uint2 high = format == Format::bfloat16 ? uint2{round_pair<true>(a, b), round_pair<true>(c, d)}
                                                  : uint2{round_pair<false>(a, b), round_pair<false>(c, d)};
    uint16_t* to = out.data + row * out.stride + col;
    *reinterpret_cast<uint2*>(to) = high;
    if (format != Format::split) continue;
    *reinterpret_cast<uint2*>(to + out.cols) = {remainders(a, b, high.x), remainders(c, d, high.y)};
  }
}

}  // namespace

int round_rows(const Matrix& rows, const Floats& bias, Format format, const RoundedRows& out, Stream stream) {
  return launch(round_rows_kernel, ceil_div(rows.rows, kWarps), 0, stream, Rows(rows), bias, format, out);
}

int64_t tensor_core_bytes(int device) {
  // Check the PTX version of the code that the GPU runs, which may have been compiled for an older GPU.
  cudaFuncAttributes kernel;
  int bytes = 0;
  if (use_device(device) || cudaFuncGetAttributes(&kernel, round_rows_kernel) || kernel.ptxVersion < 80) return 0;
  return cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) ? 0 : bytes;
}

}  // namespace kgscore::cuda
