// One pass of a fused loss: scores on the tensor cores, the loss's terms in registers, and the gradient of one side.
// No score reaches memory. fused_loss.cu says which passes make a loss.
//
// A block owns 16 rows of one side for each of its warps, and steps through rows of the other side. A block of queries
// takes one of `slots` ranges of the entities, and writes partial results. A block of entities takes all the queries,
// and writes its rows of the table's gradient once. Nothing is added atomically, so the bits repeat.
#pragma once

#include "loss.cuh"
#include "tensor_tile.cuh"

namespace kgscore::cuda {

// What a pass makes of a score.
enum class Terms {
  bce,
  softmax_sums,     // and, for a gradient, weights of exp(score - the peak so far), but 0 for the answer
  softmax_gradient  // from the finished Loss::sums
};

struct FusedPass {
  RoundedRows queries, entities;  // the entities are a chunk of the slice
  Floats bias;
  int64_t first_id;
  Loss loss;
  Terms terms;
  float scale, answer, floor;  // narrowed on the host
  int columns;                 // the width, rounded up to kGroupColumns
  Rows gradient;               // optional. For queries, it has all their rows once for each slot.
  // Of a pass that owns queries:
  int slots;
  bool resumes;          // whether the slots already hold the results of earlier chunks
  double* partial_sums;  // optional: [B, slots] BceSums or SoftmaxSums
  // Of a pass that owns entities:
  float* bias_gradient;  // optional
};

constexpr int kMostOwnRows = kWarps * kWarpRows, kMostStep = 64;

// What a block knows of each row of a tile, in two stages for the side that it steps through. The staged rows follow.
struct alignas(16) FusedMemory {
  struct alignas(16) Query {
    float weight, answer;
    SoftmaxGradient softmax;
  };
  Query queries[2][kMostStep];
  float bias[2][kMostStep];
  float own_units[kMostOwnRows], other_units[2][kMostStep];
  uint32_t answers[2][kMostOwnRows * kMostStep / 32];  // a bit for each pair, query by query
  SoftmaxSums sums[kMostOwnRows];                      // BCE's loss and the bias's gradient use `sum` alone
};
static_assert(kMostOwnRows == 2 * kMostStep, "the own side's records take the place of both stages");

// The hardware's exponential is good to 1e-6 or so, which is far within a 16-bit product's error.
struct QuickExp {
  KG_INLINE float operator()(float x) const { return quick_exp2(x * 1.44269504f); }
};

template <Format kFormat, int kStep, bool kOwnsQueries> class FusedBlock {
 public:
  KG_INLINE explicit FusedBlock(const FusedPass& in)
      : in_(in),
        own_(kOwnsQueries ? in.queries : in.entities),
        others_(kOwnsQueries ? in.entities : in.queries),
        memory_(shared_as<FusedMemory>()) {}

  KG_INLINE void run() {
    const int steps = ceil_div(others_.rows, kStep);
    const int begin = int64_t{steps} * slot() / slots(), end = int64_t{steps} * (slot() + 1) / slots();
    staged(2 * kStep).start_copy(own_, first_own(), own_rows());
    if (static_cast<int>(threadIdx.x) < own_rows()) {
      describe<kOwnsQueries>(first_own() + threadIdx.x, threadIdx.x, memory_.own_units[threadIdx.x]);
    }
    if (leads()) own_sums() = {};
    if (begin < end) fetch(begin);
    const bool warp_has_rows = first_own() + threadIdx.x / kWarp * kWarpRows < own_.rows;
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      finish_copies();
      __syncthreads();  // this step's rows are there, and no warp still reads the stage that the next one overwrites
      if (step + 1 < end) fetch(step + 1);
      if (warp_has_rows) take(step);
    }
    finish_copies();  // a slot with no step has still started to copy its own rows
    if (warp_has_rows) write();
  }

 private:
  using Tile = WarpTile<kStep>;
  using Exp = std::conditional_t<kFormat == Format::split, ExactExp, QuickExp>;
  static constexpr int kQueryWords = (kOwnsQueries ? kStep : kMostOwnRows) / 32;

  KG_INLINE static int own_rows() { return blockDim.x / kWarp * kWarpRows; }
  KG_INLINE int slots() const { return kOwnsQueries ? in_.slots : 1; }
  KG_INLINE int slot() const { return blockIdx.x % slots(); }
  KG_INLINE int64_t first_own() const { return int64_t{blockIdx.x / slots()} * own_rows(); }

  // The first two lanes of each quad look after the sums of its two rows.
  KG_INLINE static bool leads() { return lane_index() % 4 < 2; }
  KG_INLINE static int own_half() { return WeightedSums<kFormat>::own_half(); }
  KG_INLINE SoftmaxSums& own_sums() const { return memory_.sums[Tile::row_of(own_half(), fresh_thread_index())]; }

  KG_INLINE void record(double SoftmaxSums::* field, const float (&parts)[2]) const {
    const float first = warp_sum(parts[0], 4), second = warp_sum(parts[1], 4);
    if (leads()) own_sums().*field += own_half() ? second : first;
  }

  // Two stages of the others come first, and then the own rows.
  KG_INLINE StagedRows<kFormat> staged(int row) const {
    return {reinterpret_cast<char*>(&memory_ + 1) + row * StagedRows<kFormat>::stride_for(in_.columns), in_.columns};
  }

  KG_INLINE FusedMemory::Query& query_at(int place) const {
    return memory_.queries[place / kMostStep][place % kMostStep];
  }
  KG_INLINE float& bias_at(int place) const { return memory_.bias[place / kMostStep][place % kMostStep]; }

  // Writes the record of one row. A row past the end repeats the last.
  template <bool kIsQuery> KG_INLINE void describe(int64_t row, int place, float& unit) const {
    const RoundedRows& rows = kIsQuery ? in_.queries : in_.entities;
    row = smaller(row, rows.rows - 1);
    unit = rows.units ? rows.units[row] : 1;
    if constexpr (!kIsQuery) {
      bias_at(place) = value_or(in_.bias, row, 0);
    } else {
      FusedMemory::Query& query = query_at(place);
      query.weight = in_.scale * value_or(in_.loss.upstream, row, 1), query.answer = in_.answer;
      if (in_.terms == Terms::bce) return;
      const float answers = ids_of(in_.loss.labels.answers, row).size();
      query.answer = quick_divide(in_.answer, answers);
      if (answers == 0) query.weight = query.answer = 0;
      if (in_.terms == Terms::softmax_sums) return;
      query.softmax = SoftmaxGradient(reinterpret_cast<const SoftmaxSums*>(in_.loss.sums)[row]);
    }
  }

  KG_INLINE void fetch(int step) const {
    const int stage = step % 2, thread = fresh_thread_index();
    const int64_t first = int64_t{step} * kStep;
    staged(stage * kStep).start_copy(others_, first, kStep);
    if (thread < kStep)
      describe<!kOwnsQueries>(first + thread, stage * kMostStep + thread, memory_.other_units[stage][thread]);
    // The last warps look for the answers, so that they wait for memory at the same time as the first.
    const int place = blockDim.x - 1 - thread;
    if (place >= (kOwnsQueries ? own_rows() : kStep)) return;
    uint32_t* words = memory_.answers[stage] + place * kQueryWords;
#pragma unroll
    for (int word = 0; word < kQueryWords; ++word) words[word] = 0;
    const int64_t query = (kOwnsQueries ? first_own() : first) + place, entity = kOwnsQueries ? first : first_own();
    if (query >= in_.queries.rows) return;
    const int64_t count = smaller<int64_t>(in_.entities.rows - entity, kOwnsQueries ? kStep : own_rows());
    for_each_id(in_.loss.labels.answers, query, in_.first_id + entity, count,
                [&](int at) { words[at / 32] |= 1u << at % 32; });
  }

  // Calls visit(value, half, the pair's query, whether its entity is an answer).
  template <class Visit> KG_INLINE void for_each_pair(Tile& tile, int stage, Visit visit) const {
    tile.for_each([&](float& value, int half, int other) {
      const unsigned own = Tile::row_of(half), query = kOwnsQueries ? own : other, entity = kOwnsQueries ? other : own;
      const bool is_answer = memory_.answers[stage][query * kQueryWords + entity / 32] >> entity % 32 & 1;
      visit(value, half, kOwnsQueries ? query_at(own) : memory_.queries[stage][other], is_answer);
    });
  }

  KG_INLINE void take(int step) {
    const int stage = step % 2;
    const StagedRows<kFormat> others = staged(stage * kStep);
    const float* units = memory_.other_units[stage];
    Tile tile = row_products<kStep, !kOwnsQueries>(staged(2 * kStep), others, in_.queries.cols);
    tile.for_each([&](float& score, int half, int other) {
      const int own = Tile::row_of(half);
      // In one order on both sides, so that both passes get the same score.
      const float query_unit = kOwnsQueries ? memory_.own_units[own] : units[other];
      if (kFormat != Format::bfloat16)
        score = score * query_unit * (kOwnsQueries ? units[other] : memory_.own_units[own]);
    });
    if (in_.bias.data) {
      tile.for_each([&](float& score, int half, int other) {
        score = add_bias(score, kOwnsQueries ? memory_.bias[stage][other] : bias_at(Tile::row_of(half)));
      });
    }
    if (const int64_t present = others_.rows - int64_t{step} * kStep; present < kStep) {
      tile.for_each(
          [&](float& score, int, int other) { score = other < static_cast<int>(present) ? score : -INFINITY; });
    }

    float decay[2] = {1, 1}, totals[2] = {};
    if (in_.terms == Terms::bce) {
      auto term = [&](float score, bool is_answer) {
        return BceTerm<float>(score, is_answer ? in_.answer + in_.floor : in_.floor, Exp());
      };
      // Two loops, because one that did both would not fit the registers.
      if (kOwnsQueries && in_.partial_sums) {
        for_each_pair(tile, stage, [&](float score, int half, const FusedMemory::Query&, bool is_answer) {
          totals[half] += term(score, is_answer).loss;
        });
      }
      for_each_pair(tile, stage, [&](float& value, int, const FusedMemory::Query& query, bool is_answer) {
        value = query.weight * term(value, is_answer).gradient;
      });
    } else if (kOwnsQueries && in_.terms == Terms::softmax_sums) {
      fold_softmax(tile, stage, decay, totals);
    } else {
      for_each_pair(tile, stage, [&](float& value, int, const FusedMemory::Query& query, bool is_answer) {
        value = query.weight * query.softmax(value, is_answer ? query.answer + in_.floor : in_.floor, Exp());
      });
    }
    if (!kOwnsQueries) tile.for_each([&](float weight, int half, int) { totals[half] += weight; });
    record(&SoftmaxSums::sum, totals);

    if (!in_.gradient.data) return;
    if (kFormat != Format::bfloat16) tile.for_each([&](float& weight, int, int other) { weight *= units[other]; });
    gradient_.add(tile, decay, in_.columns,
                  [&](int k, int col, int low) { return others.right_along_rows(k, col, low); });
  }

  // Folds the scores into each query's sums, and leaves the weights of Terms::softmax_sums in their place.
  KG_INLINE void fold_softmax(Tile& tile, int stage, float (&decay)[2], float (&totals)[2]) {
    float peaks[2] = {peaks_[0], peaks_[1]};
    tile.for_each([&](float score, int half, int) { peaks[half] = fmaxf(peaks[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = warp_max(peaks[half], 4);
      if (peak > peaks_[half]) {
        decay[half] = exp(peaks_[half] - peak);
        if (lane_index() % 4 == half) own_sums().template raise_peak<float>(peak);
      }
      peaks_[half] = peak;
    }
    uint32_t any_answers = 0;
#pragma unroll
    for (int i = 0; i < 2 * kQueryWords; ++i) {
      any_answers |= memory_.answers[stage][Tile::row_of(i % 2, fresh_thread_index()) * kQueryWords + i / 2];
    }
    if (__ballot_sync(kAllLanes, any_answers) || in_.floor != 0) add_labels(tile, stage);
    for_each_pair(tile, stage, [&](float& value, int half, const FusedMemory::Query&, bool is_answer) {
      value = Exp()(value - peaks_[half]);
      totals[half] += value;
      if (is_answer) value = 0;
    });
  }

  // What SoftmaxSums::add_answer does, and the same for the smoothing, in float32 until the end of the tile.
  KG_INLINE void add_labels(Tile& tile, int stage) {
    const bool required = !in_.loss.labels.answers.starts;
    float mass[2] = {}, gaps[2] = {};
    for_each_pair(tile, stage, [&](float score, int half, const FusedMemory::Query& query, bool is_answer) {
      const float share = is_answer ? query.answer : 0;
      const float label = !is_masked(score) || (required && share != 0) ? share + in_.floor : 0;
      if (label != 0) mass[half] += label, gaps[half] = fma(label, peaks_[half] - score, gaps[half]);
    });
    record(&SoftmaxSums::mass, mass), record(&SoftmaxSums::gap, gaps);
  }

  KG_INLINE void write() const {
    const int half = own_half();
    const int64_t row = first_own() + Tile::row_of(half, fresh_thread_index());
    const bool exists = row < own_.rows, writes = exists && leads();
    SoftmaxSums sums = writes ? own_sums() : SoftmaxSums();
    float kept = 1, added = 1;  // on what the slot holds, and on this pass's gradient
    if constexpr (kOwnsQueries) {
      const int64_t place = row * in_.slots + slot();
      if (in_.terms == Terms::softmax_sums) {
        if (writes) {
          SoftmaxSums& stored = reinterpret_cast<SoftmaxSums*>(in_.partial_sums)[place];
          if (ids_of(in_.loss.labels.answers, row).size() == 0) sums.mass = sums.gap = 0;
          if (in_.resumes) {
            const float rise = sums.peak - stored.peak;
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
      if constexpr (kOwnsQueries) {
        float* to = static_cast<float*>(in_.gradient.data) + (slot() * own_.rows + row) * in_.gradient.cols + col;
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
  const RoundedRows &own_, &others_;
  FusedMemory& memory_;
  WeightedSums<kFormat> gradient_;
  float peaks_[2] = {-FLT_MAX, -FLT_MAX};  // of the thread's two rows
};

template <Format kFormat, int kStep, bool kOwnsQueries>
__global__ void __launch_bounds__(kThreads, 1) fused_pass_kernel(const FusedPass in) {
  FusedBlock<kFormat, kStep, kOwnsQueries>(in).run();
}

}  // namespace kgscore::cuda
