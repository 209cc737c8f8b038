// out[v] = relu?(bias + the combination, over the edges u -> v, of factor * weight * message), for the messages and
// combinations of math/messages.h; and a number for each edge: the metric of its two rows, or its weight's gradient.
// Nothing of size edges x d exists.
//
// A thread takes four columns of one node, in the edges' order. A warp spans a row, or several narrow ones.
#include "pairs.cuh"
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
  const uint64_t quads = ceil_div(width, 4);
  return quads <= kWarp ? std::bit_ceil(quads) : ceil_div(quads, kWarp) * kWarp;
}

Rows stacked(const BatchedMatrix& rows) { return Rows(rows, rows.item_stride); }

struct Operands {
  Adjacency graph;
  Aggregate op;
  Rows partials;
  Rows rows[4] = {stacked(op.x), stacked(op.extra[0].rows), stacked(op.extra[1].rows), stacked(op.extra[2].rows)};
  bool is_plain = std::all_of(rows, rows + 4, [](const Rows& operand) { return operand.is_plain || !operand.data; });
  Rows node_rows{op.node_rows}, out = stacked(op.out), bias = float_rows(op.bias, op.bias != nullptr, op.x.cols);
  Divisor row_threads = threads_per_row(op.x.cols);
  bool has_runs = graph.num_edges >= kMinEdgesForRuns;

  // The row that an edge takes from the i-th of `rows`.
  KG_INLINE int32_t row_of(int i, int64_t node, int64_t edge) const {
    const int32_t* ids = i == 0 ? graph.neighbours : op.extra[i - 1].ids;
    return i == 0 || ids ? ids[edge] : node;
  }
};

// A thread's batch item, its node, segment or run, and its first column.
struct ThreadCoordinates {
  int64_t item, index;
  int col;

  KG_INLINE bool exists(const Operands& in) const { return item < in.op.x.items && col < in.out.cols; }
};

// For a launch that has `count` indices for each item.
KG_INLINE ThreadCoordinates thread_coordinates(const Operands& in, const Divisor& count) {
  const auto [row, quad] = in.row_threads.divide(global_thread());
  const auto [item, index] = count.divide(row);
  return {item, index, static_cast<int>(4 * quad)};
}

// Adds `count` edges from `first` on. Loads of one kind are issued for a whole batch of edges, so that they overlap.
template <bool kPlain = false, class Combiner>
KG_INLINE void add_edges(const Operands& in, const Combiner& combiner, const ThreadCoordinates& at, int64_t node,
                         int64_t first, int count, Quad& sum) {
  if (!kPlain && in.is_plain) return add_edges<true>(in, combiner, at, node, first, count, sum);
  constexpr int kRows = Combiner::kRows, kEdges = kBatch / kRows;
  const Quad node_row = Combiner::kReadsNodeRow ? in.node_rows.read_quad(node, at.col) : Quad{};
  auto operand = [&](int i) { return in.rows[i].assuming_plain<kPlain>(); };
  const char* first_rows[kRows];
  for (int i = 0; i < kRows; ++i) first_rows[i] = pinned(in.rows[i].row_at(0, at.item));
#pragma unroll 1
  for (; count > 0; first += kEdges, count -= kEdges) {
    int32_t ids[kEdges][kRows];
    float factors[kEdges];
    uint4 bits[kEdges][kRows] = {};
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      factors[e] = e < count ? edge_factor(in.graph, nullptr, first + e) : 1;
      for (int i = 0; i < kRows; ++i) ids[e][i] = e < count ? in.row_of(i, node, first + e) : -1;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int e = k / kRows, i = k % kRows;
      if (ids[e][0] < 0 || (i > 0 && !in.rows[i].data)) continue;
      bits[e][i] = operand(i).fetch(first_rows[i] + static_cast<uint32_t>(ids[e][i]) * in.rows[i].row_bytes, at.col);
    }
    if (in.op.weights) {
      int64_t positions[kEdges];
      for (int e = 0; e < kEdges; ++e) positions[e] = user_position(in.graph, first + smaller(e, count - 1));
      for (int e = 0; e < kEdges; ++e) factors[e] *= in.op.weights[positions[e]];
    }
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      Quad rows[kRows];
      for (int i = 0; i < kRows; ++i) rows[i] = operand(i).convert(bits[e][i]);
      if (ids[e][0] >= 0) sum = combiner.add(sum, splat<Quad>(factors[e]), rows, node_row);
    }
  }
}

KG_INLINE float* partial_at(const Operands& in, const ThreadCoordinates& at, int64_t segment) {
  return reinterpret_cast<float*>(in.partials.row_at(segment, at.item)) + at.col;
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
    for (int c = 0; c < 4; ++c) totals[c] += partial.at[c];
    segment += by_runs && segment % kRunSegments == 0 && segment + kRunSegments <= last ? kRunSegments : 1;
  }
  return Combiner::kIsExtreme ? sum : from_columns([&](int c) { return static_cast<float>(sum.at[c] + totals[c]); });
}

template <class Combiner>
__global__ void __launch_bounds__(kThreads, 3) sum_segments_kernel(Operands in, Combiner combiner, Divisor segments) {
  const ThreadCoordinates at = thread_coordinates(in, segments);
  if (!at.exists(in) || !Segments<kSegmentEdges>::is_whole(in.graph, at.index)) return;
  const int64_t begin = at.index * kSegmentEdges;
  Quad sum = splat<Quad>(Combiner::kStart);
  add_edges(in, combiner, at, node_of(in.graph, begin), begin, kSegmentEdges, sum);
  store_quad(partial_at(in, at, at.index), sum);
}

template <class Combiner> __global__ void merge_runs_kernel(Operands in, Divisor runs) {
  const ThreadCoordinates at = thread_coordinates(in, runs);
  if (!at.exists(in) || !Segments<kRunSegments * kSegmentEdges>::is_whole(in.graph, at.index)) return;
  const int64_t first = at.index * kRunSegments;
  store_quad(partial_at(in, at, first),
             merged<Combiner>(in, at, first, first + kRunSegments, false, splat<Quad>(Combiner::kStart)));
}

template <class Combiner>
__global__ void __launch_bounds__(kThreads, 3) sum_nodes_kernel(Operands in, Combiner combiner, Divisor nodes) {
  const ThreadCoordinates at = thread_coordinates(in, nodes);
  if (!at.exists(in)) return;
  const int64_t node = at.index, begin = in.graph.offsets[node], end = in.graph.offsets[node + 1];
  const Segments<kSegmentEdges> whole(begin, end);
  const bool is_hub = whole.first < whole.last;
  Quad sum = splat<Quad>(Combiner::kStart);
  // The edges before the whole segments, and those after them.
#pragma unroll 1
  for (int side = 0; side <= is_hub; ++side) {
    const int64_t first = side ? whole.last * kSegmentEdges : begin;
    add_edges(in, combiner, at, node, first, (is_hub && !side ? whole.first * kSegmentEdges : end) - first, sum);
  }
  if (is_hub) sum = merged<Combiner>(in, at, whole.first, whole.last, in.has_runs, sum);
  if constexpr (Combiner::kIsExtreme) sum = has_edges(in.graph, node) ? combiner.sign * sum : splat<Quad>(in.op.empty);
  sum = sum + in.bias.read_quad(0, at.col);
  if (in.op.relu) sum = from_columns([&](int c) { return sum.at[c] < 0 ? 0 : sum.at[c]; });
  in.out.store(in.out.row_at(node, at.item), at.col, sum);
}

// The two EdgeOps of edge_scores_kernel. `sum` adds up four columns of an edge at every `step` from `first` on,
// `finish` turns the whole sum into the result, and kMissing is the result for an empty slot.
template <class Metric> struct MetricOfRows {
  static constexpr float kMissing = -INFINITY;
  Rows node_rows, neighbour_rows;

  KG_INLINE float sum(int64_t, int32_t node, int32_t neighbour, int first, int step) const {
    return pair_sums<Metric>(node_rows, node, neighbour_rows, neighbour, first, step).direct;
  }
  KG_INLINE static float finish(float sum) { return Metric::finish(sum); }
};

struct WeightGradient {
  static constexpr float kMissing = 0;
  Operands in;
  MessageGradient combiner;

  KG_INLINE float sum(int64_t edge, int32_t node, int32_t, int first, int step) const {
    float total = 0;
    for (int col = first; col < in.op.x.cols; col += step) {
      Quad sums = {};
      for (int64_t item = 0; item < in.op.x.items; ++item)
        add_edges(in, combiner, {item, node, col}, node, edge, 1, sums);
      total = total + (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
    }
    return total;
  }
  KG_INLINE static float finish(float sum) { return sum; }
};

// A warp takes 32 edges. Each lane looks one up, and then groups of `group` lanes score them in turn.
template <class EdgeOp>
__global__ void __launch_bounds__(kThreads, 3)
    edge_scores_kernel(Adjacency graph, EdgeOp edge_op, float* out, int group) {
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
    if (edge_neighbour >= 0) sum = edge_op.sum(edge - place + turn, edge_node, edge_neighbour, 4 * place, 4 * group);
    sum = warp_sum(sum, group);
    if (place == turn) result = EdgeOp::finish(sum);
  }
  if (exists)
    out[user_position(graph, edge)] = neighbour < 0 ? EdgeOp::kMissing : edge_factor(graph, nullptr, edge) * result;
}

template <class EdgeOp>
void score_edges(const Adjacency& graph, const EdgeOp& edge_op, int64_t width, void* out, Stream stream) {
  // Eight lanes read 128 contiguous bytes; more would only lengthen the reduction.
  const int group = smaller<int64_t>(threads_per_row(width), 8);
  launch(edge_scores_kernel<EdgeOp>, ceil_div(graph.num_edges, kThreads), 0, stream, graph, edge_op,
         static_cast<float*>(out), group);
}

}  // namespace

void aggregate(const Adjacency& graph, const Aggregate& op, float* partials, Stream stream) {
  const int64_t segments = graph.num_edges / kSegmentEdges, padded = ceil_div(op.x.cols, 4) * 4;
  const Operands in{graph, op, Rows(float_rows(partials, segments, padded), segments * padded)};
  if (op.combination == Combination::weight_gradient) {
    return score_edges(graph, WeightGradient{in, message_gradient_for(op)}, op.x.cols, op.out.data, stream);
  }
  auto launch_for = [&](int64_t count, auto kernel, const auto&... combiner) {
    launch(kernel, ceil_div(op.x.items * count * in.row_threads.value, kThreads), 0, stream, in, combiner...,
           Divisor(count));
  };
  with_combination(op, [&]<class Combiner>(Combiner combiner) {
    using Merge = std::conditional_t<Combiner::kIsExtreme, Extreme, SumCombiner>;
    launch_for(segments, sum_segments_kernel<Combiner>, combiner);
    if (in.has_runs) launch_for(segments / kRunSegments, merge_runs_kernel<Merge>);
    launch_for(graph.num_nodes, sum_nodes_kernel<Combiner>, combiner);
  });
}

void edge_scores(const Adjacency& graph, const EdgeScores& op, Stream stream) {
  with_metric(op.metric, [&]<class Metric>(Metric) {
    score_edges(graph, MetricOfRows<Metric>{Rows(op.node_rows), Rows(op.neighbour_rows)}, op.node_rows.cols, op.out,
                stream);
  });
}

}  // namespace kgscore::cuda
