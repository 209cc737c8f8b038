// The engine that does all its arithmetic in float32, with the tiles of block.h forward and of gradient_tiles.h
// backward. sweep.h describes a Scorer, and gradient_sweep.h a Backward.
#pragma once

#include "gradient_tiles.h"

namespace kgscore::KG_TARGET {

// Entities per block. A packed block of 128 KB leaves room in a 512 KB L2 cache for the next block, for the queries
// and, in the backward loop, for the block's gradient. Wide rows get a larger block, because a block of few entities
// makes the backward tiles inefficient, unless the batch is too small for that to matter.
inline int64_t block_capacity(const Slice& slice) {
  const int64_t least = slice.num_queries <= 4 * kRegisterRows ? kTileWidth : cpu::kMinBlockEntities;
  const int64_t fitting = cpu::kBlockFloats / std::max<int64_t>(slice.entities.cols, 1) / kTileWidth * kTileWidth;
  return std::min(std::clamp(fitting, least, kMaxBlockEntities), round_up(slice.entities.rows, kTileWidth));
}

// The squared norms of these queries, indexed by query. The buffer is empty unless the metric is expanded.
inline Buffer<float> query_norms_for(const Slice& slice, Range rows, const Resources& resources) {
  if (traits_of(slice.metric).formulation != Formulation::expanded) return Buffer<float>();
  const int64_t width = slice.entities.cols;
  Buffer<float> norms(slice.num_queries);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    resources.throw_if_cancelled();
    norms[row] = squared_norm(slice.queries + row * width, width);
  }
  return norms;
}

// An engine prefetches a task's next block a little at a time, spread over the tiles of the current block.
inline Range next_block(const Task& task, Range block) {
  return {block.end, std::min(block.end + block.size(), task.entities.end)};
}
inline int64_t tiles_of(const Task& task, Range block) {
  return ceil_div(task.rows.size(), kRegisterRows) * ceil_div(block.size(), kTileWidth);
}

struct FloatEngine {
  FloatEngine(const Slice& slice, const Plan& plan, const Resources& resources)
      : slice(slice), capacity(block_capacity(slice)), query_norms(query_norms_for(slice, plan.rows(), resources)) {}

  static constexpr int kTileRows = kRegisterRows;
  // Queries per chunk: deep enough to hide the tile's loads and stores of dE, while G takes at most 100 KB of L2.
  static constexpr int64_t kChunkRows = 96;
  const Slice& slice;
  const int64_t capacity;
  const Buffer<float> query_norms;

  class Scorer;
  class Backward;
};

// The part of a Scorer that does not depend on how its block is packed.
class BlockScorer {
 public:
  BlockScorer(const Slice& packed, const Matrix& table, int64_t capacity) : block_(packed, capacity), table_(table) {}

  void select(const Task& task, Range entities) {
    block_.select(entities);
    fetch_next(task, entities);
  }

  int64_t stride() const { return ScoreCache::stride(block_.entities()); }

  void skip() {
    for (int64_t i = 0; i < block_.entities().size(); i += kTileWidth) ahead_.step();
  }

  ScoreRow row(int64_t, float* values) const { return block_.row(values); }
  void zero_masked(float* weights) const { block_.zero_masked(weights); }

 protected:
  void fetch_next(const Task& task, Range entities) {
    ahead_ = Prefetcher(table_, next_block(task, entities), tiles_of(task, entities));
  }

  Block block_;
  Prefetcher ahead_;

 private:
  Matrix table_;
};

class FloatEngine::Scorer : public BlockScorer {
 public:
  explicit Scorer(const FloatEngine& engine)
      : BlockScorer(engine.slice, engine.slice.entities, engine.capacity), engine_(engine) {}

  // A single query is faster without packing, so `compute` then reads the table directly.
  void load(const Task& task, Range entities) {
    single_ = task.rows.size() == 1;
    if (single_) return block_.move_to(entities);
    block_.pack(entities);
    fetch_next(task, entities);
  }

  void compute(Range rows, float* values) {
    with_metric(engine_.slice.metric, [&](auto metric) {
      using Metric = decltype(metric);
      if (single_) return block_.compute_one<Metric>(rows.begin, engine_.query_norms.get(), block_.entities(), values);
      block_.compute<Metric>(rows, engine_.query_norms.get(), values, stride(), ahead_);
    });
  }

 private:
  const FloatEngine& engine_;
  bool single_ = false;
};

// Holds packed copies of a task's queries and of one block of entities, with their gradients.
class FloatEngine::Backward {
 public:
  Backward(const FloatEngine& engine, int64_t max_rows)
      : engine_(engine),
        table_(engine.slice.entities),
        width_(table_.cols),
        few_(0 < max_rows && max_rows <= kFewQueries),
        expands_(traits_of(engine.slice.metric).formulation == Formulation::expanded),
        splits_(!few_ && traits_of(engine.slice.metric).reals == 2),
        queries_(max_rows, width_),
        query_gradient_(max_rows, width_),
        entities_(few_ ? 0 : engine.capacity, width_),
        entity_gradient_(few_ ? kFewQueries : engine.capacity, width_),
        row_(few_ ? engine.capacity * round_up(width_, kLanes) : width_),
        weights_(kChunkRows * kChunkStride) {}

  bool needs_values() const { return expands_; }

  void begin(const Task& task, const Gradients& out, bool accumulate) {
    rows_ = task.rows, out_ = out, accumulate_ = accumulate;
    query_gradient_.clear(rows_.size());
    for (int64_t i = 0; i < rows_.size(); ++i) queries_.set_row(i, engine_.slice.queries + (rows_.begin + i) * width_);
    if (splits_) queries_.rearrange_pairs<true>(rows_.size());
  }

  void begin_block(Range entities) {
    block_ = entities;
    if (few_) return;
    for (int64_t i = 0; i < entities.size(); ++i)
      entities_.set_row(i, row_for_gradient(engine_.slice, entities.begin + i, row_.get()));
    if (splits_) entities_.rearrange_pairs<true>(entities.size());
    entity_gradient_.clear(entities.size());
    std::fill_n(column_sums_, engine_.capacity, 0.0f);
  }

  float* weights(int64_t place) const { return weights_.get() + place * kChunkStride; }

  void take_row(int64_t row, int64_t place, const float* values) {
    if (!expands_) return;
    if (few_) return divide_by_distances(weights(place), values, block_.size());
    prepare_l2_row(chunk({row, row + 1}, weights(place)), 0, values, engine_.query_norms[row], column_sums_);
  }

  void add_chunk(Range rows, BackwardPrefetcher& ahead) {
    if (few_) return add_chunk_of_few_queries(chunk(rows, weights(0)));
    with_metric(engine_.slice.metric, [&](auto metric) {
      if constexpr (decltype(metric)::kTraits.formulation == Formulation::elementwise) {
        add_elementwise_gradients<decltype(metric)>(chunk(rows, weights(0)), ahead);
      } else {
        add_product_gradients(chunk(rows, weights(0)), ahead);
      }
    });
  }

  void end_block() {
    if (!out_.entities.data || few_) return;
    if (splits_) entity_gradient_.rearrange_pairs<false>(block_.size());
    for (int64_t i = 0; expands_ && i < block_.size(); ++i) {
      entity_gradient_.add_scaled_row(i, entities_, i, -column_sums_[i]);
    }
    entity_gradient_.write_rows(out_.entities, block_, accumulate_, row_.get());
  }

  void end() {
    if (splits_) query_gradient_.rearrange_pairs<false>(rows_.size());
  }

  void query_gradient(int64_t row, float* to, bool add) const { query_gradient_.get_row(row - rows_.begin, to, add); }

 private:
  GradientChunk chunk(Range rows, float* weights) {
    const int64_t first = rows.begin - rows_.begin;
    return {weights,
            {{queries_, first}, {query_gradient_, first}, rows.size(), out_.queries != nullptr},
            {{entities_, 0}, {entity_gradient_, 0}, block_.size(), out_.entities.data != nullptr}};
  }

  // The path for at most kFewQueries queries, which does not pack the block. To limit rounding error, the queries'
  // gradient is summed from zero in each block, in `entity_gradient_`, which this path does not otherwise use.
  __attribute__((noinline)) void add_chunk_of_few_queries(const GradientChunk& chunk) {
    const ChunkOperand queries{chunk.queries.values, {entity_gradient_, 0}, chunk.queries.count, true};
    const Range entities = block_;
    // A block that is not contiguous float32, or has a masked row, is copied to scratch, where its gradient then
    // overwrites it.
    const int64_t stride = round_up(width_, kLanes);
    auto staged = [&](int64_t entity) { return row_.get() + (entity - entities.begin) * stride; };
    bool reads_in_place = has_float_rows(table_);
    for (int64_t e = entities.begin; engine_.slice.bias.data && e < entities.end; ++e)
      reads_in_place &= value_or(engine_.slice.bias, e, 0) != -kInfinity;
    const bool writes_in_place = out_.entities.data && has_float_rows(out_.entities);
    for (int64_t e = entities.begin; !reads_in_place && e < entities.end; ++e) {
      const float* row = row_for_gradient(engine_.slice, e, staged(e));
      if (row != staged(e)) std::copy_n(row, width_, staged(e));
    }
    entity_gradient_.clear(queries.count);
    with_metric(engine_.slice.metric, [&](auto metric) {
      with_constant<kFewQueries>(queries.count, [&](auto rows) KG_LAMBDA {
        for (int64_t e = entities.begin; e < entities.end; ++e) {
          add_entity_gradients<decltype(metric), rows>(
              queries, chunk.weights + e - entities.begin, reads_in_place ? address<float>(table_, e) : staged(e),
              writes_in_place ? address<float>(out_.entities, e) : staged(e), writes_in_place && accumulate_);
        }
      });
    });
    for (int64_t e = entities.begin; out_.entities.data && !writes_in_place && e < entities.end; ++e) {
      write_row(out_.entities, e, {0, width_}, staged(e));
    }
    for (int64_t row = 0; row < queries.count; ++row) query_gradient_.add_scaled_row(row, entity_gradient_, row, 1);
  }

  const FloatEngine& engine_;
  Matrix table_;
  int64_t width_;
  bool few_, expands_, splits_, accumulate_ = false;
  Range rows_{0, 0}, block_{0, 0};
  Gradients out_;
  PackedMatrix queries_, query_gradient_, entities_, entity_gradient_;
  Buffer<float> row_, weights_;
  float column_sums_[kMaxBlockEntities];
};

}  // namespace kgscore::KG_TARGET
