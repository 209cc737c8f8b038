// Rows as 8-bit codes. A row x becomes scale * code, and a Summary says how far that is from x.
//
// Codes come in groups of kLanes rows, a lane to a row, so that a tile loads them as they lie. A group is these
// vectors:
//   scale, reach, error, base;  a word of four codes for every four columns;  for queries, a start for each segment.
// For L1, each pair of words is interleaved to put a row's eight codes in one 64-bit lane: even rows first, then odd.
#pragma once

#include "../engine/float_engine.h"

#include "../../math/bounds.h"

namespace kgscore::KG_TARGET {

enum class Role { entities, queries };

struct CodeLayout {
  static constexpr int64_t kScale = 0, kReach = kLanes, kError = 2 * kLanes, kBase = 3 * kLanes, kWords = 4 * kLanes;
  int64_t words, segment_words, segments, starts, stride;

  CodeLayout(int64_t width, Role role)
      : words(2 * ceil_div(width, 8)),
        segment_words(cpu::even_piece(words, kSegmentWords, 1)),
        segments(ceil_div(words, segment_words)),
        starts(kWords + words * kLanes),
        stride(starts + (role == Role::queries ? segments * kLanes : 0)) {}

  Range words_of(int64_t segment) const {
    return {segment * segment_words, std::min((segment + 1) * segment_words, words)};
  }
  int64_t floats_for(int64_t rows) const { return ceil_div(rows, kLanes) * stride; }
};

constexpr int kDistanceLevels = 127;
constexpr int64_t kSampledEntities = 128;

// Evenly spaced rows of the slice. An odd step does not fall in with tables that alternate kinds of entity.
inline Slice sample_of(Slice slice) {
  const int64_t step = (std::max<int64_t>(slice.entities.rows / kSampledEntities, 1) - 1) | 1;
  slice.entities.rows = std::min(slice.entities.rows, kSampledEntities);
  slice.entities.row_stride *= step, slice.bias.stride *= step;
  return slice;
}

// L1 needs one scale for all rows. Whatever lies beyond its range counts as error, so any positive value is right.
inline float shared_scale(const Slice& slice) {
  if (traits_of(slice.metric).coarse != Coarse::l1_distance) return 0;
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

// Quantises the kLanes rows of a packed Block that start at `columns`.
class Quantiser {
 public:
  Quantiser(int64_t width, MetricKind metric, Role role, float shared_scale)
      : layout(width, role),
        width_(width),
        coarse_(traits_of(metric).coarse),
        role_(role),
        shared_scale_(shared_scale) {}

  void operator()(const Block& block, float* groups) const {
    for (int64_t first = 0; first < block.entities().size(); first += kLanes, groups += layout.stride) {
      switch (coarse_) {
        case Coarse::product:
          for_products(block.lanes(first), groups);
          break;
        case Coarse::l1_distance:
          for_distances(block.lanes(first), groups);
          break;
        case Coarse::none:
          std::abort();  // can_screen has ruled it out
      }
    }
  }

  const CodeLayout layout;

 private:
  // Adding it rounds a small float to an integer, and leaves that in the low bits.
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
    store(group + CodeLayout::kScale, scale), store(group + CodeLayout::kReach, summary.reach);
    store(group + CodeLayout::kError, summary.error), store(group + CodeLayout::kBase, summary.base);
  }

  // The instruction takes one unsigned side, so entities' codes are offset. A query's starts take that out again.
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
      if constexpr (kMostHalfNorm > 0) scale = larger(sqrt(larger(low, high)) / kMostHalfNorm, scale);
      squared_norm += low + high;
    }

    const Vec inverse = 1.0f / scale, rounder = broadcast(kRounder + (role_ == Role::entities ? kProductLevels : 0));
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

    if (role_ == Role::entities) return;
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
    // A query's excess adds to its distance from every code alike, so it is known and is no error.
    write_summary(group, scale, norm, role_ == Role::queries ? inside : inside + outside, outside);
  }

  int64_t width_;
  Coarse coarse_;
  Role role_;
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
  const Quantiser quantiser(entities.cols, metric, Role::entities, shared_scale({nullptr, 0, entities, {}, metric, 0}));
  quantise(rows_to_pack(entities), quantiser, groups, resources);
}

}  // namespace kgscore::KG_TARGET
