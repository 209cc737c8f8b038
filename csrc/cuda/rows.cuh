// Reads and writes a Matrix of any dtype, four columns at a time, in one 16- or 8-byte access where alignment allows.
// The dtype is a run-time value that a whole launch shares, so it costs a uniform branch and no more kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "device.cuh"

#include "../math/metrics.h"

namespace kgscore::cuda {

KG_INLINE float value_or(const Floats& values, int64_t i, float missing) {
  return values.data ? values.data[i * values.stride] : missing;
}

// A bias of -inf masks its entity even if the metric's value has overflowed, where the sum would be NaN.
KG_INLINE float add_bias(float value, float bias) { return bias == -INFINITY ? bias : value + bias; }

KG_INLINE float widen(Dtype dtype, uint32_t bits) {
  return dtype == Dtype::bfloat16 ? as_floats(bits << 16) : __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

// Two floats, rounded to nearest, with `low` in the low half.
KG_INLINE uint32_t narrow(Dtype dtype, float low, float high = 0) {
  auto word = [](auto pair) { return reinterpret_cast<const uint32_t&>(pair); };
  return dtype == Dtype::bfloat16 ? word(__floats2bfloat162_rn(low, high)) : word(__floats2half2_rn(low, high));
}

// Four consecutive columns.
struct Quad {
  float at[4];
};

template <class Column> KG_INLINE Quad from_columns(Column column) {
  return {{column(0), column(1), column(2), column(3)}};
}

template <> KG_INLINE Quad splat<Quad>(float x) { return {{x, x, x, x}}; }
KG_INLINE Quad operator+(Quad a, Quad b) {
  return from_columns([&](int i) { return a.at[i] + b.at[i]; });
}
KG_INLINE Quad operator*(Quad a, Quad b) {
  return from_columns([&](int i) { return a.at[i] * b.at[i]; });
}
KG_INLINE Quad fma(Quad a, Quad b, Quad c) {
  return from_columns([&](int i) { return fma(a.at[i], b.at[i], c.at[i]); });
}
KG_INLINE Quad operator*(float a, Quad b) { return splat<Quad>(a) * b; }
KG_INLINE Quad fma(float a, Quad b, Quad c) { return fma(splat<Quad>(a), b, c); }

KG_INLINE uint4 bits_of(const Quad& x) {
  return {as_bits(x.at[0]), as_bits(x.at[1]), as_bits(x.at[2]), as_bits(x.at[3])};
}
KG_INLINE Quad widen(Dtype dtype, uint2 pairs) {
  return from_columns([&](int i) { return widen(dtype, (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16); });
}
KG_INLINE uint2 narrow(Dtype dtype, const Quad& x) {
  return {narrow(dtype, x.at[0], x.at[1]), narrow(dtype, x.at[2], x.at[3])};
}

KG_INLINE Quad load_quad(const float* aligned) {
  const float4 x = *reinterpret_cast<const float4*>(aligned);
  return {{x.x, x.y, x.z, x.w}};
}

KG_INLINE void store_quad(float* aligned, const Quad& x) {
  *reinterpret_cast<float4*>(aligned) = {x.at[0], x.at[1], x.at[2], x.at[3]};
}

// A metric's `accumulate` and `add_gradient`, over four columns.
template <class Metric> KG_INLINE float accumulate_quad(float sum, const Quad& a, const Quad& b) {
  for (int i = 0; i < 4; i += kReals<Metric>)
    sum = Metric::accumulate(sum, step_at<Metric>(a.at + i), step_at<Metric>(b.at + i));
  return sum;
}

template <class Metric> KG_INLINE void add_gradient_quad(Quad& sum, float weight, const Quad& self, const Quad& other) {
  for (int i = 0; i < 4; i += kReals<Metric>) {
    store_step(sum.at + i, Metric::add_gradient(step_at<Metric>(sum.at + i), weight, step_at<Metric>(self.at + i),
                                                step_at<Metric>(other.at + i)));
  }
}

// As `with_metric`, for work that the dot product leaves to cuBLAS. No kernel is compiled for it.
template <class Visit> void with_distance(MetricKind kind, Visit visit) {
  with_metric(kind, [&]<class Metric>(Metric metric) {
    if constexpr (Metric::kTraits.formulation != Formulation::product) return visit(metric);
    throw Failure{cudaErrorInvalidValue};
  });
}

inline int64_t bytes_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

// A `col` below is a multiple of four wherever four columns are meant. Only reads may have a column stride.
struct Rows : Matrix {
  int64_t row_bytes, item_bytes;
  int64_t last_wide_col;  // the four columns from any `col` up to this one take a single access
  bool is_plain;          // whether the rows are float32 and every access is such a wide one

  explicit Rows(const Matrix& matrix, int64_t item_stride = 0)
      : Matrix(matrix), row_bytes(row_stride * bytes_of(dtype)), item_bytes(item_stride * bytes_of(dtype)) {
    const int64_t offsets = reinterpret_cast<intptr_t>(data) | (rows > 1 ? row_bytes : 0) | item_bytes;
    const bool aligned = col_stride == 1 && offsets % (4 * bytes_of(dtype)) == 0;
    last_wide_col = aligned ? cols - 4 : -1, is_plain = aligned && dtype == Dtype::float32 && cols % 4 == 0;
  }

  // A copy whose tests of the dtype and the alignment compile to nothing, for a caller that stays below `cols`.
  template <bool kPlain = true> KG_INLINE Rows assuming_plain() const {
    Rows copy = *this;
    if (kPlain) copy.dtype = Dtype::float32, copy.last_wide_col = INT64_MAX;
    return copy;
  }

  KG_INLINE char* row_at(int64_t row, int64_t item = 0) const {
    return static_cast<char*>(data) + item * item_bytes + row * row_bytes;
  }

  KG_INLINE float read(int64_t row, int64_t col) const {
    const int64_t at = row * row_stride + col * col_stride;
    return dtype == Dtype::float32 ? static_cast<float*>(data)[at] : widen(dtype, static_cast<uint16_t*>(data)[at]);
  }

  KG_INLINE void write(int64_t row, int64_t col, float x) const {
    if (dtype == Dtype::float32) {
      static_cast<float*>(data)[row * row_stride + col] = x;
    } else {
      static_cast<uint16_t*>(data)[row * row_stride + col] = narrow(dtype, x);
    }
  }

  // The stored bits of four columns, with zeros past the last. Nothing waits for a wide load until `convert`.
  KG_INLINE uint4 fetch(const char* row, int64_t col) const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(row);
    const uint16_t* halves = reinterpret_cast<const uint16_t*>(row);
    if (col <= last_wide_col) {
      if (dtype == Dtype::float32) return *reinterpret_cast<const uint4*>(words + col);
      const uint2 pairs = *reinterpret_cast<const uint2*>(halves + col);
      return {pairs.x, pairs.y, 0, 0};
    }
    uint4 bits = {};
    if (col >= cols) return bits;
    const int count = smaller<int64_t>(cols - col, 4);
    if (dtype == Dtype::float32 && col_stride == 1) {
      words += col;
      return {words[0], count > 1 ? words[1] : 0, count > 2 ? words[2] : 0, count > 3 ? words[3] : 0};
    }
    // Not unrolled, or the addresses of this rare path would take registers from the caller's loop.
#pragma unroll 1
    for (int i = count - 1; i >= 0; --i) {
      const int64_t at = (col + i) * col_stride;
      bits = {dtype == Dtype::float32 ? words[at] : halves[at], bits.x, bits.y, bits.z};
    }
    return dtype == Dtype::float32 ? bits : uint4{bits.x | bits.y << 16, bits.z | bits.w << 16, 0, 0};
  }

  KG_INLINE Quad convert(const uint4& bits) const {
    if (dtype == Dtype::float32) return {{as_floats(bits.x), as_floats(bits.y), as_floats(bits.z), as_floats(bits.w)}};
    const uint2 pairs{bits.x, bits.y};
    return dtype == Dtype::bfloat16 ? widen(Dtype::bfloat16, pairs) : widen(Dtype::float16, pairs);
  }

  KG_INLINE Quad load(const char* row, int64_t col) const { return convert(fetch(row, col)); }

  // Stores those of four columns that the row has.
  KG_INLINE void store(char* row, int64_t col, const Quad& x) const {
    if (dtype == Dtype::float32) {
      float* to = reinterpret_cast<float*>(row) + col;
      if (col <= last_wide_col) return store_global(to, bits_of(x));
      for (int i = 0; i < 4; ++i) {
        if (col < cols - i) to[i] = x.at[i];
      }
    } else {
      uint16_t* to = reinterpret_cast<uint16_t*>(row) + col;
      const uint2 pairs = narrow(dtype, x);
      if (col <= last_wide_col) return store_global(to, pairs);
      for (int i = 0; i < 4; ++i) {
        if (col < cols - i) to[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
      }
    }
  }

  // The same by a row's index. A row past the last reads as zeros.
  KG_INLINE Quad read_quad(int64_t row, int64_t col) const { return row < rows ? load(row_at(row), col) : Quad{}; }
  KG_INLINE void write_quad(int64_t row, int64_t col, const Quad& x) const { store(row_at(row), col, x); }
};

// Calls visit(rows...), which is compiled twice: once for the common case that all of them are plain.
template <class Visit, class... All> KG_INLINE auto with_plain_case(Visit visit, const All&... rows) {
  return (rows.is_plain && ...) ? visit(rows.assuming_plain()...) : visit(rows...);
}

inline Rows float_rows(const float* data, int64_t rows, int64_t cols) {
  return Rows(Matrix{const_cast<float*>(data), Dtype::float32, rows, cols, cols, 1});
}

}  // namespace kgscore::cuda
