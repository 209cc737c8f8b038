// A number for each edge, in the user's order: the metric of its two rows, or the gradient of its weight.
#pragma once

#include "engine/gather.h"

namespace kgscore::KG_TARGET {

// Shares out the edges, and calls visit(thread, node, its edges in one part) for each node that has some there.
template <class Visit>
void for_each_run(const Adjacency& graph, int64_t width, int64_t threads, const Resources& resources, Visit visit) {
  const int64_t parts = graph_jobs(graph, width, threads);
  share_out(parts, threads, resources, [&](int64_t thread, int64_t part) {
    const Range edges = cpu::part_of({0, graph.num_edges}, part, parts);
    for (int64_t edge = edges.begin, node = node_of(graph, edge); edge < edges.end && !resources.cancelled(); ++node) {
      const int64_t end = std::min(graph.offsets[node + 1], edges.end);
      if (edge < end) visit(thread, node, Range{std::exchange(edge, end), end});
    }
  });
}

template <class Reader> KG_INLINE void fetch_later_row(const Adjacency& graph, const Reader& reader, int64_t edge) {
  constexpr int64_t kAhead = 4;
  const uintptr_t later = reader.address(graph.neighbours[std::min(edge + kAhead, graph.num_edges - 1)]);
  for (int64_t col = 0; col < std::min<int64_t>(reader.width, 256); col += reader.kPerLine) reader.prefetch(later, col);
}

template <class Metric> void edge_scores_by(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  const int64_t width = op.own.cols, threads = graph_threads(graph, width, resources);
  const int64_t padded = round_up(width + 1, 2 * cpu::kCacheLine / sizeof(float));
  std::vector<float> own_rows(threads * padded);
  with_reader(op.other, [&](auto reader) {
    for_each_run(graph, width, threads, resources, [&](int64_t thread, int64_t node, Range edges) {
      float* own = own_rows.data() + thread * padded;
      read_row(op.own, node, {0, width}, own);
      for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
        fetch_later_row(graph, reader, edge);
        float& out = op.out[user_position(graph, edge)];
        out = -kInfinity;
        if (graph.neighbours[edge] < 0) continue;
        const float sum = row_sum<Metric>(own, reader, reader.row(graph.neighbours[edge]));
        out = edge_factor(graph, nullptr, edge) * Metric::finish(sum);
      }
    });
  });
}

inline void edge_scores(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  with_metric(op.metric, [&](auto metric) { edge_scores_by<decltype(metric)>(graph, op, resources); });
}

// Adds one item of a batch to Combination::weight_gradient.
inline void add_weight_gradients(const Adjacency& graph, const Aggregate& op, const Resources& resources) {
  const Selected selected = selected_for(op);
  const int64_t width = op.x.cols;
  const RowReader<Dtype::float32, false> reader{static_cast<const float*>(op.x.data), op.x.row_stride, width};
  for_each_run(graph, width, graph_threads(graph, width, resources), resources,
               [&](int64_t, int64_t node, Range edges) {
                 for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
                   if (graph.neighbours[edge] < 0) continue;
                   fetch_later_row(graph, reader, edge);
                   const float* rows[Selected::kRows] = {reader.row(graph.neighbours[edge])};
                   for (int i = 1; i < Selected::kRows; ++i)
                     rows[i] = op.further[i - 1].rows.data ? row_of(op.further[i - 1], node, edge) : rows[0];
                   const Vec factor = broadcast(edge_factor(graph, op.weights, edge));
                   Vec sum{};
                   for (int64_t col = 0; col < width; col += kLanes) {
                     Vec values[Selected::kRows];
                     KG_UNROLL for (int i = 0; i < Selected::kRows; ++i) {
                       values[i] = col + kLanes <= width ? load(rows[i] + col) : load_first(rows[i] + col, width - col);
                     }
                     sum = selected.add(sum, factor, values, Vec{});
                   }
                   static_cast<float*>(op.out.data)[user_position(graph, edge)] +=
                       edge_factor(graph, nullptr, edge) * sum_lanes(sum);
                 }
               });
}

}  // namespace kgscore::KG_TARGET
