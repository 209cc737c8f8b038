// The float32 tile kernel: a block scores 16 * kRows queries against 128 entities, and hands the rows of the tile to
// a reduction through shared memory. Nothing of size B x N is stored unless the reduction stores it.
//
// L2 uses the expansion, which is inaccurate for near pairs (see L2 in math/metrics.h). If a tile has few near pairs,
// single threads score them directly. If it has many, as when all rows share a large mean, the tile is run a second
// time with the direct sum.
#pragma once

#include "few.cuh"

namespace kgscore::cuda {

// A thread holds kRows x 8 sums. At 8 x 8, four 16-byte reads of shared memory feed 64 FMAs, and a depth of 8 keeps
// the next operands in 8 registers, so that two blocks fit an SM's 65,536.
constexpr int kTileEntities = 128;
constexpr int kTileDepth = 8;
constexpr int kMaxTileQueries = 128;
constexpr int kStagedRows = 64;
// The padding keeps the transposing stores, whose two halves are four rows apart, on different banks.
constexpr int kTileStride = kTileEntities + 4;
constexpr int kLaneScores = kTileEntities / kWarp;

// A thread scores the near pairs among 32 neighbours one after another, each in a tenth of the tile's time.
constexpr int kMaxNearInAWord = 3;

struct TileMemory {
  union {
    float operands[2][2][kTileDepth][kTileStride];  // [stage][queries, entities][k][row]
    float sums[kStagedRows][kTileStride];
  };
  float norms[2][kTileEntities];
  uint32_t excluded[kMaxTileQueries][kLaneScores], near[kMaxTileQueries][kLaneScores];  // a bit for each pair
  unsigned crowded_words;  // words of `near` with too many bits
};

// A thread's operands are runs of up to four, 64 apart, so that a half-warp reads 256 contiguous bytes.
template <int kCount> KG_INLINE int tile_index(int thread, int i) {
  return i / 4 * 64 + thread * smaller(kCount, 4) + i % 4;
}

template <int kCount> KG_INLINE void read_operands(const float* row, int thread, float (&out)[kCount]) {
  for (int i = 0; i < kCount; i += 4) {
    if constexpr (kCount < 4) {
      for (int j = 0; j < kCount; ++j) out[j] = row[tile_index<kCount>(thread, j)];
    } else {
      const Quad quad = load_quad(row + tile_index<kCount>(thread, i));
      for (int j = 0; j < 4; ++j) out[i + j] = quad.at[j];
    }
  }
}

// Accumulates the metric `Inner` for the tile's pairs and, with kNorms, leaves the rows' squared norms in shared
// memory.
template <class Inner, bool kNorms, int kRows>
KG_INLINE void sum_tile(const Pairs& pairs, int64_t first_query, int64_t first_entity, float (&sums)[kRows][8]) {
  TileMemory& memory = shared_as<TileMemory>();
  const int thread = threadIdx.x, load_row = thread / 2, load_k = thread % 2 * 4;
  // Rows past the end repeat the last one, and no reduction looks at their results.
  const Rows queries = pairs.float_queries();
  const char* query = queries.row_at(smaller(first_query + load_row, queries.rows - 1));
  const char* entity = pairs.entities.row_at(smaller(first_entity + load_row, pairs.entities.rows - 1));
  uint4 query_bits = queries.fetch(query, load_k), entity_bits = pairs.entities.fetch(entity, load_k);
  float norm = 0;

  // Only the dot product is unrolled. For a distance, the compiler would hoist the differences until the registers
  // spill.
  [[maybe_unused]] constexpr int kUnrolledSteps = Inner::kTraits.formulation == Formulation::product ? kTileDepth : 1;
  constexpr int kStep = kReals<Inner>;
  int stage = 0;
  for (int first_k = 0; first_k < pairs.entities.cols; first_k += kTileDepth, stage ^= 1) {
    auto& operands = memory.operands[stage];
    const Quad query_quad = queries.convert(query_bits), entity_quad = pairs.entities.convert(entity_bits);
    for (int i = 0; i < 4; ++i) {
      operands[0][load_k + i][load_row] = query_quad.at[i];
      operands[1][load_k + i][load_row] = entity_quad.at[i];
    }
    // One barrier a step is enough: this stage is next written after the barrier of the step that follows.
    __syncthreads();
    query_bits = queries.fetch(query, first_k + kTileDepth + load_k);
    entity_bits = pairs.entities.fetch(entity, first_k + kTileDepth + load_k);
#pragma unroll kUnrolledSteps
    for (int k = 0; k < kTileDepth; k += kStep) {
      float left[kStep][kRows], right[kStep][8];
      for (int i = 0; i < kStep; ++i) {
        read_operands(operands[0][k + i], thread / 16, left[i]);
        read_operands(operands[1][k + i], thread % 16, right[i]);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < 8; ++c)
          sums[r][c] = Inner::accumulate(sums[r][c], step_at<Inner>(&left[0][0] + r, kRows),
                                         step_at<Inner>(&right[0][0] + c, 8));
      }
      if constexpr (kNorms) {
        const float x = operands[thread / kTileEntities][k][thread % kTileEntities];
        norm = Dot::accumulate(norm, x, x);
      }
    }
  }
  if constexpr (kNorms) memory.norms[thread / kTileEntities][thread % kTileEntities] = norm;
}

struct TileOrigin {
  int64_t query, entity;
};

// Neighbouring blocks share their entities, so the table is read from memory once.
KG_INLINE TileOrigin tile_origin(const Pairs& pairs, int tile_queries) {
  const unsigned query_tiles = ceil_div(pairs.queries.rows, tile_queries);
  return {int64_t{blockIdx.x % query_tiles} * tile_queries, int64_t{blockIdx.x / query_tiles} * kTileEntities};
}

// Sets a bit for each of the tile's entities that is excluded for the query, or where either is past the end.
KG_INLINE void mark_excluded(const Pairs& pairs, const IdSets& exclude, int64_t query, int64_t first_entity,
                             uint32_t* words) {
  const int present =
      query < pairs.queries.rows ? smaller<int64_t>(pairs.entities.rows - first_entity, kTileEntities) : 0;
  for (int i = 0; i < kLaneScores; ++i) {
    const int lanes = present - i * kWarp;
    words[i] = lanes >= kWarp ? 0 : lanes <= 0 ? ~0u : ~0u << lanes;
  }
  if (!present) return;
  for_each_id(exclude, query, pairs.first_id + first_entity, kTileEntities,
              [&](unsigned i) { words[i / kWarp] |= 1u << i % kWarp; });
}

// Runs `Inner` over the tile and reduces its rows. finish(tile row, i, sum, value) sets a pair's value from its sum,
// and says whether the pair is to be reduced now. A whole warp calls it.
template <class Inner, bool kNorms, int kRows, class Finish, class Reduce>
KG_INLINE void run_tile(const Pairs& pairs, Finish finish, const Reduce& reduce) {
  constexpr int kRun = smaller(kRows, 4);
  TileMemory& memory = shared_as<TileMemory>();
  const TileOrigin origin = tile_origin(pairs, 16 * kRows);
  const int thread = threadIdx.x;
  float sums[kRows][8] = {};
  sum_tile<Inner, kNorms>(pairs, origin.query, origin.entity, sums);

#pragma unroll
  for (int first_r = 0; first_r < kRows; first_r += kRun) {
    __syncthreads();  // the staging area is the operands' memory, and then the previous rows'
    for (int r = 0; r < kRun; ++r) {
      for (int c = 0; c < 8; c += 4) {
        const float* run = &sums[first_r + r][c];
        store_quad(&memory.sums[tile_index<kRows>(thread / 16, r)][tile_index<8>(thread % 16, c)],
                   {{run[0], run[1], run[2], run[3]}});
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int staged = thread / kWarp; staged < 16 * kRun; staged += kWarps) {
      const int tile_row = 16 * first_r + staged;
      WarpScores<kLaneScores> row;
      row.query = origin.query + tile_row, row.first_entity = origin.entity;
      if (row.query >= pairs.queries.rows) break;
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        row.live[i] = finish(tile_row, i, memory.sums[staged][i * kWarp + lane_index()], row.scores[i]);
        row.scores[i] = add_bias(row.scores[i], row.live[i] ? value_or(pairs.bias, row.entity(i), 0) : 0);
      }
      reduce(row);
    }
  }
}

template <class Metric, int kRows, class Reduce> KG_INLINE void run_expanded(const Pairs& pairs, const Reduce& reduce) {
  TileMemory& memory = shared_as<TileMemory>();
  const int lane = lane_index();
  auto finish_far = [&](int row, int i, float dot, float& value) {
    const float norms = memory.norms[0][row] + memory.norms[1][i * kWarp + lane], squared = Metric::expand(dot, norms);
    const bool eligible = !(memory.excluded[row][i] >> lane & 1), holds = Metric::expansion_holds(squared, norms);
    const unsigned near = __ballot_sync(kAllLanes, eligible && !holds);
    if (lane == 0) memory.near[row][i] = near;
    if (lane == 0 && __popc(near) > kMaxNearInAWord) atomicAdd(&memory.crowded_words, 1u);
    value = Metric::finish(squared);
    return eligible && holds;
  };
  run_tile<Dot, true, kRows>(pairs, finish_far, reduce);
  __syncthreads();  // every near pair is marked, and the staging area is free

  if (memory.crowded_words) {
    auto finish_near = [&](int row, int i, float sum, float& value) {
      value = Metric::finish(sum);
      return memory.near[row][i] >> lane & 1;
    };
    return run_tile<Metric, false, kRows>(pairs, finish_near, reduce);
  }
  const TileOrigin origin = tile_origin(pairs, 16 * kRows);
  for (int word = threadIdx.x; word < 16 * kRows * kLaneScores; word += kThreads) {
    const int64_t query = origin.query + word / kLaneScores;
    if (query >= pairs.queries.rows) break;
    for (unsigned near = memory.near[word / kLaneScores][word % kLaneScores]; near; near &= near - 1) {
      const int64_t entity = origin.entity + word % kLaneScores * kWarp + __ffs(near) - 1;
      reduce.pair(query, entity, pair_score<Metric>(pairs, query, entity));
    }
  }
}

template <class Metric, int kRows, class Reduce>
__global__ void __launch_bounds__(kThreads, 2)
    sweep_kernel(Pairs pairs, IdSets exclude, Reduce reduce, const bool* tiles) {
  if (tiles && !tiles[blockIdx.x]) return;
  TileMemory& memory = shared_as<TileMemory>();
  const TileOrigin origin = tile_origin(pairs, 16 * kRows);
  const int thread = threadIdx.x;
  if (thread < 16 * kRows) mark_excluded(pairs, exclude, origin.query + thread, origin.entity, memory.excluded[thread]);
  if constexpr (kExpands<Metric>) {
    if (thread == 0) memory.crowded_words = 0;
    run_expanded<Metric, kRows>(pairs, reduce);
  } else {
    auto finish = [&](int row, int i, float sum, float& value) {
      value = Metric::finish(sum);
      return !(memory.excluded[row][i] >> lane_index() & 1);
    };
    run_tile<Metric, false, kRows>(pairs, finish, reduce);
  }
}

// Hands every pair that is not excluded to the reduction, by the kernel that suits the number of queries. `tiles`, if
// given, picks among the tiles of kMaxTileQueries.
template <class Metric, class Reduce>
void sweep(const Slice& slice, const IdSets& exclude, const Reduce& reduce, Stream stream,
           const bool* tiles = nullptr) {
  const int64_t queries = slice.num_queries, entities = slice.entities.rows;
  if (0 < queries && queries <= kFewQueries && !tiles) {
    return launch(few_kernel<Metric, Reduce>, ceil_div(entities, kThreads), sizeof(FewMemory), stream, Pairs(slice),
                  exclude, reduce);
  }
  // A step of two reals has twice the operands in registers, so it gets half the sums.
  constexpr int kRows = kMaxTileQueries / 16 / kReals<Metric>;
  static_assert(16 * kRows == kMaxTileQueries || Metric::kTraits.screen_kind == ScreenKind::none);
  const bool small = queries <= 64 && !tiles;
  const int64_t blocks = ceil_div(queries, small ? 32 : 16 * kRows) * ceil_div(entities, kTileEntities);
  const auto kernel = small ? sweep_kernel<Metric, 2, Reduce> : sweep_kernel<Metric, kRows, Reduce>;
  launch(kernel, blocks, sizeof(TileMemory), stream, Pairs(slice), exclude, reduce, tiles);
}

}  // namespace kgscore::cuda
