// The screen's register tiles: integer products or distances between the codes of a few queries and a few groups.
#pragma once

#include "codes.h"

namespace kgscore::KG_TARGET {

struct CodeOperands {
  const float* queries[kRegisterRows];  // each query's group
  int lanes[kRegisterRows];             // and its lane there
  CodeLayout query_layout, entity_layout;
};

template <class T> KG_INLINE T read_as(const float* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// With at most this many queries a tile is limited by memory, so it prefetches a later tile's codes as it goes.
constexpr int kStreamingRows = 2;

template <int kRows, int kGroups>
KG_INLINE void stream_ahead(const float* groups, int64_t stride, int64_t at, int64_t count) {
  constexpr int kGroupsAhead = 8;
  if constexpr (kRows <= kStreamingRows) {
    KG_UNROLL for (int64_t i = 0; i < count; i += 16) {
      KG_UNROLL for (int g = 0; g < kGroups; ++g) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(groups) +
                                                         4 * ((g + kGroupsAhead) * stride + at + i)));
      }
    }
  }
}

// Dot products of codes. `out` is [kRows][kMaxBlockEntities], and receives the bits of int32 values.
template <int kRows, int kGroups> KG_INLINE void product_tile(const CodeOperands& in, const float* groups, float* out) {
  const float* queries[kRows];
  KG_UNROLL for (int r = 0; r < kRows; ++r) queries[r] = in.queries[r] + in.lanes[r];
  const int64_t stride = in.entity_layout.stride, end = in.query_layout.starts;
  const int64_t segment = in.query_layout.segment_words * kLanes;
  for (int64_t first = CodeLayout::kWords, start = end; first < end; first += segment, start += kLanes) {
    Bits sums[kRows][kGroups];
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      KG_UNROLL for (int g = 0; g < kGroups; ++g) sums[r][g] = Bits{} + read_as<uint32_t>(queries[r] + start);
    }
    const int64_t last = std::min(first + segment, end);
    int64_t at = first;
    do {
      stream_ahead<kRows, kGroups>(groups, stride, at, kLanes);
      Bits entities[kGroups];
      KG_UNROLL for (int g = 0; g < kGroups; ++g) entities[g] = as_bits(load(groups + g * stride + at));
      KG_UNROLL for (int r = 0; r < kRows; ++r) {
        const Bits query = Bits{} + read_as<uint32_t>(queries[r] + at);
        KG_UNROLL for (int g = 0; g < kGroups; ++g) sums[r][g] = add_byte_products(sums[r][g], entities[g], query);
      }
    } while ((at += kLanes) < last);
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      KG_UNROLL for (int g = 0; g < kGroups; ++g) {
        float* to = out + r * kMaxBlockEntities + g * kLanes;
        const Mask total = total_byte_products(sums[r][g]);
        store(to, (Vec)(first == CodeLayout::kWords ? total : total + (Mask)load(to)));
      }
    }
  }
}

template <int kRows, int kGroups>
KG_INLINE void distance_tile(const CodeOperands& in, const float* groups, float* out) {
  const float* queries[kRows];
  KG_UNROLL for (int r = 0; r < kRows; ++r) queries[r] = in.queries[r] + in.lanes[r] % 2 * kLanes + in.lanes[r] / 2 * 2;
  const int64_t stride = in.entity_layout.stride;
  Wide sums[kRows][2 * kGroups] = {};
  int64_t at = CodeLayout::kWords;
  do {
    stream_ahead<kRows, kGroups>(groups, stride, at, 2 * kLanes);
    Wide entities[2 * kGroups];
    KG_UNROLL for (int v = 0; v < 2 * kGroups; ++v) entities[v] =
        (Wide)load(groups + v / 2 * stride + v % 2 * kLanes + at);
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Wide query = Wide{} + read_as<uint64_t>(queries[r] + at);
      KG_UNROLL for (int v = 0; v < 2 * kGroups; ++v) sums[r][v] += byte_distances(entities[v], query);
    }
  } while ((at += 2 * kLanes) < stride);
  KG_UNROLL for (int r = 0; r < kRows; ++r) {
    KG_UNROLL for (int g = 0; g < kGroups; ++g) {
      store(out + r * kMaxBlockEntities + g * kLanes, (Vec)(sums[r][2 * g] | sums[r][2 * g + 1] << 32));
    }
  }
}

// Computes up to kRegisterRows queries against the groups of one block.
template <ScreenKind kKind>
__attribute__((noinline)) void compute_codes(const CodeOperands& in, int64_t rows, const float* groups, int64_t count,
                                             float* out, Prefetcher& ahead) {
  constexpr bool kDistances = kKind == ScreenKind::l1_distance;
  static_assert(kDistances || kKind == ScreenKind::product);
  constexpr int kGroups = kDistances ? kTileVectors / 2 : kTileVectors;
  for (int64_t first = 0; first < count; first += kGroups * kLanes, groups += kGroups * in.entity_layout.stride) {
    ahead.step();
    with_constant<kRegisterRows>(rows, [&](auto tile_rows) KG_LAMBDA {
      with_constant<kGroups>(ceil_div(count - first, kLanes), [&](auto tile_groups) KG_LAMBDA {
        stream_ahead<tile_rows, tile_groups>(groups, in.entity_layout.stride, 0, CodeLayout::kWords);
        if constexpr (kDistances) {
          distance_tile<tile_rows, tile_groups>(in, groups, out + first);
        } else {
          product_tile<tile_rows, tile_groups>(in, groups, out + first);
        }
      });
    });
  }
}

}  // namespace kgscore::KG_TARGET
