// What the two losses share: a query's labels and weight, and the writing of the result.
#pragma once

#include "engine/with_engine.h"

#include "../math/losses.h"

namespace kgscore::KG_TARGET {

inline float weight_of(const Loss& op, int64_t row) { return op.scale * value_or(op.upstream, row, 1); }

// Takes each query's loss, in order, and writes the losses or their scaled sum.
class LossWriter {
 public:
  explicit LossWriter(const Loss& op) : value_(op.value), scale_(op.scale) {}

  void add(int64_t row, double loss) {
    total_ += loss;
    if (value_.data && value_.per_query) value_.data[row] = loss;
  }

  void finish() const {
    if (value_.data && !value_.per_query) *value_.data = scale_ * total_;
  }

 private:
  LossValue value_;
  double scale_, total_ = 0;
};

// One query's dense labels for one block. Answers are patched in before the loss is taken, because correcting a
// sum for them afterwards would cancel.
class LabelRow {
 public:
  KG_INLINE LabelRow(const Slice& slice, const Labels& labels, double answer, int64_t row, const ScoreRow& scores) {
    const Vec smoothing = broadcast(labels.smoothing);
    for (int64_t i = 0; i < scores.count; i += kLanes) store(values_ + i, smoothing);
    for_each_id(labels.answers, row, slice.first_id + scores.first, scores.count,
                [&](int64_t i) { values_[i] = answer + labels.smoothing; });
  }

  KG_INLINE Vec vector(int64_t i) const { return load(values_ + i); }

 private:
  alignas(cpu::kCacheLine) float values_[kMaxBlockEntities];
};

}  // namespace kgscore::KG_TARGET
