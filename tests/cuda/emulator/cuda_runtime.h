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
// mma.sync.aligned.m16n8k16.row.col on float16 or bfloat16, with the registers in PTX's order.
void mma_m16n8k16(bool bfloat, float (&sums)[4], uint4 a, uint2 b);
// ldmatrix.sync.aligned.m8n8.x4, given the row at this lane's address.
uint4 ldmatrix_x4(bool transposed, uint4 row);

// A thread's cp.async copies that it has not waited for.
struct Copy {
  uint4* to;
  const uint4* from;  // null for zeros
};
void push_copy(Copy copy);
Copy pop_copy();  // with a null `to` if there is none

// The target is NaN until the wait, and the source is read only then. Both are here for the sanitizers to see.
inline void cp_async(void* to, const void* from, int source_bytes) {
  *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
  push_copy({static_cast<uint4*>(to), source_bytes ? static_cast<const uint4*>(from) : nullptr});
}
inline void cp_async_wait_all() {
  for (Copy copy; (copy = pop_copy()).to;) *copy.to = copy.from ? *copy.from : uint4{};
}

// The card is an sm_90. A kernel gets 48 KB of shared memory unless it has asked for more.
constexpr int kMostSharedBytes = 227 * 1024;
void allow_shared_bytes(const void* kernel, int bytes);
void fail_assertion();
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread_body);

}  // namespace emulator

// Set before a launch starts. It cannot be a macro, because a launch's configuration has a field of this name.
extern dim3 blockDim;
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
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = emulator::kMostSharedBytes, cudaSuccess;
}

struct cudaFuncAttributes {
  int ptxVersion;
};
template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return attributes->ptxVersion = 90, cudaSuccess;
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  if (bytes > emulator::kMostSharedBytes) return cudaErrorInvalidValue;
  return emulator::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes), cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "CUDA's limit on a kernel's parameters");
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run(*config, reinterpret_cast<const void*>(kernel), [&] { std::apply(kernel, copies); });
}
