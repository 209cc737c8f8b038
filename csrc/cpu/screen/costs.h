// A cost model that says whether screening is faster than the exact path. The unit is one float32 multiply-add of the
// exact tile, and the constants are fitted to measurements. Both paths give the same result, so a wrong estimate costs
// only time.
#pragma once

#include "codes.h"

namespace kgscore::KG_TARGET {

inline bool can_screen(int64_t rows, int64_t width, MetricKind metric) {
  return has_byte_arithmetic() && traits_of(metric).screen_kind != ScreenKind::none && rows > 0 && width > 0 &&
         width <= kMaxScreenedWidth;
}

inline int64_t prepared_size(int64_t rows, int64_t width, MetricKind metric) {
  return can_screen(rows, width, metric) ? CodeLayout(width).floats_for(rows) : 0;
}

class Costs {
 public:
  Costs(const Slice& slice, const Screen& screen) : entities_(slice.entities.rows) {
    const double width = slice.entities.cols;
    const Formulation formulation = traits_of(slice.metric).formulation;
    const bool expands = formulation == Formulation::expanded;  // L2 adds a norm to each row and a root to each pair
    exact_pair_ = (formulation == Formulation::elementwise ? 1.6 : 1) * width + (expands ? 40 : 20);
    screened_pair_ = width / 4 + (expands ? 40 : 22);
    rescored_pair_ = (expands ? 13 : 8) * width + 400;
    // Once for each entity: packing its row, or quantising it.
    exact_row_ = (expands ? 30 : 18) * width;
    screened_row_ = screen.codes ? 5 * width : 17 * width + 1100;
    // Quantising a query, and rescoring in vectors that are partly empty.
    query_ = 32 * width + kLanes / 2 * rescored_pair_;
  }

  double exact(double queries) const { return queries ? entities_ * (exact_row_ + queries * exact_pair_) : 0; }

  double screened(double queries, double rescored_pairs) const {
    return queries ? entities_ * (screened_row_ + queries * screened_pair_) + queries * query_ +
                         rescored_pairs * rescored_pair_
                   : 0;
  }

  // The number of undecided pairs at which one more query costs the same on both paths.
  double break_even() const { return (entities_ * (exact_pair_ - screened_pair_) - query_) / rescored_pair_; }

 private:
  double entities_, exact_pair_, screened_pair_, rescored_pair_, exact_row_, screened_row_, query_;
};

// Estimates how many entities top-k must rescore if the embeddings are random; trained embeddings leave fewer. Random
// scores are normally distributed, and a quantised score's error bound, in their standard deviations, grows with the
// root of the width.
inline double random_survivors(const Slice& slice, int64_t k) {
  const double entities = slice.entities.rows;
  const bool is_l1 = traits_of(slice.metric).screen_kind == ScreenKind::l1_distance;
  const double error = std::sqrt(slice.entities.cols) * (is_l1 ? 2.8 / kDistanceLevels : 1.9 / kProductLevels);
  const double threshold = std::max(std::sqrt(2 * std::log(entities / k)) - error, 0.0);
  return entities * std::exp(-threshold * threshold / 2);
}

// Whether to screen this call, if each query leaves about `rescored_pairs` pairs undecided.
inline bool screening_is_faster(const Slice& slice, const Screen& screen, double rescored_pairs) {
  if (screen.when == Screening::never || !can_screen(slice.entities.rows, slice.entities.cols, slice.metric))
    return false;
  const Costs costs(slice, screen);
  const double queries = slice.num_queries;
  return screen.when == Screening::always ||
         costs.screened(queries, queries * rescored_pairs) < 0.9 * costs.exact(queries);
}

}  // namespace kgscore::KG_TARGET
