// The float32 tiles that take G, the gradient of a chunk of scores [queries][entities], to both sides' gradients:
//   product      dQ += G E                      dE += G' Q
//   elementwise  dQ += sum G pull(q, e)         dE -= the same terms
//   expanded     dQ += sum (G / dist)(e - q)    dE -= the same terms, nearly all of them as products
#pragma once

#include "block.h"
#include "gradient_sweep.h"
#include "strips.h"

namespace kgscore::KG_TARGET {

struct Side {
  StripRows values, gradient;
  int64_t count;
  bool wanted;
};

struct Chunk {
  float* weights;  // G, with kChunkStride between rows
  Side queries, entities;
};

inline void pull_back_products(const Chunk& chunk, Prefetcher& ahead) {
  const Side &q = chunk.queries, &e = chunk.entities;
  if (q.wanted) add_product(q.gradient, q.count, {chunk.weights, kChunkStride, 1}, e.values, e.count, ahead);
  if (e.wanted) add_product(e.gradient, e.count, {chunk.weights, 1, kChunkStride}, q.values, q.count, ahead);
}

// One step's share of both gradients, for the tile below: adds it to `query_sum` and takes it from `entity_sum`. Each
// pointer is to a vector for each real of the step.
template <class Metric> struct BothSides {
  static constexpr float kWeight = 1;  // what G must be multiplied by beforehand
  KG_INLINE static void pull(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    Vec terms[2] = {};
    store_step(terms, Metric::pull(step_at<Metric>(terms), weight, step_at<Metric>(query), step_at<Metric>(entity)));
    KG_UNROLL for (int i = 0; i < kReals<Metric>; ++i) query_sum[i] += terms[i], entity_sum[i] -= terms[i];
  }
};

// One integer instruction gives twice the sign, and two multiply-adds use it.
template <> struct BothSides<L1> {
  static constexpr float kWeight = 0.5f;
  KG_INLINE static void pull(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    const Vec sign = twice_sign(*entity - *query);
    *query_sum = fma(weight, sign, *query_sum), *entity_sum = fma(weight, -sign, *entity_sum);
  }
};

// The same as the general one, with the halving of the weight taken out of the loop.
template <> struct BothSides<Modulus> {
  static constexpr float kWeight = 0.5f;
  KG_INLINE static void pull(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    const Pair<Vec> term =
        Modulus::pull_twice(Pair<Vec>{Vec{}, Vec{}}, weight, step_at<Modulus>(query), step_at<Modulus>(entity));
    query_sum[0] += term.first, query_sum[1] += term.second, entity_sum[0] -= term.first, entity_sum[1] -= term.second;
  }
};

// Each term serves both gradients, whether or not both are wanted. For a metric of pairs the strips have been split.
template <class Metric, int kRows, int kVectors>
KG_INLINE void pull_tile(const Chunk& chunk, int64_t row, int64_t col) {
  const float *queries = chunk.queries.values.at(row, col), *entity = chunk.entities.values.at(0, col);
  const float *weights = chunk.weights + row * kChunkStride, *end = weights + chunk.entities.count;
  float* entity_gradient = chunk.entities.gradient.at(0, col);
  Vec sums[kRows][kVectors] = {};
  for (; weights != end; ++weights, entity += kTileWidth, entity_gradient += kTileWidth) {
    Vec values[kVectors], column[kVectors];
    KG_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load(entity + v * kLanes), column[v] = load(entity_gradient + v * kLanes);
    }
    KG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec weight = broadcast(weights[r * kChunkStride]);
      KG_UNROLL for (int v = 0; v < kVectors; v += kReals<Metric>) {
        Vec query[kReals<Metric>];
        KG_UNROLL for (int i = 0; i < kReals<Metric>; ++i) query[i] = load(queries + r * kTileWidth + (v + i) * kLanes);
        BothSides<Metric>::pull(sums[r] + v, column + v, weight, query, values + v);
      }
    }
    KG_UNROLL for (int v = 0; v < kVectors; ++v) store(entity_gradient + v * kLanes, column[v]);
  }
  float* out = chunk.queries.gradient.at(row, col);
  KG_UNROLL for (int r = 0; r < kRows; ++r) {
    KG_UNROLL for (int v = 0; v < kVectors; ++v) add_to(out + r * kTileWidth + v * kLanes, sums[r][v]);
  }
}

template <class Metric> __attribute__((noinline)) void pull_back_elements(const Chunk& chunk, Prefetcher& ahead) {
  constexpr int kRows = 4;  // beside the sums, a tile holds one entity and its gradient in registers
  const int64_t width = chunk.queries.values.strips.width();
  for (int64_t row = 0; BothSides<Metric>::kWeight != 1 && row < chunk.queries.count; ++row) {
    float* weights = chunk.weights + row * kChunkStride;
    for (int64_t i = 0; i < chunk.entities.count; i += kLanes) {
      store(weights + i, BothSides<Metric>::kWeight * load(weights + i));
    }
  }
  for (int64_t col = 0; col < width; col += kTileWidth) {
    for (int64_t row = 0; row < chunk.queries.count; row += kRows) {
      ahead.step();
      with_tile<kRows>(chunk.queries.count - row, width - col, [&](auto tile_rows, auto vectors) KG_LAMBDA {
        pull_tile<Metric, tile_rows, round_up(vectors, kReals<Metric>)>(chunk, row, col);
      });
    }
  }
}

inline void pull_back_l2_pair(const Chunk& chunk, int64_t row, int64_t entity, float weight) {
  for (int64_t col = 0; col < chunk.queries.values.strips.width(); col += kLanes) {
    const Vec term = weight * (load(chunk.entities.values.at(entity, col)) - load(chunk.queries.values.at(row, col)));
    add_to(chunk.queries.gradient.at(row, col), term);
    add_to(chunk.entities.gradient.at(entity, col), -term);
  }
}

// With W = G / dist, dQ = W E - rowsum(W) q and dE = W' Q - colsum(W) e. That cancels for near pairs, so
// those are added directly and leave W. This does one row's share, up to the products:
// it turns the row of G into W and adds it to `column_sums`.
inline void prepare_l2_row(const Chunk& chunk, int64_t row, const float* values, float query_norm, float* column_sums) {
  float* weights = chunk.weights + row * kChunkStride;
  Vec row_sum{};
  for_each_vector(chunk.entities.count, [&](int64_t i, Mask valid) KG_LAMBDA {
    const Vec distance = -load(values + i), ratio = load(weights + i) / distance;
    const Mask holds = L2::products_hold(distance, query_norm);
    for (uint32_t near = lanes_of(valid & ~holds & (distance != 0.0f)); near; near &= near - 1) {
      const int lane = __builtin_ctz(near);
      pull_back_l2_pair(chunk, row, i + lane, weights[i + lane] / -values[i + lane]);
    }
    const Vec weight = zero_unless(valid & holds, ratio);
    store(weights + i, weight);
    add_to(column_sums + i, weight);
    row_sum += weight;
  });
  const Side& q = chunk.queries;
  q.gradient.strips.add_scaled_row(q.gradient.first + row, q.values.strips, q.values.first + row, -sum_lanes(row_sum));
}

// With at most this many queries, copying a block into strips would cost more than all the arithmetic.
constexpr int kFewQueries = 4;

// Pulls one column of G back in one pass over the entity's row: adds to the queries' gradient, and writes the entity's
// own to `out`, or adds it there. For L2, G has been divided by the distances.
template <class Metric, int kRows>
KG_INLINE void pull_back_entity(const Side& queries, const float* column, const float* entity, float* out, bool add) {
  Vec weights[kRows];
  KG_UNROLL for (int r = 0; r < kRows; ++r) weights[r] = broadcast(column[r * kChunkStride]);
  auto pull = [&](int64_t col, Vec own, Vec sum) KG_LAMBDA {
    const float* query = queries.values.at(0, col);
    float* gradient = queries.gradient.at(0, col);
    KG_UNROLL for (int r = 0; r < kRows; ++r, query += kTileWidth, gradient += kTileWidth) {
      sum = pull_lanes<Metric>(sum, weights[r], own, load(query));
      store(gradient, pull_lanes<Metric>(load(gradient), weights[r], load(query), own));
    }
    return sum;
  };
  const int64_t width = queries.values.strips.width(), whole = width / kLanes * kLanes, rest = width - whole;
  for (int64_t col = 0; col < whole; col += kLanes)
    store(out + col, pull(col, load(entity + col), add ? load(out + col) : Vec{}));
  if (!rest) return;
  store_first(out + whole, rest,
              pull(whole, load_first(entity + whole, rest), add ? load_first(out + whole, rest) : Vec{}));
}

inline void divide_by_distances(float* weights, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(weights + i, zero_unless(load(values + i) != 0.0f, load(weights + i) / -load(values + i)));
  }
}

}  // namespace kgscore::KG_TARGET
