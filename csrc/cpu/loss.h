// What the two losses share: the queries that count, their labels and weights, and the writing of the result.
#pragma once

#include "engine/query_subset.h"
#include "engine/with_engine.h"

#include "../math/losses.h"

namespace kgscore::KG_TARGET {

// The queries whose weight is not 0, as a slice of their own, so that the others take part in no product. A `row` is an
// index into this slice.
class WeightedQueries : public QuerySubset {
 public:
  WeightedQueries(const Slice& whole, const Loss& op)
      : QuerySubset(QuerySubset(whole, {0, whole.num_queries}), [&](int64_t i) { return query_weight(op, i) != 0; }),
        op_(op),
        num_queries_(whole.num_queries) {
    double weights = 0;
    for (int64_t row = 0; op.is_mean && row < size(); ++row) weights += query_weight(op, query(row));
    scale_ = op.is_mean ? op.scale * (num_queries_ / weights) : op.scale;
    if (op.value.data && op.value.per_query) std::fill_n(op.value.data, num_queries_, 0.0f);
  }

  int64_t query(int64_t row) const { return (*this)[row]; }
  int64_t num_answers(int64_t row) const { return ids_of(op_.labels.answers, query(row)).size(); }
  float gradient_weight(int64_t row) const {
    return scale_ * query_weight(op_, query(row)) * value_or(op_.upstream, query(row), 1);
  }

  // Calls visit(i) for each of the row's answers, by its place among the scores.
  template <class Visit> KG_INLINE void for_each_answer(int64_t row, const ScoreRow& scores, Visit visit) const {
    for_each_id(op_.labels.answers, query(row), slice().first_id + scores.first, scores.count, visit);
  }

  KG_INLINE void mask_excluded(int64_t row, const ScoreRow& scores) const {
    if (!op_.exclude.ids) return;
    const int64_t first_id = slice().first_id + scores.first;
    const IdList answers = ids_of(op_.labels.answers, query(row));
    for_each_id(op_.exclude, query(row), first_id, scores.count, [&](int64_t i) {
      if (!std::binary_search(answers.first, answers.last, first_id + i)) scores.values[i] = -kInfinity;
    });
  }

  // Takes each row's loss, in order.
  void add_loss(int64_t row, double loss) {
    total_ += loss *= query_weight(op_, query(row));
    if (op_.value.data && op_.value.per_query) op_.value.data[query(row)] = loss;
  }

  // Writes a scalar loss, and moves each row of the queries' gradient to its query's place.
  void finish(float* gradient) const {
    if (op_.value.data && !op_.value.per_query) *op_.value.data = scale_ * total_;
    const int64_t width = slice().entities.cols;
    for (int64_t to = num_queries_ - 1, row = size() - 1; gradient && to > row; --to) {
      row >= 0 && query(row) == to ? std::copy_n(gradient + row-- * width, width, gradient + to * width)
                                   : std::fill_n(gradient + to * width, width, 0.0f);
    }
  }

 private:
  const Loss& op_;
  int64_t num_queries_;
  double scale_, total_ = 0;
};

// One query's dense labels for one block. Answers are patched in before the loss is taken, because correcting a
// sum for them afterwards would cancel.
class LabelRow {
 public:
  KG_INLINE LabelRow(const WeightedQueries& queries, double answer, double smoothing, int64_t row,
                     const ScoreRow& scores) {
    for (int64_t i = 0; i < scores.count; i += kLanes) store(values_ + i, broadcast(smoothing));
    queries.for_each_answer(row, scores, [&](int64_t i) { values_[i] = answer + smoothing; });
  }

  KG_INLINE Vec vector(int64_t i) const { return load(values_ + i); }

 private:
  alignas(cpu::kCacheLine) float values_[kMaxBlockEntities];
};

}  // namespace kgscore::KG_TARGET
