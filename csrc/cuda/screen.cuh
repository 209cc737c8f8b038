// Screening (docs/screening.md): a block bounds the scores of 128 queries against 128 entities on the tensor cores, and
// rescores in float32 only the undecided pairs, whose interval contains the query's threshold. A tile with too many
// undecided pairs writes nothing, and is marked for the exact tile kernel, which runs next.
#pragma once

#include "sweep.cuh"
#include "tensor_tile.cuh"

#include "../math/bounds.h"

namespace kgscore::cuda {

// Eight warps, two by four, each hold 64 x 32 sums.
constexpr int kRowFragments = 4, kColumnFragments = 4;
// A rescored pair costs about as much as 30 of the exact tile's.
constexpr unsigned kMaxUndecided = 512;
static_assert(kScreenTile == kTileEntities && kScreenTile == kMaxTileQueries);

// Shared memory first holds two stages, each with kCodeStep columns of the queries' codes and then of the entities'.
using StagedCodes = StagedRows<Format::float16>;
using CodeStages = char[2][2 * kScreenTile * StagedCodes::stride_for(kCodeStep)];

// After the products, this takes its place.
struct ScreenMemory {
  float4 summaries[2][kScreenTile];  // [queries, entities]: a Summary, then a query's threshold or an entity's bias
  float scales[2][kScreenTile];
  uint32_t excluded[kScreenTile][kLaneScores];
  int above[kScreenTile];
  uint16_t undecided[kMaxUndecided];
  unsigned count;
};
static_assert(sizeof(ScreenMemory) <= sizeof(CodeStages));

using Fragments = float[kRowFragments][kColumnFragments][4];

// The warp's first row and column of the tile. A thread has every eighth row, and two of every eight columns.
KG_INLINE int warp_row() { return threadIdx.x / 128 * 64; }
KG_INLINE int warp_column() { return threadIdx.x / kWarp % 4 * 32; }

// Multiplies the tile's codes. Four consecutive lanes copy 64 contiguous bytes from each of four rows: two queries and
// two entities.
KG_INLINE void multiply_codes(const Pairs& pairs, const Codes& codes, const TileOrigin& origin, Fragments& sums) {
  // The rows of neighbouring groups of lanes are four apart, which puts their 128 bytes on different banks.
  const int group = threadIdx.x / 4, row = group / 8 * 8 + group % 2 * 4 + group % 8 / 2, col = threadIdx.x % 4 * 8;
  const int words = code_words(pairs.entities.cols), steps = (words - kSummaryWords) / (kCodeStep / 2);
  const int first_word = kSummaryWords + col / 2;
  const float* sources[4];
  for (int i = 0; i < 2; ++i) {
    sources[i] =
        pinned(codes.queries + smaller(origin.query + row + 64 * i, pairs.queries.rows - 1) * words + first_word);
    sources[2 + i] =
        pinned(codes.entities + smaller(origin.entity + row + 64 * i, pairs.entities.rows - 1) * words + first_word);
  }
  auto staged = [](unsigned step) { return StagedCodes{shared_as<CodeStages>()[step % 2], kCodeStep}; };
  auto fetch = [&](unsigned step) {
    for (int i = 0; i < 4; ++i)
      start_copy_16(staged(step).at(row + 64 * i, col, 0), sources[i] + step * kCodeStep / 2, true);
  };
  fetch(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    finish_copies();
    __syncthreads();  // this step's codes are there, and no warp still reads the stage that the next one overwrites
    if (step + 1 < steps) fetch(step + 1);
#pragma unroll
    for (int k = 0; k < kCodeStep; k += 16) {
      const uint4 right[] = {staged(step).right_along_columns(kScreenTile + warp_column(), k, 0),
                             staged(step).right_along_columns(kScreenTile + warp_column() + 16, k, 0)};
#pragma unroll
      for (int m = 0; m < kRowFragments; ++m) {
        const uint4 left = staged(step).left(warp_row() + 16 * m, k, 0);
        for (int n = 0; n < kColumnFragments; ++n) mma<false>(sums[m][n], left, half_of(right[n / 2], n % 2));
      }
    }
  }
  __syncthreads();  // the stages are free
}

// The interval of a pair's score. L2's slack covers the error of the hardware's square root.
template <class Metric>
KG_INLINE Interval<float> score_bounds(float product, float4 query, float4 entity, float slack) {
  const Summary<float> of_query{query.x, query.y, query.z}, of_entity{entity.x, entity.y, entity.z};
  if constexpr (!kExpands<Metric>) return bounds(Metric(), product, of_query, of_entity, slack) + entity.w;
  const Interval<float> squared = squared_distance_bounds(product, of_query, of_entity, slack);
  return Interval<float>{-quick_sqrt(squared.high), -quick_sqrt(squared.low)} + entity.w;
}

// For four of the thread's rows, counts the pairs that are surely above their threshold, if the reduction can use that,
// and lists the undecided. In the masks, bit 8 * n + 2 * r + j is for row r, and column j of fragment n.
template <class Metric, bool kCountsAbove, int kFirstFragment>
KG_INLINE void classify(const Fragments& sums, float slack) {
  constexpr uint32_t kRowBits = 0x03030303;
  ScreenMemory& memory = shared_as<ScreenMemory>();
  const int first_row = warp_row() + 16 * kFirstFragment + lane_index() / 4,
            first_column = warp_column() + lane_index() % 4 * 2;
  uint32_t above = 0, below = 0, excluded = 0;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const int n = bit / 8, r = bit % 8 / 2, row = first_row + 8 * r, column = first_column + 8 * n + bit % 2;
    const float product = sums[kFirstFragment + r / 2][n][bit % 4] * memory.scales[0][row] * memory.scales[1][column];
    const float4 query = memory.summaries[0][row];
    const Interval<float> score = score_bounds<Metric>(product, query, memory.summaries[1][column], slack);
    if (kCountsAbove && score.low > query.w) above |= 1u << bit;
    if (score.high < query.w) below |= 1u << bit;
  }
  for (int r = 0; r < 4; ++r) {
    excluded |= (memory.excluded[first_row + 8 * r][warp_column() / 32] >> lane_index() % 4 * 2 & kRowBits) << 2 * r;
    if (kCountsAbove) atomicAdd(&memory.above[first_row + 8 * r], __popc(above & ~excluded & kRowBits << 2 * r));
  }
  uint32_t undecided = ~(above | below | excluded);
  if (!undecided) return;
#pragma unroll 1
  for (unsigned at = atomicAdd(&memory.count, __popc(undecided)); undecided && at < kMaxUndecided;
       undecided &= undecided - 1) {
    const unsigned bit = __ffs(undecided) - 1;
    memory.undecided[at++] = (first_row + bit % 8 / 2 * 8) * kScreenTile + first_column + bit / 8 * 8 + bit % 2;
  }
}

// Beyond what the exact kernel needs, `reduce` has threshold(query) and, if kCountsAbove, count_above(query, count).
// Any thread may call them.
template <class Metric, class Reduce>
__global__ void __launch_bounds__(kThreads, 2) screen_kernel(Pairs pairs, Codes codes, IdSets exclude, Reduce reduce) {
  ScreenMemory& memory = shared_as<ScreenMemory>();
  const int thread = threadIdx.x, side = thread / kScreenTile, row = thread % kScreenTile;
  // The products come first, so that nothing else holds registers while they run.
  const auto [first_query, first_entity] = tile_origin(pairs, kScreenTile);
  Fragments sums = {};
  multiply_codes(pairs, codes, {first_query, first_entity}, sums);

  // Rows past the end repeat the last one, and count as excluded.
  const int64_t rows = side ? pairs.entities.rows : pairs.queries.rows,
                wanted = (side ? first_entity : first_query) + row;
  const int64_t record = smaller(wanted, rows - 1), words = code_words(pairs.entities.cols);
  const Quad summary = load_quad((side ? codes.entities : codes.queries) + record * words);
  const float extra = side ? value_or(pairs.bias, record, 0) : reduce.threshold(record);
  memory.summaries[side][row] = {summary.at[0], summary.at[1], summary.at[2], extra};
  memory.scales[side][row] = summary.at[3];
  if (side == 0) mark_excluded(pairs, exclude, wanted, first_entity, memory.excluded[row]), memory.above[row] = 0;
  if (thread == 0) memory.count = 0;

  __syncthreads();
  classify<Metric, Reduce::kCountsAbove, 0>(sums, slack_for(pairs.entities.cols));
  classify<Metric, Reduce::kCountsAbove, 2>(sums, slack_for(pairs.entities.cols));
  __syncthreads();

  const unsigned count = memory.count;
  if (thread == 0) codes.exact_tiles[blockIdx.x] = count > kMaxUndecided;
  if (count > kMaxUndecided) return;
  if constexpr (Reduce::kCountsAbove) {
    if (side == 0 && memory.above[row]) reduce.count_above(first_query + row, memory.above[row]);
  }
  for (unsigned i = thread; i < count; i += kThreads) {
    const int pair = memory.undecided[i];
    const int64_t query = first_query + pair / kScreenTile, entity = first_entity + pair % kScreenTile;
    reduce.pair(query, entity, pair_score<Metric>(pairs, query, entity));
  }
}

// As `sweep`, but screened if there are codes. `record_words` gives codes only to the metrics that have a screen.
template <class Reduce>
void screened_sweep(const Slice& slice, const Codes& codes, const IdSets& exclude, const Reduce& reduce,
                    Stream stream) {
  with_metric(slice.metric, [&]<class Metric>(Metric) {
    if constexpr (Metric::kTraits.screen_kind == ScreenKind::product) {
      const int64_t tiles = ceil_div(slice.num_queries, kScreenTile) * ceil_div(slice.entities.rows, kScreenTile);
      if (codes.entities)
        launch(screen_kernel<Metric, Reduce>, tiles, sizeof(CodeStages), stream, Pairs(slice), codes, exclude, reduce);
    }
    sweep<Metric>(slice, exclude, reduce, stream, codes.exact_tiles);
  });
}

}  // namespace kgscore::cuda
