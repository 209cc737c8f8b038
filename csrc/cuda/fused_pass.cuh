// One pass of a fused loss: scores on the tensor cores, the loss's terms in registers, and the gradient of one side.
// No score reaches memory. fused_loss.cu says which passes make a loss.
//
// As in FlashAttention, a thread block keeps some rows of one operand resident in shared memory, 16 for each warp, and
// streams one of `slots` ranges of the other operand's rows past them. It computes the resident rows' gradient over
// that range. The queries are resident in the query pass, and the entities in the entity pass. Nothing is added
// atomically, so results are reproducible.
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

inline int staged_columns(int64_t width) { return ceil_div(width, kGroupColumns) * kGroupColumns; }

struct FusedPass {
  RoundedRows queries, entities;  // the entities are a chunk of the slice
  Floats bias;
  int64_t first_id;
  Loss loss;
  PassKind kind;
  Divisor slots;
  float scale = loss.scale, answer = loss.labels.answer, smoothing = loss.labels.smoothing;  // narrowed on the host
  int columns = staged_columns(queries.cols);
  // The outputs, each optional.
  Rows gradient{Matrix()};         // the resident rows, once for each slot
  float* bias_gradient = nullptr;  // of the entity pass: [slots, entities]
  double* partial_sums = nullptr;  // of the query pass: [B, slots] BceSums or SoftmaxSums
  bool resumes = false;            // whether the query pass's slots already hold the results of earlier chunks
};

constexpr int kMaxResidentRows = kWarps * kWarpRows, kMaxStep = 64;

// A block's metadata for each query and each entity of a tile. The streamed side has two stages, of kMaxStep places
// each. The rows themselves follow this struct in shared memory.
struct alignas(16) FusedMemory {
  struct alignas(16) Query {
    float weight, answer;
    SoftmaxGradient softmax;
  };
  Query queries[kMaxResidentRows];
  float query_scales[kMaxResidentRows], entity_scales[kMaxResidentRows], bias[kMaxResidentRows];
  uint32_t answers[2][kThreads];       // for each stage and thread, a bit for each of its pairs
  SoftmaxSums sums[kMaxResidentRows];  // BCE's loss and the bias's gradient use `sum` alone
};
static_assert(kMaxResidentRows == 2 * kMaxStep);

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
    const int64_t steps = ceil_div(streamed_.rows, kStep);
    const int begin = in_.slots.divide(steps * slot()).quotient, end = in_.slots.divide(steps * (slot() + 1)).quotient;
    staged(2 * kStep).start_copy(resident_, first_resident(), resident_rows());
    if (threadIdx.x < resident_rows()) load_metadata<kQueriesResident>(first_resident() + threadIdx.x, threadIdx.x);
    if (leads()) row_sums() = {};
    memory_.answers[0][threadIdx.x] = memory_.answers[1][threadIdx.x] = 0;
    __syncthreads();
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
  using Exp = std::conditional_t<kFormat == Format::split, CudaExp, QuickExp>;
  using Query = FusedMemory::Query;

  KG_INLINE static unsigned resident_rows() { return blockDim.x / kWarp * kWarpRows; }
  KG_INLINE int slot() const { return in_.slots.divide(blockIdx.x).remainder; }
  KG_INLINE int64_t first_resident() const { return int64_t{in_.slots.divide(blockIdx.x).quotient} * resident_rows(); }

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

  // Loads one row's metadata into shared memory. A row past the end repeats the last row.
  template <bool kIsQuery> KG_INLINE void load_metadata(int64_t row, int place) const {
    const RoundedRows& rows = kIsQuery ? in_.queries : in_.entities;
    row = smaller(row, rows.rows - 1);
    if (kFormat != Format::bfloat16)
      (kIsQuery ? memory_.query_scales : memory_.entity_scales)[place] = rows.row_scales ? rows.row_scales[row] : 1;
    if constexpr (!kIsQuery) {
      memory_.bias[place] = value_or(in_.bias, row, 0);
    } else {
      Query& query = memory_.queries[place];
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
    if (thread < kStep) load_metadata<!kQueriesResident>(first + thread, stage * kMaxStep + thread);
    // The last warps look up the answers, so that their loads overlap the first warps' loads of metadata.
    const unsigned place = blockDim.x - 1 - thread;
    if (place >= (kQueriesResident ? resident_rows() : kStep)) return;
    const int64_t query = (kQueriesResident ? first_resident() : first) + place,
                  entity = kQueriesResident ? first : first_resident();
    if (query >= in_.queries.rows) return;
    const int64_t count = smaller<int64_t>(in_.entities.rows - entity, kQueriesResident ? kStep : resident_rows());
    for_each_id(in_.loss.labels.answers, query, in_.first_id + entity, count, [&](unsigned at) {
      const unsigned row = kQueriesResident ? place : at, col = kQueriesResident ? at : place;
      atomicAdd(&memory_.answers[stage][Tile::owner_of(row, col)], 1u << Tile::place_of(row, col));
    });
  }

  // Calls visit(value, the places of the pair's query and entity in FusedMemory).
  template <class Visit> KG_INLINE static void for_each_pair(Tile& tile, int stage, Visit visit) {
    tile.for_each([&](float& value, int half, int streamed_row) {
      const int resident = Tile::row_of(half), streamed = stage * kMaxStep + streamed_row;
      visit(value, kQueriesResident ? resident : streamed, kQueriesResident ? streamed : resident);
    });
  }

  // Calls visit(value, half, the pair's query, its label). Most warps' tiles have no answer, and take a shorter loop.
  template <class Visit> KG_INLINE void for_each_label(Tile& tile, int stage, uint32_t answers, Visit visit) const {
    auto visit_all = [&](uint32_t bits) {
      tile.for_each([&](float& value, int half, int streamed_row) {
        const Query& query = memory_.queries[kQueriesResident ? Tile::row_of(half) : stage * kMaxStep + streamed_row];
        visit(value, half, query, bits & 1 ? query.answer + in_.smoothing : in_.smoothing);
        bits >>= 1;
      });
    };
    __ballot_sync(kAllLanes, answers) ? visit_all(answers) : visit_all(0);
  }

  KG_INLINE void run_step(int step) {
    const int stage = step % 2;
    const StagedRows<kFormat> streamed = staged(stage * kStep);
    Tile tile = row_products<kStep, !kQueriesResident>(staged(2 * kStep), streamed, in_.queries.cols);
    // The scales are applied in the same order in both passes, so that both get the same score.
    for_each_pair(tile, stage, [&](float& score, int query, int entity) {
      if (kFormat != Format::bfloat16) score = score * memory_.query_scales[query] * memory_.entity_scales[entity];
    });
    if (in_.bias.data) {
      for_each_pair(tile, stage, [&](float& score, int, int entity) { score = add_bias(score, memory_.bias[entity]); });
    }
    if (const int64_t present = streamed_.rows - int64_t{step} * kStep; present < kStep) {
      tile.for_each([&](float& score, int, int streamed_row) {
        score = streamed_row < static_cast<int>(present) ? score : -INFINITY;
      });
    }

    uint32_t& answer_bits = memory_.answers[stage][fresh_thread_index()];
    const uint32_t answers = answer_bits;
    answer_bits = 0;  // for the step after the next
    float decay[2] = {1, 1}, totals[2] = {};
    if (in_.kind == PassKind::bce) {
      for_each_label(tile, stage, answers, [&](float& value, int half, const Query& query, float label) {
        const BceTerm<float> term(value, label, Exp());
        if (kQueriesResident) totals[half] += term.loss;
        value = query.weight * term.gradient;
      });
    } else if (kQueriesResident && in_.kind == PassKind::softmax_sums) {
      fold_softmax(tile, answers, decay, totals);
    } else {
      for_each_label(tile, stage, answers, [&](float& value, int, const Query& query, float label) {
        value = query.weight * query.softmax(value, label, Exp());
      });
    }
    if (kQueriesResident ? in_.partial_sums != nullptr : in_.bias_gradient != nullptr) {
      if (!kQueriesResident) tile.for_each([&](float weight, int half, int) { totals[half] += weight; });
      record(&SoftmaxSums::sum, totals);
    }

    if (!in_.gradient.data) return;
    for_each_pair(tile, stage, [&](float& weight, int query, int entity) {
      if (kFormat != Format::bfloat16)
        weight *= kQueriesResident ? memory_.entity_scales[entity] : memory_.query_scales[query];
    });
    gradient_.add(tile, decay, in_.columns,
                  [&](int k, int col, int low) { return streamed.right_along_rows(k, col, low); });
  }

  // Folds the scores into each query's sums, and replaces them with the weights of PassKind::softmax_sums.
  KG_INLINE void fold_softmax(Tile& tile, uint32_t answers, float (&decay)[2], float (&totals)[2]) {
    float max_scores[2] = {max_scores_[0], max_scores_[1]};
    tile.for_each([&](float score, int half, int) { max_scores[half] = fmaxf(max_scores[half], score); });
    for (int half = 0; half < 2; ++half) {
      const float max_score = warp_max(max_scores[half], 4);
      if (max_score > max_scores_[half]) decay[half] = expf(max_scores_[half] - max_score);
      max_scores_[half] = max_score;
    }
    if (leads()) row_sums().template raise_max<float>(output_half() ? max_scores_[1] : max_scores_[0]);
    const bool has_labels = __ballot_sync(kAllLanes, answers) || in_.smoothing != 0;
    if (has_labels) add_labels(tile, answers);
    tile.for_each([&](float& value, int half, int) { totals[half] += value = Exp()(value - max_scores_[half]); });
    if (answers) tile.for_each([&](float& weight, int, int) { weight = answers & 1 ? 0 : weight, answers >>= 1; });
  }

  // Does the work of SoftmaxSums::add_answer, for the answers and for label smoothing, in float32 until the end of the
  // tile.
  KG_INLINE void add_labels(Tile& tile, uint32_t answers) {
    const bool required = !in_.loss.labels.answers.starts;
    float mass[2] = {}, gaps[2] = {};
    tile.for_each([&](float score, int half, int) {
      const float share = answers & 1 ? memory_.queries[Tile::row_of(half)].answer : 0;
      const float label = !is_masked(score) || (required && share != 0) ? share + in_.smoothing : 0;
      if (label != 0) mass[half] += label, gaps[half] = fma(label, max_scores_[half] - score, gaps[half]);
      answers >>= 1;
    });
    record(&SoftmaxSums::mass, mass), record(&SoftmaxSums::gap, gaps);
  }

  KG_INLINE void write() const {
    const int half = output_half();
    const int64_t row = first_resident() + Tile::row_of(half, fresh_thread_index()),
                  out_row = slot() * resident_.rows + row;
    const bool exists = row < resident_.rows, writes = exists && leads();
    SoftmaxSums sums = writes ? row_sums() : SoftmaxSums();
    float kept = 1, added = 1;  // on what the slot holds, and on this pass's gradient
    const int64_t place = row * in_.slots.value + slot();
    if (!kQueriesResident) {
      if (writes && in_.bias_gradient) in_.bias_gradient[out_row] = sums.sum;
    } else if (in_.kind == PassKind::softmax_sums) {
      if (writes) {
        SoftmaxSums& stored = reinterpret_cast<SoftmaxSums*>(in_.partial_sums)[place];
        if (ids_of(in_.loss.labels.answers, row).size() == 0) sums.mass = sums.gap = 0;
        if (in_.resumes) {
          const float rise = sums.max_score - stored.max_score;
          kept = expf(-fmaxf(rise, 0)), added = expf(fminf(rise, 0));
          sums.add<float>(stored);
        }
        stored = sums;
      }
      const int leader = lane_index() / 4 * 4 + half;
      kept = __shfl_sync(kAllLanes, kept, leader), added = __shfl_sync(kAllLanes, added, leader);
    } else if (writes && in_.partial_sums) {
      in_.partial_sums[place] = sums.sum + (in_.resumes ? in_.partial_sums[place] : 0);
    }
    if (!in_.gradient.data) return;
    const Rows out = in_.gradient.assuming_plain<kQueriesResident>();
    char* to = out.row_at(out_row);
    gradient_.for_each_quad(out.cols, exists, [&](int col, Quad quad) {
      out.store(to, col, kQueriesResident && in_.resumes ? fma(added, quad, kept * out.load(to, col)) : quad);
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
