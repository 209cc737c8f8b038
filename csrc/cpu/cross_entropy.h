// loss[b] = -sum over n of label[b, n] log softmax(score[b, :])[n], and its gradients.
//
// The gradient needs a query's complete softmax sum, so there are two sweeps. If the scores of enough queries fit the
// workspace, the first sweep caches them for the second, which makes three matrix products. Otherwise the second sweep
// recomputes them, which makes four.
#pragma once

#include "loss.h"

namespace kgscore::KG_TARGET {

// Writes the sums of the plan's queries to their places in `out`.
template <class Engine>
void softmax_sums(const Engine& engine, const WeightedQueries& queries, const Labels& labels, const Plan& plan,
                  const Resources& resources, ScoreCache* keep, SoftmaxSums* out) {
  RowParts<SoftmaxSums> parts(plan);
  auto reduce = [&](const Task& task, int64_t row, const ScoreRow scores) {
    queries.mask_excluded(row, scores);
    SoftmaxSums& sums = parts.at(task, row);
    const Vec before = broadcast(sums.max_score);
    Vec max_scores = before, sum{};
    for_each_vector(scores.count, [&](int64_t i, Mask valid) KG_LAMBDA {
      const Vec candidate = valid ? scores.vector(i) : max_scores;
      max_scores = candidate > max_scores ? candidate : max_scores;
    });
    if (lane_bits(max_scores > before))
      sums.raise_max(across_lanes(max_scores, [](Vec a, Vec b) KG_LAMBDA { return a < b ? b : a; })[0]);
    const float max_score = sums.max_score;
    for_each_vector(scores.count, [&](int64_t i, Mask valid)
                                      KG_LAMBDA { sum += zero_unless(valid, exp(scores.vector(i) - max_score)); });
    sums.sum += sum_lanes(sum);

    const int64_t answers = queries.num_answers(row);
    queries.for_each_answer(
        row, scores, [&](int64_t i) { sums.add_answer(labels.answer / answers, scores[i], !labels.answers.starts); });
    if (labels.smoothing == 0 || answers == 0) return;
    // Each gap is weighted before it is added, because scores near the lowest float would overflow a plain sum.
    const Vec smoothing = broadcast(labels.smoothing);
    Vec gaps{};
    Mask unmasked{};
    for_each_vector(scores.count, [&](int64_t i, Mask valid) KG_LAMBDA {
      const Mask counts = valid & ~is_masked(scores.vector(i));
      gaps = fma(smoothing, zero_unless(counts, max_score - scores.vector(i)), gaps), unmasked -= counts;
    });
    sums.gap += sum_lanes(gaps), sums.mass += labels.smoothing * sum_lanes(unmasked);
  };
  sweep(engine, plan, resources, reduce, keep);
  for (int64_t row = plan.rows().begin; row < plan.rows().end; ++row) out[queries[row]] = parts.total(row);
}

template <class Engine>
void softmax_gradients(const Engine& engine, const WeightedQueries& queries, const Labels& all_labels,
                       const SoftmaxSums* sums, const Plan& plan, const Resources& resources,
                       const GradientOptions& options) {
  auto source = [&](const Task&, int64_t row, const ScoreRow scores, float* weights) {
    const int64_t answers = queries.num_answers(row);
    if (answers == 0) return void(std::fill_n(weights, round_up(scores.count, kLanes), 0.0f));
    queries.mask_excluded(row, scores);
    const LabelRow labels(queries, all_labels.answer / answers, all_labels.smoothing, row, scores);
    const SoftmaxGradient gradient(sums[queries[row]]);
    const float weight = queries.gradient_weight(row);
    for (int64_t i = 0; i < scores.count; i += kLanes) {
      store(weights + i, weight * gradient(scores.vector(i), labels.vector(i)));
    }
  };
  gradient_sweep(engine, plan, resources, options, source);
}

// How many queries' scores to cache between the two sweeps, or 0 if recomputing them is cheaper.
inline int64_t score_cache_rows(const Slice& slice, const Gradients& out, const Resources& resources) {
  // Each group of cached queries packs the table and updates its gradient again. That costs a few percent at
  // kEnoughRows, and as much as a fourth product at kMinRows. Small tables take more queries, as many as can stay in
  // the last-level cache.
  constexpr int64_t kEnoughRows = 384, kMinRows = 48, kCachedBytes = 8 << 20;
  if (slice.num_queries == 0 || slice.entities.rows == 0) return 0;
  const int64_t row_bytes = round_up(slice.entities.rows, kLanes) * sizeof(float);
  const int64_t fitting = resources.workspace / 2 / row_bytes;
  if (fitting < std::min(kMinRows, slice.num_queries)) return 0;
  const int64_t rows =
      cpu::even_piece(slice.num_queries, std::min(fitting, std::max(kEnoughRows, kCachedBytes / row_bytes)), 1);
  const bool can_accumulate = !out.entities.data || out.entities.dtype == Dtype::float32;
  return rows == slice.num_queries || can_accumulate ? rows : 0;
}

inline void cross_entropy(const Slice& whole, const Loss& op, const Gradients& out, const Resources& resources) {
  WeightedQueries queries(whole, op);
  const Slice& slice = queries.slice();
  const bool forward = !op.upstream.data;
  const int64_t cached_rows = forward && any_wanted(out) ? score_cache_rows(slice, out, resources) : 0;
  ScoreCache cache(cached_rows, slice.entities.rows);
  ScoreCache* const keep = cached_rows ? &cache : nullptr;
  std::vector<SoftmaxSums> local_sums(op.sums ? 0 : whole.num_queries);
  SoftmaxSums* const sums = op.sums ? reinterpret_cast<SoftmaxSums*>(op.sums) : local_sums.data();
  if (forward) std::fill_n(sums, whole.num_queries, SoftmaxSums());
  auto run = [&](const Plan& plan, GradientOptions options) {
    const Range rows = plan.rows();
    cache.hold(rows);
    options.kept = keep;
    with_engine(slice, plan, resources, [&](const auto& engine) {
      if (forward) softmax_sums(engine, queries, op.labels, plan, resources, keep, sums);
      if (any_wanted(out)) softmax_gradients(engine, queries, op.labels, sums, plan, resources, options);
    });
    for (int64_t i = rows.begin; op.value.data && i < rows.end; ++i) queries.add_loss(i, sums[queries[i]].loss());
  };
  for_each_group(slice, out, cached_rows ? cached_rows : slice.num_queries, resources, run);
  queries.finish(out.queries);
}

}  // namespace kgscore::KG_TARGET
