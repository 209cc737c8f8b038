// The gradients of a distance, from the gradient G of a chunk of scores. With `self` the queries and `other` the
// entities, and then the reverse:
//   out[i] = sum over j of G[i, j] d metric(self[i], other[j]) / d self[i]
// Each part of the output is written by one block, so there are no atomics, and nothing of size B x N x d exists.
//
// For L2, with W = G / distance, that is W other - sum(W) self. Python leaves the product to cuBLAS. The formula would
// cancel for near pairs (see L2 in math/metrics.h), so `split_near_pairs` first takes them out of W. The kernel here
// adds their gradients directly, along with the second term. It skips the patches that have no near pair, which is
// usually all of them.
#include "rows.cuh"

namespace kgscore::cuda {
namespace {

__host__ KG_INLINE int64_t query_patches(const Matrix& pairs) { return ceil_div(pairs.rows, kPatchQueries); }
__host__ KG_INLINE int64_t entity_patches(const Matrix& pairs) { return ceil_div(pairs.cols, kPatchEntities); }

// A warp per patch, whose lanes take four columns each.
__global__ void split_near_pairs_kernel(Rows queries, Rows gradient, Rows values, NearPairs near) {
  static_assert(kPatchEntities == 4 * kWarp);
  const int64_t patch = global_warp(), down = patch / entity_patches(values), across = patch % entity_patches(values);
  if (down >= query_patches(values)) return;
  const int64_t first_row = down * kPatchQueries, col = across * kPatchEntities + 4 * lane_index();
  Quad entity_sums = {};
  bool flagged = false;
  for (int64_t row = first_row; row < smaller(first_row + kPatchQueries, values.rows); ++row) {
    const Quad value = values.read_quad(row, col);
    Quad far = gradient.read_quad(row, col), close;
    float norm = 0, query_sum = 0;
    for (int64_t k = lane_index(); k < queries.cols; k += kWarp)
      norm = fma(queries.read(row, k), queries.read(row, k), norm);
    norm = warp_sum(norm);
    bool any_near = false;
    for (int i = 0; i < 4; ++i) {
      // A pair at distance 0 has no gradient, and nor has a column past the end, which reads as 0.
      const float weight = value.at[i] == 0 ? 0 : quick_divide(far.at[i], -value.at[i]);
      const bool is_near = value.at[i] != 0 && !L2::products_hold(value.at[i], norm);
      far.at[i] = is_near ? 0 : weight, close.at[i] = is_near ? weight : 0;
      any_near |= is_near, query_sum += far.at[i], entity_sums.at[i] += far.at[i];
    }
    gradient.write_quad(row, col, far);
    query_sum = warp_sum(query_sum);
    if (lane_index() == 0) near.query_sums[across * values.rows + row] = query_sum;
    if (!flagged && __ballot_sync(kAllLanes, any_near)) {
      flagged = true;
      for (int64_t earlier = first_row; earlier < row; ++earlier) values.write_quad(earlier, col, Quad{});
    }
    if (flagged) values.write_quad(row, col, close);
  }
  for (int i = 0; i < 4; ++i) {
    if (col + i < values.cols) near.entity_sums[down * values.cols + col + i] = entity_sums.at[i];
  }
  if (lane_index() == 0) near.flags[patch] = flagged;
}

// A thread computes 4 rows x 4 columns, and two 16-byte reads of shared memory feed its 16 terms. Narrow tiles waste
// little on a width such as 200. A step takes kDepth rows of `other`.
constexpr int kDepth = 32;
static_assert(kBackwardRows == kPatchEntities && kDepth == kPatchQueries, "a step of the entities' side is one patch");

struct BackwardMemory {
  float weights[kDepth][kBackwardRows + 4];
  float other[kDepth][kBackwardColumns];
};

// One side's gradient.
struct BackwardOperands {
  Rows self, other;
  Partials out;
  const float* far_sums;  // for L2, the patches' sums of W: [num_far_sums, self.rows]
  int64_t num_far_sums;
  Rows partials = float_rows(out.data, (out.splits * self.rows), self.cols);
  int64_t depth_per_split = ceil_div(ceil_div(other.rows, std::max<int64_t>(out.splits, 1)), kDepth) * kDepth;
  int64_t blocks = ceil_div(self.cols, kBackwardColumns) * ceil_div(self.rows, kBackwardRows) * out.splits;
};

// G, as [queries, entities]. For L2 it is the near pairs' W, and only the flagged patches are read.
template <class Metric> struct ScoreGradient {
  Rows all;
  const bool* flags;

  KG_INLINE bool counts(int64_t query, int64_t entity) const {
    if constexpr (!kExpands<Metric>) return true;
    return query < all.rows && entity < all.cols &&
           flags[query / kPatchQueries * entity_patches(all) + entity / kPatchEntities];
  }
  KG_INLINE Quad read(int64_t query, int64_t entity) const {
    return counts(query, entity) ? all.read_quad(query, entity) : Quad{};
  }
};

// Rows and columns past the end are staged as zeros, whose weight of 0 adds nothing.
template <bool kForQueries, class ScoreGradient>
KG_INLINE void stage(const BackwardOperands& side, const ScoreGradient& weights, int64_t first_self,
                     int64_t first_other, int64_t first_col) {
  BackwardMemory& memory = shared_as<BackwardMemory>();
  const int thread = threadIdx.x;
  store_quad(&memory.other[thread / 8][thread % 8 * 4],
             side.other.read_quad(first_other + thread / 8, first_col + thread % 8 * 4));
#pragma unroll
  for (int part = 0; part < kDepth * kBackwardRows / (4 * kThreads); ++part) {
    if constexpr (kForQueries) {
      // Two lanes read one 32-byte sector of a row, and the padding puts their stores on different banks.
      const int i = thread / 2, j = part * 8 + thread % 2 * 4;
      const Quad quad = weights.read(first_self + i, first_other + j);
      for (int step = 0; step < 4; ++step) memory.weights[j + step][i] = quad.at[step];
    } else {
      const int j = part * kWarps + thread / kWarp, i = lane_index() * 4;
      store_quad(&memory.weights[j][i], weights.read(first_other + j, first_self + i));
    }
  }
}

template <class Metric, bool kForQueries>
KG_INLINE void side_gradient(const BackwardOperands& side, const ScoreGradient<Metric>& weights, unsigned block) {
  BackwardMemory& memory = shared_as<BackwardMemory>();
  const unsigned column_tiles = ceil_div(side.self.cols, kBackwardColumns),
                 self_tiles = ceil_div(side.self.rows, kBackwardRows);
  const int64_t first_col = int64_t{block % column_tiles} * kBackwardColumns;
  const int64_t first_self = int64_t{block / column_tiles % self_tiles} * kBackwardRows;
  const int64_t split = block / column_tiles / self_tiles;
  const int row = threadIdx.x / 8 * 4, col = threadIdx.x % 8 * 4;

  Quad self[4], sums[4] = {};
#pragma unroll
  for (int r = 0; r < 4; ++r) self[r] = side.self.read_quad(first_self + row + r, first_col + col);

  const int64_t end = smaller((split + 1) * side.depth_per_split, side.other.rows);
  for (int64_t first_other = split * side.depth_per_split; first_other < end; first_other += kDepth) {
    bool counts = !kForQueries && weights.counts(first_other, first_self);
#pragma unroll
    for (int i = 0; kForQueries && i < kBackwardRows; i += kPatchQueries)
      counts |= weights.counts(first_self + i, first_other);
    if (!counts) continue;
    __syncthreads();  // the previous step's reads are over
    stage<kForQueries>(side, weights, first_self, first_other, first_col);
    __syncthreads();
#pragma unroll 8
    for (int j = 0; j < kDepth; ++j) {
      const Quad weight = load_quad(&memory.weights[j][row]), other = load_quad(&memory.other[j][col]);
      for (int r = 0; r < 4; ++r) add_gradient_quad<Metric>(sums[r], weight.at[r], self[r], other);
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int64_t out_row = first_self + row + r;
    const bool exists = out_row < side.self.rows;
    if constexpr (kExpands<Metric>) {
      // The patches' sums are divided among the splits, and among the eight threads that have this row.
      float far = 0;
      for (int64_t i = 8 * split + col / 4; exists && i < side.num_far_sums; i += 8 * side.out.splits)
        far += side.far_sums[i * side.self.rows + out_row];
      sums[r] = fma(-warp_sum(far, 8), self[r], sums[r]);
    }
    if (exists && side.out.add && split == 0) sums[r] = sums[r] + side.partials.read_quad(out_row, first_col + col);
    if (exists) side.partials.write_quad(split * side.self.rows + out_row, first_col + col, sums[r]);
  }
}

template <class Metric>
__global__ void __launch_bounds__(kThreads, 2)
    distance_backward_kernel(BackwardOperands queries, BackwardOperands entities, ScoreGradient<Metric> weights) {
  if (blockIdx.x < queries.blocks) return side_gradient<Metric, true>(queries, weights, blockIdx.x);
  side_gradient<Metric, false>(entities, weights, blockIdx.x - queries.blocks);
}

}  // namespace

void split_near_pairs(const Matrix& queries, const Matrix& gradient, const NearPairs& near, Stream stream) {
  const int64_t patches = query_patches(gradient) * entity_patches(gradient);
  launch(split_near_pairs_kernel, ceil_div(patches, kWarps), 0, stream, Rows(queries), Rows(gradient),
         Rows(near.weights), near);
}

void distance_backward(const DistanceBackward& op, Stream stream) {
  const Rows left(op.queries), right(op.entities);
  const BackwardOperands queries{left, right, op.d_queries, op.near.query_sums, entity_patches(op.weights)};
  const BackwardOperands entities{right, left, op.d_entities, op.near.entity_sums, query_patches(op.weights)};
  with_distance(op.metric, [&]<class Metric>(Metric) {
    const ScoreGradient<Metric> weights{Rows(kExpands<Metric> ? op.near.weights : op.weights), op.near.flags};
    launch(distance_backward_kernel<Metric>, queries.blocks + entities.blocks, sizeof(BackwardMemory), stream, queries,
           entities, weights);
  });
}

}  // namespace kgscore::cuda
