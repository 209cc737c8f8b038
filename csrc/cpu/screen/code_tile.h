// The screen's register tiles: integer products or distances between the codes of a few queries and a few groups.
// A tile's `out` is [kRows][kMaxBlockEntities], and receives the bits of int32 values.
#pragma once

#include "codes.h"

namespace kgscore::KG_TARGET {

// With at most this many queries a tile is limited by memory, so it prefetches a later tile's codes as it goes.
constexpr int kStreamingRows = 2;

// Loads the vector at `offset` in each of kGroups groups.
template <int kRows, int kGroups>
KG_INLINE void load_groups(const CodeLayout& layout, const float* groups, int64_t offset, Bits (&vectors)[kGroups]) {
  constexpr int kGroupsAhead = 8;
  KG_UNROLL for (int g = 0; g < kGroups; ++g) {
    const float* from = groups + (g * layout.end + offset) * kLanes;
    if constexpr (kRows <= kStreamingRows) __builtin_prefetch(from + kGroupsAhead * layout.end * kLanes);
    vectors[g] = as_bits(load(from));
  }
}

template <int kRows, int kGroups>
KG_INLINE void product_tile(const CodeLayout& layout, const float* queries, const float* groups, float* out) {
  auto query_word = [&](int r, int64_t at)
                        KG_LAMBDA { return Bits{} + read_as<uint32_t>(queries + r * layout.query_record + at); };
  for (int64_t at = CodeLayout::kWords, start = layout.starts; at < layout.end; ++start) {
    Bits sums[kRows][kGroups], entities[kGroups];
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      KG_UNROLL for (int g = 0; g < kGroups; ++g) sums[r][g] = query_word(r, start);
    }
    const int64_t last = layout.segment_end(at);
    do {
      load_groups<kRows>(layout, groups, at, entities);
      KG_UNROLL for (int r = 0; r < kRows; ++r) {
        const Bits query = query_word(r, at);
        KG_UNROLL for (int g = 0; g < kGroups; ++g) sums[r][g] = add_byte_products(sums[r][g], entities[g], query);
      }
    } while (++at < last);
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      KG_UNROLL for (int g = 0; g < kGroups; ++g) {
        float* to = out + r * kMaxBlockEntities + g * kLanes;
        const Mask total = total_byte_products(sums[r][g]);
        store(to, (Vec)(start == layout.starts ? total : total + (Mask)load(to)));
      }
    }
  }
}

template <int kRows, int kGroups>
KG_INLINE void distance_tile(const CodeLayout& layout, const float* queries, const float* groups, float* out) {
  Wide even_sums[kRows][kGroups] = {}, odd_sums[kRows][kGroups] = {};
  int64_t at = CodeLayout::kWords;
  do {
    Bits even[kGroups], odd[kGroups];
    load_groups<kRows>(layout, groups, at, even), load_groups<kRows>(layout, groups, at + 1, odd);
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Wide query = Wide{} + read_as<uint64_t>(queries + r * layout.query_record + at);
      KG_UNROLL for (int g = 0; g < kGroups; ++g) {
        even_sums[r][g] += byte_distances((Wide)even[g], query), odd_sums[r][g] += byte_distances((Wide)odd[g], query);
      }
    }
  } while ((at += 2) < layout.end);
  KG_UNROLL for (int r = 0; r < kRows; ++r) {
    KG_UNROLL for (int g = 0; g < kGroups; ++g)
        store(out + r * kMaxBlockEntities + g * kLanes, (Vec)(even_sums[r][g] | odd_sums[r][g] << 32));
  }
}

// Computes up to kRegisterRows queries against the groups of one block.
template <ScreenKind kKind>
__attribute__((noinline)) void compute_codes(const CodeLayout layout, const float* queries, int64_t rows,
                                             const float* groups, int64_t count, float* out, Prefetcher& ahead) {
  constexpr bool kDistances = kKind == ScreenKind::l1_distance;
  constexpr int kGroups = kDistances ? kTileVectors / 2 : kTileVectors;
  with_constant<kRegisterRows>(rows, [&](auto tile_rows) KG_LAMBDA {
    for (int64_t first = 0; first < count; first += kGroups * kLanes, groups += kGroups * kLanes * layout.end) {
      ahead.step();
      with_constant<kGroups>(ceil_div(count - first, kLanes), [&](auto tile_groups) KG_LAMBDA {
        Bits unused[tile_groups];  // this only prefetches the summaries, which the tiles do not read
        KG_UNROLL for (int at = 0; at < CodeLayout::kWords; ++at) load_groups<tile_rows>(layout, groups, at, unused);
        if constexpr (kDistances) {
          distance_tile<tile_rows, tile_groups>(layout, queries, groups, out + first);
        } else {
          product_tile<tile_rows, tile_groups>(layout, queries, groups, out + first);
        }
      });
    }
  });
}

}  // namespace kgscore::KG_TARGET
