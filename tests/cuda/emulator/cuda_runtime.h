// Stands in for CUDA's header, so that a C++ compiler can build csrc/cuda and run it on the CPU (emulator.cpp).
// It has only what those files use. Shared memory is the dynamic kind, whose size and contents a launch controls.
#pragma once

#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

// With CUDA's alignments, so that the undefined-behaviour sanitizer sees a misaligned wide access.
struct __attribute__((aligned(16), may_alias)) float4 {
  float x, y, z, w;
};
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};
struct __attribute__((aligned(8), may_alias)) uint2 {
  unsigned x, y;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorAssert = 710,
  cudaErrorLaunchFailure = 719
};
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// Calls, because they must not look to the thread sanitizer like memory that the threads share.
dim3 thread_index() __attribute__((pure));
dim3 block_index() __attribute__((pure));
void block_barrier();
// Waits for the whole warp and gives every lane's value. Like a shuffle, it orders no other memory.
uint64_t value_of_lane(unsigned mask, uint64_t value, int lane);
unsigned ballot(unsigned mask, bool predicate);
// mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32, with the registers in PTX's order.
void mma_m16n8k16(float (&sums)[4], uint4 a, uint2 b);
void fail_assertion();
cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body);

}  // namespace emulator

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()

// The C library's `assert` calls this when it fails. A device assertion fails the launch, and the process goes on.
#define __assert_fail(...) emulator::fail_assertion()

inline void __syncthreads() { emulator::block_barrier(); }
inline unsigned __ballot_sync(unsigned mask, bool predicate) { return emulator::ballot(mask, predicate); }

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::value_of_lane(mask, bits, lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

// Integers only: a kernel that added floats atomically would not compile.
template <class T, class U> T atomicAdd(T* address, U value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "CUDA's limit on a kernel's parameters");
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run(*config, [&] { std::apply(kernel, copies); });
}
