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

constexpr int kLaneValues = 8;

// A warp per segment of a row. The output may be the input, so all of a lane's loads come before its stores.
__global__ void finish_scores_kernel(ScoreChunk chunk, ScoreWriter out, Divisor segments) {
  const auto [query, segment] = segments.divide(global_warp());
  if (query >= out.scores.rows) return;
  const float* values = static_cast<const float*>(chunk.values.data) + query * chunk.values.row_stride;
  WarpScores<kLaneValues> row{query, segment * kLaneValues * kWarp, {}, {}};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    row.live[i] = row.entity(i) < out.scores.cols;
    if (row.live[i]) row.scores[i] = add_bias(values[row.entity(i)], value_or(chunk.bias, row.entity(i), 0));
  }
  out(row);
}

}  // namespace

void score(const Slice& slice, const Score& op, Stream stream) {
  with_distance(slice.metric, [&]<class Metric>(Metric) {
    sweep<Metric>(slice, IdSets{}, ScoreWriter{op.activation, Rows(op.scores)}, stream);
  });
}

void finish_scores(const ScoreChunk& chunk, const Score& op, Stream stream) {
  const int64_t segments = ceil_div(op.scores.cols, kLaneValues * kWarp);
  launch(finish_scores_kernel, ceil_div(op.scores.rows * segments, kWarps), 0, stream, chunk,
         ScoreWriter{op.activation, Rows(op.scores)}, segments);
}

}  // namespace kgscore::cuda
