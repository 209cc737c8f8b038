// The float32 backward tiles. They take G, the gradient of a chunk of scores [queries][entities], and add to dQ and dE
// as the metric's Formulation says:
//   product      dQ += G E                          dE += G' Q
//   elementwise  dQ += sum G d metric(q, e) / dq    dE -= the same terms
//   expanded     dQ += sum (G / dist)(e - q)        dE -= the same terms, nearly all of them as matrix products
#pragma once

#include "block.h"
#include "gradient_sweep.h"

namespace kgscore::KG_TARGET {

struct ChunkOperand {
  PackedRows values, gradient;
  int64_t count;
  bool wanted;
};

struct GradientChunk {
  float* weights;  // G, with kChunkStride between rows
  ChunkOperand queries, entities;
};

inline void add_product_gradients(const GradientChunk& chunk, BackwardPrefetcher& ahead) {
  const ChunkOperand &q = chunk.queries, &e = chunk.entities;
  if (q.wanted) add_product(q.gradient, q.count, {chunk.weights, kChunkStride, 1}, e.values, e.count, ahead);
  if (e.wanted) add_product(e.gradient, e.count, {chunk.weights, 1, kChunkStride}, q.values, q.count, ahead);
}

// The gradient of one element of one pair, for gradient_tile: it is added to `query_sum` and subtracted from
// `entity_sum`. Each pointer is to kReals vectors.
template <class Metric> struct PairGradient {
  static constexpr float kWeight = 1;  // what G must be multiplied by beforehand
  KG_INLINE static void add_gradient(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    Vec terms[2] = {};
    store_step(terms,
               Metric::add_gradient(step_at<Metric>(terms), weight, step_at<Metric>(query), step_at<Metric>(entity)));
    KG_UNROLL for (int i = 0; i < kReals<Metric>; ++i) query_sum[i] += terms[i], entity_sum[i] -= terms[i];
  }
};

// One integer instruction gives twice the sign, and two multiply-adds use it.
template <> struct PairGradient<L1> {
  static constexpr float kWeight = 0.5f;
  KG_INLINE static void add_gradient(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    const Vec sign = twice_sign(*entity - *query);
    *query_sum = fma(weight, sign, *query_sum), *entity_sum = fma(weight, -sign, *entity_sum);
  }
};

// The general PairGradient, with the halving of the weight moved out of the loop.
template <> struct PairGradient<Modulus> {
  static constexpr float kWeight = 0.5f;
  KG_INLINE static void add_gradient(Vec* query_sum, Vec* entity_sum, Vec weight, const Vec* query, const Vec* entity) {
    const Pair<Vec> term =
        Modulus::add_gradient_twice(Pair<Vec>{Vec{}, Vec{}}, weight, step_at<Modulus>(query), step_at<Modulus>(entity));
    query_sum[0] += term.first, query_sum[1] += term.second, entity_sum[0] -= term.first, entity_sum[1] -= term.second;
  }
};

// Each term serves both gradients, so both are computed even if only one is wanted. For a metric of Pairs, the packed
// rows have been rearranged with `split_pairs`.
template <class Metric, int kRows, int kVectors>
KG_INLINE void gradient_tile(const GradientChunk& chunk, int64_t row, int64_t col) {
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
        PairGradient<Metric>::add_gradient(sums[r] + v, column + v, weight, query, values + v);
      }
    }
    KG_UNROLL for (int v = 0; v < kVectors; ++v) store(entity_gradient + v * kLanes, column[v]);
  }
  float* out = chunk.queries.gradient.at(row, col);
  KG_UNROLL for (int r = 0; r < kRows; ++r) {
    KG_UNROLL for (int v = 0; v < kVectors; ++v) add_to(out + r * kTileWidth + v * kLanes, sums[r][v]);
  }
}

template <class Metric>
__attribute__((noinline)) void add_elementwise_gradients(const GradientChunk& chunk, BackwardPrefetcher& ahead) {
  constexpr int kRows = 4;  // beside the sums, a tile holds one entity and its gradient in registers
  const int64_t width = chunk.queries.values.matrix.width();
  for (int64_t row = 0; PairGradient<Metric>::kWeight != 1 && row < chunk.queries.count; ++row) {
    float* weights = chunk.weights + row * kChunkStride;
    for (int64_t i = 0; i < chunk.entities.count; i += kLanes) {
      store(weights + i, PairGradient<Metric>::kWeight * load(weights + i));
    }
  }
  for (int64_t col = 0; col < width; col += kTileWidth) {
    for (int64_t row = 0; row < chunk.queries.count; row += kRows) {
      ahead.step();
      with_tile<kRows>(chunk.queries.count - row, width - col, [&](auto tile_rows, auto vectors) KG_LAMBDA {
        gradient_tile<Metric, tile_rows, round_up(vectors, kReals<Metric>)>(chunk, row, col);
      });
    }
  }
}

inline void add_l2_pair_gradient(const GradientChunk& chunk, int64_t row, int64_t entity, float weight) {
  for (int64_t col = 0; col < chunk.queries.values.matrix.width(); col += kLanes) {
    const Vec term = weight * (load(chunk.entities.values.at(entity, col)) - load(chunk.queries.values.at(row, col)));
    add_to(chunk.queries.gradient.at(row, col), term);
    add_to(chunk.entities.gradient.at(entity, col), -term);
  }
}

// With W = G / dist, L2's gradients are dQ = W E - rowsum(W) q and dE = W' Q - colsum(W) e. This does everything but
// the two products for one query: it turns the row of G into W, and adds it to `column_sums`. The formula cancels for
// near pairs, so their gradients are added directly and their W is set to 0.
inline void prepare_l2_row(const GradientChunk& chunk, int64_t row, const float* values, float query_norm,
                           float* column_sums) {
  float* weights = chunk.weights + row * kChunkStride;
  Vec row_sum{};
  for_each_vector(chunk.entities.count, [&](int64_t i, Mask valid) KG_LAMBDA {
    const Vec distance = -load(values + i), ratio = load(weights + i) / distance;
    const Mask holds = L2::products_hold(distance, query_norm);
    for (uint32_t near = lane_bits(valid & ~holds & (distance != 0.0f)); near; near &= near - 1) {
      const int lane = __builtin_ctz(near);
      add_l2_pair_gradient(chunk, row, i + lane, weights[i + lane] / -values[i + lane]);
    }
    const Vec weight = zero_unless(valid & holds, ratio);
    store(weights + i, weight);
    add_to(column_sums + i, weight);
    row_sum += weight;
  });
  const ChunkOperand& q = chunk.queries;
  q.gradient.matrix.add_scaled_row(q.gradient.first + row, q.values.matrix, q.values.first + row, -sum_lanes(row_sum));
}

// With at most this many queries, packing a block would cost more than all the arithmetic.
constexpr int kFewQueries = 4;

// Takes one column of G in one pass over the entity's row: adds to the queries' gradient, and writes the entity's
// gradient to `out` or adds it there. For L2, G has already been divided by the distances.
template <class Metric, int kRows>
KG_INLINE void add_entity_gradients(const ChunkOperand& queries, const float* column, const float* entity, float* out,
                                    bool add) {
  Vec weights[kRows];
  KG_UNROLL for (int r = 0; r < kRows; ++r) weights[r] = broadcast(column[r * kChunkStride]);
  auto add_vector = [&](int64_t col, Vec entity_lanes, Vec sum) KG_LAMBDA {
    const float* query = queries.values.at(0, col);
    float* gradient = queries.gradient.at(0, col);
    KG_UNROLL for (int r = 0; r < kRows; ++r, query += kTileWidth, gradient += kTileWidth) {
      sum = add_gradient_lanes<Metric>(sum, weights[r], entity_lanes, load(query));
      store(gradient, add_gradient_lanes<Metric>(load(gradient), weights[r], load(query), entity_lanes));
    }
    return sum;
  };
  const int64_t width = queries.values.matrix.width(), whole = width / kLanes * kLanes, rest = width - whole;
  for (int64_t col = 0; col < whole; col += kLanes)
    store(out + col, add_vector(col, load(entity + col), add ? load(out + col) : Vec{}));
  if (!rest) return;
  store_first(out + whole, rest,
              add_vector(whole, load_first(entity + whole, rest), add ? load_first(out + whole, rest) : Vec{}));
}

inline void divide_by_distances(float* weights, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(weights + i, zero_unless(load(values + i) != 0.0f, load(weights + i) / -load(values + i)));
  }
}

}  // namespace kgscore::KG_TARGET
