// out[v] = relu?(bias + sum over the edges u -> v of factor * weight * pull(own[v], x[u])), where the dot metric's
// pull is x[u] itself; and edge_scores, the metric of each edge's two rows. Nothing of size edges x d exists.
//
// A node's edges are added in one fixed order, so the bits do not depend on the number of threads.
#pragma once

#include "engine/gather.h"

#include "../math/adjacency.h"

namespace kgscore::KG_TARGET {

// Also bounds the length of a running float32 sum.
constexpr int kSegmentEdges = 1024;

// The most vectors of a row whose sums stay in registers. With a factor and an operand they fit 16. AVX-512 has
// room for more, and takes widths up to 256.
constexpr int kMostRegisterVectors = kLanes == 16 ? 16 : 12;

// How many cache lines are kept on their way from memory.
constexpr int kLinesAhead = 64;

// Nodes with few edges write as much as they read, and would wait for the lines that they write to.
constexpr int kOutputBytesAhead = 4096;

// An output beyond this size would leave the cache before it is read, so it is written round it.
constexpr int64_t kLeastStreamedBytes = 8 << 20;

// A row is taken in whole vectors, of which the last may overlap the one before. Sums are kept in that form. With
// kVectors of 0 the row may have any width, and its sums live in L1.
template <class Metric, int kVectors, class Reader> class NodeSums {
 public:
  // `scratch` has room for three padded rows.
  NodeSums(const Adjacency& graph, const Aggregate& op, const Reader& reader, float* partials, float* scratch)
      : graph_(graph),
        op_(op),
        reader_(reader),
        vectors_(ceil_div(reader.width, kLanes)),
        last_(std::max<int64_t>(reader.width - kLanes, 0)),
        ahead_(std::clamp<int64_t>(kLinesAhead * Reader::kPerLine / reader.width, 4, 32)),
        partials_(partials),
        scratch_(scratch) {}

  // Sums each of these nodes into the output or, given a segment of the one node, only that into its partial sum.
  // One function does both so that the edge loop, of which there are many variants, is compiled once.
  __attribute__((noinline)) void run(Range nodes, int64_t segment) const {
    const NodeSums self = *this;  // a local, so that a store to the output cannot be thought to change it
    const int64_t padded = self.vectors() * kLanes;
    float *bias = scratch_, *staged = scratch_ + padded;
    std::fill_n(scratch_, 2 * padded, 0.0f);
    if (op_.bias) std::copy_n(op_.bias, reader_.width, bias);
    const bool direct = !Reader::narrow && op_.out.dtype == Dtype::float32, relu = op_.relu;
    const bool aligned =
        (reinterpret_cast<uintptr_t>(op_.out.data) | 4 * op_.out.row_stride | 4 * last_) % sizeof(Vec) == 0;
    const bool streams = direct && aligned && 4 * op_.out.rows * op_.out.cols >= kLeastStreamedBytes;
    Vec registers[kVectors ? kVectors : 1];
    Vec* const sums = kVectors ? registers : reinterpret_cast<Vec*>(scratch_ + 2 * padded);

    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      Range edges{self.graph_.offsets[node], self.graph_.offsets[node + 1]};
      Segments<kSegmentEdges> whole(edges.begin, edges.end);
      if (segment >= 0) edges = {segment * kSegmentEdges, (segment + 1) * kSegmentEdges}, whole.last = 0;
      if constexpr (Metric::kTraits.form != Form::product) read_row(op_.own, node, {0, reader_.width}, staged);
      self.each_vector([&](int64_t v, int64_t) KG_LAMBDA { sums[v] = Vec{}; });
      while (true) {
        const bool skips = whole.first < whole.last;
        self.add_edges(sums, staged, edges.begin, skips ? whole.first * kSegmentEdges : edges.end);
        if (__builtin_expect(!skips, 1)) break;
        for (; whole.first < whole.last; ++whole.first) {
          self.each_vector([&](int64_t v, int64_t)
                               KG_LAMBDA { sums[v] += load(partials_ + whole.first * padded + v * kLanes); });
        }
        edges.begin = whole.last * kSegmentEdges;
      }
      if (segment >= 0) {
        self.each_vector([&](int64_t v, int64_t)
                             KG_LAMBDA { store(partials_ + segment * padded + v * kLanes, sums[v]); });
        return;
      }
      float* out = direct ? static_cast<float*>(self.op_.out.data) + node * self.op_.out.row_stride : staged;
      self.each_vector([&](int64_t v, int64_t col) KG_LAMBDA {
        if (direct && !streams) Reader::prefetch(reinterpret_cast<uintptr_t>(out + col) + kOutputBytesAhead, 0);
        const Vec value = sums[v] + load(bias + col);
        const Vec result = relu ? zero_unless(~(value < 0.0f), value) : value;
        streams ? stream(out + col, result) : store(out + col, result);
      });
      if (!direct) write_row(op_.out, node, {0, reader_.width}, staged);
    }
    finish_streaming();
  }

 private:
  KG_INLINE int64_t vectors() const { return kVectors ? kVectors : vectors_; }

  // Calls visit(vector, its first column).
  template <class Visit> KG_INLINE void each_vector(Visit visit) const {
    if constexpr (kVectors) {
      KG_UNROLL for (int v = 0; v < kVectors - 1; ++v) visit(v, v * kLanes);
    } else {
      for (int64_t v = 0; v < vectors_ - 1; ++v) visit(v, v * kLanes);
    }
    visit(vectors() - 1, last_);
  }

  KG_INLINE void add_edges(Vec* sums, const float* own, int64_t edge, int64_t end) const {
    const int64_t ahead = end + ahead_ <= graph_.num_edges ? ahead_ : 0;
    if constexpr (kVectors == 0) {
      // Several rows at once share each load and store of the sums.
      const int32_t* ids = graph_.neighbours;
      for (; edge + 4 <= end && (ids[edge] | ids[edge + 1] | ids[edge + 2] | ids[edge + 3]) >= 0; edge += 4) {
        add_rows<4>(sums, own, edge, ahead);
      }
      for (; edge + 2 <= end && (ids[edge] | ids[edge + 1]) >= 0; edge += 2) add_rows<2>(sums, own, edge, ahead);
    }
    for (; edge < end; ++edge) {
      if (__builtin_expect(graph_.neighbours[edge] >= 0, 1)) add_rows<1>(sums, own, edge, ahead);
    }
  }

  // Each step also asks for the same columns of the rows that come `ahead` edges later.
  template <int kRows> KG_INLINE void add_rows(Vec* sums, const float* own, int64_t edge, int64_t ahead) const {
    const typename Reader::Element* rows[kRows];
    uintptr_t later[kRows];
    Vec factors[kRows];
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      rows[r] = reader_.row(graph_.neighbours[edge + r]);
      later[r] = reader_.address(graph_.neighbours[edge + r + ahead]);
      factors[r] = broadcast(graph_.factors[edge + r]);
    }
    each_vector([&](int64_t v, int64_t col) KG_LAMBDA {
      Vec sum = sums[v];
      const bool fetches = v * kLanes % Reader::kPerLine == 0;
      KG_UNROLL for (int r = 0; r < kRows; ++r) {
        if (fetches) Reader::prefetch(later[r], col);
        sum = pull_lanes<Metric>(sum, factors[r], load(own + col), reader_.vector(rows[r] + col));
      }
      sums[v] = sum;
    });
    if (!reader_.straddles) return;
    KG_UNROLL for (int r = 0; r < kRows; ++r) Reader::prefetch(later[r], reader_.width - 1);
  }

  Adjacency graph_;
  Aggregate op_;
  Reader reader_;
  int64_t vectors_, last_, ahead_;
  float *partials_, *scratch_;
};

template <class Metric>
__attribute__((noinline)) void sum_nodes(const Adjacency& graph, const Aggregate& op, float* partials, float* scratch,
                                         Range nodes, int64_t segment) {
  with_reader(op.x, [&](auto reader) {
    using Reader = decltype(reader);
    auto run = [&](auto vectors) {
      NodeSums<Metric, vectors, Reader>(graph, op, reader, partials, scratch).run(nodes, segment);
    };
    constexpr int kMost = Reader::narrow || Metric::kTraits.form != Form::product ? 1 : kMostRegisterVectors;
    if constexpr (!Reader::narrow) {
      if (op.x.cols > kMost * kLanes) return run(std::integral_constant<int, 0>());
    }
    with_constant<kMost>(ceil_div(op.x.cols, kLanes), run);
  });
}

// Part `index` of the nodes, cut so that the parts have about the same number of edges and nodes together.
inline Range balanced_nodes(const Adjacency& graph, int64_t index, int64_t parts) {
  auto cut = [&](int64_t i) {
    const int64_t work = (graph.num_edges + graph.num_nodes) * i / parts;
    auto before = [&](const int64_t& offset) { return offset + (&offset - graph.offsets) < work; };
    return std::partition_point(graph.offsets, graph.offsets + graph.num_nodes, before) - graph.offsets;
  };
  return {cut(index), cut(index + 1)};
}

inline int64_t graph_threads(const Adjacency& graph, int64_t width, const Resources& resources) {
  return cpu::threads_for(8.0 * (graph.num_edges + graph.num_nodes) * (width + 16), resources);
}

constexpr int64_t kPartsPerThread = 16;

// The graph with a factor for every edge, weights included, so that the edge loop reads one array in order.
inline Adjacency with_factors(Adjacency graph, const float* weights, Buffer<float>& storage, int64_t threads,
                              const Resources& resources) {
  if (graph.factors && !weights) return graph;
  storage = Buffer<float>(graph.num_edges);
  share_out(threads, threads, resources, [&](int64_t, int64_t part) {
    const Range edges = cpu::part_of({0, graph.num_edges}, part, threads);
    for (int64_t edge = edges.begin; edge < edges.end; ++edge) storage[edge] = edge_factor(graph, weights, edge);
  });
  graph.factors = storage.get();
  return graph;
}

inline void aggregate(const Adjacency& given, const Aggregate& op, const Resources& resources) {
  prefer_huge_pages(op.out);
  const int64_t threads = graph_threads(given, op.x.cols, resources), parts = threads * kPartsPerThread;
  Buffer<float> factors;
  const Adjacency graph = with_factors(given, op.weights, factors, threads, resources);
  std::vector<int64_t> whole;
  for (int64_t segment = 0; segment < graph.num_edges / kSegmentEdges; ++segment) {
    if (Segments<kSegmentEdges>::is_whole(graph, segment)) whole.push_back(segment);
  }
  const int64_t padded = round_up(op.x.cols, kLanes), task_floats = round_up(3 * padded, 64);
  const Buffer<float> partials(whole.empty() ? 0 : (whole.back() + 1) * padded), scratch(threads * task_floats);

  auto sum = [&](int64_t thread, Range nodes, int64_t segment) {
    with_metric(op.metric, [&](auto metric) {
      sum_nodes<decltype(metric)>(graph, op, partials.get(), &scratch[thread * task_floats], nodes, segment);
    });
  };
  share_out(whole.size(), threads, resources, [&](int64_t thread, int64_t i) {
    const int64_t node = node_of(graph, whole[i] * kSegmentEdges);
    sum(thread, {node, node + 1}, whole[i]);
  });
  share_out(parts, threads, resources,
            [&](int64_t thread, int64_t i) { sum(thread, balanced_nodes(graph, i, parts), -1); });
}

template <class Metric> void edge_scores_by(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  constexpr int64_t kAhead = 4;
  const int64_t width = op.own.cols, threads = graph_threads(graph, width, resources),
                parts = threads * kPartsPerThread;
  const int64_t padded = round_up(width + 1, 2 * cpu::kCacheLine / sizeof(float));
  std::vector<float> own_rows(threads * padded);
  with_reader(op.other, [&](auto reader) {
    share_out(parts, threads, resources, [&](int64_t thread, int64_t part) {
      const Range edges = cpu::part_of({0, graph.num_edges}, part, parts);
      float* own = own_rows.data() + thread * padded;
      for (int64_t edge = edges.begin, node = node_of(graph, edge); edge < edges.end; ++node) {
        const int64_t end = std::min(graph.offsets[node + 1], edges.end);
        if (edge < end) read_row(op.own, node, {0, width}, own);
        for (; edge < end; ++edge) {
          const uintptr_t later = reader.address(graph.neighbours[std::min(edge + kAhead, edges.end - 1)]);
          for (int64_t col = 0; col < std::min<int64_t>(width, 256); col += reader.kPerLine)
            reader.prefetch(later, col);
          float& out = op.out[user_position(graph, edge)];
          out = -kInfinity;
          if (graph.neighbours[edge] < 0) continue;
          const float sum = row_sum<Metric>(own, reader, reader.row(graph.neighbours[edge]));
          out = edge_factor(graph, nullptr, edge) * Metric::finish(sum);
        }
      }
    });
  });
}

inline void edge_scores(const Adjacency& graph, const EdgeScores& op, const Resources& resources) {
  with_metric(op.metric, [&](auto metric) { edge_scores_by<decltype(metric)>(graph, op, resources); });
}

}  // namespace kgscore::KG_TARGET
