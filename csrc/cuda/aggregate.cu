// out[v] = relu?(bias + the combination, over the edges u -> v, of factor * weight * message), for the messages and
// combinations of math/messages.h; and a number for each edge: the metric of its two rows, or its weight's gradient.
// Nothing of size edges x d exists.
//
// A thread takes four columns of one node, in the edges' order. A warp spans a row, or several narrow ones.
#include "quads.cuh"

#include "../math/adjacency.h"

namespace kgscore::cuda {
namespace {

// Gathers in flight for each thread.
constexpr int kBatch = 4;

// In a large graph, one node or relation can have tens of thousands of whole segments (math/adjacency.h). So the
// partial sums are first merged in runs of this many segments, each run into the slot of its first segment.
constexpr int kRunSegments = 128;
constexpr int64_t kMinEdgesForRuns = 1 << 19;

// The threads that share a row: a power of two up to a warp, and whole warps beyond.
int64_t threads_per_row(int64_t width) {
  const int64_t quads = ceil_div(width, 4);
  int64_t threads = 1;
  while (threads < smaller<int64_t>(quads, kWarp)) threads *= 2;
  return ceil_div(quads, threads) * threads;
}

struct BatchedRows : Rows {
  int64_t item_bytes;

  explicit BatchedRows(const BatchedMatrix& stack)
      : Rows(stack), item_bytes(stack.item_stride * (dtype == Dtype::float32 ? 4 : 2)) {
    aligned = aligned && stack.item_stride % 4 == 0;
  }

  KG_INLINE uint4 fetch_at(int64_t item, int64_t row, int col) const {
    return fetch(static_cast<const char*>(row_at(row)) + item * item_bytes, col);
  }
};

struct Operands {
  Adjacency graph;
  BatchedRows rows[4];  // x, then Aggregate::extra
  const int32_t* ids[4];
  Rows node_rows, out, partials;  // `out` and `partials` have their rows once for each item
  const float *weights, *bias;
  bool relu, has_runs;
  float empty;
  int64_t items, row_threads;

  KG_INLINE uint4 fetch(int i, int64_t item, int64_t node, int64_t edge, int col) const {
    return rows[i].fetch_at(item, ids[i] ? ids[i][edge] : node, col);
  }
};

// A thread's batch item, column and index, in a launch that has `count` nodes, segments or runs for each item.
struct ThreadCoordinates {
  int64_t index;
  int item, col;
  bool exists;

  KG_INLINE ThreadCoordinates(const Operands& in, int64_t count) {
    const int64_t row = global_thread() / in.row_threads;
    index = row % count, item = row / count, col = global_thread() % in.row_threads * 4;
    exists = row < count * in.items && col < in.out.cols;
  }
};

template <class Combiner>
KG_INLINE void add_edges(const Operands& in, const Combiner& combiner, const ThreadCoordinates& at, int64_t node,
                         int64_t begin, int64_t end, Quad& sum) {
  constexpr int kEdges = kBatch / Combiner::kRows;
  const Quad node_row = Combiner::kReadsNodeRow ? in.node_rows.read_quad(node, at.col) : Quad{};
  for (int64_t first = begin; first < end; first += kEdges) {
    int32_t neighbours[kEdges];
    float factors[kEdges];
    uint4 bits[kEdges][Combiner::kRows] = {};
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      const int64_t edge = smaller(first + e, end - 1);
      neighbours[e] = first + e < end ? in.graph.neighbours[edge] : -1;
      factors[e] = edge_factor(in.graph, in.weights, edge);
    }
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      if (neighbours[e] < 0) continue;
      bits[e][0] = in.rows[0].fetch_at(at.item, neighbours[e], at.col);
#pragma unroll
      for (int i = 1; i < Combiner::kRows; ++i) bits[e][i] = in.fetch(i, at.item, node, first + e, at.col);
    }
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      Quad rows[Combiner::kRows];
#pragma unroll
      for (int i = 0; i < Combiner::kRows; ++i) rows[i] = in.rows[i].convert(bits[e][i]);
      if (neighbours[e] >= 0) sum = combiner.add(sum, splat<Quad>(factors[e]), rows, node_row);
    }
  }
}

KG_INLINE float* partial_at(const Operands& in, const ThreadCoordinates& at, int64_t segment) {
  const int64_t row = at.item * (in.graph.num_edges / kSegmentEdges) + segment;
  return static_cast<float*>(in.partials.data) + row * in.partials.cols + at.col;
}

// Merges the segments [first, last) into `sum`. A node of degree 1,000,000 has 8,000, too many to add in float32.
template <class Combiner>
KG_INLINE Quad merged(const Operands& in, const ThreadCoordinates& at, int64_t first, int64_t last, bool by_runs,
                      Quad sum) {
  double totals[4] = {};
#pragma unroll 4
  for (int64_t segment = first; segment < last;) {
    const Quad partial = load_quad(partial_at(in, at, segment));
    if (Combiner::kIsExtreme) sum = Combiner::merge(sum, partial);
#pragma unroll
    for (int c = 0; c < 4; ++c) totals[c] += partial.at[c];
    segment += by_runs && segment % kRunSegments == 0 && segment + kRunSegments <= last ? kRunSegments : 1;
  }
  return Combiner::kIsExtreme ? sum : from_columns([&](int c) { return static_cast<float>(sum.at[c] + totals[c]); });
}

template <class Combiner>
__global__ void __launch_bounds__(kThreads, 3) sum_segments_kernel(Operands in, Combiner combiner) {
  const ThreadCoordinates at(in, in.graph.num_edges / kSegmentEdges);
  if (!at.exists || !Segments<kSegmentEdges>::is_whole(in.graph, at.index)) return;
  const int64_t begin = at.index * kSegmentEdges;
  Quad sum = splat<Quad>(Combiner::kStart);
  add_edges(in, combiner, at, node_of(in.graph, begin), begin, begin + kSegmentEdges, sum);
  store_quad(partial_at(in, at, at.index), sum);
}

template <class Combiner> __global__ void merge_runs_kernel(Operands in) {
  const ThreadCoordinates at(in, in.graph.num_edges / (kRunSegments * kSegmentEdges));
  if (!at.exists || !Segments<kRunSegments * kSegmentEdges>::is_whole(in.graph, at.index)) return;
  const int64_t first = at.index * kRunSegments;
  store_quad(partial_at(in, at, first),
             merged<Combiner>(in, at, first, first + kRunSegments, false, splat<Quad>(Combiner::kStart)));
}

template <class Combiner>
__global__ void __launch_bounds__(kThreads, 3) sum_nodes_kernel(Operands in, Combiner combiner) {
  const ThreadCoordinates at(in, in.graph.num_nodes);
  if (!at.exists) return;
  const int64_t node = at.index, begin = in.graph.offsets[node], end = in.graph.offsets[node + 1];
  const Segments<kSegmentEdges> whole(begin, end);
  const bool is_hub = whole.first < whole.last;
  Quad sum = splat<Quad>(Combiner::kStart);
  // The edges before the whole segments, and those after them.
#pragma unroll 1
  for (int side = 0; side <= is_hub; ++side) {
    add_edges(in, combiner, at, node, side ? whole.last * kSegmentEdges : begin,
              is_hub && !side ? whole.first * kSegmentEdges : end, sum);
  }
  if (is_hub) sum = merged<Combiner>(in, at, whole.first, whole.last, in.has_runs, sum);
  if constexpr (Combiner::kIsExtreme)
    sum = has_edges(in.graph, node) ? splat<Quad>(combiner.sign) * sum : splat<Quad>(in.empty);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const float value = sum.at[c] + (in.bias && at.col + c < in.out.cols ? in.bias[at.col + c] : 0);
    sum.at[c] = in.relu && value < 0 ? 0 : value;
  }
  in.out.write_quad(at.item * in.graph.num_nodes + node, at.col, sum);
}

// The two EdgeOps of edge_scores_kernel. `add` accumulates four columns of an edge, `finish` turns the sum into the
// result, and kMissing is the result for an empty slot.
template <class Metric> struct MetricOfRows {
  static constexpr float kMissing = -INFINITY;
  Rows node_rows, neighbour_rows;

  KG_INLINE float add(float sum, int64_t, int32_t node, int32_t neighbour, int col) const {
    return accumulate_quad<Metric>(sum, node_rows.read_quad(node, col), neighbour_rows.read_quad(neighbour, col));
  }
  KG_INLINE static float finish(float sum) { return Metric::finish(sum); }
};

struct WeightGradient {
  static constexpr float kMissing = 0;
  Operands in;
  MessageGradient combiner;

  KG_INLINE float add(float sum, int64_t edge, int32_t node, int32_t, int col) const {
    const Quad factor = splat<Quad>(edge_factor(in.graph, in.weights, edge));
    Quad sums = {};
    for (int64_t item = 0; item < in.items; ++item) {
      Quad rows[MessageGradient::kRows] = {};
#pragma unroll
      for (int i = 0; i < MessageGradient::kRows; ++i) {
        if (in.rows[i].data) rows[i] = in.rows[i].convert(in.fetch(i, item, node, edge, col));
      }
      sums = combiner.add(sums, factor, rows, Quad{});
    }
    return sum + (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
  }
  KG_INLINE static float finish(float sum) { return sum; }
};

// A warp takes 32 edges. Each lane looks one up, and then groups of `group` lanes score them in turn.
template <class EdgeOp>
__global__ void __launch_bounds__(kThreads, 3)
    edge_scores_kernel(Adjacency graph, EdgeOp edge_op, int width, float* out, int group) {
  const int64_t edge = global_thread();
  const bool exists = edge < graph.num_edges;
  const int32_t node = exists ? node_of(graph, edge) : 0, neighbour = exists ? graph.neighbours[edge] : -1;
  const int place = lane_index() % group;
  float result = 0;
  for (int turn = 0; turn < group; ++turn) {
    const int holder = lane_index() - place + turn;
    const int32_t edge_node = __shfl_sync(kAllLanes, node, holder),
                  edge_neighbour = __shfl_sync(kAllLanes, neighbour, holder);
    float sum = 0;
    for (int col = 4 * place; edge_neighbour >= 0 && col < width; col += 4 * group) {
      sum = edge_op.add(sum, edge - lane_index() + holder, edge_node, edge_neighbour, col);
    }
    sum = warp_sum(sum, group);
    if (place == turn) result = EdgeOp::finish(sum);
  }
  if (exists)
    out[user_position(graph, edge)] = neighbour < 0 ? EdgeOp::kMissing : edge_factor(graph, nullptr, edge) * result;
}

template <class EdgeOp>
int score_edges(const Adjacency& graph, const EdgeOp& edge_op, int64_t width, void* out, Stream stream) {
  // Eight lanes read 128 contiguous bytes; more would only lengthen the reduction.
  const int group = smaller<int64_t>(threads_per_row(width > 0 ? width : 1), 8);
  return launch(edge_scores_kernel<EdgeOp>, ceil_div(graph.num_edges, kThreads), 0, stream, graph, edge_op,
                static_cast<int>(width), static_cast<float*>(out), group);
}

}  // namespace

int aggregate(const Adjacency& graph, const Aggregate& op, float* partials, Stream stream) {
  const int64_t segments = graph.num_edges / kSegmentEdges, items = op.x.items;
  const EdgeRows* extra = op.extra;
  const Operands in{
      graph,
      {BatchedRows(op.x), BatchedRows(extra[0].rows), BatchedRows(extra[1].rows), BatchedRows(extra[2].rows)},
      {graph.neighbours, extra[0].ids, extra[1].ids, extra[2].ids},
      Rows(op.node_rows),
      Rows(op.out),
      float_rows(partials, items * segments, ceil_div(op.x.cols, 4) * 4),
      op.weights,
      op.bias,
      op.relu,
      graph.num_edges >= kMinEdgesForRuns,
      op.empty,
      items,
      threads_per_row(op.x.cols)};
  if (op.combination == Combination::weight_gradient) {
    return score_edges(graph, WeightGradient{in, message_gradient_for(op)}, op.x.cols, op.out.data, stream);
  }
  auto blocks = [&](int64_t count) { return ceil_div(items * count * in.row_threads, kThreads); };
  return with_combination(op, [&]<class Combiner>(Combiner combiner) {
    int error = launch(sum_segments_kernel<Combiner>, blocks(segments), 0, stream, in, combiner);
    using Merge = std::conditional_t<Combiner::kIsExtreme, Extreme, SumCombiner>;
    if (!error && in.has_runs) error = launch(merge_runs_kernel<Merge>, blocks(segments / kRunSegments), 0, stream, in);
    return error ? error : launch(sum_nodes_kernel<Combiner>, blocks(graph.num_nodes), 0, stream, in, combiner);
  });
}

int edge_scores(const Adjacency& graph, const EdgeScores& op, Stream stream) {
  return with_metric(op.metric, [&]<class Metric>(Metric) {
    return score_edges(graph, MetricOfRows<Metric>{Rows(op.node_rows), Rows(op.neighbour_rows)}, op.node_rows.cols,
                       op.out, stream);
  });
}

}  // namespace kgscore::cuda
