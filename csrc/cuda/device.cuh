// What every kernel file includes: the float primitives that math/ needs, warp reductions, the check of ids,
// and the launch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <type_traits>

// The checks of ids must stay in a release build.
#undef NDEBUG
#include <cassert>

#include "kernels.h"

#define KG_TARGET cuda
#define KG_INLINE __device__ __forceinline__

#include "../math/id_sets.h"
#if defined(KG_CUDA_ON_HOST)
#include <ptx.h>
#else
#include "ptx.cuh"
#endif

namespace kgscore::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T> KG_INLINE T splat(float x) { return x; }
KG_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
KG_INLINE float abs(float x) { return fabsf(x); }
KG_INLINE float sqrt(float x) { return sqrtf(x); }
// Good to two units in the last place, in two instructions where an exact division takes ten. |b| must be under 2^126.
KG_INLINE float quick_divide(float a, float b) { return __fdividef(a, b); }
KG_INLINE float add_twice_root(float sum, float x) { return fmaf(2, quick_sqrt(x), sum); }
KG_INLINE float twice_inverse_root(float x) { return 2 * quick_inverse_root(x); }
KG_INLINE uint32_t as_bits(float x) { return __float_as_uint(x); }
KG_INLINE float as_floats(uint32_t x) { return __uint_as_float(x); }

__host__ KG_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
template <class T> __host__ KG_INLINE constexpr T smaller(T a, T b) { return b < a ? b : a; }

// A positive divisor that the host knows. A GPU divides in some 25 instructions; this takes a multiplication and a
// shift (Granlund and Montgomery's method).
struct Divisor {
  int64_t value;
  uint32_t shift, multiplier;

  Divisor(int64_t divisor) : value(std::max<int64_t>(divisor, 1)) {
    const uint64_t limited = std::min(value, int64_t{1} << 31);
    shift = 31 + std::bit_width(limited - 1), multiplier = ((uint64_t{1} << shift) + limited - 1) / limited;
  }

  template <class T> struct Result {
    T quotient, remainder;
  };

  // For a block's index, which is under 2^31, or for any int64_t that is not negative.
  template <class T> KG_INLINE Result<T> divide(T n) const {
    const T quotient = sizeof(T) > 4 && n >> 31 ? n / value : uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift;
    return {quotient, n - quotient * static_cast<T>(value)};
  }
};

KG_INLINE int lane_index() { return threadIdx.x % kWarp; }
KG_INLINE int64_t global_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
KG_INLINE int64_t global_warp() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp; }

// Every lane gets the sum over its group of `width` lanes, in a fixed order.
template <class T> KG_INLINE T warp_sum(T x, int width = kWarp) {
  for (int step = width / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The maximum over each group of `width` lanes, ignoring NaN.
template <class T> KG_INLINE T warp_max(T x, int width = kWarp) {
  for (int step = width / 2; step > 0; step /= 2) x = std::fmax(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Checks every `step`-th of a query's ids from `offset` on. An error in place of this assertion could be raised only by
// waiting for the device.
KG_INLINE void assert_well_formed(const IdSets& sets, int64_t row, int offset, int step) {
  const bool ids_ascend_within_the_table = well_formed(sets, row, offset, step);
  assert(ids_ascend_within_the_table);
}

extern __shared__ float4 shared_memory[];

// The block's shared memory, as the struct whose size the launch gave.
template <class T> KG_INLINE T& shared_as() { return *reinterpret_cast<T*>(shared_memory); }

// Grids have one axis, the only one that may exceed 65,535 blocks.
struct Grid {
  int64_t blocks;
  int threads;
  Grid(int64_t blocks, int threads = kThreads) : blocks(blocks), threads(threads) {}
};

inline void check(cudaError_t error) {
  if (error) throw Failure{error};
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, size_t shared_bytes, Stream stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw Failure{cudaErrorInvalidConfiguration};
  if (shared_bytes > 48 * 1024) {
    // A kernel must opt in to more than 48 KB. It asks for the device's maximum, because the attribute is shared with
    // other host threads, which may be launching the same kernel with a larger size.
    int device = 0, most = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.blocks), config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = shared_bytes, config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace kgscore::cuda
