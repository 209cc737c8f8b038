// What the graph kernels share: reading scattered rows a vector at a time, straight from their stored dtype, and
// dividing a graph among threads.
#pragma once

#include "rows.h"

#include "../../math/adjacency.h"
#include "../../math/messages.h"

namespace kgscore::KG_TARGET {

// kNarrow is for rows shorter than a vector, whose other lanes read as 0.
template <Dtype kDtype, bool kNarrow> struct RowReader {
  using Element = std::conditional_t<kDtype == Dtype::float32, float, uint16_t>;
  static constexpr int kPerLine = cpu::kCacheLine / sizeof(Element);
  static constexpr bool narrow = kNarrow;

  const Element* data;
  int64_t stride, width;
  bool straddles = (reinterpret_cast<uintptr_t>(data) | stride * sizeof(Element)) % cpu::kCacheLine != 0;

  KG_INLINE const Element* row(int64_t index) const { return data + index * stride; }

  KG_INLINE Vec vector(const Element* from) const {
    if constexpr (kNarrow) {
      Element padded[kLanes] = {};
      if (width == 1) padded[0] = *from;  // common, for degrees and scales, and faster than a call of memcpy
      if (width > 1) std::memcpy(padded, from, width * sizeof(Element));
      return widen(padded);
    } else {
      return widen(from);
    }
  }

  // A row's address, for prefetching. It is an integer because an empty slot's index, -1, is outside the array.
  KG_INLINE uintptr_t address(int64_t index) const {
    return reinterpret_cast<uintptr_t>(data) + index * stride * sizeof(Element);
  }
  KG_INLINE static void prefetch(uintptr_t row, int64_t col) {
    __builtin_prefetch(reinterpret_cast<const void*>(row + col * sizeof(Element)));
  }

 private:
  KG_INLINE static Vec widen(const Element* from) {
    if constexpr (kDtype == Dtype::float32) {
      return load(from);
    } else if constexpr (kDtype == Dtype::float16) {
      return load_float16(from);
    } else {
      return load_bfloat16(from);
    }
  }
};

// Calls visit(reader) for a matrix with a unit column stride.
template <bool kOnlyFloats = false, class Visit> void with_reader(const Matrix& matrix, Visit visit) {
  auto for_dtype = [&](auto dtype) {
    using Wide = RowReader<dtype, false>;
    const auto* data = static_cast<const typename Wide::Element*>(matrix.data);
    if (matrix.cols >= kLanes) return visit(Wide{data, matrix.row_stride, matrix.cols});
    visit(RowReader<dtype, true>{data, matrix.row_stride, matrix.cols});
  };
  if (matrix.dtype == Dtype::float32) for_dtype(std::integral_constant<Dtype, Dtype::float32>());
  if constexpr (!kOnlyFloats) {
    if (matrix.dtype == Dtype::bfloat16) for_dtype(std::integral_constant<Dtype, Dtype::bfloat16>());
    if (matrix.dtype == Dtype::float16) for_dtype(std::integral_constant<Dtype, Dtype::float16>());
  }
}

// Sums Metric::accumulate over `self`, a float row padded with zeros to a whole vector, and `other`, a row of the
// reader.
template <class Metric, class Reader>
KG_INLINE float row_sum(const float* self, const Reader& reader, const typename Reader::Element* other) {
  if constexpr (Reader::narrow)
    return sum_lanes(accumulate_lanes<Metric>(Vec{}, load(self), reader.vector(other))) / kReals<Metric>;
  Vec even{}, odd{};
  auto add = [&](Vec sum, int64_t k)
                 KG_LAMBDA { return accumulate_lanes<Metric>(sum, load(self + k), reader.vector(other + k)); };
  int64_t k = 0;
  for (; k + 2 * kLanes <= reader.width; k += 2 * kLanes) even = add(even, k), odd = add(odd, k + kLanes);
  if (k + kLanes <= reader.width) even = add(even, k), k += kLanes;
  // The last vector overlaps the one before, so that nothing past the row is read.
  if (k < reader.width) odd = first_lanes(k + kLanes - reader.width) ? odd : add(odd, reader.width - kLanes);
  return sum_lanes(even + odd) / kReals<Metric>;
}

inline int64_t graph_threads(const Adjacency& graph, int64_t width, const Resources& resources) {
  return cpu::threads_for(8.0 * (graph.num_edges + graph.num_nodes) * (width + 16), resources);
}

// How many jobs to cut one item of a batch into. Each thread gets several, to even out the load. A job also reads at
// most about kMaxJobFloats, some tens of milliseconds, because a cancelled call stops only between jobs.
inline int64_t graph_jobs(const Adjacency& graph, int64_t width, int64_t threads, int64_t items = 1) {
  constexpr int64_t kJobsPerThread = 16, kMaxJobFloats = 1 << 24;
  const int64_t floats = (graph.num_edges + graph.num_nodes) * (width + 16);
  return std::max({threads > 1 ? threads * kJobsPerThread / items : 1, threads, floats / kMaxJobFloats});
}

// One item of a batch.
inline BatchedMatrix item_of(BatchedMatrix stack, int64_t item) {
  if (stack.data) stack.data = address<char>(stack, 0) + item * stack.item_stride * element_bytes(stack);
  return stack;
}

// The float32 row of `from` that belongs to this edge of this node.
KG_INLINE const float* row_of(const EdgeRows& from, int64_t node, int64_t edge) {
  return static_cast<const float*>(from.rows.data) + (from.ids ? from.ids[edge] : node) * from.rows.row_stride;
}

// Runs job(thread, 0) to job(thread, count - 1), each on whichever thread is free, so a job's result must not depend on
// its thread. A cancelled call skips the remaining jobs.
template <class Job> void run_jobs(int64_t count, int64_t threads, const Resources& resources, Job job) {
  std::atomic<int64_t> next{0};
  resources.parallel(std::clamp<int64_t>(count, 1, threads), [&](int64_t thread) {
    for (int64_t index; !resources.cancelled() && (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
      job(thread, index);
  });
}

}  // namespace kgscore::KG_TARGET
