// Compiles every kernel into the namespace KG_TARGET, and fills its table of functions. Include a simd/ header first.
#pragma once

#include "../aggregate.h"
#include "../bce_loss.h"
#include "../cross_entropy.h"
#include "../ranking.h"
#include "../score.h"
#include "../update_rows.h"

namespace kgscore::KG_TARGET {

// Whether each query's ids ascend and lie within the table.
inline bool ids_are_valid(const IdSets& sets, int64_t rows, const Resources& resources) {
  for (int64_t row = 0; (sets.starts || sets.ids) && row < rows; ++row) {
    resources.throw_if_cancelled();
    if (!well_formed(sets, row, 0, 1)) return false;
  }
  return true;
}

extern const cpu::Kernels kKernels;
const cpu::Kernels kKernels = {has_bfloat16_products, ids_are_valid, score, score_backward, bce_loss, cross_entropy,
                               target_scores,         rank,          topk,  prepared_size,  prepare,  aggregate,
                               edge_scores,           query_map,     n3,    update_rows};

}  // namespace kgscore::KG_TARGET
