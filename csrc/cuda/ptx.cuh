// All the inline PTX, with what stands in for it in the host build.
#pragma once

#include <cuda_runtime.h>

namespace kgscore::cuda {

// One instruction, where an exactly rounded root takes eight and a branch. It is exact for 0 and for infinity.
KG_INLINE float quick_sqrt(float x) {
#if defined(KG_CUDA_ON_HOST)
  return sqrtf(x);
#else
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

KG_INLINE float quick_inverse_root(float x) {
#if defined(KG_CUDA_ON_HOST)
  return 1 / sqrtf(x);
#else
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasMma = false;
#else
constexpr bool kHasMma = true;
#endif

// One tensor-core product of float16 fragments, summed in float32:
// sums [16 x 8] += left [16 x 16] * right [8 x 16] transposed. Lane 4 * g + t gives four columns of left's rows g
// (`upper`) and g + 8 (`lower`) and the same four of right's row g, and holds sums (g, 2t), (g, 2t + 1), (g + 8, 2t)
// and (g + 8, 2t + 1). Which four columns a lane gives does not matter, since both sides agree.
KG_INLINE void mma_float16(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
#if defined(KG_CUDA_ON_HOST)
  emulator::mma_m16n8k16(sums, {upper.x, lower.x, upper.y, lower.y}, {right.x, right.y});
#elif __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
#endif
}

}  // namespace kgscore::cuda
