// Quantises rows to 8-bit integers, called codes. A row x is approximated by scale * codes, and a Summary
// (math/bounds.h) bounds the error.
//
// A row's record is these 32-bit values, in order:
//   - the scale, and the Summary's norm_bound, error and base;
//   - a word of four codes for every four columns;
//   - for queries only, the starting value of each segment's sum. A segment is as many words as can be summed
//     without overflow.
// The entities' records are transposed in groups of kLanes, one row in each lane, so that a tile loads them without
// shuffling. For L1, every two words of a group are interleaved to put a row's eight codes in one 64-bit lane: even
// rows first, then odd rows.
#pragma once

#include "../engine/float_engine.h"

#include "../../math/bounds.h"

namespace kgscore::KG_TARGET {

enum class CodeRole { entities, queries };

struct CodeLayout {
  static constexpr int64_t kScale = 0, kNormBound = 1, kError = 2, kBase = 3, kWords = 4;
  int64_t end;  // of the words, and so the length of an entity's record
  int64_t segment_words, starts, query_record;

  explicit CodeLayout(int64_t width)
      : end(kWords + 2 * ceil_div(width, 8)),
        segment_words(cpu::even_piece(end - kWords, kSegmentWords, 2)),
        starts(kWords + round_up(end - kWords, kLanes)),
        query_record(starts + ceil_div(end - kWords, segment_words)) {}

  KG_INLINE int64_t segment_end(int64_t first) const { return std::min(first + segment_words, end); }
  int64_t floats_for(int64_t entities) const { return round_up(entities, kLanes) * end; }
};

template <class T> KG_INLINE T read_as(const float* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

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
// as error, so any positive scale gives correct bounds. The result is 0 for the other metrics.
inline float shared_scale(const Matrix& entities, MetricKind metric) {
  if (traits_of(metric).screen_kind != ScreenKind::l1_distance) return 0;
  const Matrix sample = sample_of({nullptr, 0, entities, {}, metric, 0}).entities;
  std::vector<float> row(round_up(sample.cols, kLanes)), extents(sample.rows);
  for (int64_t i = 0; i < sample.rows; ++i) {
    read_row(sample, i, {0, sample.cols}, row.data());
    Vec extent{};
    for (int64_t k = 0; k < sample.cols; k += kLanes) extent = larger(abs(load(&row[k])), extent);
    extents[i] = across_lanes(extent, larger)[0];
  }
  const auto typical = extents.begin() + sample.rows * 9 / 10;
  std::nth_element(extents.begin(), typical, extents.end());
  // With its low bits clear, the scale times any code is exact.
  return as_floats(as_bits(std::clamp(*typical / kDistanceLevels, kTiny, 1 / kTiny)) & ~0xffu);
}

// Quantises rows of one matrix, for one task. It works along each row, and so transposes only the codes. A sum across a
// row's lanes is slow for one row, so kLanes rows leave their partial sums in vectors, which are reduced together.
class Quantiser {
 public:
  // `shared_scale` is 0 unless the metric is L1.
  Quantiser(const Matrix& matrix, CodeRole role, float shared_scale)
      : matrix_(matrix), for_queries_(role == CodeRole::queries), shared_scale_(shared_scale) {}

  // The floats that the codes of one row take.
  int64_t row_floats() const { return for_queries_ ? layout_.query_record : layout_.end; }

  __attribute__((noinline)) void operator()(Range rows, float* out) {
    for (int64_t first = rows.begin; first < rows.end; first += kLanes, out += kLanes * row_floats()) {
      count_ = std::min<int64_t>(rows.end - first, kLanes), records_ = for_queries_ ? out : scratch_.get();
      for (int i = 0; i < count_; ++i) rows_[i] = float_row(matrix_, first + i, &staging_[i * width_]);
      shared_scale_ ? for_distances() : for_products();
      if (!for_queries_) transpose(out);
    }
  }

 private:
  // Adding this constant rounds a small float to an integer, and leaves the integer in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  KG_INLINE float* record(int i) const { return records_ + i * layout_.query_record; }

  // Lane i of the result combines the lanes of partials[i].
  template <class Combine> KG_INLINE static Vec reduce(const Vec* partials, Combine combine) {
    auto row = [&](int i) KG_LAMBDA { return reinterpret_cast<const float*>(partials + i); };
    Vec result{};
    Columns<Dtype::float32, decltype(row)>{row, kLanes, nullptr}.for_each(
        [&](int64_t, Vec column, int) KG_LAMBDA { result = combine(column, result); });
    return result;
  }

  // The columns past the end of a row read as zeros.
  KG_INLINE Vec load_padded(const float* row, int64_t k) const {
    return k + kLanes <= width_ ? load(row + k) : k < width_ ? load_first(row + k, width_ - k) : Vec{};
  }

  // Writes the words of row i, whose bytes are the codes plus `offset`, modulo 256. `clamp(x)` gives the values to
  // round, and `measure(j, error)` gets the rounding errors of the j-th of every four vectors.
  template <class Clamp, class Measure>
  KG_INLINE void write_words(int i, float scale, float inverse, int offset, Clamp clamp, Measure measure) const {
    // `low_bytes` needs a set sign bit and an unsigned byte. So the sum is negated, and signed codes are offset by 128
    // until `flip` takes that off again.
    const Vec rounder = broadcast(-kRounder - (offset ? offset : 128));
    const uint32_t flip = offset ? 0 : 0x80808080u;
    const float *row = rows_[i], *ahead = row + (has_float_rows(matrix_) ? kLanes * matrix_.row_stride : 0);
    float* words = record(i) + CodeLayout::kWords;
    auto write = [&](int64_t k, auto read) KG_LAMBDA {
      Vec rounded[4];
      KG_UNROLL for (int j = 0; j < 4; ++j) {
        const Vec x = clamp(read(k + j * kLanes));
        rounded[j] = fma(x, broadcast(-inverse), rounder);
        measure(j, fma(rounder - rounded[j], broadcast(-scale), x));
        if (j * kLanes % 16 == 0) __builtin_prefetch(ahead + k + j * kLanes);
      }
      store(words, as_floats(low_bytes(rounded) ^ flip)), words += kLanes;
    };
    int64_t k = 0;
    for (; k + 4 * kLanes <= width_; k += 4 * kLanes) write(k, [&](int64_t at) KG_LAMBDA { return load(row + at); });
    if (k < width_) write(k, [&](int64_t at) KG_LAMBDA { return load_padded(row, at); });
  }

  KG_INLINE void write_summaries(Vec scale, Vec norm, Vec distance, Vec base) const {
    const Summary<Vec> summary = summarise(norm, distance, base, slack_for(width_));
    for (int i = 0; i < count_; ++i) {
      record(i)[CodeLayout::kScale] = scale[i], record(i)[CodeLayout::kNormBound] = summary.norm_bound[i];
      record(i)[CodeLayout::kError] = summary.error[i], record(i)[CodeLayout::kBase] = base[i];
    }
  }

  // A row gets the least scale at which its codes, and each segment's sums, are within their ranges. The byte-product
  // instruction needs one unsigned operand, so the entities' codes are stored with an offset. A query's starting values
  // cancel that offset.
  KG_INLINE void for_products() {
    auto& [extents, largest_halves, squares, errors] = partials_;
    for (int i = 0; i < count_; ++i) {
      Vec extent{}, largest_half{}, total{};
      for (int64_t k = 0; k < width_;) {
        const int64_t last = std::min(k + 4 * layout_.segment_words, width_);
        Vec even{}, odd{};
        auto add = [&](Vec& sum, Vec x) KG_LAMBDA { extent = larger(abs(x), extent), sum = fma(x, x, sum); };
        for (; k + 2 * kLanes <= last; k += 2 * kLanes)
          add(even, load(rows_[i] + k)), add(odd, load(rows_[i] + k + kLanes));
        for (; k < last; k += kLanes) add(even, load_padded(rows_[i], k));
        // A segment's halves are the first two columns of each word, and the last two.
        largest_half = larger(across_lanes<(kLanes - 1) & ~2>(even + odd, plus), largest_half), total += even + odd;
      }
      extents[i] = extent, largest_halves[i] = largest_half, squares[i] = total;
    }
    Vec scale = larger(reduce(extents, larger) * (1.0f / kProductLevels), broadcast(kTiny));
    if constexpr (kMaxHalfNorm > 0) scale = larger(sqrt(reduce(largest_halves, larger)) * (1 / kMaxHalfNorm), scale);
    const Vec inverse = 1.0f / scale, squared_norm = reduce(squares, plus);

    for (int i = 0; i < count_; ++i) {
      Vec sums[4] = {};
      write_words(
          i, scale[i], inverse[i], for_queries_ ? 0 : kProductLevels, [](Vec x) KG_LAMBDA { return x; },
          [&](int j, Vec error) KG_LAMBDA { sums[j] = fma(error, error, sums[j]); });
      errors[i] = sums[0] + sums[1] + (sums[2] + sums[3]);
      if (for_queries_) write_starts(record(i));
    }
    write_summaries(scale, sqrt(squared_norm), sqrt(reduce(errors, plus)), squared_norm);
  }

  void write_starts(float* record) const {
    for (int64_t at = CodeLayout::kWords, start = layout_.starts; at < layout_.end; ++start) {
      Bits sums{};
      for (const int64_t last = layout_.segment_end(at); at < last; ++at)
        sums = add_byte_products(sums, Bits{} + kProductLevels * 0x01010101u, Bits{} + read_as<uint32_t>(record + at));
      record[start] = as_floats(negate_byte_products(sums))[0];
    }
  }

  KG_INLINE void for_distances() {
    const Vec most = broadcast(shared_scale_ * kDistanceLevels);
    Vec *norms = partials_[0], *errors = partials_[1], *outsides = partials_[2];
    for (int i = 0; i < count_; ++i) {
      Vec norm{}, inside{}, outside{};
      auto clamp = [&](Vec x) KG_LAMBDA {
        const Vec clamped = smaller(larger(x, -most), most);
        norm += abs(x), outside += abs(x - clamped);
        return clamped;
      };
      write_words(i, shared_scale_, 1 / shared_scale_, kDistanceLevels, clamp,
                  [&](int, Vec error) KG_LAMBDA { inside += abs(error); });
      // What was clamped off a query adds the same amount to its distance from every code. It is therefore known
      // exactly (`base`), and does not count as error.
      norms[i] = norm, errors[i] = for_queries_ ? inside : inside + outside, outsides[i] = outside;
    }
    write_summaries(broadcast(shared_scale_), reduce(norms, plus), reduce(errors, plus), reduce(outsides, plus));
  }

  // The lanes past the last row repeat the first.
  KG_INLINE void transpose(float* group) const {
    auto row = [&](int i) KG_LAMBDA { return record(i < count_ ? i : 0); };
    Columns<Dtype::float32, decltype(row)>{row, layout_.end, nullptr}.for_each(
        [group](int64_t at, Vec column, int) KG_LAMBDA { store(group + at * kLanes, column); });
    for (int64_t at = CodeLayout::kWords; shared_scale_ && at < layout_.end; at += 2) {
      const Wide first = (Wide)load(group + at * kLanes), second = (Wide)load(group + (at + 1) * kLanes);
      store(group + at * kLanes, (Vec)((first & 0xffffffffu) | second << 32));
      store(group + (at + 1) * kLanes, (Vec)(first >> 32 | second >> 32 << 32));
    }
  }

  Matrix matrix_;
  bool for_queries_;
  float shared_scale_;
  int64_t width_ = matrix_.cols;
  CodeLayout layout_{width_};
  Buffer<float> staging_{kLanes * width_}, scratch_{kLanes * layout_.query_record};
  // The rows being quantised, where their records go, and up to four partial results for each.
  int count_;
  const float* rows_[kLanes];
  float* records_;
  Vec partials_[4][kLanes] = {};
};

// Writes the codes of all the rows.
inline void quantise(const Matrix& matrix, CodeRole role, float shared_scale, float* out, const Resources& resources) {
  const int64_t tasks = cpu::threads_for(16.0 * matrix.rows * matrix.cols, resources);
  auto quantisers = scratch_per_task<Quantiser>(tasks, matrix, role, shared_scale);
  resources.parallel(tasks, [&](int64_t index) {
    for_each_piece(cpu::part_of({0, matrix.rows}, index, tasks, kLanes), kMaxBlockEntities, [&](Range rows) {
      if (!resources.cancelled()) quantisers[index](rows, out + rows.begin * quantisers[index].row_floats());
    });
  });
}

inline void prepare(const Matrix& entities, MetricKind metric, float* codes, const Resources& resources) {
  cpu::prefer_huge_pages(codes, CodeLayout(entities.cols).floats_for(entities.rows) * sizeof(float));
  quantise(entities, CodeRole::entities, shared_scale(entities, metric), codes, resources);
}

}  // namespace kgscore::KG_TARGET
