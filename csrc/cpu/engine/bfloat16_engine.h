// The engine that computes the scores and both gradients with the bfloat16 dot-product instruction, which does two
// multiply-adds in each lane and sums in float32. sweep.h describes a Scorer, and gradient_sweep.h a Backward.
//
// The instruction reads bf16x2: two bfloat16 numbers in the 32 bits of a float. With two terms of a sum packed like
// that, the float32 tile and its layouts work unchanged, at half the depth. So this file only chooses which two are
// packed:
//   scores = Q E'    two neighbouring columns
//   dQ += G E        two entities, kLanes apart
//   dE += G' Q       two neighbouring queries
// Rows are rounded as they are packed, so a float32 table is never copied. An odd one out is packed with 0 on both
// sides.
#pragma once

#include "float_engine.h"

namespace kgscore::KG_TARGET {

#if defined(KG_BFLOAT16_PRODUCTS)

// The dot product of rows of bf16x2.
struct Bf16x2Dot {
  static constexpr Traits kTraits = Dot::kTraits;
  KG_INLINE static Vec accumulate(Vec sum, Vec query, Vec entity) { return add_bf16x2_products(sum, query, entity); }
  KG_INLINE static Vec finish(Vec sum) { return sum; }
};

struct Bfloat16Engine {
  Bfloat16Engine(const Slice& slice, const Plan& plan, const Resources& resources)
      : slice(slice), first_row(plan.rows().begin), packed(slice), packed_queries(plan.rows().size() * depth()) {
    packed.queries = packed_queries.get(), packed.num_queries = plan.rows().size(), packed.entities.cols = depth();
    capacity = block_capacity(packed);
    const int64_t width = slice.entities.cols;
    const Matrix rounded{packed_queries.get(), Dtype::bfloat16, packed.num_queries, width, 2 * depth(), 1};
    for (int64_t row = 0; row < packed.num_queries; ++row) {
      resources.throw_if_cancelled();
      if (width % 2) *address<uint16_t>(rounded, row, width) = 0;
      write_row(rounded, row, {0, width}, slice.queries + (first_row + row) * width);
    }
  }

  int64_t depth() const { return ceil_div(slice.entities.cols, 2); }

  static constexpr int kTileRows = kRegisterRows;
  static constexpr int64_t kChunkRows = 2 * FloatEngine::kChunkRows;  // the same depth, since queries come in pairs
  const Slice& slice;
  const int64_t first_row;
  Slice packed;  // the plan's queries in bf16x2, and the shape that the table has in bf16x2
  const Buffer<float> packed_queries;
  int64_t capacity;

  class Scorer;
  class Backward;
};

class Bfloat16Engine::Scorer : public BlockScorer {
 public:
  explicit Scorer(const Bfloat16Engine& engine)
      : BlockScorer(engine.packed, engine.slice.entities, engine.capacity),
        first_row_(engine.first_row),
        reader_(engine.slice.entities, false) {}

  __attribute__((noinline)) void load(const Task& task, Range entities) {
    select(task, entities);
    reader_.consecutive(entities, [&](int64_t first, const auto& columns) KG_LAMBDA {
      float* to = block_.lanes(first);
      Vec even{};
      columns.for_each([&](int64_t k, Vec column, int) KG_LAMBDA {
        if (k & 1) store(to + k / 2 * kTileWidth, round_to_bf16x2(even, column));
        even = column;
      });
      if (columns.width & 1) store(to + columns.width / 2 * kTileWidth, round_to_bf16x2(even, Vec{}));
    });
  }

  void compute(Range rows, float* values) {
    block_.compute<Bf16x2Dot>({rows.begin - first_row_, rows.end - first_row_}, nullptr, values, stride(), ahead_);
  }

 private:
  int64_t first_row_;
  ColumnReader reader_;
};

class Bfloat16Engine::Backward {
 public:
  Backward(const Bfloat16Engine& engine, int64_t max_rows)
      : slice_(engine.slice),
        width_(slice_.entities.cols),
        queries_(ceil_div(max_rows, 2), width_),
        query_gradient_(max_rows, width_),
        entities_(engine.capacity / 2, width_),
        entity_gradient_(engine.capacity, width_),
        staged_(2 * width_),
        by_entity_pairs_(kChunkRows * kHalfStride),
        by_query_pairs_(kChunkRows / 2 * kChunkStride) {}

  bool needs_values() const { return false; }

  void begin(const Task& task, const Gradients& out, bool accumulate) {
    rows_ = task.rows, out_ = out, accumulate_ = accumulate;
    query_gradient_.clear(rows_.size());
    for (int64_t row = rows_.begin; out.entities.data && row < rows_.end; row += 2) {
      const float* first = slice_.queries + row * width_;
      pack_rows(queries_, (row - rows_.begin) / 2, first, row + 1 < rows_.end ? first + width_ : nullptr);
    }
  }

  void begin_block(Range entities) {
    block_ = entities;
    for (int64_t packed_row = 0; out_.queries && packed_row < packed_entities(); ++packed_row) {
      const int64_t first = entities.begin + packed_row + packed_row / kLanes * kLanes, second = first + kLanes;
      pack_rows(entities_, packed_row, row_for_gradient(slice_, first, staged_.get()),
                second < entities.end ? row_for_gradient(slice_, second, staged_.get() + width_) : nullptr);
    }
    entity_gradient_.clear(entities.size());
  }

  // G is rounded a row at a time, while the row is in L1, so only two rows of it are ever float32.
  float* weights(int64_t place) { return rows_of_weights_[place & 1]; }

  // Every chunk but a task's last has an even number of rows, so the queries pair up here as they did in `begin`.
  void take_row(int64_t row, int64_t place, const float*) {
    const int64_t count = block_.size();
    const float* from = weights(place);
    float* to = by_entity_pairs_.get() + place * kHalfStride;
    for (int64_t i = 0; out_.queries && i < count; i += 2 * kLanes) {
      // Lanes past the block hold anything, NaN included, and would meet the table's padding.
      const Vec second = zero_unless(first_lanes(count - i - kLanes), load(from + i + kLanes));
      store(to + i / 2, round_to_bf16x2(load(from + i), second));
    }
    const bool is_second = place & 1;
    if (!out_.entities.data || !(is_second || row + 1 == rows_.end)) return;
    to = by_query_pairs_.get() + place / 2 * kChunkStride;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(to + i, round_to_bf16x2(load(weights(0) + i), is_second ? load(from + i) : Vec{}));
    }
  }

  void add_chunk(Range rows, BackwardPrefetcher& ahead) {
    const int64_t first = rows.begin - rows_.begin;
    if (out_.queries) {
      add_product<Bf16x2Dot>({query_gradient_, first}, rows.size(), {by_entity_pairs_.get(), kHalfStride, 1},
                             {entities_, 0}, packed_entities(), ahead);
    }
    if (!out_.entities.data) return;
    add_product<Bf16x2Dot>({entity_gradient_, 0}, block_.size(), {by_query_pairs_.get(), 1, kChunkStride},
                           {queries_, first / 2}, ceil_div(rows.size(), 2), ahead);
  }

  void end_block() {
    if (out_.entities.data) entity_gradient_.write_rows(out_.entities, block_, accumulate_, staged_.get());
  }

  void end() {}

  void query_gradient(int64_t row, float* to, bool add) const { query_gradient_.get_row(row - rows_.begin, to, add); }

 private:
  // How many bf16x2 rows the block takes. Of every 2 * kLanes entities, the first kLanes are the low halves.
  int64_t packed_entities() const {
    return block_.size() / (2 * kLanes) * kLanes + std::min<int64_t>(block_.size() % (2 * kLanes), kLanes);
  }

  // Packs two rows of floats into one row of bf16x2. `second` may be null, for zeros.
  void pack_rows(PackedMatrix& matrix, int64_t row, const float* first, const float* second) const {
    for (int64_t col = 0; col < width_; col += kLanes) {
      auto read = [&](const float* from) KG_LAMBDA {
        return col + kLanes <= width_ ? load(from + col) : load_first(from + col, width_ - col);
      };
      store(matrix.at(row, col), round_to_bf16x2(read(first), second ? read(second) : Vec{}));
    }
  }

  static constexpr int64_t kHalfStride = kChunkStride - kMaxBlockEntities / 2;

  const Slice& slice_;
  int64_t width_;
  bool accumulate_ = false;
  Range rows_{0, 0}, block_{0, 0};
  Gradients out_;
  PackedMatrix queries_, query_gradient_, entities_, entity_gradient_;
  Buffer<float> staged_, by_entity_pairs_, by_query_pairs_;  // the last two are G in bf16x2, for dQ and for dE
  alignas(cpu::kCacheLine) float rows_of_weights_[2][kChunkStride];
};

#else
inline bool has_bfloat16_products() { return false; }
#endif

}  // namespace kgscore::KG_TARGET
