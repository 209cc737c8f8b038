// Quantises rows to 8-bit integers, called codes. A row x is approximated by scale * codes, and a Summary
// (math/bounds.h) bounds the error.
//
// Codes are stored in groups of kLanes rows, one row in each lane, so that a tile loads them without shuffling. A group
// is these vectors, in order:
//   - the scale, and the Summary's norm_bound, error and base;
//   - a 32-bit word of four codes for every four columns;
//   - for queries only, the starting value of each segment's sum. A segment is as many words as can be summed
//     without overflow.
// For L1, every two words are interleaved to put a row's eight codes in one 64-bit lane: even rows first, then odd
// rows.
#pragma once

#include "../engine/float_engine.h"

#include "../../math/bounds.h"

namespace kgscore::KG_TARGET {

enum class CodeRole { entities, queries };

struct CodeLayout {
  static constexpr int64_t kScale = 0, kNormBound = kLanes, kError = 2 * kLanes, kBase = 3 * kLanes,
                           kWords = 4 * kLanes;
  int64_t words, segment_words, segments, starts, stride;

  CodeLayout(int64_t width, CodeRole role)
      : words(2 * ceil_div(width, 8)),
        segment_words(cpu::even_piece(words, kSegmentWords, 1)),
        segments(ceil_div(words, segment_words)),
        starts(kWords + words * kLanes),
        stride(starts + (role == CodeRole::queries ? segments * kLanes : 0)) {}

  Range words_of(int64_t segment) const {
    return {segment * segment_words, std::min((segment + 1) * segment_words, words)};
  }
  int64_t floats_for(int64_t rows) const { return ceil_div(rows, kLanes) * stride; }
};

constexpr int kDistanceLevels = 127;
constexpr int64_t kSampledEntities = 128;

// Evenly spaced rows of the slice. The step is odd, so that a table that alternates two kinds of entity gives both.
inline Slice sample_of(Slice slice) {
  const int64_t step = (std::max<int64_t>(slice.entities.rows / kSampledEntities, 1) - 1) | 1;
  slice.entities.rows = std::min(slice.entities.rows, kSampledEntities);
  slice.entities.row_stride *= step, slice.bias.stride *= step;
  return slice;
}

// L1 needs one scale for all rows, which is estimated from a sample. Elements beyond its range are clamped and counted
// as error, so any positive scale gives correct bounds.
inline float shared_scale(const Slice& slice) {
  if (traits_of(slice.metric).screen_kind != ScreenKind::l1_distance) return 0;
  const Matrix sample = sample_of(slice).entities;
  const Buffer<float> row(round_up(sample.cols, kLanes));
  std::vector<float> extents(sample.rows);
  for (int64_t i = 0; i < sample.rows; ++i) {
    store(&row[(sample.cols - 1) / kLanes * kLanes], Vec{});
    read_row(sample, i, {0, sample.cols}, row.get());
    Vec extent{};
    for (int64_t k = 0; k < sample.cols; k += kLanes) extent = larger(abs(load(&row[k])), extent);
    extents[i] = fold(extent, [](float a, float b) { return std::max(a, b); });
  }
  const auto typical = extents.begin() + sample.rows * 9 / 10;
  std::nth_element(extents.begin(), typical, extents.end());
  // With its low bits clear, the scale times any code is exact.
  return as_floats(as_bits(std::clamp(*typical / kDistanceLevels, kTiny, 1 / kTiny)) & ~0xffu);
}

// Quantises the rows of a packed Block, kLanes at a time.
class Quantiser {
 public:
  Quantiser(int64_t width, MetricKind metric, CodeRole role, float shared_scale)
      : layout(width, role),
        width_(width),
        screen_kind_(traits_of(metric).screen_kind),
        role_(role),
        shared_scale_(shared_scale) {}

  void operator()(const Block& block, float* groups) const {
    for (int64_t first = 0; first < block.entities().size(); first += kLanes, groups += layout.stride) {
      if (screen_kind_ == ScreenKind::product) for_products(block.lanes(first), groups);
      if (screen_kind_ == ScreenKind::l1_distance) for_distances(block.lanes(first), groups);
    }
  }

  const CodeLayout layout;

 private:
  // Adding this constant rounds a small float to an integer, and leaves the integer in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  // Calls visit(j, column) on each column of a word. Those past the end are zero.
  template <class Visit> KG_INLINE void for_each_column(const float* columns, int64_t word, Visit visit) const {
    const float* first = columns + 4 * word * kTileWidth;
    if (__builtin_expect(4 * word + 4 <= width_, 1)) {
      KG_UNROLL for (int j = 0; j < 4; ++j) visit(j, load(first + j * kTileWidth));
    } else {
      KG_UNROLL for (int j = 0; j < 4; ++j) visit(j, 4 * word + j < width_ ? load(first + j * kTileWidth) : Vec{});
    }
  }

  void write_summary(float* group, Vec scale, Vec norm, Vec distance, Vec base) const {
    const Summary<Vec> summary = summarise(norm, distance, base, slack_for(width_));
    store(group + CodeLayout::kScale, scale), store(group + CodeLayout::kNormBound, summary.norm_bound);
    store(group + CodeLayout::kError, summary.error), store(group + CodeLayout::kBase, summary.base);
  }

  // The byte-product instruction needs one unsigned operand, so the entities' codes are stored with an offset. A
  // query's starting values cancel that offset.
  void for_products(const float* columns, float* group) const {
    Vec scale = broadcast(kTiny), squared_norm{};
    for (int64_t segment = 0; segment < layout.segments; ++segment) {
      const Range words = layout.words_of(segment);
      Vec extents[4] = {}, squares[4] = {};
      for (int64_t word = words.begin; word < words.end; ++word) {
        for_each_column(columns, word, [&](int j, Vec x) KG_LAMBDA {
          extents[j] = larger(abs(x), extents[j]), squares[j] = fma(x, x, squares[j]);
        });
      }
      const Vec low = squares[0] + squares[1], high = squares[2] + squares[3];
      const Vec extent = larger(larger(extents[0], extents[1]), larger(extents[2], extents[3]));
      scale = larger(extent * (1.0f / kProductLevels), scale);
      if constexpr (kMaxHalfNorm > 0) scale = larger(sqrt(larger(low, high)) / kMaxHalfNorm, scale);
      squared_norm += low + high;
    }

    const Vec inverse = 1.0f / scale,
              rounder = broadcast(kRounder + (role_ == CodeRole::entities ? kProductLevels : 0));
    Vec errors[4] = {};
    for (int64_t word = 0; word < layout.words; ++word) {
      Bits bytes{};
      for_each_column(columns, word, [&](int j, Vec x) KG_LAMBDA {
        const Vec rounded = fma(x, inverse, rounder), error = fma(rounder - rounded, scale, x);
        errors[j] = fma(error, error, errors[j]), bytes |= as_bits(rounded) << 8 * j & 0xffu << 8 * j;
      });
      store(group + CodeLayout::kWords + word * kLanes, as_floats(bytes));
    }
    write_summary(group, scale, sqrt(squared_norm), sqrt(errors[0] + errors[1] + errors[2] + errors[3]), squared_norm);

    if (role_ == CodeRole::entities) return;
    for (int64_t segment = 0; segment < layout.segments; ++segment) {
      const Range words = layout.words_of(segment);
      Bits sums{};
      for (int64_t word = words.begin; word < words.end; ++word) {
        const Bits codes = as_bits(load(group + CodeLayout::kWords + word * kLanes));
        sums = add_byte_products(sums, Bits{} + kProductLevels * 0x01010101u, codes);
      }
      store(group + layout.starts + segment * kLanes, as_floats(negate_byte_products(sums)));
    }
  }

  void for_distances(const float* columns, float* group) const {
    const Vec scale = broadcast(shared_scale_), inverse = 1.0f / scale, most = scale * float{kDistanceLevels};
    const Vec rounder = broadcast(kRounder + kDistanceLevels);
    Vec norm{}, inside{}, outside{};
    for (int64_t word = 0; word < layout.words; word += 2) {
      Bits bytes[2] = {};
      KG_UNROLL for (int half = 0; half < 2; ++half) {
        for_each_column(columns, word + half, [&](int j, Vec x) KG_LAMBDA {
          const Vec clamped = smaller(larger(x, -most), most), rounded = fma(clamped, inverse, rounder);
          norm += abs(x), outside += abs(x - clamped), inside += abs(fma(rounder - rounded, scale, clamped));
          bytes[half] |= as_bits(rounded) << 8 * j & 0xffu << 8 * j;
        });
      }
      const Wide first = (Wide)bytes[0], second = (Wide)bytes[1];
      store(group + CodeLayout::kWords + word * kLanes, (Vec)((first & 0xffffffffu) | second << 32));
      store(group + CodeLayout::kWords + (word + 1) * kLanes, (Vec)(first >> 32 | second >> 32 << 32));
    }
    // What was clamped off a query adds the same amount to its distance from every code. It is therefore known exactly
    // (`base`), and does not count as error.
    write_summary(group, scale, norm, role_ == CodeRole::queries ? inside : inside + outside, outside);
  }

  int64_t width_;
  ScreenKind screen_kind_;
  CodeRole role_;
  float shared_scale_;
};

// Writes the codes of all the rows of `slice.entities`.
inline void quantise(const Slice& slice, const Quantiser& quantiser, float* groups, const Resources& resources) {
  const Range all{0, slice.entities.rows};
  const int64_t tasks = cpu::threads_for(16.0 * all.size() * slice.entities.cols, resources);
  auto blocks = scratch_per_task<Block>(tasks, slice, kLanes);
  resources.parallel(tasks, [&](int64_t index) {
    for_each_piece(cpu::part_of(all, index, tasks, kLanes), kLanes, [&](Range rows) {
      if (resources.cancelled()) return;
      blocks[index].pack(rows);
      quantiser(blocks[index], groups + quantiser.layout.floats_for(rows.begin));
    });
  });
}

// A slice that only serves to pack these rows.
inline Slice rows_to_pack(const Matrix& rows) { return {nullptr, 0, rows, {}, MetricKind::dot, 0}; }

inline void quantise_table(const Matrix& entities, MetricKind metric, float* groups, const Resources& resources) {
  const Quantiser quantiser(entities.cols, metric, CodeRole::entities,
                            shared_scale({nullptr, 0, entities, {}, metric, 0}));
  quantise(rows_to_pack(entities), quantiser, groups, resources);
}

}  // namespace kgscore::KG_TARGET
