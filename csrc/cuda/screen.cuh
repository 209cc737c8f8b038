// Screening (docs/screening.md): a block bounds the scores of 128 queries against 128 entities on the tensor cores, and
// rescores in float32 only the undecided pairs, whose interval contains the query's threshold. A tile with too many
// undecided pairs writes nothing, and is marked for the exact tile kernel, which runs next.
#pragma once

#include "sweep.cuh"

#include "../math/bounds.h"

namespace kgscore::cuda {

// Eight warps, two by four, each hold 64 x 32 sums.
constexpr int kRowFragments = 4, kColumnFragments = 4;
// A step takes 32 columns: four 16-byte pieces of each row, one for each of four consecutive lanes. Eight lanes then
// read 128 contiguous bytes of shared memory, which has no bank conflicts.
constexpr int kStepPieces = kCodeStep / 8;
// A rescored pair costs about as much as 30 of the exact tile's.
constexpr unsigned kMaxUndecided = 512;
static_assert(kScreenTile == kTileEntities && kScreenTile == kMaxTileQueries);

struct ScreenMemory {
  uint4 operands[2][2][kScreenTile][kStepPieces];  // [stage][queries, entities][row]
  float4 summaries[2][kScreenTile];                // a Summary, then a query's threshold or an entity's bias
  float scales[2][kScreenTile];
  uint32_t excluded[kScreenTile][kLaneScores];
  int above[kScreenTile];
  uint16_t undecided[kMaxUndecided];
  unsigned count;
};

using Fragments = float[kRowFragments][kColumnFragments][4];

// The tile's row and column that hold element `i` of one of this thread's fragments.
KG_INLINE int fragment_row(int m, int i) { return threadIdx.x / 128 * 64 + 16 * m + lane_index() / 4 + i / 2 * 8; }
KG_INLINE int fragment_column(int n, int i) {
  return threadIdx.x / kWarp % 4 * 32 + 8 * n + lane_index() % 4 * 2 + i % 2;
}

// Multiplies the tile's codes. Four consecutive lanes load 64 contiguous bytes from each of four rows: two queries and
// two entities.
KG_INLINE void multiply_codes(const Pairs& pairs, const Codes& codes, Fragments& sums) {
  ScreenMemory& memory = shared_as<ScreenMemory>();
  const int piece = threadIdx.x % kStepPieces, row = threadIdx.x / kStepPieces;
  const int row_pieces = code_words(pairs.entities.cols) / 4;
  const TileOrigin origin = tile_origin(pairs, kScreenTile);
  const uint4* tiles[2] = {reinterpret_cast<const uint4*>(codes.queries) + origin.query * row_pieces,
                           reinterpret_cast<const uint4*>(codes.entities) + origin.entity * row_pieces};
  const int64_t last_rows[2] = {pairs.queries.rows - 1 - origin.query, pairs.entities.rows - 1 - origin.entity};
  int offsets[4];
  uint4 next[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    offsets[i] = smaller<int64_t>(row + i % 2 * 64, last_rows[i / 2]) * row_pieces + piece;
    next[i] = tiles[i / 2][offsets[i] + kSummaryWords / 4];
  }
  for (int at = kSummaryWords / 4, stage = 0; at < row_pieces; stage ^= 1) {
    auto& operands = memory.operands[stage];
#pragma unroll
    for (int i = 0; i < 4; ++i) operands[i / 2][row + i % 2 * 64][piece] = next[i];
    // One barrier a step is enough: this stage is next written after the barrier of the step that follows.
    __syncthreads();
    if ((at += kStepPieces) < row_pieces) {
#pragma unroll
      for (int i = 0; i < 4; ++i) next[i] = tiles[i / 2][offsets[i] + at];
    }
    uint4 right[kColumnFragments];
#pragma unroll
    for (int n = 0; n < kColumnFragments; ++n)
      right[n] = operands[1][fragment_column(n, 0) / 8 * 8 + lane_index() / 4][piece];
#pragma unroll
    for (int m = 0; m < kRowFragments; ++m) {
      const uint4 upper = operands[0][fragment_row(m, 0)][piece], lower = operands[0][fragment_row(m, 2)][piece];
#pragma unroll
      for (int n = 0; n < kColumnFragments; ++n) {
        // Which columns a lane gives does not matter, since both sides agree.
        mma<false>(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, {right[n].x, right[n].y});
        mma<false>(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, {right[n].z, right[n].w});
      }
    }
  }
}

// Multiplies the products of the codes by both rows' scales, which are powers of two.
KG_INLINE void apply_scales(Fragments& sums) {
  const ScreenMemory& memory = shared_as<ScreenMemory>();
#pragma unroll
  for (int at = 0; at < kRowFragments * kColumnFragments * 4; ++at) {
    const int m = at / (4 * kColumnFragments), n = at / 4 % kColumnFragments, i = at % 4;
    sums[m][n][i] = sums[m][n][i] * memory.scales[0][fragment_row(m, i)] * memory.scales[1][fragment_column(n, i)];
  }
}

// Counts the pairs that are surely above their threshold, if the reduction can use that, and lists the undecided.
template <class Metric, bool kCountsAbove> KG_INLINE void classify(const Fragments& sums, float slack) {
  ScreenMemory& memory = shared_as<ScreenMemory>();
#pragma unroll
  for (int r = 0; r < 2 * kRowFragments; ++r) {
    const int row = fragment_row(r / 2, r % 2 * 2);
    const float4 query = memory.summaries[0][row];
    const uint32_t eligible = ~memory.excluded[row][fragment_column(0, 0) / kWarp];
    uint32_t above = 0, below = 0, thread_columns = 0;
#pragma unroll
    for (int c = 0; c < 2 * kColumnFragments; ++c) {
      const int column = fragment_column(c / 2, c % 2);
      const float4 entity = memory.summaries[1][column];
      const float approximate = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
      const Interval<float> score =
          bounds<float>(Metric(), approximate, {query.x, query.y, query.z}, {entity.x, entity.y, entity.z}, slack) +
          entity.w;
      const uint32_t bit = 1u << column % kWarp;
      thread_columns |= bit, above |= kCountsAbove && score.low > query.w ? bit : 0,
          below |= score.high < query.w ? bit : 0;
    }
    if (kCountsAbove && (above & eligible)) atomicAdd(&memory.above[row], __popc(above & eligible));
    uint32_t undecided = thread_columns & eligible & ~(above | below);
    if (!undecided) continue;
    for (unsigned at = atomicAdd(&memory.count, __popc(undecided)); undecided && at < kMaxUndecided;
         undecided &= undecided - 1) {
      memory.undecided[at++] = row * kScreenTile + fragment_column(0, 0) / kWarp * kWarp + __ffs(undecided) - 1;
    }
  }
}

// Beyond what the exact kernel needs, `reduce` has threshold(query) and, if kCountsAbove, count_above(query, count).
// Any thread may call them.
template <class Metric, class Reduce>
__global__ void __launch_bounds__(kThreads, 2) screen_kernel(Pairs pairs, Codes codes, IdSets exclude, Reduce reduce) {
  ScreenMemory& memory = shared_as<ScreenMemory>();
  const int thread = threadIdx.x, side = thread / kScreenTile, row = thread % kScreenTile;
  // The products come first, so that nothing else holds registers while they run.
  Fragments sums = {};
  multiply_codes(pairs, codes, sums);

  const auto [first_query, first_entity] = tile_origin(pairs, kScreenTile);
  // Rows past the end repeat the last one, and count as excluded.
  const int64_t rows = side ? pairs.entities.rows : pairs.queries.rows,
                wanted = (side ? first_entity : first_query) + row;
  const int64_t record = smaller(wanted, rows - 1), words = code_words(pairs.entities.cols);
  const Quad summary = load_quad((side ? codes.entities : codes.queries) + record * words);
  const float extra = side ? value_or(pairs.bias, record, 0) : reduce.threshold(record);
  memory.summaries[side][row] = make_float4(summary.at[0], summary.at[1], summary.at[2], extra);
  memory.scales[side][row] = summary.at[3];
  if (side == 0) mark_excluded(pairs, exclude, wanted, first_entity, memory.excluded[row]), memory.above[row] = 0;
  if (thread == 0) memory.count = 0;

  __syncthreads();
  apply_scales(sums);
  classify<Metric, Reduce::kCountsAbove>(sums, slack_for(pairs.entities.cols));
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

// As `sweep`, but screened if there are codes.
template <class Reduce>
int screened_sweep(const Slice& slice, const Codes& codes, const IdSets& exclude, const Reduce& reduce, Stream stream) {
  auto screen = [&](auto metric) -> int {
    if constexpr (decltype(metric)::kTraits.screen_kind == ScreenKind::product) {
      const int64_t blocks = ceil_div(slice.num_queries, kScreenTile) * ceil_div(slice.entities.rows, kScreenTile);
      return launch(screen_kernel<decltype(metric), Reduce>, blocks, sizeof(ScreenMemory), stream, Pairs(slice), codes,
                    exclude, reduce);
    } else {
      return cudaErrorInvalidValue;  // record_words gives such a metric no codes
    }
  };
  if (const int error = codes.entities ? with_metric(slice.metric, screen) : 0) return error;
  return sweep(slice, exclude, reduce, stream, codes.exact_tiles);
}

}  // namespace kgscore::cuda
