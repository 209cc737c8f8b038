// The engine that works on quantised rows. It gives the reduction an interval for each score in place of the score.
// Rescorer then computes exact scores for the pairs that are undecided: those whose interval does not settle the
// comparison.
#pragma once

#include "../engine/query_subset.h"
#include "code_tile.h"

namespace kgscore::KG_TARGET {

// One query's intervals against a block. Lanes past `count` hold unspecified values.
template <class Metric> struct BoundRow {
  const float *sums, *query_record, *groups, *bias;
  int64_t entity_floats;  // in `groups`
  float slack;
  int64_t first, count;  // rows of the slice

  // `i` is a multiple of kLanes.
  KG_INLINE Interval<Vec> vector(int64_t i) const {
    auto query = [&](int64_t at) KG_LAMBDA { return broadcast(query_record[at]); };
    auto entity = [&](int64_t at) KG_LAMBDA { return load(groups + i * entity_floats + at * kLanes); };
    auto summary = [](auto field) KG_LAMBDA {
      return Summary<Vec>{field(CodeLayout::kNormBound), field(CodeLayout::kError), field(CodeLayout::kBase)};
    };
    // A product takes a scale from each row. A distance has one scale for all rows.
    Vec scale = query(CodeLayout::kScale);
    if constexpr (Metric::kTraits.screen_kind == ScreenKind::product) scale *= entity(CodeLayout::kScale);
    const Vec approximate = __builtin_convertvector((Mask)load(sums + i), Vec) * scale;
    return bounds(Metric(), approximate, summary(query), summary(entity), slack) + load(bias + i);
  }

  // The entities' row numbers. They are kept as the bits of floats, to share the scores' loads and stores.
  KG_INLINE Vec entities(int64_t i) const { return as_floats((Bits)lane_indices() + static_cast<uint32_t>(first + i)); }

  // Calls visit(i, interval, lanes) for each vector of entities that has an interval which is not wholly below the
  // threshold. `lanes` has a bit for each such entity. The first pass has no branch, and leaves few vectors.
  template <class Visit> KG_INLINE void for_each_reaching(float threshold, Visit visit) const {
    static_assert(kMaxBlockEntities / kLanes <= 32);
    auto reaching = [&](Interval<Vec> score) KG_LAMBDA { return lanes_not_below(score.high, broadcast(threshold)); };
    uint32_t vectors = 0;
    KG_PRAGMA(GCC unroll 4)
    for (int64_t i = round_up(count, kLanes) - kLanes; i >= 0; i -= kLanes)
      vectors += vectors + (reaching(vector(i)) != 0);
    for (; vectors; vectors &= vectors - 1) {
      const int64_t i = __builtin_ctz(vectors) * kLanes;
      const Interval<Vec> score = vector(i);
      visit(i, score, reaching(score) & lane_bits(first_lanes(count - i)));
    }
  }
};

// With enough queries it is faster for the tasks to divide the queries and share the whole table's codes: the popular
// entities do not all fall to one task, and a query's threshold does not start again in each task.
inline Plan plan_screen(const Slice& slice, const Screen& screen, const Resources& resources, int64_t merged_bytes) {
  const int64_t code_bytes = screen.codes ? 0 : 4 * CodeLayout(slice.entities.cols).floats_for(slice.entities.rows);
  const bool by_rows =
      resources.threads > 1 && slice.num_queries >= 128 * resources.threads && code_bytes <= resources.workspace / 4;
  return Plan(slice, {0, slice.num_queries}, kLanes, resources, {merged_bytes}, by_rows);
}

// An engine for engine/sweep.h whose rows are BoundRows. Unless the table's codes are `prepared`, it makes them: all at
// once if the tasks share the entities, and otherwise a block at a time in each task.
template <class Metric> struct CodeEngine {
  CodeEngine(const Slice& slice, const float* prepared, const Plan& plan, const Resources& resources)
      : slice(slice),
        layout(slice.entities.cols),
        scale(prepared && kKind == ScreenKind::l1_distance ? prepared[CodeLayout::kScale]
                                                           : shared_scale(slice.entities, slice.metric)),
        queries(slice.num_queries * layout.query_record),
        shared(!prepared && plan.shares_entities() ? layout.floats_for(slice.entities.rows) : 0),
        table(prepared ? prepared : shared.get()) {
    const int64_t width = slice.entities.cols;
    const Matrix rows{const_cast<float*>(slice.queries), Dtype::float32, slice.num_queries, width, width, 1};
    quantise(rows, CodeRole::queries, scale, queries.get(), resources);
    if (shared.get()) quantise(slice.entities, CodeRole::entities, scale, shared.get(), resources);
  }

  static constexpr ScreenKind kKind = Metric::kTraits.screen_kind;
  static constexpr int kTileRows = kRegisterRows;
  static constexpr int64_t capacity = kMaxBlockEntities;
  const Slice& slice;
  const CodeLayout layout;
  const float scale;
  const Buffer<float> queries, shared;
  const float* const table;  // the codes of all the entities, or null

  class Scorer {
   public:
    explicit Scorer(const CodeEngine& engine) : engine_(engine) {}

    void load(const Task& task, Range entities) {
      block_.select(entities);
      groups_ = engine_.table ? engine_.table + layout_.floats_for(entities.begin) : block_codes_.get();
      if (!engine_.table) quantiser_(entities, block_codes_.get());
      if (task.rows.size() <= kStreamingRows) return;  // such tiles do their own prefetching
      const int64_t group = kLanes * layout_.end, steps = tiles_of(task, entities);
      const Matrix codes{const_cast<float*>(engine_.table), Dtype::float32, 0, group, group, 1};
      const Range next = next_block(task, entities);
      ahead_ = engine_.table ? Prefetcher(codes, {next.begin / kLanes, next.end / kLanes}, steps)
                             : Prefetcher(engine_.slice.entities, next, steps);
    }

    static constexpr int64_t stride() { return kMaxBlockEntities; }

    KG_INLINE void compute(Range rows, float* sums) {
      compute_codes<kKind>(layout_, record_of(rows.begin), rows.size(), groups_, block_.entities().size(), sums,
                           ahead_);
    }

    KG_INLINE BoundRow<Metric> row(int64_t query, const float* sums) const {
      const Range block = block_.entities();
      return {sums, record_of(query), groups_, block_.bias(), layout_.end, slack_, block.begin, block.size()};
    }

   private:
    KG_INLINE const float* record_of(int64_t query) const { return queries_ + query * layout_.query_record; }

    const CodeEngine& engine_;
    const CodeLayout layout_ = engine_.layout;
    const float *queries_ = engine_.queries.get(), *groups_ = nullptr;
    float slack_ = slack_for(engine_.slice.entities.cols);
    Block block_{engine_.slice, 0};  // only reads the bias
    Quantiser quantiser_{engine_.slice.entities, CodeRole::entities, engine_.scale};
    Buffer<float> block_codes_{engine_.table ? 0 : layout_.floats_for(capacity)};
    Prefetcher ahead_;
  };
};

// `sweep` on the slice's metric's codes: reduce(task, row, BoundRow).
template <class Reduce>
void sweep_codes(const Slice& slice, const float* prepared, const Plan& plan, const Resources& resources,
                 Reduce reduce) {
  with_metric(slice.metric, [&]<class Metric>(Metric) {
    if constexpr (Metric::kTraits.screen_kind != ScreenKind::none)  // can_screen rules out the others
      sweep(CodeEngine<Metric>(slice, prepared, plan, resources), plan, resources, reduce);
  });
}

// Scores one query against scattered entities. It runs the same code as the exact sweep, so the bits are the same.
class Rescorer {
 public:
  static constexpr int64_t kMaxEntities = 2 * kLanes;

  Rescorer(const Slice& slice, const float* query_norms) : slice_(slice), query_norms_(query_norms), block_(slice, 0) {}

  // `entities` holds the bits of row numbers. The result is valid until the next call.
  __attribute__((noinline)) ScoreRow operator()(int64_t row, const float* entities, int64_t count) {
    auto row_of = [&](int64_t i) { return int64_t{read_as<uint32_t>(entities + i)}; };
    with_metric(slice_.metric,
                [&]<class Metric>(Metric) { block_.compute_one<Metric>(row, query_norms_, count, row_of, values_); });
    return block_.row(values_);
  }

 private:
  const Slice& slice_;
  const float* query_norms_;
  Block block_;
  float values_[kMaxEntities];
};

}  // namespace kgscore::KG_TARGET
