// The scoring kernel for up to kFewQueries queries, where reading the table takes longer than the arithmetic. A thread
// scores one entity against all the queries. A block reads its own rows once, in coalesced 128-byte lines, and passes
// them through shared memory to give each thread its row. The scores are not stored, but passed to a functor.
#pragma once

#include "pairs.cuh"

namespace kgscore::cuda {

// Eight threads read the 32 columns of one row, so a block keeps 32 KB of loads in flight.
constexpr int kFewDepth = 32, kFewQuads = kFewDepth / 4;

struct FewMemory {
  // With the padding, the 16-byte reads of eight neighbouring rows fall on different banks.
  float entities[kThreads][kFewDepth + 4];
  float queries[kFewQueries][kFewDepth];
};

template <class Metric, class Reduce>
__global__ void __launch_bounds__(kThreads, 2) few_kernel(Pairs pairs, IdSets exclude, Reduce reduce) {
  FewMemory& memory = shared_as<FewMemory>();
  const Rows &table = pairs.entities, queries = pairs.float_queries();
  const int thread = threadIdx.x, load_row = thread / kFewQuads, load_k = thread % kFewQuads * 4;
  const int64_t first_entity = int64_t{blockIdx.x} * kThreads;
  constexpr int kRowsAtOnce = kThreads / kFewQuads;

  uint4 next[kFewQuads];
  auto fetch = [&](int first_k) {
#pragma unroll
    for (int i = 0; i < kFewQuads; ++i) {
      // Rows past the end repeat the last one, and no reduction looks at their results.
      next[i] = table.fetch(table.row_at(smaller(first_entity + load_row + i * kRowsAtOnce, table.rows - 1)),
                            first_k + load_k);
    }
  };
  PairAccumulators<Metric> sums[kFewQueries];
  fetch(0);
  for (int first_k = 0; first_k < table.cols; first_k += kFewDepth) {
    __syncthreads();  // the previous step's reads are over
    if (load_row < kFewQueries)
      store_quad(&memory.queries[load_row][load_k], queries.read_quad(load_row, first_k + load_k));
#pragma unroll
    for (int i = 0; i < kFewQuads; ++i)
      store_quad(&memory.entities[load_row + i * kRowsAtOnce][load_k], table.convert(next[i]));
    __syncthreads();
    fetch(first_k + kFewDepth);
#pragma unroll 2
    for (int k = 0; k < kFewDepth; k += 4) {
      const Quad entity = load_quad(&memory.entities[thread][k]);
      for (int query = 0; query < kFewQueries; ++query) {
        if (query < queries.rows) sums[query].add(load_quad(&memory.queries[query][k]), entity);
      }
    }
  }

  const int64_t entity = first_entity + thread;
  const float bias = entity < table.rows ? value_or(pairs.bias, entity, 0) : 0;
#pragma unroll
  for (int query = 0; query < kFewQueries; ++query) {
    if (query >= queries.rows) break;
    WarpScores<1> row{query, entity - lane_index(), {add_bias(sums[query].value(), bias)}, {entity < table.rows}};
    for_each_id(exclude, query, pairs.first_id + entity, 1, [&](int64_t) { row.live[0] = false; });
    reduce(row);
  }
}

}  // namespace kgscore::cuda
