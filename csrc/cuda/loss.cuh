// What the two loss kernels share. A team of warps takes one query's row of a chunk of scores, and each warp takes a
// segment of kSegmentScores columns at a time. The labels come from the query's sparse ids. Sums are added in a fixed
// order, so results are reproducible.
//
// The loops over scores use only float32. A consumer GPU runs float64 operations and conversions 64 times slower, so
// they happen once for each segment.
#pragma once

#include "ids.cuh"
#include "rows.cuh"

#include "../math/losses.h"

namespace kgscore::cuda {

constexpr int kLaneQuads = kSegmentScores / (4 * kWarp);

// A lane holds kLaneQuads runs of four columns. They are all loaded at once, which hides the latency and lets the
// caller overwrite them. Columns past the end hold -inf, so they are masked like any other such score.
struct ScoreSegment {
  int64_t row, first;
  Quad scores[kLaneQuads];
  uint32_t answers;  // bit 4 * quad + i

  KG_INLINE ScoreSegment(const ScoreChunk& chunk, const Loss& loss, int64_t row, int64_t first)
      : row(row), first(first) {
    const int count = smaller<int64_t>(kSegmentScores, chunk.values.cols - first);
    const float* values = static_cast<const float*>(chunk.values.data) + row * chunk.values.row_stride + first;
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad)
      scores[quad] = offset(quad) < count ? load_quad(values + offset(quad)) : Quad{};
    auto bits_of = [&](const IdSets& sets) {
      uint32_t bits = 0;
      for_each_id(sets, row, chunk.first_id + first, count, [&](int at) {
        if (at / 4 % kWarp == lane_index()) bits |= 1u << (at / (4 * kWarp) * 4 + at % 4);
      });
      return bits;
    };
    answers = bits_of(loss.labels.answers);
    if (count == kSegmentScores && !chunk.bias.data && !loss.exclude.ids) return;
    const uint32_t excluded = bits_of(loss.exclude) & ~answers;
#pragma unroll
    for (int at = 0; at < 4 * kLaneQuads; ++at) {
      const int col = offset(at / 4) + at % 4;
      float& score = scores[at / 4].at[at % 4];
      score = col < count && !(excluded >> at & 1) ? add_bias(score, value_or(chunk.bias, first + col, 0)) : -INFINITY;
    }
  }

  KG_INLINE static int offset(int quad) { return 4 * (quad * kWarp + lane_index()); }

  // Calls visit(score, is an answer).
  template <class Visit> KG_INLINE void for_each(Visit visit) const {
#pragma unroll
    for (int at = 0; at < 4 * kLaneQuads; ++at) visit(scores[at / 4].at[at % 4], answers >> at & 1);
  }

  // Stores transform(score, is an answer) for each score, if there is an output.
  template <class Transform> KG_INLINE void map_into(const Rows& out, Transform transform) const {
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      Quad result;
#pragma unroll
      for (int i = 0; i < 4; ++i) result.at[i] = transform(scores[quad].at[i], answers >> (4 * quad + i) & 1);
      if (out.data) out.write_quad(row, first + offset(quad), result);
    }
  }
};

// Every lane gets the sums of the whole warp.
KG_INLINE BceSums warp_join(BceSums part) { return {warp_sum(part.sum)}; }
KG_INLINE SoftmaxSums warp_join(SoftmaxSums part) {
  part.raise_max<float>(warp_max(static_cast<float>(part.max_score)));
  return {part.max_score, warp_sum(part.sum), warp_sum(part.mass), warp_sum(part.gap)};
}

// A LossChunk as a kernel takes it.
struct LossLaunch {
  LossChunk op;
  Rows gradient;
  float answer, smoothing;  // the labels, narrowed on the host
  int warps;                // the warps of one block that share a row; with short rows, a block takes several

  explicit LossLaunch(const LossChunk& op)
      : op(op), gradient(op.gradient), answer(op.loss.labels.answer), smoothing(op.loss.labels.smoothing), warps(1) {
    while (warps < kWarps && warps * op.slots * kSegmentScores < op.chunk.values.cols) warps *= 2;
  }

  int64_t blocks() const { return ceil_div(op.chunk.values.rows * op.slots * warps, kWarps); }
};

// This warp's position in the team that shares a row. A warp past the last row only takes part in the barrier.
struct RowTeam {
  const LossLaunch& in;
  int64_t slot, row;  // the slot is counted over all rows
  int member, members;

  KG_INLINE explicit RowTeam(const LossLaunch& in)
      : in(in),
        slot(global_warp() / in.warps),
        row(slot / in.op.slots),
        member(global_warp() - row * in.op.slots * in.warps),
        members(in.op.slots * in.warps) {
    if (!exists() || !in.op.first) return;
    assert_well_formed(in.op.loss.labels.answers, row, member * kWarp + lane_index(), members * kWarp);
    assert_well_formed(in.op.loss.exclude, row, member * kWarp + lane_index(), members * kWarp);
  }

  KG_INLINE bool exists() const { return row < in.op.chunk.values.rows; }
  KG_INLINE float weight() const {
    return exists() ? in.op.weight * (value_or(in.op.loss.upstream, row, 1) * query_weight(in.op.loss, row)) : 0;
  }

  template <class Visit> KG_INLINE void for_each_segment(Visit visit) const {
    if (!exists()) return;
#pragma unroll 1
    for (int64_t first = member * kSegmentScores; first < in.op.chunk.values.cols; first += members * kSegmentScores) {
      visit(ScoreSegment(in.op.chunk, in.op.loss, row, first));
    }
  }

  // Joins the lanes' sums, adds them to the slot's, and returns this chunk's part. The whole block must call it, once.
  template <class Sums> KG_INLINE Sums record(Sums part) const {
    auto& of_warps = shared_as<Sums[kWarps]>();
    const int warp = threadIdx.x / kWarp, leader = warp / in.warps * in.warps;
    part = warp_join(part);
    if (lane_index() == 0) of_warps[warp] = part;
    __syncthreads();
    const Sums joined = warp_join(lane_index() < in.warps ? of_warps[leader + lane_index()] : Sums());
    if (exists() && warp == leader && lane_index() == 0) {
      Sums& stored = reinterpret_cast<Sums*>(in.op.partial_sums)[slot];
      stored = in.op.first ? joined : Sums(stored) += joined;
    }
    return joined;
  }
};

// A thread for each query joins its slots, and writes the Loss's outputs that are not null. A scalar loss needs a
// launch of one block.
template <class Sums> __global__ void finish_loss_kernel(LossChunk op, int64_t threads) {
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
  const double mean_factor = loss.is_mean ? op.chunk.values.rows / weights : 1;
  *loss.value.data = loss.scale * mean_factor * total;
  if (loss.value.mean_factor) *loss.value.mean_factor = weights == 0 ? 0 : mean_factor;
}

template <class Sums> int finish_loss(const LossChunk& op, Stream stream) {
  const LossValue& value = op.loss.value;
  if (!op.last || !(value.data || op.loss.sums)) return cudaSuccess;
  const int64_t blocks = value.data && !value.per_query ? 1 : ceil_div(op.chunk.values.rows, kThreads);
  return launch(finish_loss_kernel<Sums>, blocks, sizeof(double[2][kWarps]), stream, op, blocks * kThreads);
}

template <class Sums> int launch_loss(void (*kernel)(LossLaunch), const LossChunk& op, Stream stream) {
  const LossLaunch in(op);
  const int error = launch(kernel, in.blocks(), sizeof(Sums[kWarps]), stream, in);
  return error ? error : finish_loss<Sums>(op, stream);
}

}  // namespace kgscore::cuda
