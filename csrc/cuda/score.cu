// scores[b, n] = activation(metric(queries[b], entities[n]) + bias[n]). Distances come from the tile kernel; dot
// products come from torch.mm, and only their bias and activation are applied here.
#include "sweep.cuh"

#include "../math/losses.h"

namespace kgscore::cuda {
namespace {

struct ScoreWriter {
  Activation activation;
  Rows scores;

  KG_INLINE void pair(int64_t query, int64_t entity, float score) const {
    scores.write(query, entity, activate(activation, score));
  }

  template <int kScores> KG_INLINE void operator()(const WarpScores<kScores>& row) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (row.live[i]) pair(row.query, row.entity(i), row.scores[i]);
    }
  }
};

// A warp per segment of a row. The output may be the input, so all of a lane's loads come before its stores.
__global__ void finish_scores_kernel(ScoreChunk chunk, ScoreWriter out) {
  constexpr int kBatch = 8;
  const int64_t segments = ceil_div(out.scores.cols, kSegmentScores), row = global_warp() / segments;
  if (row >= out.scores.rows) return;
  const float* values = static_cast<const float*>(chunk.values.data) + row * chunk.values.row_stride;
  const int64_t begin = global_warp() % segments * kSegmentScores,
                end = smaller(begin + kSegmentScores, out.scores.cols);
  for (int64_t first = begin + lane_index(); first < end; first += kBatch * kWarp) {
    float scores[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t col = first + i * kWarp;
      scores[i] = col < end ? add_bias(values[col], value_or(chunk.bias, col, 0)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarp < end) out.pair(row, first + i * kWarp, scores[i]);
    }
  }
}

}  // namespace

int score(const Slice& slice, const Score& op, Stream stream) {
  return sweep(slice, IdSets{}, ScoreWriter{op.activation, Rows(op.scores)}, stream);
}

int finish_scores(const ScoreChunk& chunk, const Score& op, Stream stream) {
  const int64_t warps = op.scores.rows * ceil_div(op.scores.cols, kSegmentScores);
  return launch(finish_scores_kernel, ceil_div(warps, kWarps), 0, stream, chunk,
                ScoreWriter{op.activation, Rows(op.scores)});
}

}  // namespace kgscore::cuda
