// The CPU kernels' interface. Each file in isa/ compiles the same implementation for one instruction set.
#pragma once

#include <atomic>
#include <functional>

#include "../views.h"

namespace kgscore::cpu {

// The backward loop takes at least this many queries in one pass over the table, whatever the workspace. A batch of
// this size therefore writes each row of the table's gradient once, and needs no float32 copy of a 16-bit gradient.
constexpr int64_t kQueriesInOnePass = 384;

struct Cancelled {};

struct Resources {
  int64_t threads;
  int64_t workspace;  // bytes
  // Calls task(0) to task(count - 1), on as many threads. Tasks never throw.
  void (*run)(int64_t count, const std::function<void(int64_t)>& task);
  const bool* cancel = nullptr;  // optional; another thread sets it to stop a long call

  bool cancelled() const { return cancel && __atomic_load_n(cancel, __ATOMIC_RELAXED); }

  // For long loops outside tasks. A task asks `cancelled` and returns.
  void throw_if_cancelled() const {
    if (cancelled()) throw Cancelled();
  }

  // Runs the tasks, and throws if the call was cancelled meanwhile, so that nothing reads their unfinished results.
  void parallel(int64_t count, const std::function<void(int64_t)>& task) const {
    run(count, task);
    throw_if_cancelled();
  }
};

// Kernels allocate their scratch before they start any task, and throw only std::bad_alloc and Cancelled.
struct Kernels {
  bool (*has_bfloat16_products)();
  bool (*ids_are_valid)(const IdSets&, int64_t rows, const Resources&);
  void (*score)(const Slice&, const Score&, const Resources&);
  void (*score_backward)(const Slice&, const ScoreBackward&, const Resources&);
  void (*bce_loss)(const Slice&, const Loss&, const Gradients&, const Resources&);
  void (*cross_entropy)(const Slice&, const Loss&, const Gradients&, const Resources&);
  void (*target_scores)(const Slice&, const TargetScores&, const Resources&);
  void (*rank)(const Slice&, const Rank&, const Resources&);
  void (*topk)(const Slice&, const TopK&, const Resources&);
  // How many floats `prepare` writes, starting on a cache line's boundary; 0 if such a table is never screened.
  int64_t (*prepared_size)(int64_t rows, int64_t cols, MetricKind);
  void (*prepare)(const Matrix& entities, MetricKind, float* codes, const Resources&);
  void (*aggregate)(const Adjacency&, const Aggregate&, const Resources&);
  void (*edge_scores)(const Adjacency&, const EdgeScores&, const Resources&);
  void (*query_map)(const QueryMap&, const Resources&);
  void (*n3)(const N3&, const Resources&);
  void (*update_rows)(const RowUpdate&, const Resources&);
};

// How many queries have been answered by screening. The results are the same either way, so the tests read this
// counter.
inline std::atomic<int64_t> screened_queries;

// The instruction sets, fastest first.
enum class Isa { avx512, avx2, neon, baseline };
constexpr const char* kIsaNames = "avx512 avx2 neon baseline";

// Null if the build or the processor lacks the instruction set.
const Kernels* kernels_for(Isa isa);

}  // namespace kgscore::cpu
