// Turns a chunk of scores into each query's BCE loss and, in the same pass, into the gradient of the scores.
#include "loss.cuh"

namespace kgscore::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 3) bce_kernel(LossLaunch in) {
  const RowTeam team(in);
  const float weight = team.weight();
  BceSums sums;
  team.for_each_segment([&](const ScoreSegment& segment) {
    float sum = 0;
    segment.map_into(in.gradient, [&](float score, bool is_answer) {
      const BceTerm<float> term(score, is_answer ? in.answer + in.smoothing : in.smoothing);
      sum += term.loss;
      return weight * term.gradient;
    });
    sums.sum += sum;
  });
  if (in.op.partial_sums) team.record(sums);
}

}  // namespace

int bce_loss(const LossChunk& op, Stream stream) { return launch_loss<BceSums>(bce_kernel, op, stream); }

}  // namespace kgscore::cuda
