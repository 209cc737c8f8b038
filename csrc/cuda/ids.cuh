// The check of a query's ids, as a device assertion: an error could be raised only by waiting for the device.
#pragma once

#include "device.cuh"

// The check must stay in a release build.
#undef NDEBUG
#include <cassert>

#include "../math/id_sets.h"

namespace kgscore::cuda {

// Checks every `step`-th id from `offset` on.
KG_INLINE void assert_well_formed(const IdSets& sets, int64_t row, int offset, int step) {
  const bool ids_ascend_within_the_table = well_formed(sets, row, offset, step);
  assert(ids_ascend_within_the_table);
}

}  // namespace kgscore::cuda
