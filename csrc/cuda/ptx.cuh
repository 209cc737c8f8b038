// All the inline PTX. The tests' host build takes tests/cuda/emulator/ptx.h in place of this file.
#pragma once

namespace kgscore::cuda {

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

// The opposite: a pointer to global memory that stays in registers, where nvcc would compute it anew for each access.
template <class T> KG_INLINE T* pinned(T* global) {
  size_t address = __cvta_generic_to_global(global);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// One 16- or 8-byte store. nvcc splits a plain assignment into words where a nearby branch stores single elements.
KG_INLINE void store_global(void* to, uint4 x) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

KG_INLINE void store_global(void* to, uint2 x) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(x.x), "r"(x.y) : "memory");
}

// The functions below need sm_80. They compile to nothing for older GPUs, where `tensor_core_bytes` keeps their kernels
// from being launched.

// One tensor-core product of 16-bit fragments, summed in float32: sums [16 x 8] += left [16 x 16] * right [16 x 8].
// Each register is two neighbours along the sum. Lane 4g + t has
//   left    x: row g, from 2t on    y: row g + 8, from 2t on    z and w: the same from 2t + 8 on
//   right   x: column g, from 2t on    y: from 2t + 8 on
//   sums    (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <bool kBfloat> KG_INLINE void mma(float (&sums)[4], uint4 left, uint2 right) {
#if __CUDA_ARCH__ >= 800
#define KG_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
  if constexpr (kBfloat) KG_MMA("bf16");
  if constexpr (!kBfloat) KG_MMA("f16");
#undef KG_MMA
#endif
}

// Reads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane 8m + r gives the address of row r of matrix m.
// Lane 4g + t gets, of each matrix, columns 2t and 2t + 1 of row g or, transposed, rows 2t and 2t + 1 of column g.
template <bool kTransposed> KG_INLINE uint4 load_matrices(const void* row) {
  uint4 x = {};
#if __CUDA_ARCH__ >= 800
#define KG_LDMATRIX(layout)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)                                 \
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))                  \
               : "memory")
  if constexpr (kTransposed) KG_LDMATRIX(".trans");
  if constexpr (!kTransposed) KG_LDMATRIX("");
#undef KG_LDMATRIX
#endif
  return x;
}

// Starts to copy 16 aligned bytes to shared memory, past the registers. Without `present` it writes zeros, and
// `global` may point anywhere.
KG_INLINE void start_copy_16(void* shared, const void* global, bool present) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
               : "memory");
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
KG_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace kgscore::cuda
