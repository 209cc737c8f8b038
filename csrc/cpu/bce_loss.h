// loss[b] = sum over n of BCE(score[b, n], label[b, n]), with its gradients in the same pass: three products in all.
// Neither scores nor labels are stored. Each block's float32 sum is folded into a float64 one.
#pragma once

#include "loss.h"

namespace kgscore::KG_TARGET {

inline void bce_loss(const Slice& whole, const Loss& op, const Gradients& out, const Resources& resources) {
  WeightedQueries queries(whole, op);
  const Slice& slice = queries.slice();
  for_each_group(slice, out, slice.num_queries, resources, [&](const Plan& plan, const GradientOptions& options) {
    RowParts<BceSums> parts(plan);
    // `weights` receives the gradient of this row of scores, or is nullptr if only the loss is wanted.
    auto terms = [&](const Task& task, int64_t row, const ScoreRow scores, auto weights) {
      queries.mask_excluded(row, scores);
      const LabelRow labels(queries, op.labels.answer, op.labels.smoothing, row, scores);
      const float row_weight = queries.gradient_weight(row);
      // The exponentials have a loop of their own. A whole term is too long a chain of dependent instructions for the
      // processor to overlap it with the next vector's.
      alignas(cpu::kCacheLine) float exponentials[kMaxBlockEntities];
      for (int64_t i = 0; i < scores.count; i += kLanes) store(exponentials + i, exp(-abs(scores.vector(i))));
      Vec sum{};
      for_each_vector(scores.count, [&](int64_t i, Mask valid) KG_LAMBDA {
        const BceTerm<Vec> term(scores.vector(i), labels.vector(i),
                                [&](Vec) KG_LAMBDA { return load(exponentials + i); });
        sum += zero_unless(valid, term.loss);
        if constexpr (std::is_pointer_v<decltype(weights)>) store(weights + i, row_weight * term.gradient);
      });
      parts.at(task, row).sum += sum_lanes(sum);
    };

    with_engine(slice, plan, resources, [&](const auto& engine) {
      if (any_wanted(out)) return gradient_sweep(engine, plan, resources, options, terms);
      sweep(engine, plan, resources,
            [&](const Task& task, int64_t row, const ScoreRow& scores) { terms(task, row, scores, nullptr); });
    });
    for (int64_t row = plan.rows().begin; row < plan.rows().end; ++row) queries.add_loss(row, parts.total(row).loss());
  });
  queries.finish(out.queries);
}

}  // namespace kgscore::KG_TARGET
