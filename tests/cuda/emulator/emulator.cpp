// Runs a CUDA launch on one CPU thread, for x86-64 Linux. Each CUDA thread is a fiber. A warp runs alone until it
// reaches a block barrier or ends, so a missing barrier lets it race as far ahead as it could on a GPU. Blocks, warps
// and lanes take their turns in an order shuffled by KGSCORE_SHUFFLE. Shared memory starts as NaN.
//
// This file is not instrumented itself; it tells the sanitizers about its fibers and barriers.
#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "../../../csrc/cpu/half.h"
#include "cuda_runtime.h"

// Each is null unless its sanitizer is loaded.
#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#define IF_LOADED(function, ...) (function ? void(function(__VA_ARGS__)) : void())

dim3 blockDim;

// For bench/cuda_costs.py, which counts launches and times the host without running them.
extern "C" {
__attribute__((visibility("default"))) int64_t kgscore_launches = 0;
__attribute__((visibility("default"))) bool kgscore_skips_launches = false;
}

// For tests/cuda/every_kernel.py.
static std::set<const void*> kernels_run;
extern "C" __attribute__((visibility("default"))) bool kgscore_has_run(const void* kernel) {
  return kernels_run.contains(kernel);
}

namespace kgscore::cuda {
float4 shared_memory[2 * emulator::kMostSharedBytes /
                     sizeof(float4)];  // the part that a launch did not ask for is poisoned
}

// swapcontext makes a system call each time, which would take most of the run.
extern "C" void switch_stacks(void** save, void* restore);
asm(R"(
  .text
  .type switch_stacks, @function
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kMostCopies = 128;
// An odd number of cache lines, so that the fibers' stack tops do not share cache sets.
constexpr size_t kStackBytes = 64 * 1024 + 576;

enum class Wait { warp, block, nothing_left };

struct Fiber {
  void *stack_pointer = nullptr, *tsan = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  Wait wait = Wait::nothing_left;
  unsigned exchanges = 0, barriers = 0, num_copies = 0;
  Copy copies[kMostCopies] = {};
};

Fiber scheduler, fibers[kMostThreads];
unsigned thread, block;
const std::function<void()>* body;
cudaError_t status;
std::mutex one_launch_at_a_time;
std::map<const void*, size_t> allowed_bytes;
// Two of each, used in turn, so that a thread that runs ahead does not disturb the ones still leaving the last.
struct Registers {
  uint64_t value;
  unsigned words[6];
} exchanged[2][kMostThreads];
char barrier_tokens[2], start_token, end_token;

void switch_fibers(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  IF_LOADED(__sanitizer_start_switch_fiber, &fake_stack, to.stack, to.stack_bytes);
  IF_LOADED(__tsan_switch_to_fiber, to.tsan, __tsan_switch_to_fiber_no_sync);
  switch_stacks(&from.stack_pointer, to.stack_pointer);
  Fiber& left = &from == &scheduler ? to : scheduler;
  IF_LOADED(__sanitizer_finish_switch_fiber, fake_stack, &left.stack, &left.stack_bytes);
}

void wait_for(Wait wait) {
  fibers[thread].wait = wait;
  switch_fibers(fibers[thread], scheduler);
}

[[noreturn]] void fiber_main() {
  IF_LOADED(__sanitizer_finish_switch_fiber, nullptr, &scheduler.stack, &scheduler.stack_bytes);
  while (true) {
    IF_LOADED(__tsan_acquire, &start_token);
    (*body)();
    IF_LOADED(__tsan_release, &end_token);
    wait_for(Wait::nothing_left);
  }
}

void create(Fiber& fiber) {
  char* stack = static_cast<char*>(std::malloc(kStackBytes));
  void** top = reinterpret_cast<void**>(stack + kStackBytes);
  top[-1] = nullptr;  // where fiber_main would return to
  top[-2] = reinterpret_cast<void*>(fiber_main);
  fiber = {top - 8, __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr, stack, kStackBytes};
}

std::vector<unsigned> shuffled(unsigned count) {
  static std::mt19937 random(std::getenv("KGSCORE_SHUFFLE") ? std::atoi(std::getenv("KGSCORE_SHUFFLE")) : 0);
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

// Threads that stop in different ways would hang a GPU or read garbage. Those left waiting start afresh next time.
void fail_divergence() {
  status = cudaErrorLaunchFailure;
  for (Fiber& fiber : fibers) {
    if (fiber.wait != Wait::nothing_left) fiber = {};
  }
}

Wait run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  const Fiber* first = fibers + warp * kWarp;
  do {
    for (const unsigned lane : lanes) switch_fibers(scheduler, fibers[thread = warp * kWarp + lane]);
    if (std::any_of(first, first + kWarp, [&](const Fiber& lane) { return lane.wait != first->wait; }))
      fail_divergence();
  } while (status != cudaErrorLaunchFailure && first->wait == Wait::warp);
  return first->wait;
}

void run_block(unsigned threads) {
  const std::vector<unsigned> lanes = shuffled(kWarp);
  for (unsigned i = 0; i < threads; ++i) fibers[i].exchanges = fibers[i].barriers = fibers[i].num_copies = 0;
  for (unsigned waiting = 1; waiting;) {
    waiting = 0;
    for (const unsigned warp : shuffled(threads / kWarp)) {
      waiting += run_warp(warp, lanes) == Wait::block;
      if (status == cudaErrorLaunchFailure) return;
    }
    if (waiting && waiting != threads / kWarp) return fail_divergence();
  }
}

// The warp's registers, which hold until this thread's next exchange.
const Registers* exchange(unsigned mask, const Registers& value) {
  if (mask != 0xffffffffu) std::abort();  // partial masks are not modelled
  Registers* values = exchanged[fibers[thread].exchanges++ % 2];
  values[thread] = value;
  wait_for(Wait::warp);
  return values + thread / kWarp * kWarp;
}

}  // namespace

dim3 thread_index() { return dim3(thread); }
dim3 block_index() { return dim3(block); }
void fail_assertion() { status = cudaErrorAssert; }

void block_barrier() {
  char* token = barrier_tokens + fibers[thread].barriers++ % 2;
  IF_LOADED(__tsan_release, token);
  wait_for(Wait::block);
  IF_LOADED(__tsan_acquire, token);
}

uint64_t value_of_lane(unsigned mask, uint64_t value, int lane) {
  return exchange(mask, {value, {}})[lane % kWarp].value;
}

unsigned ballot(unsigned mask, bool predicate) {
  const Registers* values = exchange(mask, {predicate, {}});
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) lanes |= values[lane].value << lane;
  return lanes;
}

// As coarse as tensor cores are known to be: products are exact, but every term is cut to the last bit of the largest,
// and their sum is cut again. Nothing is rounded to nearest.
void mma_m16n8k16(bool bfloat, float (&sums)[4], uint4 a, uint2 b) {
  const unsigned lane = thread % kWarp, group = lane / 4;
  const Registers* warp = exchange(~0u, {0, {a.x, a.y, a.z, a.w, b.x, b.y}});
  // Register i of a lane holds two columns of row `group + 8 * (i % 2)` of A, from 2 * (lane % 4) + 8 * (i / 2) on.
  float rows[2][16], columns[2][16];
  auto unpack = [&](unsigned quad, int first_word, int second_word, float* to) {
    for (int k = 0; k < 16; ++k) {
      const uint16_t bits = warp[4 * quad + k % 8 / 2].words[k < 8 ? first_word : second_word] >> k % 2 * 16;
      to[k] = bfloat ? kgscore::cpu::widen_bfloat16(bits) : kgscore::cpu::widen_float16(bits);
    }
  };
  for (int i = 0; i < 2; ++i) unpack(group, i, i + 2, rows[i]), unpack(lane % 4 * 2 + i, 4, 5, columns[i]);

  for (int i = 0; i < 4; ++i) {
    double terms[17], largest = std::abs(terms[16] = sums[i]), total = 0;
    for (int k = 0; k < 16; ++k)
      largest = std::max(largest, std::abs(terms[k] = double{rows[i / 2][k]} * columns[i % 2][k]));
    const double plain = std::accumulate(terms, terms + 17, 0.0);
    if (!std::isfinite(plain)) sums[i] = plain;
    if (largest == 0 || !std::isfinite(plain)) continue;
    auto keep_bits = [](double x, int bits) {
      return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) >> (53 - bits) << (53 - bits));
    };
    const double last_bit = keep_bits(largest, 1) * 0x1p-23, inverse = 1 / last_bit;
    for (const double term : terms) total += std::trunc(term * inverse);
    sums[i] = keep_bits(total * last_bit, 24);
  }
}

uint4 ldmatrix_x4(bool transposed, uint4 row) {
  const unsigned group = thread % kWarp / 4, pair = thread % 4;
  const Registers* warp = exchange(~0u, {0, {row.x, row.y, row.z, row.w}});
  auto of_matrix = [&](int matrix) {
    auto at = [&](unsigned i, unsigned j) {
      if (transposed) std::swap(i, j);
      return warp[8 * matrix + i].words[j / 2] >> j % 2 * 16 & 0xffff;
    };
    return at(group, 2 * pair) | at(group, 2 * pair + 1) << 16;
  };
  return {of_matrix(0), of_matrix(1), of_matrix(2), of_matrix(3)};
}

void push_copy(Copy copy) {
  Fiber& fiber = fibers[thread];
  if (fiber.num_copies == kMostCopies) std::abort();
  fiber.copies[fiber.num_copies++] = copy;
}

Copy pop_copy() { return fibers[thread].num_copies ? fibers[thread].copies[--fibers[thread].num_copies] : Copy{}; }

void allow_shared_bytes(const void* kernel, int bytes) {
  const std::lock_guard lock(one_launch_at_a_time);
  allowed_bytes[kernel] = bytes;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread_body) {
  const std::lock_guard lock(one_launch_at_a_time);
  const unsigned threads = config.blockDim.x, blocks = config.gridDim.x;
  if (!threads || threads > kMostThreads || threads % kWarp || !blocks || blocks >> 31 ||
      config.dynamicSmemBytes > std::max<size_t>(allowed_bytes[kernel], 48 * 1024)) {
    return cudaErrorInvalidConfiguration;
  }
  ++kgscore_launches;
  if (kgscore_skips_launches) return cudaSuccess;
  kernels_run.insert(kernel);
  blockDim = config.blockDim;
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].stack) create(fibers[i]);
  }
  scheduler.tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
  body = &thread_body, status = cudaSuccess;
  char* shared = reinterpret_cast<char*>(kgscore::cuda::shared_memory);
  IF_LOADED(__asan_poison_memory_region, shared, sizeof kgscore::cuda::shared_memory);
  IF_LOADED(__asan_unpoison_memory_region, shared, config.dynamicSmemBytes);
  for (const unsigned index : shuffled(blocks)) {
    block = index;
    std::memset(shared, 0xff, config.dynamicSmemBytes);
    IF_LOADED(__tsan_release, &start_token);
    run_block(threads);
    IF_LOADED(__tsan_acquire, &end_token);
    if (status != cudaSuccess) break;
  }
  return status;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorAssert) return "device-side assert triggered";
  return error == cudaErrorLaunchFailure ? "threads diverged at a barrier or a shuffle"
                                         : "invalid configuration argument";
}
