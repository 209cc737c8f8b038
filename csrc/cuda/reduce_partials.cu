// Finishes up to three gradients in one launch: adds their partial sums, scales them and narrows them.
#include "rows.cuh"

namespace kgscore::cuda {
namespace {

// Loads in flight for each thread.
constexpr int kBatch = 8;
// Enough blocks to fill any GPU. They use a grid-stride loop, so a launch with nothing to do ends at once.
constexpr int64_t kMaxBlocks = 2048;

struct Job {
  Rows out, parts;
  bool add;

  explicit Job(const PartialsJob& job)
      : out(Matrix{job.out, job.out_dtype, 1, job.count, job.count, 1}),
        parts(Matrix{job.parts, job.parts_dtype, job.num_parts, job.count, job.count, 1}),
        add(job.add) {}

  KG_INLINE void run(float factor, int64_t blocks) const {
    // A loss's gradients are usually scaled by exactly 1, which the host cannot know without waiting.
    if (out.data == parts.data && factor == 1) return;
    for (int64_t first = int64_t{blockIdx.x} * kBatch * kThreads + threadIdx.x; first < out.cols;
         first += blocks * kBatch * kThreads) {
      float sums[kBatch] = {};
      for (int64_t part = 0; part < parts.rows; ++part) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          sums[i] += first + i * kThreads < out.cols ? parts.read(part, first + i * kThreads) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t at = first + i * kThreads;
        if (at < out.cols) out.write(0, at, fma(factor, sums[i], add ? out.read(0, at) : 0));
      }
    }
  }
};

__global__ void reduce_partials_kernel(Job a, Job b, Job c, float factor, const float* first, const float* second,
                                       int64_t blocks) {
  factor *= (first ? *first : 1) * (second ? *second : 1);
  a.run(factor, blocks), b.run(factor, blocks), c.run(factor, blocks);
}

}  // namespace

int reduce_partials(const ReducePartials& op, Stream stream) {
  int64_t blocks = 0;
  for (const PartialsJob& job : op.jobs)
    blocks = std::max(blocks, smaller(ceil_div(job.count, kBatch * kThreads), kMaxBlocks));
  return launch(reduce_partials_kernel, blocks, 0, stream, Job(op.jobs[0]), Job(op.jobs[1]), Job(op.jobs[2]), op.factor,
                op.device_factors[0], op.device_factors[1], blocks);
}

}  // namespace kgscore::cuda
