// A number for each edge, in the order of the input's edge list: the score of its two ends' rows, or the gradient of
// its weight in `aggregate`.
#pragma once

#include "engine/gather.h"

namespace kgscore::KG_TARGET {

// Splits the edges evenly among the threads, and calls visit(thread, node, edges) for each node's edges in a share.
template <class Visit>
void for_each_run(const Adjacency& graph, int64_t width, int64_t threads, const Resources& resources, Visit visit) {
  const int64_t parts = graph_jobs(graph, width, threads);
  run_jobs(parts, threads, resources, [&](int64_t thread, int64_t part) {
    const Range edges = cpu::part_of({0, graph.num_edges}, part, parts);
    for (int64_t edge = edges.begin, node = node_of(graph, edge); edge < edges.end && !resources.cancelled(); ++node) {
      const int64_t end = std::min(graph.offsets[node + 1], edges.end);
      if (edge < end) visit(thread, node, Range{std::exchange(edge, end), end});
    }
  });
}

template <class Reader> KG_INLINE void prefetch_neighbour(const Adjacency& graph, const Reader& reader, int64_t edge) {
  constexpr int64_t kAhead = 4;
  const uintptr_t later = reader.address(graph.neighbours[std::min(edge + kAhead, graph.num_edges - 1)]);
  for (int64_t col = 0; col < std::min<int64_t>(reader.width, 256); col += reader.kPerLine) reader.prefetch(later, col);
}

template <class Metric> void edge_scores_by(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  const int64_t width = op.node_rows.cols, threads = graph_threads(graph, width, resources);
  const int64_t padded = round_up(width + 1, 2 * cpu::kCacheLine / sizeof(float));
  std::vector<float> staged_rows(threads * padded);
  with_reader(op.neighbour_rows, [&](auto reader) {
    for_each_run(graph, width, threads, resources, [&](int64_t thread, int64_t node, Range edges) {
      float* node_row = staged_rows.data() + thread * padded;
      read_row(op.node_rows, node, {0, width}, node_row);
      for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
        prefetch_neighbour(graph, reader, edge);
        float& out = op.out[user_position(graph, edge)];
        out = -kInfinity;
        if (graph.neighbours[edge] < 0) continue;
        const float sum = row_sum<Metric>(node_row, reader, reader.row(graph.neighbours[edge]));
        out = edge_factor(graph, nullptr, edge) * Metric::finish(sum);
      }
    });
  });
}

inline void edge_scores(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  with_metric(op.metric, [&](auto metric) { edge_scores_by<decltype(metric)>(graph, op, resources); });
}

// Adds one batch item's share of the edge weights' gradient (Combination::weight_gradient).
inline void add_weight_gradients(const Adjacency& graph, const Aggregate& op, const Resources& resources) {
  const MessageGradient gradient = message_gradient_for(op);
  const int64_t width = op.x.cols;
  const RowReader<Dtype::float32, false> reader{static_cast<const float*>(op.x.data), op.x.row_stride, width};
  for_each_run(graph, width, graph_threads(graph, width, resources), resources,
               [&](int64_t, int64_t node, Range edges) {
                 for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
                   if (graph.neighbours[edge] < 0) continue;
                   prefetch_neighbour(graph, reader, edge);
                   const float* rows[MessageGradient::kRows] = {reader.row(graph.neighbours[edge])};
                   for (int i = 1; i < MessageGradient::kRows; ++i)
                     rows[i] = op.extra[i - 1].rows.data ? row_of(op.extra[i - 1], node, edge) : rows[0];
                   const Vec factor = broadcast(edge_factor(graph, op.weights, edge));
                   Vec sum{};
                   for (int64_t col = 0; col < width; col += kLanes) {
                     Vec values[MessageGradient::kRows];
                     KG_UNROLL for (int i = 0; i < MessageGradient::kRows; ++i) {
                       values[i] = col + kLanes <= width ? load(rows[i] + col) : load_first(rows[i] + col, width - col);
                     }
                     sum = gradient.add(sum, factor, values, Vec{});
                   }
                   static_cast<float*>(op.out.data)[user_position(graph, edge)] +=
                       edge_factor(graph, nullptr, edge) * sum_lanes(sum);
                 }
               });
}

}  // namespace kgscore::KG_TARGET
