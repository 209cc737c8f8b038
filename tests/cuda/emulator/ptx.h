// Stands in for csrc/cuda/ptx.cuh, which says what each function does.
#pragma once

#include "cuda_runtime.h"

namespace kgscore::cuda {

inline float quick_sqrt(float x) { return sqrtf(x); }
inline float quick_inverse_root(float x) { return 1 / sqrtf(x); }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline int fresh_thread_index() { return threadIdx.x; }
template <class T> T* pinned(T* global) { return global; }
template <class Words> void store_global(void* to, Words x) { *static_cast<Words*>(to) = x; }

template <bool kBfloat> void mma(float (&sums)[4], uint4 left, uint2 right) {
  emulator::mma_m16n8k16(kBfloat, sums, left, right);
}
template <bool kTransposed> uint4 load_matrices(const void* row) {
  return emulator::ldmatrix_x4(kTransposed, *static_cast<const uint4*>(row));
}
inline void start_copy_16(void* shared, const void* global, bool present) {
  emulator::cp_async(shared, global, present ? 16 : 0);
}
inline void finish_copies() { emulator::cp_async_wait_all(); }

}  // namespace kgscore::cuda
