// The engine that works on quantised rows. It gives the reduction an interval for each score in place of the score.
// Rescorer then computes exact scores for the pairs that are undecided: those whose interval does not settle the
// comparison.
#pragma once

#include "../engine/query_subset.h"
#include "code_tile.h"

namespace kgscore::KG_TARGET {

// One query's intervals against a block. Lanes past `count` hold unspecified values.
template <class Metric> struct BoundRow {
  const float *sums, *groups, *bias;
  int64_t stride;
  Vec scale;
  Summary<Vec> query;
  float slack;
  int64_t first, count;  // rows of the slice

  KG_INLINE Interval<Vec> vector(int64_t i) const {
    const float* group = groups + static_cast<uint64_t>(i) / kLanes * stride;
    Vec approximate = __builtin_convertvector((Mask)load(sums + i), Vec) * scale;
    // A product takes a scale from each row. A distance has one scale for all rows.
    if constexpr (Metric::kTraits.screen_kind == ScreenKind::product) approximate *= load(group + CodeLayout::kScale);
    const Summary<Vec> entity{load(group + CodeLayout::kNormBound), load(group + CodeLayout::kError),
                              load(group + CodeLayout::kBase)};
    return bounds(Metric(), approximate, query, entity, slack) + load(bias + i);
  }
};

// A bit for each entity of a block that is not excluded.
struct EligibleBits {
  static constexpr int64_t kBits = 64;
  uint64_t words[kMaxBlockEntities / kBits];

  KG_INLINE explicit EligibleBits(int64_t count) {
    KG_UNROLL for (uint64_t& word : words) word = ~uint64_t{0};
    for (int64_t i = count; i < kMaxBlockEntities; i = (i / kBits + 1) * kBits) {
      words[i / kBits] = (uint64_t{1} << i % kBits) - 1;
    }
  }

  template <class Row>
  KG_INLINE EligibleBits(Exclusions& excluded, const Task& task, int64_t row, const Row& scores)
      : EligibleBits(scores.count) {
    excluded.for_each(task, row, scores.first, scores.count, [&](int64_t i) KG_LAMBDA { remove(i); });
  }

  KG_INLINE void remove(uint64_t i) { words[i / kBits] &= ~(uint64_t{1} << i % kBits); }

  template <class Visit> KG_INLINE void for_each(Visit visit) const {
    uint64_t any = 0;
    KG_UNROLL for (uint64_t word : words) any |= word;
    for (int64_t first = 0; any && first < kMaxBlockEntities; first += kBits) {
      for (uint64_t bits = words[first / kBits]; bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
    }
  }

  // Calls visit(offset) for each vector among the kBits entities from `first` on that starts below `count`.
  template <class Visit> KG_INLINE static void for_each_vector(int64_t first, int64_t count, Visit visit) {
    if (first + kBits <= count) {
      KG_UNROLL for (int offset = 0; offset < kBits; offset += kLanes) visit(offset);
    } else {
      for (int offset = 0; first + offset < count; offset += kLanes) visit(offset);
    }
  }
};

// Whether the tasks should divide the queries and share the table's codes, in place of dividing the entities. With
// enough queries that is faster: the popular entities do not all fall to one task, and a query's threshold does not
// start again in each task.
inline bool divides_queries(const Slice& slice, const Resources& resources) {
  return resources.threads > 1 && slice.num_queries >= 128 * resources.threads;
}

// The codes of the whole table. They are the caller's prepared codes, if any. Otherwise they are made here if the tasks
// will share them and they fit the workspace, and are null if not.
class SharedCodes {
 public:
  SharedCodes(const Slice& slice, const Screen& screen, const Resources& resources) : codes_(screen.codes) {
    const int64_t floats = CodeLayout(slice.entities.cols, CodeRole::entities).floats_for(slice.entities.rows);
    if (codes_ || !divides_queries(slice, resources) || floats * 4 > resources.workspace / 4) return;
    storage_ = Buffer<float>(floats);
    quantise_table(slice.entities, slice.metric, storage_.get(), resources);
    codes_ = storage_.get();
  }

  const float* get() const { return codes_; }

  Plan plan(const Slice& slice, const Resources& resources, int64_t merged_bytes) const {
    return Plan(slice, {0, slice.num_queries}, kLanes, resources, {merged_bytes},
                codes_ && divides_queries(slice, resources));
  }

 private:
  Buffer<float> storage_;
  const float* codes_;
};

// An engine for engine/sweep.h whose rows are BoundRows. If `prepared` is null, each task quantises its blocks as it
// reaches them.
template <class Metric> struct CodeEngine {
  CodeEngine(const Slice& slice, const float* prepared, const Resources& resources)
      : slice(slice),
        table{nullptr, 0, slice.entities, slice.bias, MetricKind::dot, 0},
        prepared(prepared),
        scale(prepared ? prepared[CodeLayout::kScale] : shared_scale(slice)),
        of_queries(slice.entities.cols, slice.metric, CodeRole::queries, scale),
        of_entities(slice.entities.cols, slice.metric, CodeRole::entities, scale),
        queries(of_queries.layout.floats_for(slice.num_queries)) {
    const int64_t width = slice.entities.cols;
    const Matrix rows{const_cast<float*>(slice.queries), Dtype::float32, slice.num_queries, width, width, 1};
    quantise(rows_to_pack(rows), of_queries, queries.get(), resources);
  }

  static constexpr int kTileRows = kRegisterRows;
  static constexpr int64_t capacity = kMaxBlockEntities;
  const Slice& slice;
  const Slice table;  // for packing rows and reading their bias, without the metric's norms
  const float* const prepared;
  const float scale;
  const Quantiser of_queries, of_entities;
  const Buffer<float> queries;

  class Scorer {
   public:
    explicit Scorer(const CodeEngine& engine)
        : engine_(engine),
          block_(engine.table, engine.prepared ? 0 : kLanes),
          block_codes_(engine.prepared ? 0 : engine.of_entities.layout.floats_for(capacity)),
          in_{{}, {}, engine.of_queries.layout, engine.of_entities.layout} {}

    void load(const Task& task, Range entities) {
      const CodeLayout& layout = in_.entity_layout;
      if (engine_.prepared) {
        groups_ = engine_.prepared + layout.floats_for(entities.begin);
        const Matrix stored{const_cast<float*>(engine_.prepared), Dtype::float32, 0, layout.stride, layout.stride, 1};
        const Range next = next_block(task, entities), groups{next.begin / kLanes, next.end / kLanes};
        ahead_ =
            task.rows.size() > kStreamingRows ? Prefetcher(stored, groups, tiles_of(task, entities)) : Prefetcher();
      } else {
        groups_ = block_codes_.get();
        for_each_piece(entities, kLanes, [&](Range lanes) {
          block_.pack(lanes);
          engine_.of_entities(block_, &block_codes_[layout.floats_for(lanes.begin - entities.begin)]);
        });
        ahead_ = Prefetcher(engine_.slice.entities, next_block(task, entities), tiles_of(task, entities));
      }
      block_.select(entities);
    }

    static constexpr int64_t stride() { return kMaxBlockEntities; }

    KG_INLINE void compute(Range rows, float* sums) {
      for (int64_t r = 0; r < rows.size(); ++r) {
        in_.queries[r] = group_of(rows.begin + r);
        in_.lanes[r] = (rows.begin + r) % kLanes;
      }
      compute_codes<Metric::kTraits.screen_kind>(in_, rows.size(), groups_, block_.entities().size(), sums, ahead_);
    }

    KG_INLINE BoundRow<Metric> row(int64_t query, const float* sums) const {
      const float* fields = group_of(query) + static_cast<uint64_t>(query) % kLanes;
      const Summary<Vec> summary{broadcast(fields[CodeLayout::kNormBound]), broadcast(fields[CodeLayout::kError]),
                                 broadcast(fields[CodeLayout::kBase])};
      return {
          sums,    groups_, block_.bias(),           in_.entity_layout.stride, broadcast(fields[CodeLayout::kScale]),
          summary, slack_,  block_.entities().begin, block_.entities().size()};
    }

   private:
    KG_INLINE const float* group_of(uint64_t query) const {
      return queries_ + query / kLanes * in_.query_layout.stride;
    }

    const CodeEngine& engine_;
    const float* queries_ = engine_.queries.get();
    float slack_ = slack_for(engine_.slice.entities.cols);
    Block block_;
    Buffer<float> block_codes_;
    CodeOperands in_;
    const float* groups_ = nullptr;
    Prefetcher ahead_;
  };
};

// `sweep` on the slice's metric's codes: reduce(task, row, BoundRow).
template <class Reduce>
void sweep_codes(const Slice& slice, const float* prepared, const Plan& plan, const Resources& resources,
                 Reduce reduce) {
  with_metric(slice.metric, [&](auto metric) {
    using Metric = decltype(metric);
    if constexpr (Metric::kTraits.screen_kind == ScreenKind::none) {
      std::abort();  // can_screen has ruled it out
    } else {
      sweep(CodeEngine<Metric>(slice, prepared, resources), plan, resources, reduce);
    }
  });
}

// Scores one query against scattered entities. It runs the same code as the exact sweep, so the bits are the same.
class Rescorer {
 public:
  static constexpr int64_t kMaxEntities = 2 * kLanes;

  Rescorer(const Slice& slice, const float* query_norms) : slice_(slice), query_norms_(query_norms), block_(slice, 0) {}

  // The result holds until the next call.
  __attribute__((noinline)) ScoreRow operator()(int64_t row, const uint32_t* entities, int64_t count) {
    with_metric(slice_.metric, [&](auto metric) {
      block_.compute_one<decltype(metric)>(
          row, query_norms_, count, [&](int64_t i) { return int64_t{entities[i]}; }, values_);
    });
    return block_.row(values_);
  }

 private:
  const Slice& slice_;
  const float* query_norms_;
  Block block_;
  float values_[kMaxEntities];
};

// One query's undecided entities, collected until they fill the Rescorer's vectors.
struct RescoreQueue {
  int64_t count = 0;
  uint32_t entities[Rescorer::kMaxEntities];

  // Returns true if the queue is now full.
  KG_INLINE bool add(int64_t entity) { return entities[count] = entity, ++count == Rescorer::kMaxEntities; }
};

}  // namespace kgscore::KG_TARGET
