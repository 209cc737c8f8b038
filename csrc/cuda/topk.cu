// The best k entities of each query, a chunk of entities at a time. The tile kernel appends the keys that beat a
// query's threshold to its shortlist. A radix selection then cuts the list back to k and raises the threshold. Keys are
// distinct, so the order in which atomics place them does not affect the result. No other score is stored.
#include "screen.cuh"

#include "../math/order.h"

namespace kgscore::cuda {
namespace {

constexpr uint64_t kSignBit = uint64_t{1} << 63;

struct TopKAppender {
  Shortlists lists;
  int64_t first_row;
  Floats bias;

  KG_INLINE bool is_masked(int64_t entity) const { return value_or(bias, entity, 0) == -INFINITY; }

  // Takes `count` places in the query's list, and gives the first.
  KG_INLINE unsigned long long reserve(int64_t query, int count) const {
    return atomicAdd(reinterpret_cast<unsigned long long*>(lists.sizes + query), count);
  }

  // A threshold key need not belong to an entity, but any score below its score has a lower key. An empty list's
  // threshold is NaN, which rejects nothing.
  static constexpr bool kCountsAbove = false;
  KG_INLINE float threshold(int64_t query) const { return key_score(lists.threshold_keys[query]); }
  KG_INLINE void pair(int64_t query, int64_t entity, float score) const {
    const uint64_t key = order_key(score, first_row + entity);
    if (key > lists.threshold_keys[query] && !is_masked(entity))
      lists.keys[query * lists.capacity + reserve(query, 1)] = key;
  }

  template <int kScores> KG_INLINE void operator()(const WarpScores<kScores>& row) const {
    const uint64_t threshold = lists.threshold_keys[row.query];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const uint64_t key = order_key(row.scores[i], first_row + row.entity(i));
      const bool enters = row.live[i] && key > threshold && !is_masked(row.entity(i));
      const unsigned entering = __ballot_sync(kAllLanes, enters);
      if (!entering) continue;
      unsigned long long first = 0;
      if (lane_index() == 0) first = reserve(row.query, __popc(entering));
      first = __shfl_sync(kAllLanes, first, 0);
      if (enters) lists.keys[row.query * lists.capacity + first + __popc(entering & ((1u << lane_index()) - 1))] = key;
    }
  }
};

struct CutMemory {
  unsigned histogram[kThreads];
  unsigned digit, above, tied, taken;
};

// Radix selection: finds a value that exactly k of the keys reach, a byte at a time from the top. There must be more
// than k keys.
KG_INLINE uint64_t find_cut(const uint64_t* keys, int64_t size, unsigned k) {
  static_assert(kThreads == 256, "a thread for each value of a byte");
  CutMemory& memory = shared_as<CutMemory>();
  uint64_t prefix = 0, mask = 0;
  for (int shift = 56;; shift -= 8) {
    memory.histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t i = threadIdx.x; i < size; i += kThreads) {
      if ((keys[i] & mask) == prefix) atomicAdd(&memory.histogram[keys[i] >> shift & 255], 1u);
    }
    __syncthreads();
    const unsigned tied = memory.histogram[threadIdx.x];
    unsigned above = 0;
    for (int digit = threadIdx.x + 1; tied && digit < kThreads; ++digit) above += memory.histogram[digit];
    if (above < k && k <= above + tied) memory.digit = threadIdx.x, memory.above = above, memory.tied = tied;
    __syncthreads();
    prefix |= uint64_t{memory.digit} << shift, mask |= uint64_t{255} << shift;
    k -= memory.above;
    if (k == memory.tied) return prefix;
  }
}

// A block per query.
__global__ void cut_kernel(Shortlists lists) {
  CutMemory& memory = shared_as<CutMemory>();
  const int64_t row = blockIdx.x, size = lists.sizes[row], kept = smaller(size, lists.k);
  uint64_t* keys = lists.keys + row * lists.capacity;
  int64_t* best = lists.best + row * lists.k;
  if (threadIdx.x == 0) memory.taken = 0;
  const uint64_t cut = size > lists.k ? find_cut(keys, size, lists.k) : kNoKey;
  __syncthreads();
  for (int64_t i = threadIdx.x; i < size; i += kThreads) {
    if (keys[i] >= cut) best[atomicAdd(&memory.taken, 1u)] = keys[i] ^ kSignBit;
  }
  __syncthreads();  // every key has been read before any is overwritten
  for (int64_t i = threadIdx.x; i < kept; i += kThreads) keys[i] = best[i] ^ kSignBit;
  for (int64_t i = kept + threadIdx.x; i < lists.k; i += kThreads) best[i] = kNoKey ^ kSignBit;
  if (threadIdx.x == 0) {
    lists.sizes[row] = kept;
    if (cut > lists.threshold_keys[row]) lists.threshold_keys[row] = cut - 1;
  }
}

__global__ void decode_kernel(const int64_t* best, int64_t count, int64_t first_id, float* scores, int64_t* ids) {
  const int64_t i = global_thread();
  if (i >= count) return;
  const uint64_t key = best[i] ^ kSignBit;
  scores[i] = key == kNoKey ? -INFINITY : key_score(key);
  ids[i] = key == kNoKey ? -1 : first_id + key_row(key);
}

}  // namespace

void topk_append(const Slice& slice, const Codes& codes, const IdSets& exclude, int64_t first_row,
                 const Shortlists& lists, Stream stream) {
  screened_sweep(slice, codes, exclude, TopKAppender{lists, first_row, slice.bias}, stream);
  launch(cut_kernel, slice.num_queries, sizeof(CutMemory), stream, lists);
}

void topk_decode(const int64_t* sorted_best, int64_t count, int64_t first_id, float* scores, int64_t* ids,
                 Stream stream) {
  launch(decode_kernel, ceil_div(count, kThreads), 0, stream, sorted_best, count, first_id, scores, ids);
}

}  // namespace kgscore::cuda
