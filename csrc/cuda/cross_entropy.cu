// Folds a chunk of scores into each query's SoftmaxSums and, once those are complete, turns a chunk into the gradient
// of the scores. Where one block sees a whole row it does both, and its second reading of the row comes from L2.
#include "loss.cuh"

namespace kgscore::cuda {
namespace {

// The labels of one query. They are all 0 if it has no answer.
struct RowLabels {
  float answer = 0, smoothing = 0;
  bool any = false;

  KG_INLINE RowLabels(const LossLaunch& in, const RowTeam& team) {
    const int64_t answers = team.exists() ? ids_of(in.op.loss.labels.answers, team.row).size() : 0;
    if (answers > 0) answer = in.answer / answers, smoothing = in.smoothing, any = true;
  }
};

KG_INLINE void add_segment(SoftmaxSums& sums, const ScoreSegment& segment, const RowLabels& labels, bool required) {
  // The maximum is the same in every lane, so the warp does not diverge on the rare branch that raises it.
  float max_score = sums.max_score, sum = 0;
  segment.for_each([&](float score, bool) { max_score = fmaxf(max_score, score); });
  max_score = warp_max(max_score);
  sums.raise_max<float>(max_score);
  segment.for_each([&](float score, bool) { sum += exp(score - max_score); });
  sums.sum += sum;
  for (uint32_t answers = segment.answers; answers; answers &= answers - 1) {
    // Select one answer's score with a bit mask. Indexing the scores at run time would move them from registers to
    // local memory.
    float answer = 0;
    uint32_t bit = answers & -answers;
    segment.for_each([&](float score, bool) { answer = bit & 1 ? score : answer, bit >>= 1; });
    sums.add_answer(labels.answer, answer, required);
  }
  if (labels.smoothing == 0) return;
  float mass = 0, gap = 0;
  segment.for_each([&](float score, bool) {
    if (!is_masked(score)) mass += labels.smoothing, gap = fma(labels.smoothing, max_score - score, gap);
  });
  sums.mass += mass, sums.gap += gap;
}

__global__ void __launch_bounds__(kThreads, 3) cross_entropy_kernel(LossLaunch in) {
  const RowTeam team(in);
  const RowLabels labels(in, team);
  SoftmaxSums sums;
  if (in.op.partial_sums) {
    const bool required = !in.op.loss.labels.answers.starts;
    team.for_each_segment([&](const ScoreSegment& segment) { add_segment(sums, segment, labels, required); });
    sums = team.record(sums);
  } else if (team.exists()) {
    sums = reinterpret_cast<const SoftmaxSums*>(in.op.loss.sums)[team.row];
  }
  if (!in.gradient.data) return;
  const SoftmaxGradient gradient(sums);
  const float weight = team.weight();
  team.for_each_segment([&](const ScoreSegment& segment) {
    segment.map_into(in.gradient, [&](float score, bool is_answer) {
      return labels.any ? weight * gradient(score, is_answer ? labels.answer + labels.smoothing : labels.smoothing) : 0;
    });
  });
}

}  // namespace

int cross_entropy(const LossChunk& op, Stream stream) {
  return launch_loss<SoftmaxSums>(cross_entropy_kernel, op, stream);
}

}  // namespace kgscore::cuda
