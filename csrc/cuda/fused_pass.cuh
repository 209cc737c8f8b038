// One pass of a fused loss: scores on the tensor cores, the loss's terms in registers, and the gradient of one side.
// No score reaches memory. fused_loss.cu says which passes make a loss.
//
// As in FlashAttention, a thread block keeps some rows of one operand resident in shared memory, 16 for each warp, and
// streams the other operand's rows past them. It computes the resident rows' gradient. In the query pass the queries
// are resident: a block streams one of `slots` ranges of the entities, and writes partial results. In the entity pass a
// block streams all the queries, and writes its rows of the table's gradient once. Nothing is added atomically, so
// results are reproducible.
#pragma once

#include "loss.cuh"
#include "tensor_tile.cuh"

namespace kgscore::cuda {

// What a pass computes from each score.
enum class PassKind {
  bce,
  softmax_sums,     // and, for a gradient, weights of exp(score - the maximum so far), but 0 for the answer
  softmax_gradient  // from the finished Loss::sums
};

struct FusedPass {
  RoundedRows queries, entities;  // the entities are a chunk of the slice
  Floats bias;
  int64_t first_id;
  Loss loss;
  PassKind kind;
  float scale, answer, smoothing;  // narrowed on the host
  int columns;                     // the width, rounded up to kGroupColumns
  Rows gradient;                   // optional. For queries, it has all their rows once for each slot.
  // Only for the query pass:
  int slots;
  bool resumes;          // whether the slots already hold the results of earlier chunks
  double* partial_sums;  // optional: [B, slots] BceSums or SoftmaxSums
  // Only for the entity pass:
  float* bias_gradient;  // optional
};

constexpr int kMaxResidentRows = kWarps * kWarpRows, kMaxStep = 64;

// A block's metadata for each row of a tile, double-buffered for the streamed rows. The rows themselves follow this
// struct in shared memory.
struct alignas(16) FusedMemory {
  struct alignas(16) Query {
    float weight, answer;
    SoftmaxGradient softmax;
  };
  Query queries[2][kMaxStep];
  float bias[2][kMaxStep];
  float resident_scales[kMaxResidentRows], streamed_scales[2][kMaxStep];
  uint32_t answers[2][kMaxResidentRows * kMaxStep / 32];  // a bit for each pair, query by query
  SoftmaxSums sums[kMaxResidentRows];                     // BCE's loss and the bias's gradient use `sum` alone
};
static_assert(kMaxResidentRows == 2 * kMaxStep, "the resident rows' metadata takes the place of both stages");

// The hardware's exponential is good to 1e-6 or so, which is far within a 16-bit product's error.
struct QuickExp {
  KG_INLINE float operator()(float x) const { return quick_exp2(x * 1.44269504f); }
};

template <Format kFormat, int kStep, bool kQueriesResident> class FusedBlock {
 public:
  KG_INLINE explicit FusedBlock(const FusedPass& in)
      : in_(in),
        resident_(kQueriesResident ? in.queries : in.entities),
        streamed_(kQueriesResident ? in.entities : in.queries),
        memory_(shared_as<FusedMemory>()) {}

  KG_INLINE void run() {
    const int steps = ceil_div(streamed_.rows, kStep);
    const int begin = int64_t{steps} * slot() / slots(), end = int64_t{steps} * (slot() + 1) / slots();
    staged(2 * kStep).start_copy(resident_, first_resident(), resident_rows());
    if (static_cast<int>(threadIdx.x) < resident_rows()) {
      load_metadata<kQueriesResident>(first_resident() + threadIdx.x, threadIdx.x,
                                      memory_.resident_scales[threadIdx.x]);
    }
    if (leads()) row_sums() = {};
    if (begin < end) fetch(begin);
    const bool warp_has_rows = first_resident() + threadIdx.x / kWarp * kWarpRows < resident_.rows;
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      finish_copies();
      __syncthreads();  // this step's rows are there, and no warp still reads the stage that the next one overwrites
      if (step + 1 < end) fetch(step + 1);
      if (warp_has_rows) run_step(step);
    }
    finish_copies();  // a slot with no step has still started to copy its resident rows
    if (warp_has_rows) write();
  }

 private:
  using Tile = WarpTile<kStep>;
  using Exp = std::conditional_t<kFormat == Format::split, ExactExp, QuickExp>;
  static constexpr int kQueryWords = (kQueriesResident ? kStep : kMaxResidentRows) / 32;

  KG_INLINE static int resident_rows() { return blockDim.x / kWarp * kWarpRows; }
  KG_INLINE int slots() const { return kQueriesResident ? in_.slots : 1; }
  KG_INLINE int slot() const { return blockIdx.x % slots(); }
  KG_INLINE int64_t first_resident() const { return int64_t{blockIdx.x / slots()} * resident_rows(); }

  // Four consecutive lanes share two rows. The first two lanes update those rows' sums, one row each.
  KG_INLINE static bool leads() { return lane_index() % 4 < 2; }
  KG_INLINE static int output_half() { return WeightedSums<kFormat>::output_half(); }
  KG_INLINE SoftmaxSums& row_sums() const { return memory_.sums[Tile::row_of(output_half(), fresh_thread_index())]; }

  KG_INLINE void record(double SoftmaxSums::* field, const float (&parts)[2]) const {
    const float first = warp_sum(parts[0], 4), second = warp_sum(parts[1], 4);
    if (leads()) row_sums().*field += output_half() ? second : first;
  }

  // Shared memory holds two stages of streamed rows, and then the resident rows.
  KG_INLINE StagedRows<kFormat> staged(int row) const {
    return {reinterpret_cast<char*>(&memory_ + 1) + row * StagedRows<kFormat>::stride_for(in_.columns), in_.columns};
  }

  KG_INLINE FusedMemory::Query& query_at(int place) const {
    return memory_.queries[place / kMaxStep][place % kMaxStep];
  }
  KG_INLINE float& bias_at(int place) const { return memory_.bias[place / kMaxStep][place % kMaxStep]; }

  // Loads one row's metadata into shared memory. A row past the end repeats the last row.
  template <bool kIsQuery> KG_INLINE void load_metadata(int64_t row, int place, float& row_scale) const {
    const RoundedRows& rows = kIsQuery ? in_.queries : in_.entities;
    row = smaller(row, rows.rows - 1);
    row_scale = rows.row_scales ? rows.row_scales[row] : 1;
    if constexpr (!kIsQuery) {
      bias_at(place) = value_or(in_.bias, row, 0);
    } else {
      FusedMemory::Query& query = query_at(place);
      query.weight = in_.scale * value_or(in_.loss.upstream, row, 1) * query_weight(in_.loss, row);
      query.answer = in_.answer;
      if (in_.kind == PassKind::bce) return;
      const float answers = ids_of(in_.loss.labels.answers, row).size();
      query.answer = quick_divide(in_.answer, answers);
      if (answers == 0) query.weight = query.answer = 0;
      if (in_.kind == PassKind::softmax_sums) return;
      query.softmax = SoftmaxGradient(reinterpret_cast<const SoftmaxSums*>(in_.loss.sums)[row]);
    }
  }

  KG_INLINE void fetch(int step) const {
    const int stage = step % 2, thread = fresh_thread_index();
    const int64_t first = int64_t{step} * kStep;
    staged(stage * kStep).start_copy(streamed_, first, kStep);
    if (thread < kStep)
      load_metadata<!kQueriesResident>(first + thread, stage * kMaxStep + thread,
                                       memory_.streamed_scales[stage][thread]);
    // The last warps look up the answers, so that their loads overlap the first warps' loads of metadata.
    const int place = blockDim.x - 1 - thread;
    if (place >= (kQueriesResident ? resident_rows() : kStep)) return;
    uint32_t* words = memory_.answers[stage] + place * kQueryWords;
#pragma unroll
    for (int word = 0; word < kQueryWords; ++word) words[word] = 0;
    const int64_t query = (kQueriesResident ? first_resident() : first) + place,
                  entity = kQueriesResident ? first : first_resident();
    if (query >= in_.queries.rows) return;
    const int64_t count = smaller<int64_t>(in_.entities.rows - entity, kQueriesResident ? kStep : resident_rows());
    for_each_id(in_.loss.labels.answers, query, in_.first_id + entity, count,
                [&](int at) { words[at / 32] |= 1u << at % 32; });
  }

  // Calls visit(value, half, the pair's query, whether its entity is an answer).
  template <class Visit> KG_INLINE void for_each_pair(Tile& tile, int stage, Visit visit) const {
    tile.for_each([&](float& value, int half, int streamed_row) {
      const unsigned resident = Tile::row_of(half), query = kQueriesResident ? resident : streamed_row,
                     entity = kQueriesResident ? streamed_row : resident;
      const bool is_answer = memory_.answers[stage][query * kQueryWords + entity / 32] >> entity % 32 & 1;
      visit(value, half, kQueriesResident ? query_at(resident) : memory_.queries[stage][streamed_row], is_answer);
    });
  }

  KG_INLINE void run_step(int step) {
    const int stage = step % 2;
    const StagedRows<kFormat> streamed = staged(stage * kStep);
    const float* row_scales = memory_.streamed_scales[stage];
    Tile tile = row_products<kStep, !kQueriesResident>(staged(2 * kStep), streamed, in_.queries.cols);
    tile.for_each([&](float& score, int half, int streamed_row) {
      const int resident = Tile::row_of(half);
      // The scales are applied in the same order in both passes, so that both get the same score.
      const float query_scale = kQueriesResident ? memory_.resident_scales[resident] : row_scales[streamed_row];
      if (kFormat != Format::bfloat16)
        score = score * query_scale * (kQueriesResident ? row_scales[streamed_row] : memory_.resident_scales[resident]);
    });
    if (in_.bias.data) {
      tile.for_each([&](float& score, int half, int streamed_row) {
        score = add_bias(score, kQueriesResident ? memory_.bias[stage][streamed_row] : bias_at(Tile::row_of(half)));
      });
    }
    if (const int64_t present = streamed_.rows - int64_t{step} * kStep; present < kStep) {
      tile.for_each([&](float& score, int, int streamed_row) {
        score = streamed_row < static_cast<int>(present) ? score : -INFINITY;
      });
    }

    float decay[2] = {1, 1}, totals[2] = {};
    if (in_.kind == PassKind::bce) {
      auto term = [&](float score, bool is_answer) {
        return BceTerm<float>(score, is_answer ? in_.answer + in_.smoothing : in_.smoothing, Exp());
      };
      // Two loops, because one that did both would not fit the registers.
      if (kQueriesResident && in_.partial_sums) {
        for_each_pair(tile, stage, [&](float score, int half, const FusedMemory::Query&, bool is_answer) {
          totals[half] += term(score, is_answer).loss;
        });
      }
      for_each_pair(tile, stage, [&](float& value, int, const FusedMemory::Query& query, bool is_answer) {
        value = query.weight * term(value, is_answer).gradient;
      });
    } else if (kQueriesResident && in_.kind == PassKind::softmax_sums) {
      fold_softmax(tile, stage, decay, totals);
    } else {
      for_each_pair(tile, stage, [&](float& value, int, const FusedMemory::Query& query, bool is_answer) {
        value = query.weight * query.softmax(value, is_answer ? query.answer + in_.smoothing : in_.smoothing, Exp());
      });
    }
    if (!kQueriesResident) tile.for_each([&](float weight, int half, int) { totals[half] += weight; });
    record(&SoftmaxSums::sum, totals);

    if (!in_.gradient.data) return;
    if (kFormat != Format::bfloat16)
      tile.for_each([&](float& weight, int, int streamed_row) { weight *= row_scales[streamed_row]; });
    gradient_.add(tile, decay, in_.columns,
                  [&](int k, int col, int low) { return streamed.right_along_rows(k, col, low); });
  }

  // Folds the scores into each query's sums, and replaces them with the weights of PassKind::softmax_sums.
  KG_INLINE void fold_softmax(Tile& tile, int stage, float (&decay)[2], float (&totals)[2]) {
    float max_scores[2] = {max_scores_[0], max_scores_[1]};
    tile.for_each([&](float score, int half, int) { max_scores[half] = fmaxf(max_scores[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float max_score = warp_max(max_scores[half], 4);
      if (max_score > max_scores_[half]) {
        decay[half] = exp(max_scores_[half] - max_score);
        if (lane_index() % 4 == half) row_sums().template raise_max<float>(max_score);
      }
      max_scores_[half] = max_score;
    }
    uint32_t any_answers = 0;
#pragma unroll
    for (int i = 0; i < 2 * kQueryWords; ++i) {
      any_answers |= memory_.answers[stage][Tile::row_of(i % 2, fresh_thread_index()) * kQueryWords + i / 2];
    }
    if (__ballot_sync(kAllLanes, any_answers) || in_.smoothing != 0) add_labels(tile, stage);
    for_each_pair(tile, stage, [&](float& value, int half, const FusedMemory::Query&, bool is_answer) {
      value = Exp()(value - max_scores_[half]);
      totals[half] += value;
      if (is_answer) value = 0;
    });
  }

  // Does the work of SoftmaxSums::add_answer, for the answers and for label smoothing, in float32 until the end of the
  // tile.
  KG_INLINE void add_labels(Tile& tile, int stage) {
    const bool required = !in_.loss.labels.answers.starts;
    float mass[2] = {}, gaps[2] = {};
    for_each_pair(tile, stage, [&](float score, int half, const FusedMemory::Query& query, bool is_answer) {
      const float share = is_answer ? query.answer : 0;
      const float label = !is_masked(score) || (required && share != 0) ? share + in_.smoothing : 0;
      if (label != 0) mass[half] += label, gaps[half] = fma(label, max_scores_[half] - score, gaps[half]);
    });
    record(&SoftmaxSums::mass, mass), record(&SoftmaxSums::gap, gaps);
  }

  KG_INLINE void write() const {
    const int half = output_half();
    const int64_t row = first_resident() + Tile::row_of(half, fresh_thread_index());
    const bool exists = row < resident_.rows, writes = exists && leads();
    SoftmaxSums sums = writes ? row_sums() : SoftmaxSums();
    float kept = 1, added = 1;  // on what the slot holds, and on this pass's gradient
    if constexpr (kQueriesResident) {
      const int64_t place = row * in_.slots + slot();
      if (in_.kind == PassKind::softmax_sums) {
        if (writes) {
          SoftmaxSums& stored = reinterpret_cast<SoftmaxSums*>(in_.partial_sums)[place];
          if (ids_of(in_.loss.labels.answers, row).size() == 0) sums.mass = sums.gap = 0;
          if (in_.resumes) {
            const float rise = sums.max_score - stored.max_score;
            kept = exp(-fmaxf(rise, 0)), added = exp(fminf(rise, 0));
            sums.add<float>(stored);
          }
          stored = sums;
        }
        const int leader = lane_index() / 4 * 4 + half;
        kept = __shfl_sync(kAllLanes, kept, leader), added = __shfl_sync(kAllLanes, added, leader);
      } else if (writes && in_.partial_sums) {
        in_.partial_sums[place] = sums.sum + (in_.resumes ? in_.partial_sums[place] : 0);
      }
    } else if (writes && in_.bias_gradient) {
      in_.bias_gradient[row] = sums.sum;
    }
    if (!in_.gradient.data) return;
    gradient_.for_each_quad(in_.gradient.cols, [&](int col, Quad quad) {
      if (!exists) return;
      if constexpr (kQueriesResident) {
        float* to = static_cast<float*>(in_.gradient.data) + (slot() * resident_.rows + row) * in_.gradient.cols + col;
        const Quad before = in_.resumes ? load_quad(to) : Quad{};
#pragma unroll
        for (int i = 0; i < 4; ++i) quad.at[i] = fma(added, quad.at[i], kept * before.at[i]);
        store_quad(to, quad);
      } else {
        in_.gradient.write_quad(row, col, quad);
      }
    });
  }

  const FusedPass& in_;
  const RoundedRows &resident_, &streamed_;
  FusedMemory& memory_;
  WeightedSums<kFormat> gradient_;
  float max_scores_[2] = {-FLT_MAX, -FLT_MAX};  // of the thread's two rows
};

template <Format kFormat, int kStep, bool kQueriesResident>
__global__ void __launch_bounds__(kThreads, 1) fused_pass_kernel(const FusedPass in) {
  FusedBlock<kFormat, kStep, kQueriesResident>(in).run();
}

}  // namespace kgscore::cuda
