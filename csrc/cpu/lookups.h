// The ops on rows that are looked up by id, forward and backward:
//   queries[i] = message(entities[anchor i], relations[relation i])
//   sums[i] = the sum of |z|^3 over the numbers z of row i
// A row goes from its table through L1 to its result, so no gathered copy of the rows exists.
#pragma once

#include "engine/gather.h"

#include "../math/training.h"

namespace kgscore::KG_TARGET {

// Shares `count` rows of this width among the threads, and calls visit(rows, scratch) on consecutive runs of them.
// `scratch` holds `scratch_rows` padded rows, and is zeroed once.
template <class Visit>
void for_each_run_of_rows(int64_t count, int64_t width, int scratch_rows, const Resources& resources, Visit visit) {
  constexpr int64_t kJobFloats = 1 << 14;
  const int64_t threads = cpu::threads_for(8.0 * count * (width + 16), resources);
  const int64_t run = ceil_div(kJobFloats, width + 16), floats = round_up(scratch_rows * (width + kLanes), 64);
  std::vector<float> scratch(threads * floats);
  run_jobs(ceil_div(count, run), threads, resources, [&](int64_t thread, int64_t job) {
    visit(Range{job * run, std::min((job + 1) * run, count)}, scratch.data() + thread * floats);
  });
}

// A row of a large table comes from memory. The processor's prefetcher follows it once its start has been asked for.
KG_INLINE void prefetch_row(const void* row, int64_t bytes) {
  constexpr int64_t kMaxBytes = 1024;
  for (int64_t at = 0; at < std::min(bytes, kMaxBytes); at += cpu::kCacheLine)
    __builtin_prefetch(static_cast<const char*>(row) + at);
}

// The lookup's row `i` as floats, in its table's layout. The row that is needed a few steps later is prefetched.
inline const float* looked_up(const Lookup& from, int64_t i, float* scratch) {
  constexpr int64_t kAhead = 3;
  if (i + kAhead < from.count && from.table.col_stride == 1)
    prefetch_row(address<char>(from.table, from.ids[i + kAhead]), from.table.cols * element_bytes(from.table));
  return float_row(from.table, from.ids[i], scratch);
}

// A row of this layout as a plain row of `width`: itself if it is one, or else a conversion in `to`.
inline const float* as_plain(const float* __restrict row, Layout layout, int64_t width, float* __restrict to) {
  if (layout == Layout::plain) return row;
  if (layout == Layout::halves) {
    for (int64_t i = 0; i < width / 2; ++i) to[2 * i] = row[i], to[2 * i + 1] = row[width / 2 + i];
  } else {
    for (int64_t i = 0; i < width / 2; ++i) store_step(to + 2 * i, cos_and_sin(row[i]));
  }
  return to;
}

// Writes a row of `out`, given in plain form by fill(floats). The gradient of phases also needs their `rotations`.
template <class Fill>
KG_INLINE void write_plain(const Matrix& out, int64_t row, Layout layout, const float* rotations, float* scratch,
                           int64_t width, Fill fill) {
  const bool is_direct = out.dtype == Dtype::float32;
  float* __restrict to = is_direct ? address<float>(out, row) : scratch + width;
  fill(layout == Layout::plain ? to : scratch);
  const float* __restrict plain = scratch;
  if (layout == Layout::halves) {
    for (int64_t i = 0; i < width / 2; ++i) to[i] = plain[2 * i], to[width / 2 + i] = plain[2 * i + 1];
  } else if (layout == Layout::phases) {
    for (int64_t i = 0; i < width / 2; ++i)
      to[i] = phase_gradient({rotations[2 * i], rotations[2 * i + 1]}, {plain[2 * i], plain[2 * i + 1]});
  }
  if (!is_direct) write_row(out, row, {0, out.cols}, to);
}

// The loads and stores of one vector of a row. Only the row's last vector may be short.
template <bool kIsWhole> struct RowVector {
  int64_t col, count;
  KG_INLINE Vec from(const float* row) const { return kIsWhole ? load(row + col) : load_first(row + col, count); }
  KG_INLINE void to(float* row, Vec x) const { kIsWhole ? store(row + col, x) : store_first(row + col, count, x); }
};

template <class Visit> KG_INLINE void for_each_row_vector(int64_t width, Visit visit) {
  int64_t col = 0;
  for (; col + kLanes <= width; col += kLanes) visit(RowVector<true>{col, kLanes});
  if (col < width) visit(RowVector<false>{col, width - col});
}

template <class Message> void query_rows(const QueryMap& op, Range rows, float* scratch) {
  using Backward = typename Message::Backward;
  const int64_t width = op.entities.table.cols;
  const Lookup &entities = op.entities, &relations = op.relations;
  Vec signs;
  for (int lane = 0; lane < kLanes; ++lane)
    signs[lane] = lane % 2 ? relation_signs(op).second : relation_signs(op).first;
  auto part = [&](int index) { return scratch + index * width; };
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    const float* entity = as_plain(looked_up(entities, i, part(0)), entities.layout, width, part(1));
    const float* relation = as_plain(looked_up(relations, i, part(2)), relations.layout, width, part(3));
    auto write = [&](const Matrix& out, Layout layout, auto value) KG_LAMBDA {
      write_plain(out, i, layout, relation, part(6), width, [&](float* to) KG_LAMBDA {
        for_each_row_vector(width, [&](auto at) KG_LAMBDA { at.to(to, value(at)); });
      });
    };
    if (!entities.gradient.data && !relations.gradient.data) {
      write(op.queries, op.layout,
            [&](auto at) KG_LAMBDA { return Message::of(at.from(entity), signs * at.from(relation)); });
      continue;
    }
    const float* upstream = as_plain(float_row(op.queries, i, part(4)), op.layout, width, part(5));
    if (entities.gradient.data) {
      write(entities.gradient, entities.layout,
            [&](auto at) KG_LAMBDA { return Backward::of(at.from(upstream), signs * at.from(relation)); });
    }
    if (relations.gradient.data) {
      write(relations.gradient, relations.layout,
            [&](auto at) KG_LAMBDA { return signs * Backward::of(at.from(upstream), at.from(entity)); });
    }
  }
}

inline void query_map(const QueryMap& op, const Resources& resources) {
  for_each_run_of_rows(op.entities.count, op.entities.table.cols, 8, resources, [&](Range rows, float* scratch) {
    if (op.message == MessageKind::mul) return query_rows<Multiply>(op, rows, scratch);
    if (op.message == MessageKind::add) return query_rows<Add>(op, rows, scratch);
    query_rows<ComplexProduct<false>>(op, rows, scratch);
  });
}

// One row's N3 sum. With `gradient`, it also writes factor * |z| * z there.
KG_INLINE float n3_row(const N3& op, const float* row, float factor, float* gradient) {
  const int64_t width = op.rows.table.cols, half = width / 2;
  Vec sum{};
  if (op.rows.layout == Layout::halves) {
    for_each_row_vector(half, [&](auto at) KG_LAMBDA {
      const Vec x = at.from(row), y = at.from(row + half), modulus = modulus_of(x, y);
      sum = fma(modulus * modulus, modulus, sum);
      if (gradient) at.to(gradient, factor * modulus * x), at.to(gradient + half, factor * modulus * y);
    });
    return sum_lanes(sum);
  }
  for_each_row_vector(width, [&](auto at) KG_LAMBDA {
    const Vec x = at.from(row), modulus = op.is_complex ? modulus_of(x, swap_pairs(x)) : abs(x);
    sum = fma(modulus * x, x, sum);  // a complex number's two lanes add up to |z| (x^2 + y^2)
    if (gradient) at.to(gradient, factor * modulus * x);
  });
  return sum_lanes(sum);
}

inline void n3(const N3& op, const Resources& resources) {
  const int64_t width = op.rows.table.cols;
  for_each_run_of_rows(op.rows.count, width, 3, resources, [&](Range rows, float* scratch) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const float* row = looked_up(op.rows, i, scratch);
      if (op.sums) op.sums[i] = n3_row(op, row, 0, nullptr);
      if (!op.rows.gradient.data) continue;
      write_plain(op.rows.gradient, i, Layout::plain, nullptr, scratch + width, width,
                  [&](float* to) KG_LAMBDA { n3_row(op, row, 3 * *op.upstream, to); });
    }
  });
}

}  // namespace kgscore::KG_TARGET
