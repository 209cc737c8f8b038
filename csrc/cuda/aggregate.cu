// out[v] = relu?(bias + sum over the edges u -> v of factor * weight * pull(own[v], x[u])), where the dot metric's
// pull is x[u] itself; and edge_scores, the metric of each edge's two rows. Nothing of size edges x d exists.
//
// A thread sums four columns of one node, in the edges' order. A warp spans a row, or several narrow ones.
#include "rows.cuh"

#include "../math/adjacency.h"

namespace kgscore::cuda {
namespace {

// Gathers in flight for each thread.
constexpr int kBatch = 4;

// The threads that share a row: a power of two up to a warp, and whole warps beyond.
int64_t threads_per_row(int64_t width) {
  const int64_t quads = ceil_div(width, 4);
  int64_t threads = 1;
  while (threads < smaller<int64_t>(quads, kWarp)) threads *= 2;
  return ceil_div(quads, threads) * threads;
}

struct Operands {
  Adjacency graph;
  Rows x, own, out, partials;
  const float *weights, *bias;
  bool relu;
  int64_t row_threads;
};

template <class Metric>
KG_INLINE void add_edges(const Operands& in, int64_t begin, int64_t end, int64_t col, const Quad& own, Quad& sum) {
  for (int64_t first = begin; first < end; first += kBatch) {
    int32_t neighbours[kBatch];
    float factors[kBatch];
    uint4 bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t edge = smaller(first + i, end - 1);
      neighbours[i] = first + i < end ? in.graph.neighbours[edge] : -1;
      factors[i] = edge_factor(in.graph, in.weights, edge);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      bits[i] = neighbours[i] < 0 ? make_uint4(0, 0, 0, 0) : in.x.fetch(in.x.row_at(neighbours[i]), col);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (neighbours[i] < 0) continue;
      pull_quad<Metric>(sum, factors[i], own, in.x.convert(bits[i]));
    }
  }
}

template <class Metric> __global__ void __launch_bounds__(kThreads, 3) sum_segments_kernel(Operands in) {
  const int64_t segment = global_thread() / in.row_threads, col = global_thread() % in.row_threads * 4;
  if (segment >= in.partials.rows || col >= in.x.cols || !Segments<kSegmentEdges>::is_whole(in.graph, segment)) return;
  const int64_t begin = segment * kSegmentEdges;
  Quad sum = {};
  add_edges<Metric>(in, begin, begin + kSegmentEdges, col, in.own.read_quad(node_of(in.graph, begin), col), sum);
  in.partials.write_quad(segment, col, sum);
}

template <class Metric> __global__ void __launch_bounds__(kThreads, 3) sum_nodes_kernel(Operands in) {
  const int64_t node = global_thread() / in.row_threads, col = global_thread() % in.row_threads * 4;
  if (node >= in.graph.num_nodes || col >= in.x.cols) return;
  const int64_t begin = in.graph.offsets[node], end = in.graph.offsets[node + 1];
  const Segments<kSegmentEdges> whole(begin, end);
  const Quad own = in.own.read_quad(node, col);
  Quad sum = {};
  add_edges<Metric>(in, begin, whole.first < whole.last ? whole.first * kSegmentEdges : end, col, own, sum);
  if (whole.first < whole.last) {
    add_edges<Metric>(in, whole.last * kSegmentEdges, end, col, own, sum);
    // A node of degree 1,000,000 has 8,000 partial sums, too many to add in float32.
    double totals[4] = {};
    const float* partials = static_cast<const float*>(in.partials.data) + col;
#pragma unroll 4
    for (int64_t segment = whole.first; segment < whole.last; ++segment) {
      const Quad partial = load_quad(partials + segment * in.partials.cols);
#pragma unroll
      for (int c = 0; c < 4; ++c) totals[c] += partial.at[c];
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) sum.at[c] += totals[c];
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const float value = sum.at[c] + (in.bias && col + c < in.x.cols ? in.bias[col + c] : 0);
    sum.at[c] = in.relu && value < 0 ? 0 : value;
  }
  in.out.write_quad(node, col, sum);
}

// A warp takes 32 edges. Each lane looks one up, and then groups of `group` lanes score them in turn.
template <class Metric>
__global__ void __launch_bounds__(kThreads, 4)
    edge_scores_kernel(Adjacency graph, Rows own, Rows other, float* out, int group) {
  const int64_t edge = global_thread();
  const bool exists = edge < graph.num_edges;
  const int32_t node = exists ? node_of(graph, edge) : 0, neighbour = exists ? graph.neighbours[edge] : -1;
  const int place = lane_index() % group;
  float result = 0;
  for (int turn = 0; turn < group; ++turn) {
    const int holder = lane_index() - place + turn;
    const int32_t own_row = __shfl_sync(kAllLanes, node, holder), other_row = __shfl_sync(kAllLanes, neighbour, holder);
    float sum = 0;
    for (int64_t col = 4 * place; other_row >= 0 && col < own.cols; col += 4 * group) {
      sum = accumulate_quad<Metric>(sum, own.read_quad(own_row, col), other.read_quad(other_row, col));
    }
    sum = warp_sum(sum, group);
    if (place == turn) result = Metric::finish(sum);
  }
  if (exists) out[user_position(graph, edge)] = neighbour < 0 ? -INFINITY : edge_factor(graph, nullptr, edge) * result;
}

}  // namespace

int aggregate(const Adjacency& graph, const Aggregate& op, float* partials, Stream stream) {
  const Rows partial_rows = float_rows(partials, graph.num_edges / kSegmentEdges, ceil_div(op.x.cols, 4) * 4);
  const Operands in{graph,        Rows(op.x),   Rows(op.own),
                    Rows(op.out), partial_rows, op.weights,
                    op.bias,      op.relu,      threads_per_row(op.x.cols)};
  return with_metric(op.metric, [&](auto metric) {
    using Metric = decltype(metric);
    const int error =
        launch(sum_segments_kernel<Metric>, ceil_div(partial_rows.rows * in.row_threads, kThreads), 0, stream, in);
    return error
               ? error
               : launch(sum_nodes_kernel<Metric>, ceil_div(graph.num_nodes * in.row_threads, kThreads), 0, stream, in);
  });
}

int edge_scores(const Adjacency& graph, const EdgeScores& op, Stream stream) {
  // Eight lanes read 128 contiguous bytes; more would only lengthen the reduction.
  const int group = smaller<int64_t>(threads_per_row(op.own.cols > 0 ? op.own.cols : 1), 8);
  return with_metric(op.metric, [&](auto metric) {
    return launch(edge_scores_kernel<decltype(metric)>, ceil_div(graph.num_edges, kThreads), 0, stream, graph,
                  Rows(op.own), Rows(op.other), op.out, group);
  });
}

}  // namespace kgscore::cuda
