// A block of entities, packed for one thread, and its metric values against rows of queries.
//
// The block is transposed into packed panels [d][kTileWidth], as in a BLAS matrix product. A SIMD lane is then an
// entity, and a pair's sum never crosses lanes, so a score does not depend on where its rows fall in a tile. Packing
// also converts the table's dtype and strides, so the table itself is never copied.
#pragma once

#include "columns.h"
#include "sweep.h"
#include "tile.h"

#include "../../math/id_sets.h"

namespace kgscore::KG_TARGET {

// The squared norm of a row, by the same arithmetic wherever the row lies.
inline float squared_norm(const float* row, int64_t width) {
  Vec sum{};
  int64_t k = 0;
  for (; k + kLanes <= width; k += kLanes) sum = fma(load(row + k), load(row + k), sum);
  float total = sum_lanes(sum);
  for (; k < width; ++k) total += row[k] * row[k];
  return total;
}

// One query's scores against a block. Lanes past `count` hold unspecified values.
struct ScoreRow {
  float* values;
  const float* bias;
  int64_t first, count;  // rows of the slice

  KG_INLINE Vec vector(int64_t i) const { return load(values + i) + load(bias + i); }
  float operator[](int64_t i) const { return values[i] + bias[i]; }
  bool is_masked(int64_t i) const { return bias[i] == -kInfinity; }
};

class Block {
 public:
  Block(const Slice& slice, int64_t capacity)
      : slice_(slice),
        width_(slice.entities.cols),
        packed_(round_up(capacity, kTileWidth) * width_),
        expands_(traits_of(slice.metric).formulation == Formulation::expanded),
        reader_(slice.entities, expands_) {}

  Range entities() const { return entities_; }
  const float* bias() const { return bias_; }
  // Column k of the kLanes entities from `first` on is at lanes(first) + k * kTileWidth.
  float* lanes(int64_t first) const {
    return packed_.get() + first / kTileWidth * kTileWidth * width_ + first % kTileWidth;
  }

  // A masked entity's value may have overflowed to +inf or NaN, which its bias of -inf would not hide. So it is zeroed.
  ScoreRow row(float* values) const {
    zero_masked(values);
    return {values, bias_, entities_.begin, entities_.size()};
  }

  // `per_entity` has a float for each entity of the block, and is padded to a whole vector.
  void zero_masked(float* per_entity) const {
    for (int64_t i = 0; any_masked_ && i < entities_.size(); i += kLanes) {
      store(per_entity + i, zero_unless(load(bias_ + i) != -kInfinity, load(per_entity + i)));
    }
  }

  void move_to(Range entities) { entities_ = entities; }

  // Moves to these entities and reads their bias, but does not pack them. That is enough for row().
  void select(Range entities) {
    entities_ = entities;
    read_bias([&](int64_t i) { return entities.begin + i; });
  }

  __attribute__((noinline)) void pack(Range entities) {
    select(entities);
    reader_.consecutive(entities, [&](int64_t first, const auto& columns) KG_LAMBDA { pack_lanes(first, columns); });
  }

  // Packs the rows row_of(0) to row_of(count - 1), as entities 0 to count - 1.
  template <class RowOf> void gather(int64_t count, RowOf row_of) {
    entities_ = {0, count};
    read_bias(row_of);
    reader_.scattered(entities_, row_of,
                      [&](int64_t first, const auto& columns) KG_LAMBDA { pack_lanes(first, columns); });
  }

  // `pack` and `compute` for a single query, with the same bits. A packed block would be read only once, so the
  // transposed columns are used straight from registers.
  template <class Metric>
  __attribute__((noinline)) void compute_one(int64_t row, const float* query_norms, Range entities, float* out) {
    select(entities);
    reader_.consecutive<kGroups<Metric>>(entities, [&](int64_t first, const auto& columns) KG_LAMBDA {
      compute_lanes<Metric>(row, query_norms, columns, out + first);
    });
  }

  // `gather` and `compute` for a single query.
  template <class Metric, class RowOf>
  void compute_one(int64_t row, const float* query_norms, int64_t count, RowOf row_of, float* out) {
    entities_ = {0, count};
    read_bias(row_of);
    reader_.scattered<kGroups<Metric>>(entities_, row_of, [&](int64_t first, const auto& columns) KG_LAMBDA {
      compute_lanes<Metric>(row, query_norms, columns, out + first);
    });
  }

  // Writes the metric, without the bias, of up to kRegisterRows queries. `query_norms` is needed only for L2.
  template <class Metric>
  __attribute__((noinline)) void compute(Range rows, const float* query_norms, float* out, int64_t out_stride,
                                         Prefetcher& ahead) const {
    for (int64_t first = 0; first < entities_.size(); first += kTileWidth) {
      ahead.step();
      for (int64_t row = rows.begin; row < rows.end; row += kMetricRows<Metric>) {
        const TileOperands in{slice_.queries + row * width_, width_, 1, packed_.get() + first * width_, width_};
        float* to = out + (row - rows.begin) * out_stride + first;
        with_tile<kMetricRows<Metric>>(
            rows.end - row, entities_.size() - first, [&](auto tile_rows, auto vectors) KG_LAMBDA {
              if constexpr (kExpands<Metric>) {
                compute_l2<tile_rows, vectors>(in, query_norms + row, norms_ + first, to, out_stride);
              } else {
                Tile<Metric, tile_rows, vectors>(in).for_each([&](int r, int lane, Vec sum) KG_LAMBDA {
                  store(to + r * out_stride + lane, Metric::finish(sum));
                });
              }
            });
      }
    }
  }

 private:
  // A single query's accumulations each wait for the one before. With narrow vectors that latency is slower than
  // memory, so two groups of entities are interleaved.
  template <class Metric> static constexpr int kGroups = kLanes <= 8 && !kExpands<Metric> ? 2 : 1;

  // Computes L2 by the expansion. If the tile has near pairs (see L2), it also runs the direct sum, and only the near
  // pairs take that result.
  template <int kRows, int kVectors>
  KG_INLINE static void compute_l2(const TileOperands& in, const float* query_norms, const float* entity_norms,
                                   float* out, int64_t out_stride) {
    Mask all_hold = ~Mask{};
    Tile<Dot, kRows, kVectors>(in).for_each([&](int r, int lane, Vec dot) KG_LAMBDA {
      const Vec norms = query_norms[r] + load(entity_norms + lane), squared = L2::expand(dot, norms);
      const Mask holds = L2::expansion_holds(squared, norms);
      all_hold &= holds;
      store(out + r * out_stride + lane, (Vec)((Mask)L2::finish(squared) | ~holds));  // all ones is a NaN
    });
    if (!lane_bits(~all_hold)) return;
    Tile<L2, kRows, kVectors>(in).for_each([&](int r, int lane, Vec sum) KG_LAMBDA {
      const Vec expanded = load(out + r * out_stride + lane);
      store(out + r * out_stride + lane, expanded == expanded ? expanded : L2::finish(sum));
    });
  }

  template <class RowOf> void read_bias(RowOf row_of) {
    if (!slice_.bias.data) return;
    bool any_masked = false;
    for (int64_t i = 0; i < entities_.size(); ++i) {
      bias_[i] = value_or(slice_.bias, row_of(i), 0);
      any_masked |= bias_[i] == -kInfinity;
    }
    any_masked_ = any_masked;
  }

  // Only L2 needs norms, and its reader always gives float32 rows.
  template <class Source> KG_INLINE static void read_norms(const Source& columns, float* norms) {
    if constexpr (Source::kFloats) {
      for (int i = 0; i < Source::kGroups * kLanes; ++i) norms[i] = squared_norm(columns.row(i), columns.width);
    }
  }

  template <class Source> KG_INLINE void pack_lanes(int64_t first, const Source& columns) {
    float* to = lanes(first);
    columns.for_each([to](int64_t k, Vec column, int) KG_LAMBDA { store(to + k * kTileWidth, column); });
    if (expands_) read_norms(columns, norms_ + first);
  }

  // Accumulates one query against each group of kLanes entities.
  template <class Inner, class Source> KG_INLINE auto accumulate_columns(int64_t row, const Source& columns) const {
    const float* query = slice_.queries + row * width_;
    std::array<Vec, Source::kGroups> sums{};
    Vec entities[Source::kGroups][kReals<Inner>] = {};
    columns.for_each([&](int64_t k, Vec column, int group) KG_LAMBDA {
      const bool completes_step = kReals<Inner> == 1 || k & 1;
      if (!completes_step) return void(entities[group][0] = column);
      entities[group][kReals<Inner> - 1] = column;
      const Vec queries[] = {broadcast(query[k + 1 - kReals<Inner>]), broadcast(query[k])};
      sums[group] = Inner::accumulate(sums[group], step_at<Inner>(queries), step_at<Inner>(entities[group]));
    });
    return sums;
  }

  template <class Metric, class Source>
  KG_INLINE void compute_lanes(int64_t row, const float* query_norms, const Source& columns, float* out) {
    const auto sums = accumulate_columns<TileMetric<Metric>>(row, columns);
    if constexpr (kExpands<Metric>) read_norms(columns, norms_);
    KG_UNROLL for (int group = 0; group < Source::kGroups; ++group) {
      if constexpr (kExpands<Metric>) {
        const Vec norms = query_norms[row] + load(norms_ + group * kLanes), squared = L2::expand(sums[group], norms);
        const Mask holds = L2::expansion_holds(squared, norms);
        const Vec best = lane_bits(~holds) ? (holds ? squared : accumulate_columns<L2>(row, columns)[group]) : squared;
        store(out + group * kLanes, L2::finish(best));
      } else {
        store(out + group * kLanes, Metric::finish(sums[group]));
      }
    }
  }

  const Slice& slice_;
  int64_t width_;
  Range entities_{0, 0};
  Buffer<float> packed_;
  bool expands_, any_masked_ = false;
  ColumnReader reader_;
  alignas(cpu::kCacheLine) float bias_[kMaxBlockEntities] = {}, norms_[kMaxBlockEntities] = {};
};

}  // namespace kgscore::KG_TARGET
