// The engine that takes all three products on the bfloat16 dot instruction, which does two multiply-adds in each lane
// and sums in float32. sweep.h and gradient_sweep.h say what they ask of its two parts.
//
// The instruction reads "words": two bfloat16 numbers in the 32 bits of a float. Once two steps of a sum share a word,
// the float32 tile and its layouts serve unchanged, at half the depth. So this file only decides who shares a word:
//   scores = Q E'    two neighbouring columns
//   dQ += G E        two entities, a vector apart
//   dE += G' Q       two neighbouring queries
// Rows are rounded as they are packed, so a float32 table is never copied. A missing partner is 0 on both sides.
#pragma once

#include "float_engine.h"

namespace kgscore::KG_TARGET {

#if defined(KG_BFLOAT16_PRODUCTS)

// The dot product of rows of words.
struct WordDot {
  static constexpr Traits kTraits = Dot::kTraits;
  KG_INLINE static Vec accumulate(Vec sum, Vec query, Vec entity) { return add_word_products(sum, query, entity); }
  KG_INLINE static Vec finish(Vec sum) { return sum; }
};

struct Bfloat16Engine {
  Bfloat16Engine(const Slice& slice, const Plan& plan, const Resources& resources)
      : slice(slice), first_row(plan.rows().begin), words(slice), query_words(plan.rows().size() * depth()) {
    words.queries = query_words.get(), words.num_queries = plan.rows().size(), words.entities.cols = depth();
    capacity = block_capacity(words);
    const int64_t width = slice.entities.cols;
    const Matrix rounded{query_words.get(), Dtype::bfloat16, words.num_queries, width, 2 * depth(), 1};
    for (int64_t row = 0; row < words.num_queries; ++row) {
      resources.throw_if_cancelled();
      if (width % 2) *address<uint16_t>(rounded, row, width) = 0;
      write_row(rounded, row, {0, width}, slice.queries + (first_row + row) * width);
    }
  }

  int64_t depth() const { return ceil_div(slice.entities.cols, 2); }

  static constexpr int kTileRows = kRegisterRows;
  const Slice& slice;
  const int64_t first_row;
  Slice words;  // the plan's queries as words, and the shape that the table has as words
  const Buffer<float> query_words;
  int64_t capacity;

  class Scorer;
  class Puller;
};

class Bfloat16Engine::Scorer : public BlockScorer {
 public:
  explicit Scorer(const Bfloat16Engine& engine)
      : BlockScorer(engine.words, engine.slice.entities, engine.capacity),
        first_row_(engine.first_row),
        reader_(engine.slice.entities, false) {}

  __attribute__((noinline)) void load(const Task& task, Range entities) {
    select(task, entities);
    reader_.consecutive(entities, [&](int64_t first, const auto& columns) KG_LAMBDA {
      float* to = block_.lanes(first);
      Vec even{};
      columns.for_each([&](int64_t k, Vec column, int) KG_LAMBDA {
        if (k & 1) store(to + k / 2 * kTileWidth, round_to_words(even, column));
        even = column;
      });
      if (columns.width & 1) store(to + columns.width / 2 * kTileWidth, round_to_words(even, Vec{}));
    });
  }

  void measure(Range rows, float* values) {
    block_.measure<WordDot>({rows.begin - first_row_, rows.end - first_row_}, nullptr, values, stride(), ahead_);
  }

 private:
  int64_t first_row_;
  ColumnReader reader_;
};

class Bfloat16Engine::Puller {
 public:
  Puller(const Bfloat16Engine& engine, int64_t most_rows)
      : slice_(engine.slice),
        width_(slice_.entities.cols),
        queries_(ceil_div(most_rows, 2), width_),
        query_gradient_(most_rows, width_),
        entities_(engine.capacity / 2, width_),
        entity_gradient_(engine.capacity, width_),
        staged_(2 * width_),
        weight_words_(kMostChunkRows * kChunkStride) {}

  bool needs_values() const { return false; }

  void begin(const Task& task, const Gradients& out, bool accumulate) {
    rows_ = task.rows, out_ = out, accumulate_ = accumulate;
    query_gradient_.clear(rows_.size());
    for (int64_t row = rows_.begin; out.entities.data && row < rows_.end; row += 2) {
      const float* first = slice_.queries + row * width_;
      set_words(queries_, (row - rows_.begin) / 2, first, row + 1 < rows_.end ? first + width_ : nullptr);
    }
  }

  void begin_block(Range entities) {
    block_ = entities;
    for (int64_t word = 0; out_.queries && word < entity_words(); ++word) {
      const int64_t first = entities.begin + word + word / kLanes * kLanes, second = first + kLanes;
      set_words(entities_, word, row_for_gradient(slice_, first, staged_.get()),
                second < entities.end ? row_for_gradient(slice_, second, staged_.get() + width_) : nullptr);
    }
    entity_gradient_.clear(entities.size());
    ahead_ = gradient_prefetcher(out_.entities, entities, rows_.size());
  }

  void take_row(int64_t, float*, const float*) {}

  // Every chunk but a task's last has an even number of rows, so the queries pair up here as they did in `begin`.
  __attribute__((noinline)) void pull(Range rows, const float* weights) {
    const int64_t first = rows.begin - rows_.begin, count = block_.size();
    float* words = weight_words_.get();
    if (out_.queries) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        // Lanes past the block hold anything, NaN included, and would meet the table's padding.
        const float* from = weights + row * kChunkStride;
        for (int64_t i = 0; i < count; i += 2 * kLanes) {
          const Vec second = zero_unless(first_lanes(count - i - kLanes), load(from + i + kLanes));
          store(words + row * kChunkStride + i / 2, round_to_words(load(from + i), second));
        }
      }
      add_product<WordDot>({query_gradient_, first}, rows.size(), {words, kChunkStride, 1}, {entities_, 0},
                           entity_words(), ahead_);
    }
    if (!out_.entities.data) return;
    for (int64_t row = 0; row < rows.size(); row += 2) {
      const float* from = weights + row * kChunkStride;
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec second = row + 1 < rows.size() ? load(from + kChunkStride + i) : Vec{};
        store(words + row / 2 * kChunkStride + i, round_to_words(load(from + i), second));
      }
    }
    add_product<WordDot>({entity_gradient_, 0}, count, {words, 1, kChunkStride}, {queries_, first / 2},
                         ceil_div(rows.size(), 2), ahead_);
  }

  void end_block() {
    if (out_.entities.data) entity_gradient_.write_rows(out_.entities, block_, accumulate_, staged_.get());
  }

  void end() {}

  void query_gradient(int64_t row, float* to, bool add) const { query_gradient_.get_row(row - rows_.begin, to, add); }

 private:
  // The block's entities that come first in a word: the first kLanes of every 2 * kLanes.
  int64_t entity_words() const {
    return block_.size() / (2 * kLanes) * kLanes + std::min<int64_t>(block_.size() % (2 * kLanes), kLanes);
  }

  // Makes one row of words from two rows of floats. The second is optional.
  void set_words(Strips& strips, int64_t row, const float* first, const float* second) const {
    for (int64_t col = 0; col < width_; col += kLanes) {
      auto read = [&](const float* from) KG_LAMBDA {
        return col + kLanes <= width_ ? load(from + col) : load_first(from + col, width_ - col);
      };
      store(strips.at(row, col), round_to_words(read(first), second ? read(second) : Vec{}));
    }
  }

  const Slice& slice_;
  int64_t width_;
  bool accumulate_ = false;
  Range rows_{0, 0}, block_{0, 0};
  Gradients out_;
  Strips queries_, query_gradient_, entities_, entity_gradient_;
  Buffer<float> staged_, weight_words_;
  Prefetcher ahead_;
};

#else
inline bool has_bfloat16_products() { return false; }
#endif

}  // namespace kgscore::KG_TARGET
