// A number for each edge, in the order of the input's edge list: the score of its two ends' rows, or the gradient of
// its weight in `aggregate`.
#pragma once

#include "engine/gather.h"

namespace kgscore::KG_TARGET {

// Splits the edges evenly among the threads. For each node's edges in a thread's share it calls start(thread, node),
// and then visit(thread, node, edge) for each edge, while the neighbours' rows of the next edges are prefetched.
template <class Reader, class Start, class Visit>
void for_each_edge(const Adjacency& graph, const Reader& reader, const Resources& resources, Start start, Visit visit) {
  constexpr int64_t kEdgesAhead = 4, kMostColumnsAhead = 256;
  const int64_t threads = graph_threads(graph, reader.width, resources),
                parts = graph_jobs(graph, reader.width, threads);
  run_jobs(parts, threads, resources, [&](int64_t thread, int64_t part) {
    const Range edges = cpu::part_of({0, graph.num_edges}, part, parts);
    for (int64_t edge = edges.begin, node = node_of(graph, edge); edge < edges.end && !resources.cancelled(); ++node) {
      const int64_t end = std::min(graph.offsets[node + 1], edges.end);
      if (edge < end) start(thread, node);
      for (; edge < end; ++edge) {
        const uintptr_t later = reader.address(graph.neighbours[std::min(edge + kEdgesAhead, graph.num_edges - 1)]);
        for (int64_t col = 0; col < std::min(reader.width, kMostColumnsAhead); col += reader.kPerLine)
          reader.prefetch(later, col);
        visit(thread, node, edge);
      }
    }
  });
}

inline void edge_scores(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  const int64_t width = op.node_rows.cols, padded = round_up(width + 1, 2 * cpu::kCacheLine / sizeof(float));
  std::vector<float> node_rows(graph_threads(graph, width, resources) * padded);
  auto stage = [&](int64_t thread, int64_t node) {
    read_row(op.node_rows, node, {0, width}, &node_rows[thread * padded]);
  };
  with_metric(op.metric, [&]<class Metric>(Metric) {
    with_reader(op.neighbour_rows, [&](auto reader) {
      for_each_edge(graph, reader, resources, stage, [&](int64_t thread, int64_t, int64_t edge) KG_LAMBDA {
        float& out = op.out[user_position(graph, edge)];
        if (graph.neighbours[edge] < 0) return void(out = -kInfinity);
        const float sum = row_sum<Metric>(&node_rows[thread * padded], reader, reader.row(graph.neighbours[edge]));
        out = edge_factor(graph, nullptr, edge) * Metric::finish(sum);
      });
    });
  });
}

// Adds one batch item's share of the edge weights' gradient (Combination::weight_gradient).
inline void add_weight_gradients(const Adjacency& graph, const Aggregate& op, const Resources& resources) {
  const MessageGradient gradient = message_gradient_for(op);
  const int64_t width = op.x.cols;
  const RowReader<Dtype::float32, false> reader{static_cast<const float*>(op.x.data), op.x.row_stride, width};
  auto add = [&](int64_t, int64_t node, int64_t edge) {
    if (graph.neighbours[edge] < 0) return;
    const float* rows[MessageGradient::kRows] = {reader.row(graph.neighbours[edge])};
    for (int i = 1; i < MessageGradient::kRows; ++i)
      rows[i] = op.extra[i - 1].rows.data ? row_of(op.extra[i - 1], node, edge) : rows[0];
    const Vec factor = broadcast(edge_factor(graph, op.weights, edge));
    Vec sum{}, values[MessageGradient::kRows];
    for (int64_t col = 0; col < width; col += kLanes) {
      KG_UNROLL for (int i = 0; i < MessageGradient::kRows; ++i) values[i] =
          col + kLanes <= width ? load(rows[i] + col) : load_first(rows[i] + col, width - col);
      sum = gradient.add(sum, factor, values, Vec{});
    }
    static_cast<float*>(op.out.data)[user_position(graph, edge)] += edge_factor(graph, nullptr, edge) * sum_lanes(sum);
  };
  for_each_edge(graph, reader, resources, [](int64_t, int64_t) {}, add);
}

}  // namespace kgscore::KG_TARGET
