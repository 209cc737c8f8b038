// The vector types, for the KG_LANES that the including file has defined.
#pragma once

namespace kgscore::KG_TARGET {

constexpr int kLanes = KG_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));  // what a comparison gives: -1 or 0 in each lane
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint64_t Wide __attribute__((vector_size(4 * kLanes)));  // half as many lanes

}  // namespace kgscore::KG_TARGET
