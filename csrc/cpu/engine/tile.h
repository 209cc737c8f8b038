// The register tile that does nearly all the arithmetic, forward and backward:
//   sum[r][lane] = Metric::accumulate(sum[r][lane], scalars[r, k], vectors[k, lane])   for ascending k.
#pragma once

#include "rows.h"

namespace kgscore::KG_TARGET {

// 6 x 2 sums, 2 operands and a broadcast take 15 of 16 registers; 6 x 4 takes 29 of 32.
constexpr int kRegisterRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kTileWidth = kTileVectors * kLanes;

// L1 also needs two constants and a temporary in registers, so it takes a tile's rows in two halves.
template <class Metric> constexpr int kMetricRows = std::is_same_v<Metric, L1> ? kRegisterRows / 2 : kRegisterRows;

struct TileOperands {
  const float* scalars;
  int64_t row_stride, k_stride;
  const float* vectors;  // [depth][kTileWidth]
  int64_t depth;
};

template <class Metric, int kRows, int kVectors> struct Tile {
  Vec sums[kRows][kVectors];

  KG_INLINE explicit Tile(const TileOperands& in) : sums{} {
    const float *scalars = in.scalars, *vectors = in.vectors;
    constexpr int kStep = kReals<Metric>;
    KG_PRAGMA(GCC unroll 2)
    for (int64_t k = in.depth; k > 0; k -= kStep, scalars += kStep * in.k_stride, vectors += kStep * kTileWidth) {
      Vec operands[kVectors][kStep];
      KG_UNROLL for (int v = 0; v < kVectors; ++v) {
        KG_UNROLL for (int i = 0; i < kStep; ++i) operands[v][i] = load(vectors + i * kTileWidth + v * kLanes);
      }
      KG_UNROLL for (int r = 0; r < kRows; ++r) {
        Vec scalar[kStep];
        KG_UNROLL for (int i = 0; i < kStep; ++i) scalar[i] = broadcast(scalars[r * in.row_stride + i * in.k_stride]);
        KG_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Metric::accumulate(sums[r][v], step_at<Metric>(scalar), step_at<Metric>(operands[v]));
        }
      }
    }
  }

  // Calls visit(row, first lane, sum).
  template <class Visit> KG_INLINE void for_each(Visit visit) const {
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      KG_UNROLL for (int v = 0; v < kVectors; ++v) visit(r, v * kLanes, sums[r][v]);
    }
  }
};

// Calls visit(rows, vectors) with the constant shape of the tile that covers `rows` by `lanes`, or its first part.
template <int kMaxRows = kRegisterRows, class Visit>
KG_INLINE void with_tile(int64_t rows, int64_t lanes, Visit visit) {
  with_constant<kMaxRows>(rows, [&](auto tile_rows) KG_LAMBDA {
    with_constant<kTileVectors>(ceil_div(lanes, kLanes), [&](auto vectors) KG_LAMBDA { visit(tile_rows, vectors); });
  });
}

}  // namespace kgscore::KG_TARGET
