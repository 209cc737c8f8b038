// The forward loop of every op. For each block of entities and each tile of queries, it computes the scores and hands
// each query's row to a reduction while it is still in L1. Nothing of size B x N is stored unless the caller asks.
//
// An engine does the arithmetic: FloatEngine, Bfloat16Engine or the screen's CodeEngine. It holds what a call's tasks
// share, gives the entities in a block (`capacity`) and the queries in a tile (kTileRows), and has a Scorer for each
// task:
//   load(task, entities)     makes a block ready
//   compute(rows, values)    writes the results of up to kTileRows queries, stride() floats apart
//   row(query, values)       presents one query's results to the reduction
#pragma once

#include "rows.h"

namespace kgscore::KG_TARGET {

// The most entities in a block. Six rows of their values, 6 KB, stay in L1 until they are reduced.
constexpr int64_t kMaxBlockEntities = 256;

// The metric values of all the plan's rows, kept between two sweeps in the order in which both visit them.
class ScoreCache {
 public:
  ScoreCache(int64_t max_rows, int64_t num_entities)
      : size_(max_rows * round_up(num_entities, kLanes)), values_(size_) {}

  void hold(Range rows) { rows_ = rows; }

  static int64_t stride(Range block) { return round_up(block.size(), kLanes); }
  float* at(int64_t row, Range block) const {
    return values_.get() + block.begin * rows_.size() + (row - rows_.begin) * stride(block);
  }

  // Prefetches the values that follow these rows' in the cache, and as many.
  Prefetcher prefetcher(Range rows, Range block, int64_t steps) const {
    float* next = at(rows.end, block);
    const int64_t count = std::min(rows.size() * stride(block), values_.get() + size_ - next);
    return Prefetcher({next, Dtype::float32, 1, count, count, 1}, {0, count > 0}, steps);
  }

 private:
  Range rows_{0, 0};
  int64_t size_;
  Buffer<float> values_;
};

// A T for each row and each task that sees the row.
template <class T> class RowParts {
 public:
  explicit RowParts(const Plan& plan)
      : rows_(plan.rows()), parts_(plan.parts_per_row()), values_(parts_ * rows_.size()) {}

  T& at(const Task& task, int64_t row) { return values_[task.part * rows_.size() + row - rows_.begin]; }

  // Adds up the parts in task order.
  T total(int64_t row) const {
    T sum = values_[row - rows_.begin];
    for (int64_t part = 1; part < parts_; ++part) sum += values_[part * rows_.size() + row - rows_.begin];
    return sum;
  }

 private:
  Range rows_;
  int64_t parts_;
  std::vector<T> values_;
};

// Tasks write to their scratch in every tile. If two shared a cache line, or a pair of lines that are fetched together,
// their cores would keep taking it from each other.
template <class Scratch> struct alignas(2 * cpu::kCacheLine) CacheAligned : Scratch {
  using Scratch::Scratch;
};

// One Scratch for each task, made before any task starts.
template <class Scratch, class... Arguments> auto scratch_per_task(int64_t tasks, const Arguments&... arguments) {
  std::vector<CacheAligned<Scratch>> scratch;
  scratch.reserve(tasks);
  for (int64_t i = 0; i < tasks; ++i) scratch.emplace_back(arguments...);
  return scratch;
}

// Calls reduce(task, query, the engine's row) for every query and block. A task visits its blocks in ascending order.
template <class Engine, class Reduce>
void sweep(const Engine& engine, const Plan& plan, const Resources& resources, Reduce reduce,
           ScoreCache* keep = nullptr) {
  auto scorers = scratch_per_task<typename Engine::Scorer>(plan.tasks(), engine);
  resources.parallel(plan.tasks(), [&](int64_t index) {
    const Task task = plan.task(index);
    auto& scorer = scorers[index];
    alignas(cpu::kCacheLine) float tile[Engine::kTileRows * kMaxBlockEntities];
    for_each_piece(task.entities, engine.capacity, [&](Range entities) {
      if (resources.cancelled()) return;
      scorer.load(task, entities);
      const int64_t stride = scorer.stride();
      for_each_piece(task.rows, Engine::kTileRows, [&](Range rows) {
        if (resources.cancelled()) return;
        float* values = keep ? keep->at(rows.begin, entities) : tile;
        scorer.compute(rows, values);
        for (int64_t row = rows.begin; row < rows.end; ++row, values += stride) {
          reduce(task, row, scorer.row(row, values));
        }
      });
    });
  });
}

}  // namespace kgscore::KG_TARGET
