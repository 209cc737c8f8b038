// Finishes up to three gradients in one launch: adds their partial sums, scales them and narrows them.
#include "rows.cuh"

namespace kgscore::cuda {
namespace {

// Enough blocks to fill any GPU. A thread takes eight elements or more, so a launch with nothing to do ends at once.
constexpr int64_t kMaxBlocks = 2048;

struct Job {
  Rows out, parts;
  bool add;

  explicit Job(const PartialsJob& job) : out(job.out), parts(job.parts), add(job.add) {}

  KG_INLINE void run(float factor, int64_t threads) const {
    // A loss's gradients are usually scaled by exactly 1, which the host cannot know without waiting.
    if (out.data == parts.data && factor == 1) return;
    auto add_parts = [&](const Rows& from) {
      for (int64_t col = 4 * global_thread(); col < out.cols; col += 4 * threads) {
        Quad sum = {};
#pragma unroll 4
        for (int part = 0; part < static_cast<int>(from.rows); ++part) sum = sum + from.load(from.row_at(part), col);
        out.write_quad(0, col, fma(factor, sum, add ? out.read_quad(0, col) : Quad{}));
      }
    };
    with_plain_case(add_parts, parts);
  }
};

__global__ void reduce_partials_kernel(ReducePartials op, Job a, Job b, Job c, int64_t threads) {
  const auto [first, second] = op.device_factors;
  const float factor = op.factor * ((first ? *first : 1) * (second ? *second : 1));
  a.run(factor, threads), b.run(factor, threads), c.run(factor, threads);
}

}  // namespace

void reduce_partials(const ReducePartials& op, Stream stream) {
  const auto& [a, b, c] = op.jobs;
  const int64_t blocks = smaller(ceil_div(std::max({a.out.cols, b.out.cols, c.out.cols}), 8 * kThreads), kMaxBlocks);
  launch(reduce_partials_kernel, blocks, 0, stream, op, Job(a), Job(b), Job(c), blocks * kThreads);
}

}  // namespace kgscore::cuda
