// What the kernels of losses.cu and of fused_loss.cu share: joining partial sums, in a fixed order, into the loss.
#pragma once

#include "rows.cuh"

#include "../math/losses.h"

namespace kgscore::cuda {

// CUDA's own exponential is good to two units in the last place, in under half the instructions of math/elementary.h's.
struct CudaExp {
  KG_INLINE float operator()(float x) const { return expf(x); }
};

// Every lane gets the sums of its group of `width` lanes.
KG_INLINE BceSums warp_join(BceSums part, int width = kWarp) { return {warp_sum(part.sum, width)}; }
KG_INLINE SoftmaxSums warp_join(SoftmaxSums part, int width = kWarp) {
  part.raise_max<float>(warp_max(static_cast<float>(part.max_score), width));
  return {part.max_score, warp_sum(part.sum, width), warp_sum(part.mass, width), warp_sum(part.gap, width)};
}

// A thread for each query joins its slots, and writes the Loss's outputs that are not null. A scalar loss needs a
// launch of one block.
template <class Sums> __global__ void finish_loss_kernel(LossChunk op, int64_t threads, double num_queries) {
  const Loss& loss = op.loss;
  double total = 0, weights = 0;
  for (int64_t row = global_thread(); row < op.chunk.values.rows; row += threads) {
    const Sums* slots = reinterpret_cast<const Sums*>(op.partial_sums) + row * op.slots;
    Sums sums = slots[0];
    for (int64_t slot = 1; slot < op.slots; ++slot) sums += slots[slot];
    if (loss.sums) reinterpret_cast<Sums*>(loss.sums)[row] = sums;
    if (!loss.value.data) continue;
    const double weight = query_weight(loss, row), row_loss = weight == 0 ? 0 : weight * sums.loss();
    total += row_loss, weights += weight;
    if (loss.value.per_query) loss.value.data[row] = row_loss;
  }
  if (!loss.value.data || loss.value.per_query) return;
  auto& of_warps = shared_as<double[2][kWarps]>();
  total = warp_sum(total), weights = warp_sum(weights);
  if (lane_index() == 0) of_warps[0][threadIdx.x / kWarp] = total, of_warps[1][threadIdx.x / kWarp] = weights;
  __syncthreads();
  total = warp_sum(lane_index() < kWarps ? of_warps[0][lane_index()] : 0);
  weights = warp_sum(lane_index() < kWarps ? of_warps[1][lane_index()] : 0);
  if (threadIdx.x > 0) return;
  const double mean_factor = loss.is_mean ? num_queries / weights : 1;
  *loss.value.data = loss.scale * mean_factor * total;
  if (loss.value.mean_factor) *loss.value.mean_factor = weights == 0 ? 0 : mean_factor;
}

template <class Sums> void finish_loss(const LossChunk& op, Stream stream) {
  const LossValue& value = op.loss.value;
  if (!op.last || !(value.data || op.loss.sums)) return;
  const int64_t blocks = value.data && !value.per_query ? 1 : ceil_div(op.chunk.values.rows, kThreads);
  launch(finish_loss_kernel<Sums>, blocks, sizeof(double[2][kWarps]), stream, op, blocks * kThreads,
         op.chunk.values.rows);
}

}  // namespace kgscore::cuda
