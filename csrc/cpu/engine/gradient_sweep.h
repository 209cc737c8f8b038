// The backward loop of every op. For each block of entities and chunk of queries, the op's `source` function turns the
// scores into their gradient G. While G is still in the L2 cache, it is multiplied into the gradients of the queries
// and of the entities. G is never stored whole.
//
// A task either writes its entities' gradient directly and keeps a private sum for the queries, or the reverse. The
// private sums are added in task order, so no atomics are needed and results are reproducible.
//
// Besides the methods that sweep.h lists, the engine's Scorer has:
//   select(task, entities), skip()       replace `load` and `compute` when no score has to be computed
//   zero_masked(weights)                 zeroes the masked entities' part of a row of G
// The engine also has a Backward for each task:
//   begin(task, out, accumulate), end()  come before and after all of a task's work
//   begin_block(entities), end_block()   the second writes the block's rows of the table's gradient
//   weights(place)                       the memory for the row of G at this place in a chunk
//   take_row(query, place, values)       sees each row of G once it is filled; `values` only if it needs_values()
//   add_chunk(rows, prefetcher)          adds a chunk of G, of at most kChunkRows rows, to both gradients
//   query_gradient(query, to, add)       gives the task's sum for one query
#pragma once

#include "packed_matrix.h"
#include "sweep.h"

namespace kgscore::KG_TARGET {

// The row stride of G. It is not a multiple of 64, so that a column of G spreads over the cache sets.
constexpr int64_t kChunkStride = kMaxBlockEntities + 16;

inline bool any_wanted(const Gradients& out) { return out.queries || out.entities.data || out.bias; }

struct GradientOptions {
  Gradients out;
  bool accumulate = false;           // add to the entities' and the bias's gradients, which must then be float32
  bool reads_scores = true;          // whether the source looks at the row's values
  const ScoreCache* kept = nullptr;  // the values from an earlier sweep on the same plan
};

template <class Engine> class GradientTask {
 public:
  GradientTask(const Engine& engine, const Plan& plan, const GradientOptions& options)
      : capacity_(engine.capacity),
        panels_(ceil_div(engine.slice.entities.cols + 1, kTileWidth)),
        options_(options),
        scorer_(engine),
        backward_(engine, ceil_div(plan.rows().size(), plan.tasks() / plan.parts_per_row())),
        computes_scores_(!options.kept && (options.reads_scores || backward_.needs_values())) {
    if (!plan.shares_entities()) return;
    const int64_t count = engine.slice.entities.rows, width = engine.slice.entities.cols;
    private_ = Buffer<float>(count * (width + 1));
    if (outputs().entities.data) options_.out.entities = {private_.get(), Dtype::float32, count, width, width, 1};
    if (outputs().bias) options_.out.bias = private_.get() + count * width;
    options_.accumulate = false;
  }

  const auto& backward() const { return backward_; }
  const Gradients& outputs() const { return options_.out; }

  template <class Source> void run(const Task& task, const Resources& resources, Source source) {
    const FlushSubnormals flush;
    const Gradients& out = outputs();
    backward_.begin(task, out, options_.accumulate);
    const int64_t chunk_rows = cpu::even_piece(task.rows.size(), Engine::kChunkRows, Engine::kTileRows);
    // How many tiles add to the gradient of these queries. The prefetches are spread over them.
    auto tiles = [&](Range rows) { return ceil_div(rows.size(), kRegisterRows) * panels_; };
    BackwardPrefetcher ahead;
    for_each_piece(task.entities, capacity_, [&](Range entities) {
      if (resources.cancelled()) return;
      computes_scores_ ? scorer_.load(task, entities) : scorer_.select(task, entities);
      backward_.begin_block(entities);
      ahead.gradient = Prefetcher(out.entities, entities, tiles(task.rows));
      std::fill_n(bias_gradient_, capacity_, 0.0);
      for_each_piece(task.rows, chunk_rows, [&](Range rows) {
        if (resources.cancelled()) return;
        fill(task, rows, entities, source);
        if (options_.kept) ahead.scores = options_.kept->prefetcher(rows, entities, 2 * tiles(rows));
        if (out.queries || out.entities.data) backward_.add_chunk(rows, ahead);
      });
      backward_.end_block();
      for (int64_t i = 0, entity = entities.begin; out.bias && entity < entities.end; ++i, ++entity) {
        out.bias[entity] = bias_gradient_[i] + (options_.accumulate ? out.bias[entity] : 0.0f);
      }
    });
    backward_.end();
  }

 private:
  // Writes one chunk of G.
  template <class Source> void fill(const Task& task, Range chunk, Range entities, Source& source) {
    alignas(cpu::kCacheLine) float tile[Engine::kTileRows * kMaxBlockEntities];
    const int64_t stride = scorer_.stride();
    for_each_piece(chunk, Engine::kTileRows, [&](Range rows) {
      computes_scores_ ? scorer_.compute(rows, tile) : scorer_.skip();
      float* values = options_.kept ? options_.kept->at(rows.begin, entities) : tile;
      for (int64_t row = rows.begin; row < rows.end; ++row, values += stride) {
        float* weights = backward_.weights(row - chunk.begin);
        source(task, row, scorer_.row(row, values), weights);
        scorer_.zero_masked(weights);
        if (outputs().bias) {
          for (int64_t i = 0; i < entities.size(); ++i) bias_gradient_[i] += weights[i];
        }
        backward_.take_row(row, row - chunk.begin, values);
      }
    });
  }

  int64_t capacity_, panels_;
  GradientOptions options_;
  typename Engine::Scorer scorer_;
  typename Engine::Backward backward_;
  bool computes_scores_;
  Buffer<float> private_;  // where tasks share the entities: this task's part of their gradient, then of the bias's
  double bias_gradient_[kMaxBlockEntities];
};

template <class Tasks>
void merge_query_gradients(const Tasks& tasks, const Plan& plan, Range rows, int64_t width, float* out) {
  for (int64_t index = 0; index < plan.tasks(); ++index) {
    const Task task = plan.task(index);
    for (int64_t row = std::max(rows.begin, task.rows.begin); row < std::min(rows.end, task.rows.end); ++row) {
      tasks[index].backward().query_gradient(row, out + row * width, task.part > 0);
    }
  }
}

template <class Tasks> void merge_entity_gradient(const Tasks& tasks, int64_t entity, const GradientOptions& options) {
  const Gradients& out = options.out;
  if (out.bias) {
    double sum = options.accumulate ? out.bias[entity] : 0.0;
    for (const auto& task : tasks) sum += task.outputs().bias[entity];
    out.bias[entity] = sum;
  }
  if (!out.entities.data) return;
  float* sum = address<float>(tasks[0].outputs().entities, entity);
  auto add = [&](const Matrix& part) {
    std::transform(sum, sum + part.cols, address<float>(part, entity), sum, std::plus<>());
  };
  for (size_t i = 1; i < tasks.size(); ++i) add(tasks[i].outputs().entities);
  if (options.accumulate) add(out.entities);
  write_row(out.entities, entity, {0, out.entities.cols}, sum);
}

// Calls source(task, query, the engine's row, weights), which fills that row of G, for every query and block.
template <class Engine, class Source>
void gradient_sweep(const Engine& engine, const Plan& plan, const Resources& resources, const GradientOptions& options,
                    Source source) {
  const Matrix& table = engine.slice.entities;
  if (!options.accumulate) prefer_huge_pages(options.out.entities);
  auto tasks = scratch_per_task<GradientTask<Engine>>(plan.tasks(), engine, plan, options);
  resources.parallel(plan.tasks(), [&](int64_t i) { tasks[i].run(plan.task(i), resources, source); });
  resources.parallel(plan.tasks(), [&](int64_t i) {
    const Range rows = cpu::part_of(plan.rows(), i, plan.tasks());
    if (options.out.queries) merge_query_gradients(tasks, plan, rows, table.cols, options.out.queries);
    if (!plan.shares_entities()) return;
    const Range entities = cpu::part_of({0, table.rows}, i, plan.tasks());
    for (int64_t e = entities.begin; e < entities.end && !resources.cancelled(); ++e)
      merge_entity_gradient(tasks, e, options);
  });
}

// Calls visit(plan, options) for groups of at most `max_rows` consecutive queries, whose gradient sweeps together fill
// `out`. A task holds packed copies of its queries and their gradient, so a large batch is split to fit the workspace.
template <class Visit>
void for_each_group(const Slice& slice, const Gradients& out, int64_t max_rows, const Resources& resources,
                    Visit visit) {
  const int64_t count = slice.entities.rows, width = slice.entities.cols, quarter = resources.workspace / 4;
  const int64_t row_bytes = 2 * round_up(width + 1, kTileWidth) * sizeof(float);
  int64_t rows = std::min(max_rows, std::max(quarter / row_bytes, cpu::kQueriesInOnePass));
  // Adding into a 16-bit gradient would round it each time, so several groups need a float32 copy of it. If that copy
  // would take more memory than splitting the batch saves, the batch stays in one group.
  GradientOptions options{out};
  Buffer<float> wide;
  if (rows < slice.num_queries && out.entities.data && out.entities.dtype != Dtype::float32) {
    if (count <= slice.num_queries || 4 * count * width <= quarter) {
      wide = Buffer<float>(count * width);
      options.out.entities = {wide.get(), Dtype::float32, count, width, width, 1};
    } else {
      rows = max_rows;
    }
  }
  rows = cpu::even_piece(slice.num_queries, rows, 1);
  // An empty batch is one group too, because it still has gradients of zero to write.
  for (int64_t first = 0; first == 0 || first < slice.num_queries; first += rows, options.accumulate = true) {
    const Range group{first, std::min(first + rows, slice.num_queries)};
    visit(Plan(slice, group, kLanes, resources, {.merged = row_bytes, .blocks = any_wanted(out) ? 4 : 1}), options);
  }
  for (int64_t e = 0; wide.get() && e < count; ++e) {
    resources.throw_if_cancelled();
    write_row(out.entities, e, {0, width}, &wide[e * width]);
  }
}

}  // namespace kgscore::KG_TARGET
