// Independent multiply-adds on registers: this processor's float32 limit. bench/harness/limits.py compiles it for the
// host.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));

// The result and `factor` only keep the compiler from dropping the work.
extern "C" float multiply_adds(int64_t count, int threads, float factor) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    const Vec factors = factor - Vec{};
    Vec sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = factors * static_cast<float>(chain);
    for (int64_t left = count / threads / (kLanes * kChains); left > 0; --left) {
#pragma GCC unroll 24
      for (Vec& sum : sums) sum = sum * factors + factors;
    }
    for (int chain = 1; chain < kChains; ++chain) sums[0] *= sums[chain];
    for (int lane = 0; lane < kLanes; ++lane) total += sums[0][lane];
  }
  return total;
}
