// BCE and cross-entropy on a stored chunk of scores, with the gradient of the scores. A team of warps takes one query's
// row, and each warp takes a segment of kSegmentScores columns at a time. The labels come from the query's sparse ids.
//
// The loops over scores use only float32. A consumer GPU runs float64 operations and conversions 64 times slower, so
// they happen once for each segment.
#include "loss.cuh"

namespace kgscore::cuda {
namespace {

constexpr int kLaneQuads = kSegmentScores / (4 * kWarp);

// A LossChunk as a kernel takes it.
struct LossLaunch {
  LossChunk op;
  Divisor warps;  // the warps of one block that share a row; with short rows, a block takes several
  Divisor members = warps.value * op.slots;  // the warps of all blocks that share a row
  Rows bias{{const_cast<float*>(op.chunk.bias.data), Dtype::float32, 1, op.chunk.values.cols, 0, op.chunk.bias.stride}};
  Rows gradient{op.gradient};
  float answer = op.loss.labels.answer, smoothing = op.loss.labels.smoothing;  // narrowed on the host
};

// A lane holds kLaneQuads runs of four columns. They are all loaded at once, which hides the latency and lets the
// caller overwrite them. Columns past the end hold -inf, so they are masked like any other such score.
struct ScoreSegment {
  int64_t row, first;
  int count;
  Quad scores[kLaneQuads];
  uint32_t answers;  // bit 4 * quad + i

  // The two lists lose their ids up to the segment's end.
  KG_INLINE ScoreSegment(const LossLaunch& in, int64_t row, int64_t first, IdList& answer_ids, IdList& excluded_ids)
      : row(row), first(first), count(smaller<int64_t>(kSegmentScores, in.op.chunk.values.cols - first)) {
    const ScoreChunk& chunk = in.op.chunk;
    const float* values = static_cast<const float*>(chunk.values.data) + row * chunk.values.row_stride + first;
    for (int quad = 0; quad < kLaneQuads; ++quad)
      scores[quad] = offset(quad) < count ? load_quad(values + offset(quad)) : Quad{};
    answers = take_bits(answer_ids, chunk.first_id + first);
    const uint32_t excluded = take_bits(excluded_ids, chunk.first_id + first) & ~answers;
#pragma unroll
    for (int quad = 0; in.bias.data && quad < kLaneQuads; ++quad) {
      const Quad bias = in.bias.read_quad(0, first + offset(quad));
      scores[quad] = from_columns([&](int i) { return add_bias(scores[quad].at[i], bias.at[i]); });
    }
    if (count == kSegmentScores && !excluded) return;
#pragma unroll
    for (int at = 0; at < 4 * kLaneQuads; ++at) {
      if (offset(at / 4) + at % 4 >= count || excluded >> at & 1) scores[at / 4].at[at % 4] = -INFINITY;
    }
  }

  // A bit for each of this lane's entities that is in the list. Most segments have none, and need no search.
  KG_INLINE uint32_t take_bits(IdList& ids, int64_t first_id) const {
    auto has_more = [&] { return ids.first != ids.last && *ids.first < first_id + count; };
    if (!has_more()) return 0;
    uint32_t bits = 0;
    for (ids.first = ids.from(first_id); has_more(); ++ids.first) {
      const unsigned at = *ids.first - first_id;
      if (static_cast<int>(at / 4 % kWarp) == lane_index()) bits |= 1u << (at / (4 * kWarp) * 4 + at % 4);
    }
    return bits;
  }

  KG_INLINE static int offset(int quad) { return 4 * (quad * kWarp + lane_index()); }

  // Calls visit(score, is an answer).
  template <class Visit> KG_INLINE void for_each(Visit visit) const {
#pragma unroll
    for (int at = 0; at < 4 * kLaneQuads; ++at) visit(scores[at / 4].at[at % 4], answers >> at & 1);
  }

  // Stores transform(score, is an answer) for each score, if there is an output. A row's last run may fill its padding.
  template <class Transform> KG_INLINE void map_into(const Rows& out, Transform transform) {
#pragma unroll
    for (int at = 0; at < 4 * kLaneQuads; ++at) {
      scores[at / 4].at[at % 4] = transform(scores[at / 4].at[at % 4], answers >> at & 1);
    }
    auto store = [&](auto* to, auto narrowed) {
      for (int quad = 0; quad < kLaneQuads; ++quad) {
        if (offset(quad) < count) store_global(to + first + offset(quad), narrowed(scores[quad]));
      }
    };
    if (!out.data) return;
    if (out.dtype == Dtype::float32)
      return store(reinterpret_cast<float*>(out.row_at(row)), [](Quad x) { return bits_of(x); });
    store(reinterpret_cast<uint16_t*>(out.row_at(row)), [&](Quad x) { return narrow(out.dtype, x); });
  }
};

// This warp's position in the team that shares a row. A warp past the last row only takes part in the barrier.
struct RowTeam {
  const LossLaunch& in;
  int64_t row;
  int member;

  KG_INLINE explicit RowTeam(const LossLaunch& in) : in(in) {
    const auto place = in.members.divide(global_warp());
    row = place.quotient, member = place.remainder;
    if (!exists() || !in.op.first) return;
    const int thread = member * kWarp + lane_index(), threads = in.members.value * kWarp;
    assert_well_formed(in.op.loss.labels.answers, row, thread, threads);
    assert_well_formed(in.op.loss.exclude, row, thread, threads);
  }

  KG_INLINE bool exists() const { return row < in.op.chunk.values.rows; }
  KG_INLINE float weight() const {
    return exists() ? in.op.weight * (value_or(in.op.loss.upstream, row, 1) * query_weight(in.op.loss, row)) : 0;
  }

  template <class Visit> KG_INLINE void for_each_segment(Visit visit) const {
    if (!exists()) return;
    IdList answers = ids_of(in.op.loss.labels.answers, row), excluded = ids_of(in.op.loss.exclude, row);
#pragma unroll 1
    for (int64_t first = member * kSegmentScores; first < in.op.chunk.values.cols;
         first += in.members.value * kSegmentScores) {
      visit(ScoreSegment(in, row, first, answers, excluded));
    }
  }

  // Joins the lanes' sums, adds them to the slot's, and returns this chunk's part. The whole block must call it, once.
  template <class Sums> KG_INLINE Sums record(Sums part) const {
    auto& of_warps = shared_as<Sums[kWarps]>();
    const unsigned warp = threadIdx.x / kWarp, leader = warp - in.warps.divide(warp).remainder,
                   other = lane_index() % kWarps;
    part = warp_join(part);
    if (lane_index() == 0) of_warps[warp] = part;
    __syncthreads();
    const Sums joined = warp_join(other < in.warps.value ? of_warps[leader + other] : Sums(), kWarps);
    if (exists() && warp == leader && lane_index() == 0) {
      Sums& stored = reinterpret_cast<Sums*>(in.op.partial_sums)[in.warps.divide(global_warp()).quotient];
      stored = in.op.first ? joined : Sums(stored) += joined;
    }
    return joined;
  }
};

// Each query's loss and, in the same pass, the gradient of its scores.
__global__ void __launch_bounds__(kThreads, 3) bce_kernel(LossLaunch in) {
  const RowTeam team(in);
  const float weight = team.weight();
  BceSums sums;
  team.for_each_segment([&](ScoreSegment segment) {
    float sum = 0;
    segment.map_into(in.gradient, [&](float score, bool is_answer) {
      const BceTerm<float> term(score, is_answer ? in.answer + in.smoothing : in.smoothing, CudaExp());
      sum += term.loss;
      return weight * term.gradient;
    });
    sums.sum += sum;
  });
  if (in.op.partial_sums) team.record(sums);
}

// `answer` and `smoothing` are the query's labels.
KG_INLINE void add_segment(SoftmaxSums& sums, const ScoreSegment& segment, float answer, float smoothing,
                           bool required) {
  // The maximum is the same in every lane, so the warp does not diverge on the rare branch that raises it.
  float max_score = sums.max_score, sum = 0;
  segment.for_each([&](float score, bool) { max_score = fmaxf(max_score, score); });
  max_score = warp_max(max_score);
  sums.raise_max<float>(max_score);
  segment.for_each([&](float score, bool) { sum += expf(score - max_score); });
  sums.sum += sum;
  for (uint32_t answers = segment.answers; answers; answers &= answers - 1) {
    // Select one answer's score with a bit mask. Indexing the scores at run time would move them from registers to
    // local memory.
    float selected = 0;
    uint32_t bit = answers & -answers;
    segment.for_each([&](float score, bool) { selected = bit & 1 ? score : selected, bit >>= 1; });
    sums.add_answer(answer, selected, required);
  }
  if (smoothing == 0) return;
  float mass = 0, gap = 0;
  segment.for_each([&](float score, bool) {
    if (!is_masked(score)) mass += smoothing, gap = fma(smoothing, max_score - score, gap);
  });
  sums.mass += mass, sums.gap += gap;
}

// Folds the scores into each query's SoftmaxSums and, once those are complete, turns them into their gradient. Where
// one block sees a whole row it does both, and its second reading of the row comes from L2.
__global__ void __launch_bounds__(kThreads, 3) cross_entropy_kernel(LossLaunch in) {
  const RowTeam team(in);
  // A query with no answer has no labels.
  const float answers = team.exists() ? ids_of(in.op.loss.labels.answers, team.row).size() : 0;
  const float answer = answers ? in.answer / answers : 0, smoothing = answers ? in.smoothing : 0;
  SoftmaxSums sums;
  if (in.op.partial_sums) {
    const bool required = !in.op.loss.labels.answers.starts;
    team.for_each_segment(
        [&](const ScoreSegment& segment) { add_segment(sums, segment, answer, smoothing, required); });
    sums = team.record(sums);
  } else if (team.exists()) {
    sums = reinterpret_cast<const SoftmaxSums*>(in.op.loss.sums)[team.row];
  }
  if (!in.gradient.data) return;
  const SoftmaxGradient gradient(sums);
  const float weight = team.weight();
  team.for_each_segment([&](ScoreSegment segment) {
    if (!answers) return segment.map_into(in.gradient, [](float, bool) { return 0.0f; });
    segment.map_into(in.gradient, [&](float score, bool is_answer) {
      return weight * gradient(score, is_answer ? answer + smoothing : smoothing, CudaExp());
    });
  });
}

template <class Sums> void launch_loss(void (*kernel)(LossLaunch), const LossChunk& op, Stream stream) {
  int warps = 1;
  while (warps < kWarps && warps * op.slots * kSegmentScores < op.chunk.values.cols) warps *= 2;
  launch(kernel, ceil_div(op.chunk.values.rows * op.slots * warps, kWarps), sizeof(Sums[kWarps]), stream,
         LossLaunch{op, warps});
  finish_loss<Sums>(op, stream);
}

}  // namespace

void bce_loss(const LossChunk& op, Stream stream) { launch_loss<BceSums>(bce_kernel, op, stream); }
void cross_entropy(const LossChunk& op, Stream stream) { launch_loss<SoftmaxSums>(cross_entropy_kernel, op, stream); }

}  // namespace kgscore::cuda
