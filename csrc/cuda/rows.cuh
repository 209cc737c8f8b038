// Reads and writes a Matrix of any dtype, four columns at a time, in one 16- or 8-byte access where alignment allows.
// The dtype is a run-time value that a whole launch shares, so it costs a uniform branch and no instantiations.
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

KG_INLINE uint32_t narrow(Dtype dtype, float x) {
  return dtype == Dtype::bfloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(x)) : __half_as_ushort(__float2half_rn(x));
}

// The length of a row's record in Codes.
__host__ KG_INLINE int64_t code_words(int64_t width) {
  return kSummaryWords + ceil_div(width, kCodeStep) * kCodeStep / 2;
}

struct Quad {
  float at[4];
};

KG_INLINE Quad load_quad(const float* aligned) {
  const float4 x = *reinterpret_cast<const float4*>(aligned);
  return {{x.x, x.y, x.z, x.w}};
}

KG_INLINE void store_quad(float* aligned, const Quad& x) {
  *reinterpret_cast<float4*>(aligned) = make_float4(x.at[0], x.at[1], x.at[2], x.at[3]);
}

// A metric's `accumulate` and `add_gradient`, over four columns.
template <class Metric> KG_INLINE float accumulate_quad(float sum, const Quad& a, const Quad& b) {
#pragma unroll
  for (int i = 0; i < 4; i += kReals<Metric>)
    sum = Metric::accumulate(sum, step_at<Metric>(a.at + i), step_at<Metric>(b.at + i));
  return sum;
}

template <class Metric> KG_INLINE void add_gradient_quad(Quad& sum, float weight, const Quad& self, const Quad& other) {
#pragma unroll
  for (int i = 0; i < 4; i += kReals<Metric>) {
    store_step(sum.at + i, Metric::add_gradient(step_at<Metric>(sum.at + i), weight, step_at<Metric>(self.at + i),
                                                step_at<Metric>(other.at + i)));
  }
}

struct Rows : Matrix {
  bool aligned;  // whether every four columns from a multiple of four on can be read in one access

  explicit Rows(const Matrix& matrix) : Matrix(matrix) {
    const size_t quad_bytes = dtype == Dtype::float32 ? 16 : 8;
    aligned = col_stride == 1 && row_stride % 4 == 0 && reinterpret_cast<uintptr_t>(data) % quad_bytes == 0;
  }

  KG_INLINE float read(int64_t row, int64_t col) const {
    const int64_t at = row * row_stride + col * col_stride;
    return dtype == Dtype::float32 ? floats()[at] : widen(dtype, halves()[at]);
  }

  KG_INLINE void write(int64_t row, int64_t col, float x) const {
    const int64_t at = row * row_stride + col;
    if (dtype == Dtype::float32) {
      floats()[at] = x;
    } else {
      halves()[at] = narrow(dtype, x);
    }
  }

  KG_INLINE const void* row_at(int64_t row) const {
    return static_cast<const char*>(data) + row * row_stride * (dtype == Dtype::float32 ? 4 : 2);
  }

  // The stored bits of four columns, with zeros past the last. Nothing waits for a wide load until `convert`.
  KG_INLINE uint4 fetch(const void* row, int col) const {
    const uint32_t* words = static_cast<const uint32_t*>(row);
    const uint16_t* halves = static_cast<const uint16_t*>(row);
    if (aligned && col + 4 <= cols) {
      if (dtype == Dtype::float32) return *reinterpret_cast<const uint4*>(words + col);
      const uint2 pairs = *reinterpret_cast<const uint2*>(halves + col);
      return make_uint4(pairs.x, pairs.y, 0, 0);
    }
    uint4 bits = make_uint4(0, 0, 0, 0);
    if (col >= cols) return bits;
    if (dtype == Dtype::float32 && col_stride == 1) {
      words += col;
      return make_uint4(words[0], col + 1 < cols ? words[1] : 0, col + 2 < cols ? words[2] : 0,
                        col + 3 < cols ? words[3] : 0);
    }
    // Not unrolled, or the addresses of this rare path would take registers from the caller's loop.
#pragma unroll 1
    for (int i = smaller<int64_t>(col + 4, cols) - 1; i >= col; --i) {
      bits =
          make_uint4(dtype == Dtype::float32 ? words[i * col_stride] : halves[i * col_stride], bits.x, bits.y, bits.z);
    }
    return dtype == Dtype::float32 ? bits : make_uint4(bits.x | bits.y << 16, bits.z | bits.w << 16, 0, 0);
  }

  KG_INLINE Quad convert(const uint4& bits) const {
    if (dtype == Dtype::float32) return {{as_floats(bits.x), as_floats(bits.y), as_floats(bits.z), as_floats(bits.w)}};
    return {{widen(dtype, bits.x), widen(dtype, bits.x >> 16), widen(dtype, bits.y), widen(dtype, bits.y >> 16)}};
  }

  // Four columns as floats, with zeros past the last column or row.
  KG_INLINE Quad read_quad(int64_t row, int64_t col) const {
    return row < rows ? convert(fetch(row_at(row), col)) : Quad{};
  }

  KG_INLINE void write_quad(int64_t row, int64_t col, const Quad& x) const {
    const int64_t at = row * row_stride + col;
    if (!aligned || col + 4 > cols) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col + i < cols) write(row, col + i, x.at[i]);
      }
    } else if (dtype == Dtype::float32) {
      store_quad(floats() + at, x);
    } else {
      *reinterpret_cast<uint2*>(halves() + at) = make_uint2(narrow(dtype, x.at[0]) | narrow(dtype, x.at[1]) << 16,
                                                            narrow(dtype, x.at[2]) | narrow(dtype, x.at[3]) << 16);
    }
  }

 private:
  KG_INLINE float* floats() const { return static_cast<float*>(data); }
  KG_INLINE uint16_t* halves() const { return static_cast<uint16_t*>(data); }
};

inline Rows float_rows(const float* data, int64_t rows, int64_t cols) {
  return Rows(Matrix{const_cast<float*>(data), Dtype::float32, rows, cols, cols, 1});
}

}  // namespace kgscore::cuda
