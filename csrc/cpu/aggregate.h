// out[v] = relu?(bias + the combination, over the edges u -> v, of factor * weight * message). math/messages.h has the
// messages and combinations; the plainest sends x[u] and sums. Nothing of size edges x d exists.
//
// Rows are cut into slabs: ranges of columns whose sums fit the registers. Where wide rows are each read many times,
// fetching them from L3 or memory would take half of the time. So the whole graph is then run on one narrow slab at a
// time, packed into a copy that mostly stays in L2.
//
// A node's edges are added in one fixed order, so the bits depend neither on the slabs nor on the number of threads.
#pragma once

#include "edge_scores.h"

namespace kgscore::KG_TARGET {

// The segment length of math/adjacency.h. It also bounds the number of terms in a running float32 sum.
constexpr int kSegmentEdges = 1024;

// The widest slab, in vectors. Twelve sums, a factor and the operands fit 16 registers, and AVX-512 has 32.
constexpr int kMaxVectors = kLanes == 16 ? 16 : 12;

// Each slab width is another copy of the loop. The two most common combiners have all, and the others powers of two.
template <class Combiner>
constexpr bool kHasEveryWidth =
    std::is_same_v<Combiner, MetricGradientSum<Dot>> || std::is_same_v<Combiner, MessageSum<Multiply>>;

// A packed slab has two cache lines of each row, or four vectors if those are more. Packing pays for a table that
// overflows L2, if it makes several slabs and there are kMinReads edges for each row that is copied or written.
constexpr int64_t kPackedRowBytes = kLanes == 16 ? 256 : 128, kMinPackedBytes = 512 << 10, kMinSlabs = 4,
                  kMinReads = 12;

// How many cache lines are prefetched ahead, as measured on a Zen 5 and a Zen 3. The output is prefetched too: a node
// with few edges writes as much as it reads, and would stall on its output lines.
constexpr int kLinesAhead = kLanes == 16 ? 192 : 64;

// How much data can be expected to stay in the last-level cache. A larger output would be evicted before it is read, so
// it is written with non-temporal stores.
constexpr int64_t kCachedBytes = 8 << 20;

// The edge loop, which takes each node's columns in slabs of kVectors vectors. The last slab, or the last vector of a
// single slab, overlaps the one before. If `segment` is negative, it sums each node into the output. Otherwise `nodes`
// is a single node, and only that segment of its edges is summed, into its row of `partials`. One function does both so
// that each variant of the loop is compiled once.
template <int kVectors, class Combiner, class Reader>
__attribute__((noinline)) void sum_nodes(const Adjacency graph, const Aggregate& op, const Combiner combiner,
                                         const Reader reader, const Matrix& partials, Range nodes, int64_t segment) {
  static constexpr float kOne = 1;
  constexpr int kColumns = kVectors * kLanes, kAhead = std::clamp(kLinesAhead * Reader::kPerLine / kColumns, 4, 24);
  const int64_t width = reader.width, slab = std::min<int64_t>(width, kColumns), out_stride = op.out.row_stride;
  auto each_vector = [last = std::max<int64_t>(slab - kLanes, 0)](auto visit) KG_LAMBDA {
    KG_UNROLL for (int v = 0; v < kVectors; ++v) visit(v, v + 1 < kVectors ? v * kLanes : last);
  };
  auto prefetch = [](uintptr_t row, int bytes) KG_LAMBDA {
    KG_UNROLL for (int at = 0; at < bytes; at += cpu::kCacheLine) Reader::prefetch(row + at, 0);
  };
  const float* const factors = graph.factors ? graph.factors : &kOne;
  const int64_t factor_mask = graph.factors ? -1 : 0;
  const EdgeRows second = op.extra[0];
  // The second operand is usually the relations, which are few. In the relations' gradient it has a row for each node.
  const bool fetches_second = second.rows.rows >= op.x.rows;
  const bool adjusts = op.bias || op.relu, direct = !Reader::narrow && op.out.dtype == Dtype::float32;
  const Vec least = broadcast(op.relu ? 0 : -kInfinity);  // a value below it becomes 0
  // A non-temporal store is slow unless the rest of its cache line follows soon.
  const int64_t unit = width == out_stride ? sizeof(Vec) : cpu::kCacheLine;
  float *const outputs = static_cast<float*>(op.out.data), staged[kColumns] = {};
  const bool aligned = (reinterpret_cast<uintptr_t>(outputs) | 4 * out_stride | 4 * width) % unit == 0;
  const bool streams = direct && aligned && 4 * op.out.rows * out_stride >= kCachedBytes;

  // Adds the edges' columns from `first` on.
  auto add_edges = [&](Vec* sums, int64_t node, int64_t first, Range edges) KG_LAMBDA {
    const int64_t ahead = edges.end + kAhead <= graph.num_edges ? kAhead : 0;
    const Reader xs{reader.data + first, reader.stride, width, reader.straddles};
    const RowReader<Dtype::float32, false> seconds{
        Combiner::kRows == 2 ? static_cast<const float*>(second.rows.data) + first : nullptr, second.rows.row_stride,
        width};
    for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
      if (__builtin_expect(graph.neighbours[edge] < 0, 0)) continue;
      const uintptr_t later = xs.address(graph.neighbours[edge + ahead]);
      prefetch(later, kColumns * sizeof(*xs.data));
      if (xs.straddles) Reader::prefetch(later, slab - 1);
      const typename Reader::Element* rows[Combiner::kRows] = {xs.row(graph.neighbours[edge])};
      if constexpr (Combiner::kRows == 2) {
        rows[1] = seconds.row(second.ids[edge]);
        if (fetches_second) prefetch(seconds.address(second.ids[edge + ahead]), 4 * kColumns);
      } else if constexpr (Combiner::kRows > 2) {
        KG_UNROLL for (int i = 1; i < Combiner::kRows; ++i) rows[i] = row_of(op.extra[i - 1], node, edge) + first;
      }
      const Vec factor = broadcast(factors[edge & factor_mask]);
      each_vector([&](int v, int64_t col) KG_LAMBDA {
        Vec values[Combiner::kRows];
        KG_UNROLL for (int i = 0; i < Combiner::kRows; ++i) values[i] = reader.vector(rows[i] + col);
        sums[v] = combiner.add(sums[v], factor, values, load(staged + col));
      });
    }
  };

  // One node's slab that would start at column `start` if it did not have to end within the row.
  auto sum_slab = [&](int64_t node, int64_t start) KG_LAMBDA {
    const int64_t first = std::min(start, width - slab);
    Range edges{graph.offsets[node], graph.offsets[node + 1]};
    int64_t stop = edges.end;  // at the first whole segment, if there is one
    if (__builtin_expect(edges.size() >= kSegmentEdges, 0)) {
      const Segments<kSegmentEdges> whole(edges.begin, edges.end);
      if (whole.first < whole.last) stop = whole.first * kSegmentEdges;
      if (segment >= 0) edges = {segment * kSegmentEdges, stop = (segment + 1) * kSegmentEdges};
    }
    if constexpr (Combiner::kReadsNodeRow) read_row(op.node_rows, node, {first, first + slab}, staged);
    Vec sums[kVectors];
    each_vector([&](int v, int64_t) KG_LAMBDA { sums[v] = broadcast(Combiner::kStart); });
    while (true) {
      add_edges(sums, node, first, {edges.begin, stop});
      if (__builtin_expect(stop == edges.end, 1)) break;
      for (edges.begin = stop; edges.size() >= kSegmentEdges; edges.begin += kSegmentEdges) {
        const float* partial = address<float>(partials, edges.begin / kSegmentEdges, start);
        each_vector([&](int v, int64_t) KG_LAMBDA { sums[v] = Combiner::merge(sums[v], load(partial + v * kLanes)); });
      }
      stop = edges.end;
    }
    if (__builtin_expect(segment >= 0, 0)) {
      float* partial = address<float>(partials, segment, start);
      return each_vector([&](int v, int64_t) KG_LAMBDA { store(partial + v * kLanes, sums[v]); });
    }
    if constexpr (Combiner::kIsExtreme) {
      const bool any = has_edges(graph, node);
      each_vector([&](int v, int64_t) KG_LAMBDA { sums[v] = any ? combiner.sign * sums[v] : broadcast(op.empty); });
    }
    if (adjusts) {
      const RowReader<Dtype::float32, Reader::narrow> bias{op.bias, 0, width};
      each_vector([&](int v, int64_t col) KG_LAMBDA {
        const Vec value = op.bias ? sums[v] + bias.vector(op.bias + first + col) : sums[v];
        sums[v] = zero_unless(~(value < least), value);
      });
    }
    float* out = direct ? outputs + node * out_stride + first : staged;
    if (streams) {
      return each_vector([&](int v, int64_t col) KG_LAMBDA {
        if (first + col >= start) stream(out + col, sums[v]);
      });
    }
    prefetch(reinterpret_cast<uintptr_t>(out) + 4 * kAhead * out_stride, 4 * kColumns);
    each_vector([&](int v, int64_t col) KG_LAMBDA { store(out + col, sums[v]); });
    if (!direct) write_row(op.out, node, {first, first + slab}, staged);
  };

  for (int64_t node = nodes.begin; node < nodes.end; ++node) {
    if constexpr (kHasEveryWidth<Combiner> && 2 * kVectors <= kMaxVectors) {
      sum_slab(node, 0);  // several slabs would each be wider
    } else {
      for (int64_t start = 0; start < width; start += kColumns) sum_slab(node, start);
    }
  }
  finish_streaming();
}

// Calls visit(the number of vectors in a slab, as a constant).
template <class Combiner, class Reader, class Visit> void with_slab_width(const Reader& reader, Visit visit) {
  constexpr int kMost = Reader::narrow ? 1 : kHasEveryWidth<Combiner> ? kMaxVectors : Combiner::kRows > 2 ? 4 : 8;
  const int64_t row = ceil_div(reader.width, kLanes);
  const int64_t count = kHasEveryWidth<Combiner> ? cpu::even_piece(row, kMost, 1) : std::bit_floor<uint64_t>(row);
  with_constant<kMost>(count, [&]<int kCount>(std::integral_constant<int, kCount> vectors) {
    if constexpr (kHasEveryWidth<Combiner> || std::has_single_bit(unsigned{kCount})) visit(vectors);
  });
}

// Some columns of one item of the batch.
inline Aggregate slab_of(Aggregate op, int64_t item, Range cols) {
  auto cut = [&](Matrix& matrix) {
    if (matrix.data) matrix.data = address<char>(matrix, 0, cols.begin);
    matrix.cols = cols.size();
  };
  for (BatchedMatrix* stack : {&op.x, &op.out, &op.extra[0].rows, &op.extra[1].rows, &op.extra[2].rows})
    cut(*stack = item_of(*stack, item));
  cut(op.node_rows);
  if (op.bias) op.bias += cols.begin;
  return op;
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

// Copies a slab's rows to `to`, one after another, and points the slab at the copy.
inline void pack_slab(Matrix& slab, char* to) {
  const int64_t size = element_bytes(slab), bytes = slab.cols * size, stride = std::bit_ceil<uint64_t>(bytes);
  constexpr int64_t kRowsAhead = 16;
  for (int64_t row = 0; row < slab.rows; ++row) {
    const char* later = address<char>(slab, std::min(row + kRowsAhead, slab.rows - 1));
    for (int64_t at = 0; at < bytes + cpu::kCacheLine; at += cpu::kCacheLine)
      __builtin_prefetch(later + std::min(at, bytes - 1));
    std::memcpy(to + row * stride, address<char>(slab, row), bytes);
  }
  slab.data = to, slab.row_stride = stride / size;
}

inline void aggregate(const Adjacency& given, const Aggregate& op, const Resources& resources) {
  const int64_t items = op.x.items, width = op.x.cols, row_bytes = width * element_bytes(op.x);
  if (op.combination == Combination::weight_gradient) {
    for (int64_t item = 0; item < items; ++item) add_weight_gradients(given, slab_of(op, item, {0, width}), resources);
    return;
  }
  cpu::prefer_huge_pages(op.out.data, items * op.out.rows * op.out.cols * element_bytes(op.out));
  const int64_t threads = graph_threads(given, items * width, resources);
  Buffer<float> factors;
  const Adjacency graph = with_factors(given, op.weights, factors, threads, resources);
  std::vector<int64_t> whole;
  for (int64_t segment = 0; segment < graph.num_edges / kSegmentEdges; ++segment) {
    resources.throw_if_cancelled();
    if (Segments<kSegmentEdges>::is_whole(graph, segment)) whole.push_back(segment);
  }

  const int64_t second_rows = op.extra[0].ids ? op.extra[0].rows.rows : 0, slabs = ceil_div(row_bytes, kPackedRowBytes);
  const int64_t packed_bytes = (op.x.rows + second_rows) * kPackedRowBytes;
  const bool packs = row_bytes >= kMinSlabs * kPackedRowBytes && op.x.rows * row_bytes > kMinPackedBytes &&
                     graph.num_edges >= kMinReads * std::max({op.x.rows, second_rows, graph.num_nodes}) &&
                     items * slabs >= 2 * threads && threads * packed_bytes <= resources.workspace;
  const int64_t columns = packs ? kPackedRowBytes / element_bytes(op.x) : width;
  const int64_t segments = whole.size(), parts = graph_jobs(graph, columns, packs ? 1 : threads, items);
  // The segments' sums, for each item or for each thread's packed slab. Overlapping slabs each have their own columns.
  const int64_t rows = segments ? whole.back() + 1 : 0, padded = 2 * round_up(columns, kLanes);
  const Buffer<float> sums((packs ? threads : items) * rows * padded);

  // The first steps are the whole segments, and the rest are parts of the nodes.
  auto sum = [&](const Aggregate& slab, int64_t owner, int64_t step) {
    const int64_t segment = step < segments ? whole[step] : -1, hub = node_of(graph, segment * kSegmentEdges);
    const Range nodes = step < segments ? Range{hub, hub + 1} : balanced_nodes(graph, step - segments, parts);
    const Matrix partials{sums.get() + owner * rows * padded, Dtype::float32, rows, padded, padded};
    with_combination(op, [&]<class Combiner>(Combiner combiner) {
      with_reader<(Combiner::kRows > 1)>(slab.x, [&](auto reader) {
        with_slab_width<Combiner>(
            reader, [&](auto vectors) { sum_nodes<vectors>(graph, slab, combiner, reader, partials, nodes, segment); });
      });
    });
  };
  if (!packs) {  // the threads work on one item at a time, so that its rows stay in their shared cache
    for (const Range steps : {Range{0, segments}, Range{segments, segments + parts}}) {
      run_jobs(items * steps.size(), threads, resources, [&](int64_t, int64_t i) {
        sum(slab_of(op, i / steps.size(), {0, width}), i / steps.size(), steps.begin + i % steps.size());
      });
    }
    return;
  }
  // Each thread packs slabs of its own. One copy for all would be fetched from other cores' caches, which is slower.
  const Buffer<char> copies(threads * packed_bytes);
  auto cut = [&](int64_t slab) { return slab < slabs ? std::min(slab * columns, width - kLanes) : width; };
  run_jobs(items * slabs, threads, resources, [&](int64_t thread, int64_t i) {
    Aggregate slab = slab_of(op, i / slabs, {cut(i % slabs), cut(i % slabs + 1)});
    pack_slab(slab.x, &copies[thread * packed_bytes]);
    if (second_rows) pack_slab(slab.extra[0].rows, &copies[thread * packed_bytes + op.x.rows * kPackedRowBytes]);
    for (int64_t step = 0; step < segments + parts && !resources.cancelled(); ++step) sum(slab, thread, step);
  });
}

}  // namespace kgscore::KG_TARGET
