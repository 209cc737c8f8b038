// scores[b, n] = activation(metric(queries[b], entities[n]) + bias[n]), and its gradients.
// Nothing of size B x N exists but the scores and their upstream gradient.
#pragma once

#include "engine/with_engine.h"

#include "../math/losses.h"

namespace kgscore::KG_TARGET {

inline void score(const Slice& slice, const Score& op, const Resources& resources) {
  prefer_huge_pages(op.scores);
  const Plan plan(slice, {0, slice.num_queries}, kLanes, resources);
  with_engine(slice, plan, resources, [&]<class Engine>(const Engine& engine) {
    sweep(engine, plan, resources, [&](const Task& task, int64_t row, const ScoreRow& scores) {
      // Prefetch the output lines that the next tile will write.
      if (row + Engine::kTileRows < task.rows.end) {
        const char* next = address<char>(op.scores, row + Engine::kTileRows, scores.first);
        for (int64_t i = 0; i < scores.count * element_bytes(op.scores); i += cpu::kCacheLine) {
          __builtin_prefetch(next + i, 1);
        }
      }
      alignas(cpu::kCacheLine) float staged[kMaxBlockEntities];
      const bool direct = has_float_rows(op.scores) && scores.count % kLanes == 0;
      float* out = direct ? address<float>(op.scores, row, scores.first) : staged;
      const Activation activation = op.activation;
      for (int64_t i = 0; i < scores.count; i += kLanes) store(out + i, activate(activation, scores.vector(i)));
      if (!direct) write_row(op.scores, row, {scores.first, scores.first + scores.count}, staged);
    });
  });
}

inline void score_backward(const Slice& slice, const ScoreBackward& op, const Resources& resources) {
  auto source = [&](const Task&, int64_t row, const ScoreRow& scores, float* weights) {
    const Range cols{scores.first, scores.first + scores.count};
    const int64_t last_vector = (scores.count - 1) / kLanes * kLanes;
    store(weights + last_vector, Vec{});
    read_row(op.upstream, row, cols, weights);
    if (op.activation == Activation::none) return;
    alignas(cpu::kCacheLine) float outputs[kMaxBlockEntities];
    store(outputs + last_vector, Vec{});
    read_row(op.scores, row, cols, outputs);
    for (int64_t i = 0; i < scores.count; i += kLanes) {
      store(weights + i, load(weights + i) * activation_slope(op.activation, load(outputs + i)));
    }
  };
  for_each_group(slice, op.gradients, slice.num_queries, resources, [&](const Plan& plan, GradientOptions options) {
    options.reads_scores = false;
    with_engine(slice, plan, resources,
                [&](const auto& engine) { gradient_sweep(engine, plan, resources, options, source); });
  });
}

}  // namespace kgscore::KG_TARGET
