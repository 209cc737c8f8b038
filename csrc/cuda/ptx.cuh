// All the inline PTX, with what stands in for it in the host build.
#pragma once

#include <cuda_runtime.h>

namespace kgscore::cuda {

#if defined(KG_CUDA_ON_HOST)
KG_INLINE float quick_sqrt(float x) { return sqrtf(x); }
KG_INLINE float quick_inverse_root(float x) { return 1 / sqrtf(x); }
KG_INLINE float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
KG_INLINE int fresh_thread_index() { return threadIdx.x; }
#else
// One instruction, where an exactly rounded root takes eight and a branch. It is exact for 0 and for infinity.
KG_INLINE float quick_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KG_INLINE float quick_inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's 2^x: good to two units in the last place, and 0 below 2^-126.
KG_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// threadIdx.x, read anew. Values derived from it are then computed where they are used, and hold no registers across a
// loop.
KG_INLINE int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
#endif

// The functions below need sm_80. They compile to nothing for older GPUs, where `tensor_core_bytes` keeps their kernels
// from being launched.

// Two floats, rounded to nearest, with `low` in the low half.
template <bool kBfloat> KG_INLINE uint32_t round_pair(float low, float high) {
  uint32_t pair = 0;
#if defined(KG_CUDA_ON_HOST)
  pair = emulator::cvt_pair(kBfloat, high, low);
#elif __CUDA_ARCH__ >= 800
  if constexpr (kBfloat) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#endif
  return pair;
}

// One tensor-core product of 16-bit fragments, summed in float32: sums [16 x 8] += left [16 x 16] * right [16 x 8].
// Each register is two neighbours along the sum. Lane 4g + t has
//   left    x: row g, from 2t on    y: row g + 8, from 2t on    z and w: the same from 2t + 8 on
//   right   x: column g, from 2t on    y: from 2t + 8 on
//   sums    (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <bool kBfloat> KG_INLINE void mma(float (&sums)[4], uint4 left, uint2 right) {
#if defined(KG_CUDA_ON_HOST)
  emulator::mma_m16n8k16(kBfloat, sums, left, right);
#elif __CUDA_ARCH__ >= 800
#define KG_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
  if constexpr (kBfloat) {
    KG_MMA("bf16");
  } else {
    KG_MMA("f16");
  }
#undef KG_MMA
#endif
}

// Reads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane 8m + r gives the address of row r of matrix m.
// Lane 4g + t gets, of each matrix, columns 2t and 2t + 1 of row g or, transposed, rows 2t and 2t + 1 of column g.
template <bool kTransposed> KG_INLINE uint4 load_matrices(const void* row) {
  uint4 x = {};
#if defined(KG_CUDA_ON_HOST)
  x = emulator::ldmatrix_x4(kTransposed, *static_cast<const uint4*>(row));
#elif __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  }
#endif
  return x;
}

// Starts to copy 16 aligned bytes to shared memory, past the registers. Without `present` it writes zeros.
KG_INLINE void start_copy_16(void* shared, const void* global, bool present) {
#if defined(KG_CUDA_ON_HOST)
  emulator::cp_async(shared, global, present ? 16 : 0);
#elif __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
               : "memory");
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
KG_INLINE void finish_copies() {
#if defined(KG_CUDA_ON_HOST)
  emulator::cp_async_wait_all();
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace kgscore::cuda
