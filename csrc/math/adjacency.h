// Reading an Adjacency.
//
// A node of high degree is split with no stored plan. The edge list is cut at every multiple of a fixed length. A
// segment that lies wholly within one node is summed beforehand, by any thread, and the node then adds those sums in
// order.
#pragma once

namespace kgscore::KG_TARGET {

KG_INLINE int64_t user_position(const Adjacency& graph, int64_t edge) { return graph.edges ? graph.edges[edge] : edge; }

// `weights` is optional, and in the user's order.
KG_INLINE float edge_factor(const Adjacency& graph, const float* weights, int64_t edge) {
  const float factor = graph.factors ? graph.factors[edge] : 1.0f;
  return weights ? factor * weights[user_position(graph, edge)] : factor;
}

// The node whose group holds this edge.
KG_INLINE int64_t node_of(const Adjacency& graph, int64_t edge) {
  int64_t low = 0, high = graph.num_nodes;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (graph.offsets[middle] <= edge) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

KG_INLINE bool has_edges(const Adjacency& graph, int64_t node) {
  int64_t edge = graph.offsets[node];
  while (edge < graph.offsets[node + 1] && graph.neighbours[edge] < 0) ++edge;
  return edge < graph.offsets[node + 1];
}

template <int kLength> struct Segments {
  KG_INLINE static bool is_whole(const Adjacency& graph, int64_t segment) {
    return graph.offsets[node_of(graph, segment * kLength) + 1] >= (segment + 1) * kLength;
  }

  // The whole segments within the edges [begin, end); none if first >= last.
  int64_t first, last;
  KG_INLINE Segments(int64_t begin, int64_t end) : first((begin + kLength - 1) / kLength), last(end / kLength) {}
};

}  // namespace kgscore::KG_TARGET
