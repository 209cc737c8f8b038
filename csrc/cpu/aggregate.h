// out[v] = relu?(bias + the combination, over the edges u -> v, of factor * weight * message). math/messages.h has the
// messages and combinations; the plainest sends x[u] and sums. Nothing of size edges x d exists.
//
// A node's edges are added in one fixed order, so the bits do not depend on the number of threads.
#pragma once

#include "edge_scores.h"

namespace kgscore::KG_TARGET {

// The segment length of math/adjacency.h. It also bounds the number of terms in a running float32 sum.
constexpr int kSegmentEdges = 1024;

// The widest row, in vectors, whose sums stay in registers. Twelve sums, a factor and the operands fit 16 registers.
// AVX-512 has 32, and takes widths up to 256.
constexpr int kMaxRegisterVectors = kLanes == 16 ? 16 : 12;

// How many cache lines of x are prefetched ahead, and how many columns of a second operand's row.
constexpr int kLinesAhead = 64, kSecondColumnsAhead = 256;

// The output is prefetched too. A node with few edges writes as much as it reads, and would stall on its output lines.
constexpr int kOutputBytesAhead = 4096;

// How much data can be expected to stay in the last-level cache. A larger output would be evicted before it is read, so
// it is written with non-temporal stores.
constexpr int64_t kCachedBytes = 8 << 20;

// The edge loop for one row width. A row is read in whole vectors, of which the last may overlap the one before, and
// the sums are kept in that layout. They stay in kVectors registers; if kVectors is 0, the row may have any width and
// the sums stay in L1.
template <class Combiner, int kVectors, class Reader> class NodeSums {
 public:
  // `scratch` has room for three padded rows.
  NodeSums(const Adjacency& graph, const Aggregate& op, Combiner combiner, const Reader& reader, float* partials,
           float* scratch)
      : graph_(graph),
        op_(op),
        combiner_(combiner),
        reader_(reader),
        seconds_{static_cast<const typename Reader::Element*>(op.extra[0].rows.data), op.extra[0].rows.row_stride,
                 reader.width},
        factors_(graph.factors ? graph.factors : &kOne),
        factor_mask_(graph.factors ? -1 : 0),
        vectors_(ceil_div(reader.width, kLanes)),
        last_(std::max<int64_t>(reader.width - kLanes, 0)),
        ahead_(std::clamp<int64_t>(kLinesAhead * Reader::kPerLine / reader.width, 4, 32)),
        partials_(partials),
        scratch_(scratch) {
    if (is_short() && op.x.rows * op.x.cols * element_bytes(op.x) < kCachedBytes) ahead_ = 0;
  }

  // If `segment` is negative, sums each node into the output. Otherwise `nodes` is a single node, and only that segment
  // of its edges is summed, into `partials`. One function does both so that each variant of the edge loop is compiled
  // once.
  __attribute__((noinline)) void run(Range nodes, int64_t segment) const {
    const NodeSums local = *this;  // a copy, so the compiler knows that stores to the output do not change it
    const int64_t padded = local.vectors() * kLanes;
    float *bias = scratch_, *staged = scratch_ + padded;
    std::fill_n(scratch_, 2 * padded, 0.0f);
    if (op_.bias) std::copy_n(op_.bias, reader_.width, bias);
    const bool direct = !Reader::narrow && op_.out.dtype == Dtype::float32;
    const Vec least = broadcast(op_.relu ? 0 : -kInfinity);  // a value below it becomes 0
    const bool aligned =
        (reinterpret_cast<uintptr_t>(op_.out.data) | 4 * op_.out.row_stride | 4 * last_) % sizeof(Vec) == 0;
    const bool streams = direct && aligned && 4 * op_.out.rows * op_.out.cols >= kCachedBytes;
    Vec registers[kVectors ? kVectors : 1];
    Vec* const sums = kVectors ? registers : reinterpret_cast<Vec*>(scratch_ + 2 * padded);

    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      Range edges{local.graph_.offsets[node], local.graph_.offsets[node + 1]};
      int64_t stop = edges.end;  // at the first whole segment, if there is one
      if (__builtin_expect(edges.size() >= kSegmentEdges, 0)) {
        const Segments<kSegmentEdges> whole(edges.begin, edges.end);
        if (whole.first < whole.last) stop = whole.first * kSegmentEdges;
        if (segment >= 0) edges = {segment * kSegmentEdges, stop = (segment + 1) * kSegmentEdges};
      }
      if constexpr (Combiner::kReadsNodeRow) read_row(op_.node_rows, node, {0, reader_.width}, staged);
      local.each_vector([&](int64_t v, int64_t) KG_LAMBDA { sums[v] = broadcast(Combiner::kStart); });
      while (true) {
        local.add_edges(sums, staged, node, edges.begin, stop);
        if (__builtin_expect(stop == edges.end, 1)) break;
        for (edges.begin = stop; edges.size() >= kSegmentEdges; edges.begin += kSegmentEdges) {
          const float* partial = partials_ + edges.begin / kSegmentEdges * padded;
          local.each_vector([&](int64_t v, int64_t)
                                KG_LAMBDA { sums[v] = Combiner::merge(sums[v], load(partial + v * kLanes)); });
        }
        stop = edges.end;
      }
      if (segment >= 0) {
        local.each_vector([&](int64_t v, int64_t)
                              KG_LAMBDA { store(partials_ + segment * padded + v * kLanes, sums[v]); });
        return;
      }
      if constexpr (Combiner::kIsExtreme) {
        const bool any = has_edges(graph_, node);
        local.each_vector([&](int64_t v, int64_t)
                              KG_LAMBDA { sums[v] = any ? combiner_.sign * sums[v] : broadcast(op_.empty); });
      }
      float* out = direct ? static_cast<float*>(local.op_.out.data) + node * local.op_.out.row_stride : staged;
      auto finished = [&](int64_t v, int64_t col) KG_LAMBDA {
        const Vec value = sums[v] + load(bias + col);
        return zero_unless(~(value < least), value);
      };
      if (streams) {
        local.each_vector([&](int64_t v, int64_t col) KG_LAMBDA { stream(out + col, finished(v, col)); });
        continue;
      }
      local.each_vector([&](int64_t v, int64_t col) KG_LAMBDA {
        if (v * sizeof(Vec) % cpu::kCacheLine == 0)
          Reader::prefetch(reinterpret_cast<uintptr_t>(out + col) + kOutputBytesAhead, 0);
        store(out + col, finished(v, col));
      });
      if (!direct) write_row(op_.out, node, {0, reader_.width}, staged);
    }
    finish_streaming();
  }

 private:
  static constexpr float kOne = 1;

  KG_INLINE int64_t vectors() const { return kVectors ? kVectors : vectors_; }

  // The loop over short rows is limited by its instruction count, so it prefetches only x, and only if x is large.
  static constexpr bool is_short() { return 0 < kVectors && kVectors * kLanes <= 32; }

  // Calls visit(vector, its first column).
  template <class Visit> KG_INLINE void each_vector(Visit visit) const {
    if constexpr (kVectors) {
      KG_UNROLL for (int v = 0; v < kVectors - 1; ++v) visit(v, v * kLanes);
    } else {
      for (int64_t v = 0; v < vectors_ - 1; ++v) visit(v, v * kLanes);
    }
    visit(vectors() - 1, last_);
  }

  KG_INLINE void add_edges(Vec* sums, const float* node_row, int64_t node, int64_t edge, int64_t end) const {
    const int64_t ahead = end + ahead_ <= graph_.num_edges ? ahead_ : 0;
    if constexpr (kVectors == 0) {
      // Several rows at once share each load and store of the sums.
      const int32_t* ids = graph_.neighbours;
      for (; Combiner::kRows < 4 && edge + 4 <= end && (ids[edge] | ids[edge + 1] | ids[edge + 2] | ids[edge + 3]) >= 0;
           edge += 4) {
        add_rows<4>(sums, node_row, node, edge, ahead);
      }
      for (; edge + 2 <= end && (ids[edge] | ids[edge + 1]) >= 0; edge += 2)
        add_rows<2>(sums, node_row, node, edge, ahead);
    }
    for (; edge < end; ++edge) {
      if (__builtin_expect(graph_.neighbours[edge] >= 0, 1)) add_rows<1>(sums, node_row, node, edge, ahead);
    }
  }

  // Adds kEdges edges. Each vector also prefetches the same columns of the rows that come `ahead` edges later.
  template <int kEdges>
  KG_INLINE void add_rows(Vec* sums, const float* node_row, int64_t node, int64_t edge, int64_t ahead) const {
    const typename Reader::Element* rows[kEdges][Combiner::kRows];
    uintptr_t later[kEdges];
    Vec factors[kEdges];
    KG_UNROLL for (int e = 0; e < kEdges; ++e) {
      rows[e][0] = reader_.row(graph_.neighbours[edge + e]);
      if constexpr (Combiner::kRows == 2) {
        rows[e][1] = seconds_.row(op_.extra[0].ids[edge + e]);
        if (!is_short() && fetches_seconds_) fetch_second(edge + e + ahead);
      } else if constexpr (Combiner::kRows > 2) {
        KG_UNROLL for (int i = 1; i < Combiner::kRows; ++i) rows[e][i] = row_of(op_.extra[i - 1], node, edge + e);
      }
      later[e] = reader_.address(graph_.neighbours[edge + e + ahead]);
      factors[e] = broadcast(factors_[(edge + e) & factor_mask_]);
    }
    each_vector([&](int64_t v, int64_t col) KG_LAMBDA {
      Vec sum = sums[v];
      const bool fetches = v * kLanes % Reader::kPerLine == 0 && (!is_short() || ahead);
      KG_UNROLL for (int e = 0; e < kEdges; ++e) {
        if (fetches) Reader::prefetch(later[e], col);
        Vec values[Combiner::kRows];
        KG_UNROLL for (int i = 0; i < Combiner::kRows; ++i) values[i] = reader_.vector(rows[e][i] + col);
        sum = combiner_.add(sum, factors[e], values, load(node_row + col));
      }
      sums[v] = sum;
    });
    if (!reader_.straddles || (is_short() && !ahead)) return;
    KG_UNROLL for (int e = 0; e < kEdges; ++e) Reader::prefetch(later[e], reader_.width - 1);
  }

  // Prefetches the start of an edge's second operand. The hardware prefetcher fetches the rest of a long row.
  KG_INLINE void fetch_second(int64_t edge) const {
    const uintptr_t row = seconds_.address(op_.extra[0].ids[edge]);
    const int64_t count = kVectors ? kVectors * kLanes : std::min<int64_t>(reader_.width, kSecondColumnsAhead);
    for (int64_t col = 0; col < count; col += Reader::kPerLine) Reader::prefetch(row, col);
  }

  Adjacency graph_;
  Aggregate op_;
  Combiner combiner_;
  Reader reader_, seconds_;
  const float* factors_;
  int64_t factor_mask_;  // 0 if every edge takes the one factor
  int64_t vectors_, last_, ahead_;
  float *partials_, *scratch_;
  // The second operand is usually the relations, which are few and stay in the cache. It needs prefetching only when it
  // has a row for each node, as in the relations' gradient.
  bool fetches_seconds_ = op_.extra[0].rows.rows >= op_.x.rows;
};

// Each width that keeps its sums in registers is another copy of the loop, so only the two most common combiners have
// them.
template <class Combiner>
constexpr bool kInRegisters =
    std::is_same_v<Combiner, MetricGradientSum<Dot>> || std::is_same_v<Combiner, MessageSum<Multiply>>;

template <class Combiner>
__attribute__((noinline)) void sum_nodes(const Adjacency& graph, const Aggregate& op, Combiner combiner,
                                         float* partials, float* scratch, Range nodes, int64_t segment) {
  with_reader<(Combiner::kRows > 1)>(op.x, [&](auto reader) {
    using Reader = decltype(reader);
    auto run = [&](auto vectors) {
      NodeSums<Combiner, vectors, Reader>(graph, op, combiner, reader, partials, scratch).run(nodes, segment);
    };
    if constexpr (Reader::narrow) {
      run(std::integral_constant<int, 1>());
    } else {
      if constexpr (kInRegisters<Combiner>) {
        const int64_t vectors = ceil_div(op.x.cols, kLanes);
        if (vectors <= kMaxRegisterVectors) return with_constant<kMaxRegisterVectors>(vectors, run);
      }
      run(std::integral_constant<int, 0>());
    }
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

// The graph with any weights folded into its factors, so that the edge loop reads one array in order.
inline Adjacency with_factors(Adjacency graph, const float* weights, Buffer<float>& storage, int64_t threads,
                              const Resources& resources) {
  if (!weights) return graph;
  storage = Buffer<float>(graph.num_edges);
  const int64_t parts = graph_jobs(graph, 1, threads);
  run_jobs(parts, threads, resources, [&](int64_t, int64_t part) {
    const Range edges = cpu::part_of({0, graph.num_edges}, part, parts);
    for (int64_t edge = edges.begin; edge < edges.end; ++edge) storage[edge] = edge_factor(graph, weights, edge);
  });
  graph.factors = storage.get();
  return graph;
}

inline Aggregate item_of(Aggregate op, int64_t item) {
  op.x = item_of(op.x, item), op.out = item_of(op.out, item);
  for (EdgeRows& gathered : op.extra) gathered.rows = item_of(gathered.rows, item);
  return op;
}

// The threads work on one item of a batch at a time, so that the item's rows stay in their shared cache.
inline void aggregate(const Adjacency& given, const Aggregate& op, const Resources& resources) {
  const int64_t items = op.x.items;
  if (op.combination == Combination::weight_gradient) {
    for (int64_t item = 0; item < items; ++item) add_weight_gradients(given, item_of(op, item), resources);
    return;
  }
  cpu::prefer_huge_pages(op.out.data, items * op.out.rows * op.out.cols * element_bytes(op.out));
  const int64_t threads = graph_threads(given, items * op.x.cols, resources);
  const int64_t parts = graph_jobs(given, op.x.cols, threads, items);
  Buffer<float> factors;
  const Adjacency graph = with_factors(given, op.weights, factors, threads, resources);
  std::vector<int64_t> whole;
  for (int64_t segment = 0; segment < graph.num_edges / kSegmentEdges; ++segment) {
    resources.throw_if_cancelled();
    if (Segments<kSegmentEdges>::is_whole(graph, segment)) whole.push_back(segment);
  }
  const int64_t padded = round_up(op.x.cols, kLanes), task_floats = round_up(3 * padded, 64);
  const int64_t segments = whole.size(), item_floats = segments ? (whole.back() + 1) * padded : 0;
  const Buffer<float> partials(items * item_floats), scratch(threads * task_floats);

  auto sum = [&](int64_t thread, int64_t item, Range nodes, int64_t segment) {
    with_combination(op, [&](auto combiner) {
      sum_nodes(graph, item_of(op, item), combiner, partials.get() + item * item_floats, &scratch[thread * task_floats],
                nodes, segment);
    });
  };
  run_jobs(items * segments, threads, resources, [&](int64_t thread, int64_t i) {
    const int64_t node = node_of(graph, whole[i % segments] * kSegmentEdges);
    sum(thread, i / segments, {node, node + 1}, whole[i % segments]);
  });
  run_jobs(items * parts, threads, resources,
           [&](int64_t thread, int64_t i) { sum(thread, i / parts, balanced_nodes(graph, i % parts, parts), -1); });
}

}  // namespace kgscore::KG_TARGET
