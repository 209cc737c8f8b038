// BCE and cross-entropy of dot products, with their gradients, as passes of fused_pass.cuh:
//   1. The query pass gives the loss's partial sums and the queries' partial gradients, in several slots a query.
//   2. `join_slots` adds the slots up in a fixed order.
//   3. The entity pass computes the scores again, and gives the table's and the bias's gradients. A table that is too
//      small to fill the card gets several slots too, which `reduce_partials` adds up.
// That is four matrix products. Cross-entropy's query pass leaves out the answer's term of the gradient, which
// `join_slots` adds in float32. With label smoothing or sets of answers there are too many such terms, so steps 1 and 2
// run twice, for the sums and then for the gradient. That makes five products.
//
// A table that is not already in the format is rounded a chunk at a time, within the workspace. Loss::exclude is not
// supported.
#include "fused_pass.cuh"

namespace kgscore::cuda {
namespace {

// A warp per query: joins its slots into `sums`, and its partial gradients into `out`. Either may be missing.
__global__ void join_slots_kernel(FusedPass in, Rows table, double* sums, Rows out) {
  const int64_t row = global_warp();
  if (row >= in.queries.rows) return;
  const bool softmax = in.kind == PassKind::softmax_sums;
  const SoftmaxSums* slots = reinterpret_cast<const SoftmaxSums*>(in.partial_sums);
  const int num_slots = in.slots.value;
  SoftmaxSums joined;
  for (int64_t place = row * num_slots + lane_index(); sums && place < (row + 1) * num_slots; place += kWarp) {
    softmax ? joined.add<float>(slots[place]) : void(joined.sum += in.partial_sums[place]);
  }
  joined = warp_join(joined);
  if (sums && lane_index() == 0) {
    softmax ? void(reinterpret_cast<SoftmaxSums*>(sums)[row] = joined) : void(sums[row] = joined.sum);
  }
  if (!out.data) return;

  // With a single answer of label 1, the answer's score is max_score - gap.
  const SoftmaxGradient gradient(joined);
  const float weight = softmax ? in.scale * query_weight(in.loss, row) : 1;
  const int64_t answer = softmax && weight != 0 ? in.loss.labels.answers.ids[row] - in.first_id : -1;
  const bool has_answer = 0 <= answer && answer < table.rows && joined.gap != INFINITY;
  const float of_answer = has_answer ? gradient(float(joined.max_score - joined.gap), in.answer, CudaExp()) : 0;
  const float of_others = !softmax ? 1 : joined.sum == 0 ? 0 : gradient.scale;
  for (int col = 4 * lane_index(); col < out.cols; col += 4 * kWarp) {
    Quad sum = {};
#pragma unroll 4
    for (int slot = 0; slot < num_slots; ++slot) {
      const float factor =
          softmax ? expf(static_cast<float>(slots[row * num_slots + slot].max_score) - gradient.max_score) : 1;
      sum = fma(factor, in.gradient.assuming_plain().load(in.gradient.row_at(slot * in.queries.rows + row), col), sum);
    }
    out.write_quad(row, col,
                   weight * fma(of_answer, has_answer ? table.read_quad(answer, col) : Quad{}, of_others * sum));
  }
}

using PassKernel = void (*)(FusedPass);

template <bool kQueriesResident> PassKernel pass_kernel(const FusedShape& shape) {
  auto by_step = [&]<Format kFormat>() -> PassKernel {
    if (shape.step == kMaxStep / 2) return fused_pass_kernel<kFormat, kMaxStep / 2, kQueriesResident>;
    if constexpr (kFormat != Format::split) return fused_pass_kernel<kFormat, kMaxStep, kQueriesResident>;
    return nullptr;  // the high and low parts of kMaxStep scores would not fit the registers
  };
  return shape.format == Format::bfloat16  ? by_step.template operator()<Format::bfloat16>()
         : shape.format == Format::float16 ? by_step.template operator()<Format::float16>()
                                           : by_step.template operator()<Format::split>();
}

// Lays out the scratch buffer. With a null `base` it only counts the bytes.
struct Scratch {
  RoundedRows queries, entities;
  bool in_place;  // whether the table is read as it is
  int query_slots, entity_slots;
  double *partial_sums, *sums;
  float* partial_gradients;  // of the query pass, and then of an entity pass that has several slots
  int64_t bytes = 0;

  Scratch(const Matrix& table, int64_t num_queries, const FusedShape& shape, char* base) : base_(base) {
    const int64_t cols = ceil_div(table.cols, 8) * 8, stride = parts_of(shape.format) * cols;
    // A pass gets the slots that give every multiprocessor a block, as far as its steps and the workspace allow.
    auto slots_for = [&](int64_t resident_rows, int64_t most, int64_t row_bytes) {
      const int64_t wanted = shape.blocks / ceil_div(resident_rows, shape.warps * kWarpRows);
      return std::max<int64_t>(std::min({wanted, most, shape.workspace / 4 / (resident_rows * row_bytes)}), 1);
    };
    query_slots = slots_for(num_queries, ceil_div(table.rows, shape.step), 4 * cols + sizeof(SoftmaxSums));
    // Several slots cost the entity pass another launch, so each must have at least two steps.
    entity_slots = slots_for(table.rows, ceil_div(num_queries, shape.step) / 2, 4 * cols + 4);
    partial_sums = take<double>(num_queries * query_slots * kSoftmaxSums);
    sums = take<double>(num_queries * kSoftmaxSums);
    const int64_t entity_floats = entity_slots > 1 ? entity_slots * table.rows * (cols + 1) : 0;
    partial_gradients = take<float>(std::max(query_slots * num_queries * cols, entity_floats));
    queries = {take<uint16_t>(num_queries * stride), num_queries, cols, stride, take<float>(num_queries)};

    in_place = shape.format != Format::split && table.dtype == dtype_of(shape.format) && table.col_stride == 1 &&
               table.cols == cols && table.row_stride % 8 == 0 && reinterpret_cast<uintptr_t>(table.data) % 16 == 0;
    // Tensor cores truncate, so a long sum would be biased towards zero. Limit the chunk, since chunks are joined by
    // ordinary additions.
    int64_t max_rows = shape.format == Format::split ? table.rows : query_slots * shape.max_terms;
    if (!in_place) {
      max_rows = std::min(max_rows, std::max<int64_t>(shape.workspace / 10 * 7 / (2 * stride + 4), kMaxResidentRows));
    }
    const int64_t rows = ceil_div(table.rows, ceil_div(table.rows, max_rows));
    entities = in_place ? RoundedRows{static_cast<uint16_t*>(table.data), rows, cols, table.row_stride, nullptr}
                        : RoundedRows{take<uint16_t>(rows * stride), rows, cols, stride, take<float>(rows)};
  }

 private:
  template <class T> T* take(int64_t count) {
    T* part = base_ ? reinterpret_cast<T*>(base_ + bytes) : nullptr;
    bytes += ceil_div(count * sizeof(T), 16) * 16;
    return part;
  }

  char* base_;
};

Matrix rows_of(Matrix matrix, int64_t first, int64_t count) {
  const int64_t offset = first * matrix.row_stride * bytes_of(matrix.dtype);
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + offset, matrix.rows = count;
  return matrix;
}

// Enqueues the passes of one loss.
struct FusedRun {
  const FusedLoss& op;
  const Scratch& scratch;
  Stream stream;
  int64_t held = -1;  // the chunk that the scratch holds

  // A pass with no outputs yet.
  FusedPass pass(PassKind kind, int slots) const {
    return {scratch.queries, scratch.entities, op.bias, op.first_id, op.loss, kind, slots};
  }

  // Calls visit(the pass on a chunk, the chunk's first row). Each traversal starts at the end where the previous one
  // stopped, because the scratch still holds that chunk's rounded rows.
  template <class Visit> void for_each_chunk(const FusedPass& whole, Visit visit) {
    const int64_t rows = scratch.entities.rows, chunks = ceil_div(op.entities.rows, rows);
    const bool backwards = held > 0;
    for (int64_t i = 0; i < chunks; ++i) {
      const int64_t chunk = backwards ? chunks - 1 - i : i, first = chunk * rows;
      FusedPass part = whole;
      part.entities.rows = std::min(rows, op.entities.rows - first), part.first_id += first, part.resumes = i > 0;
      if (part.bias.data) part.bias.data += first * part.bias.stride;
      if (scratch.in_place) part.entities.data += first * part.entities.stride;
      if (!scratch.in_place && chunk != held) {
        round_rows(rows_of(op.entities, first, part.entities.rows), part.bias, op.shape.format, part.entities, stream);
      }
      held = chunk;
      visit(part, first);
    }
  }

  template <bool kQueriesResident> void launch_pass(const FusedPass& in) {
    const int64_t tiles = ceil_div((kQueriesResident ? in.queries : in.entities).rows, op.shape.warps * kWarpRows);
    launch(pass_kernel<kQueriesResident>(op.shape), {tiles * in.slots.value, op.shape.warps * kWarp},
           fused_shared_bytes(op.queries.cols, op.shape), stream, in);
  }

  void query_pass(PassKind kind, bool sums, bool gradient) {
    const int64_t rows = op.queries.rows, slots = scratch.query_slots;
    FusedPass whole = pass(kind, slots);
    if (gradient) whole.gradient = float_rows(scratch.partial_gradients, slots * rows, scratch.queries.cols);
    if (sums) whole.partial_sums = scratch.partial_sums;
    for_each_chunk(whole, [&](const FusedPass& part, int64_t) { launch_pass<true>(part); });
    launch(join_slots_kernel, ceil_div(rows, kWarps), 0, stream, whole, Rows(op.entities),
           sums ? op.loss.sums : nullptr, float_rows(gradient ? op.out.queries : nullptr, rows, op.queries.cols));
  }

  void entity_pass(PassKind kind) {
    const int64_t slots = scratch.entity_slots, cols = op.entities.cols;
    for_each_chunk(pass(kind, slots), [&](FusedPass part, int64_t first) {
      const int64_t rows = part.entities.rows;
      const Matrix table = rows_of(op.out.entities, first, rows);
      float* bias = op.out.bias ? op.out.bias + first : nullptr;
      part.gradient = Rows(table), part.bias_gradient = bias;
      if (slots == 1) return launch_pass<false>(part);
      float *table_parts = scratch.partial_gradients, *bias_parts = table_parts + slots * rows * cols;
      if (table.data) part.gradient = float_rows(table_parts, slots * rows, cols);
      if (bias) part.bias_gradient = bias_parts;
      launch_pass<false>(part);
      const int64_t count = table.data ? rows * cols : 0;
      const PartialsJob of_table{{table.data, table.dtype, 1, count}, float_rows(table_parts, slots, count)};
      const PartialsJob of_bias{float_rows(bias, 1, bias ? rows : 0), float_rows(bias_parts, slots, rows)};
      reduce_partials({1, {}, {of_table, of_bias, {}}}, stream);
    });
  }
};

}  // namespace

int64_t fused_shared_bytes(int64_t width, const FusedShape& shape) {
  const bool fits_block = shape.warps * kWarp >= shape.step && shape.warps <= kWarps;
  const bool exists = (shape.step == kMaxStep || shape.step == kMaxStep / 2) && pass_kernel<true>(shape);
  if (!fits_block || !exists || width > kMaxFusedWidth) return 0;
  const int stride = StagedRows<Format::float16>::stride_for(parts_of(shape.format) * staged_columns(width));
  return sizeof(FusedMemory) + (2 * shape.step + shape.warps * kWarpRows) * stride;
}

int64_t fused_scratch_bytes(const Matrix& entities, int64_t num_queries, const FusedShape& shape) {
  return Scratch(entities, num_queries, shape, nullptr).bytes;
}

void fused_loss(FusedLoss op, Stream stream) {
  const Scratch scratch(op.entities, op.queries.rows, op.shape, op.scratch);
  Loss& loss = op.loss;
  if (!loss.sums) loss.sums = scratch.sums;
  FusedRun run{op, scratch, stream};
  check_ids(loss.labels.answers, op.queries.rows, stream);
  round_rows(op.queries, {}, op.shape.format, scratch.queries, stream);
  const PassKind known = op.softmax ? PassKind::softmax_gradient : PassKind::bce;
  const bool forward = !loss.upstream.data;
  const bool at_once = forward && (!op.softmax || (!loss.labels.answers.starts && loss.labels.smoothing == 0));
  if (forward) {
    run.query_pass(op.softmax ? PassKind::softmax_sums : PassKind::bce, true, at_once && op.out.queries);
    // The sums are joined, so they now count as one slot.
    LossChunk whole{{op.queries, {}, 0}, loss, loss.sums, 1, true, true, 0, {}};
    whole.loss.sums = nullptr;
    op.softmax ? finish_loss<SoftmaxSums>(whole, stream) : finish_loss<BceSums>(whole, stream);
  }
  if (op.out.queries && !at_once) run.query_pass(known, false, true);
  if (op.out.entities.data || op.out.bias) run.entity_pass(known);
}

}  // namespace kgscore::cuda
