// The parts of a sampled training step around its loss, each in one launch that never waits for the host:
//   join_candidates  lists a batch's answers and negatives, and masks the repeats
//   query_map        queries[i] = message(entities[anchor i], relations[relation i]), or its two gradients
//   n3               each looked-up row's sum of |z|^3, or its gradient
//   update_rows      sums a row's repeated gradients in their given order, and applies an optimiser's rule in place
#include "quads.cuh"

#include "../math/training.h"

namespace kgscore::cuda {
namespace {

KG_INLINE bool is_row_of(int64_t rows, int64_t id) {
  const bool id_is_within_the_table = 0 <= id && id < rows;
  assert(id_is_within_the_table);
  return id_is_within_the_table;
}

// A matrix whose rows are read and written as plain rows, two complex numbers at a time, whatever its layout.
struct LaidOutRows : Rows {
  Layout layout;
  LaidOutRows(const Matrix& matrix, Layout layout) : Rows(matrix), layout(layout) {}

  KG_INLINE int64_t numbers() const { return layout == Layout::halves ? cols / 2 : cols; }

  KG_INLINE Quad read_plain(int64_t row, int64_t col) const {
    if (layout == Layout::plain) return read_quad(row, col);
    Quad x = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int64_t number = col / 2 + j;
      if (number >= numbers()) continue;
      const float first = read(row, number);
      store_step(x.at + 2 * j,
                 layout == Layout::phases ? cos_and_sin(first) : Pair<float>{first, read(row, numbers() + number)});
    }
    return x;
  }

  // For phases, `x` is the gradient of their `rotations`.
  KG_INLINE void write_plain(int64_t row, int64_t col, const Quad& x, const Quad& rotations = {}) const {
    if (layout == Layout::plain) return write_quad(row, col, x);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int64_t number = col / 2 + j;
      const Pair<float> z{x.at[2 * j], x.at[2 * j + 1]};
      if (number >= numbers()) continue;
      if (layout == Layout::phases) {
        write(row, number, phase_gradient({rotations.at[2 * j], rotations.at[2 * j + 1]}, z));
      } else {
        write(row, number, z.first), write(row, numbers() + number, z.second);
      }
    }
  }
};

struct LookupRows {
  LaidOutRows table, gradient;
  const int64_t* ids;
  explicit LookupRows(const Lookup& rows)
      : table(rows.table, rows.layout), gradient(rows.gradient, rows.layout), ids(rows.ids) {}
};

// A thread takes four columns of one query.
__global__ void __launch_bounds__(kThreads)
    query_map_kernel(QueryMap op, LookupRows entities, LookupRows relations, LaidOutRows queries) {
  const int64_t quads = ceil_div(queries.cols, 4), i = global_thread() / quads, col = global_thread() % quads * 4;
  if (i >= queries.rows) return;
  if (!is_row_of(entities.table.rows, entities.ids[i]) || !is_row_of(relations.table.rows, relations.ids[i])) return;
  const auto [even, odd] = relation_signs(op);
  const Quad signs{{even, odd, even, odd}}, entity = entities.table.read_plain(entities.ids[i], col);
  const Quad stored = relations.table.read_plain(relations.ids[i], col), relation = signs * stored;
  with_message(op.message, [&](auto message) {
    using Backward = typename decltype(message)::Backward;
    if (!entities.gradient.data && !relations.gradient.data)
      return queries.write_plain(i, col, message.of(entity, relation));
    const Quad upstream = queries.read_plain(i, col);
    if (entities.gradient.data) entities.gradient.write_plain(i, col, Backward::of(upstream, relation));
    if (relations.gradient.data) relations.gradient.write_plain(i, col, signs * Backward::of(upstream, entity), stored);
  });
}

// A warp takes one row.
__global__ void __launch_bounds__(kThreads) n3_kernel(N3 op, LookupRows rows) {
  const int64_t i = global_warp();
  if (i >= op.rows.count || !is_row_of(rows.table.rows, rows.ids[i])) return;
  float sum = 0;
  for (int64_t col = 4 * lane_index(); col < rows.table.cols; col += 4 * kWarp) {
    const Quad x = rows.table.read_plain(rows.ids[i], col), other = swap_pairs(x);
    const Quad slopes =
        x * from_columns([&](int c) { return op.is_complex ? modulus_of(x.at[c], other.at[c]) : abs(x.at[c]); });
    sum = accumulate_quad<Dot>(sum, slopes, x);  // a complex number's two columns add up to |z| (x^2 + y^2)
    if (rows.gradient.data) rows.gradient.write_plain(i, col, 3 * *op.upstream * slopes);
  }
  sum = warp_sum(sum);
  if (op.sums && lane_index() == 0) op.sums[i] = sum;
}

// A thread takes four columns of one sorted id. Only the first of an id's repeats goes on, and it adds up the others.
template <class Rule>
__global__ void __launch_bounds__(kThreads, 4)
    update_rows_kernel(RowUpdate op, Rows table, Rows gradients, Rows squares, Rows means) {
  const int64_t quads = ceil_div(table.cols, 4), first = global_thread() / quads, col = global_thread() % quads * 4;
  if (first >= gradients.rows) return;
  const int64_t id = op.ids[first];
  if (!is_row_of(table.rows, id) || (first > 0 && op.ids[first - 1] == id)) return;
  Quad gradient = {};
  for (int64_t i = first; i < gradients.rows && op.ids[i] == id; ++i)
    gradient = gradient + gradients.read_quad(op.order[i], col);
  Quad weight = table.read_quad(id, col), square = squares.read_quad(id, col);
  Quad mean = Rule::kHasMeans ? means.read_quad(id, col) : Quad{};
  for (int c = 0; c < 4; ++c) weight.at[c] -= Rule::update(op, op.sign * gradient.at[c], square.at[c], mean.at[c]);
  table.write_quad(id, col, weight), squares.write_quad(id, col, square);
  if (Rule::kHasMeans) means.write_quad(id, col, mean);
}

// A warp takes one candidate, and searches the list before it for the same id. For the few thousand candidates of a
// step, this quadratic search takes less time than the launches of a sort.
__global__ void __launch_bounds__(kThreads) join_candidates_kernel(Candidates op) {
  auto id_at = [&](int64_t i) { return i < op.num_answers ? op.answers[i] : op.drawn[i - op.num_answers]; };
  const int64_t place = global_warp();
  if (place >= op.num_answers + op.num_drawn) return;
  const int64_t id = id_at(place);
  int64_t start = -kWarp;
  unsigned matches = 0;
  while (!matches)
    start += kWarp, matches = __ballot_sync(kAllLanes, id_at(smaller(start + lane_index(), place)) == id);
  if (lane_index() > 0 || !is_row_of(op.num_entities, id)) return;
  const int64_t first = start + __ffs(matches) - 1;
  op.ids[place] = id, op.bias[place] = first == place ? op.corrections[id] : -INFINITY;
  if (place < op.num_answers) op.places[place] = first;
}

int64_t blocks_for_quads(const Matrix& rows) { return ceil_div(rows.rows * ceil_div(rows.cols, 4), kThreads); }

}  // namespace

void query_map(const QueryMap& op, Stream stream) {
  launch(query_map_kernel, blocks_for_quads(op.queries), 0, stream, op, LookupRows(op.entities),
         LookupRows(op.relations), LaidOutRows(op.queries, op.layout));
}

void n3(const N3& op, Stream stream) {
  launch(n3_kernel, ceil_div(op.rows.count, kWarps), 0, stream, op, LookupRows(op.rows));
}

void update_rows(const RowUpdate& op, Stream stream) {
  auto like_table = [&](float* data) { return float_rows(data, op.table.rows, op.table.cols); };
  with_rule(op.optimizer, [&]<class Rule>(Rule) {
    launch(update_rows_kernel<Rule>, blocks_for_quads(op.gradient), 0, stream, op, Rows(op.table), Rows(op.gradient),
           like_table(op.squares), like_table(op.means));
  });
}

void join_candidates(const Candidates& op, Stream stream) {
  launch(join_candidates_kernel, ceil_div(op.num_answers + op.num_drawn, kWarps), 0, stream, op);
}

}  // namespace kgscore::cuda
