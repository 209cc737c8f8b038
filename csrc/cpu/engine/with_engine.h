// Chooses the engine for scores and losses.
#pragma once

#include "bfloat16_engine.h"
#include "float_engine.h"

namespace kgscore::KG_TARGET {

// Calls visit(engine). The choice depends only on the call's arguments, so a backward pass recomputes exactly the
// scores that its forward pass summed.
template <class Visit> void with_engine(const Slice& slice, const Plan& plan, const Resources& resources, Visit visit) {
#if defined(KG_BFLOAT16_PRODUCTS)
  // A few queries are limited by reading the table, and the float32 engine reads it for them without packing.
  const bool gains = slice.num_queries > kFewQueries && traits_of(slice.metric).formulation == Formulation::product;
  if (slice.may_round && gains && has_bfloat16_products()) return visit(Bfloat16Engine(slice, plan, resources));
#endif
  visit(FloatEngine(slice, plan, resources));
}

}  // namespace kgscore::KG_TARGET
