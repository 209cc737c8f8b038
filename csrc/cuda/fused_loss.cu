// BCE and cross-entropy of dot products, with their gradients, as passes of fused_pass.cuh:
//   1. The query pass gives the loss's partial sums and the queries' partial gradients, in several slots for each
//   query.
//   2. `join_slots` adds the slots up in a fixed order.
//   3. The entity pass computes the scores again, and gives the table's and the bias's gradients.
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
  SoftmaxSums joined;
  for (int64_t place = row * in.slots + lane_index(); sums && place < (row + 1) * in.slots; place += kWarp) {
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
  const float of_answer = has_answer ? gradient(static_cast<float>(joined.max_score - joined.gap), in.answer) : 0;
  const float of_others = !softmax ? 1 : joined.sum == 0 ? 0 : gradient.scale;
  for (int col = 4 * lane_index(); col < out.cols; col += 4 * kWarp) {
    Quad sum = {};
#pragma unroll 4
    for (int slot = 0; slot < in.slots; ++slot) {
      const float factor =
          softmax ? exp(static_cast<float>(slots[row * in.slots + slot].max_score) - gradient.max_score) : 1;
      add_gradient_quad<Dot>(sum, factor, sum, in.gradient.read_quad(slot * in.queries.rows + row, col));
    }
    const Quad entity = has_answer ? table.read_quad(answer, col) : Quad{};
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] = weight * fma(of_answer, entity.at[i], of_others * sum.at[i]);
    out.write_quad(row, col, sum);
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

int columns_for(int64_t width) { return ceil_div(width, kGroupColumns) * kGroupColumns; }

// Lays out the scratch buffer. With a null `base` it only counts the bytes.
struct Scratch {
  RoundedRows queries, entities;
  bool in_place;  // whether the table is read as it is
  int slots;
  double *partial_sums, *sums;
  float* partial_gradients;
  int64_t bytes = 0;

  Scratch(const Matrix& table, int64_t num_queries, const FusedShape& shape, char* base) : base_(base) {
    const int64_t cols = ceil_div(table.cols, 8) * 8, stride = parts_of(shape.format) * cols;
    const int64_t slot_bytes = num_queries * (4 * cols + sizeof(SoftmaxSums));
    const int64_t wanted = shape.blocks / ceil_div(num_queries, shape.warps * kWarpRows);
    slots =
        std::max<int64_t>(std::min({wanted, ceil_div(table.rows, shape.step), shape.workspace / 4 / slot_bytes}), 1);
    partial_sums = take<double>(num_queries * slots * kSoftmaxSums), sums = take<double>(num_queries * kSoftmaxSums);
    partial_gradients = take<float>(slots * num_queries * cols);
    queries = {take<uint16_t>(num_queries * stride), num_queries, cols, stride, take<float>(num_queries)};

    const Dtype dtype = shape.format == Format::bfloat16 ? Dtype::bfloat16 : Dtype::float16;
    in_place = shape.format != Format::split && table.dtype == dtype && table.col_stride == 1 && table.cols == cols &&
               table.row_stride % 8 == 0 && reinterpret_cast<uintptr_t>(table.data) % 16 == 0;
    // Tensor cores truncate, so a long sum would be biased towards zero. Limit the chunk, since chunks are joined by
    // ordinary additions.
    int64_t max_rows = shape.format == Format::split ? table.rows : slots * shape.max_terms;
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
  const int64_t offset = first * matrix.row_stride * (matrix.dtype == Dtype::float32 ? 4 : 2);
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + offset, matrix.rows = count;
  return matrix;
}

// Enqueues one loss. After an error, the later launches are left out.
class FusedRun {
 public:
  FusedRun(const FusedLoss& op, Stream stream)
      : op_(op), stream_(stream), scratch_(op.entities, op.queries.rows, op.shape, op.scratch), loss_(op.loss) {
    if (!loss_.sums) loss_.sums = scratch_.sums;
  }

  int run() {
    const bool forward = !loss_.upstream.data, wants_queries = op_.out.queries;
    error_ = check_ids(loss_.labels.answers, op_.queries.rows, stream_);
    if (!error_) error_ = round_rows(op_.queries, {}, op_.shape.format, scratch_.queries, stream_);
    const PassKind known = op_.softmax ? PassKind::softmax_gradient : PassKind::bce;
    const bool at_once = forward && (!op_.softmax || (!loss_.labels.answers.starts && loss_.labels.smoothing == 0));
    if (forward) {
      query_pass(op_.softmax ? PassKind::softmax_sums : PassKind::bce, true, at_once && wants_queries);
      // The sums are joined, so they now count as one slot.
      LossChunk whole{{op_.queries, {}, 0}, loss_, loss_.sums, 1, true, true, 0, {}};
      whole.loss.sums = nullptr;
      if (!error_)
        error_ = op_.softmax ? finish_loss<SoftmaxSums>(whole, stream_) : finish_loss<BceSums>(whole, stream_);
    }
    if (wants_queries && !at_once) query_pass(known, false, true);
    if (op_.out.entities.data || op_.out.bias) entity_pass(known);
    return error_;
  }

 private:
  FusedPass pass(PassKind kind, const Matrix& gradient) const {
    return {scratch_.queries,
            scratch_.entities,
            op_.bias,
            op_.first_id,
            loss_,
            kind,
            static_cast<float>(loss_.scale),
            static_cast<float>(loss_.labels.answer),
            static_cast<float>(loss_.labels.smoothing),
            columns_for(op_.queries.cols),
            Rows(gradient),
            scratch_.slots,
            false,
            nullptr,
            nullptr};
  }

  // Calls visit(the pass on a chunk, the chunk's first row). Each traversal starts at the end where the previous one
  // stopped, because the scratch still holds that chunk's rounded rows.
  template <class Visit> void for_each_chunk(const FusedPass& whole, Visit visit) {
    const int64_t rows = scratch_.entities.rows, chunks = ceil_div(op_.entities.rows, rows);
    const bool backwards = held_ > 0;
    for (int64_t i = 0; i < chunks && !error_; ++i) {
      const int64_t chunk = backwards ? chunks - 1 - i : i, first = chunk * rows;
      FusedPass part = whole;
      part.entities.rows = std::min(rows, op_.entities.rows - first), part.first_id += first, part.resumes = i > 0;
      if (part.bias.data) part.bias.data += first * part.bias.stride;
      if (scratch_.in_place) part.entities.data += first * part.entities.stride;
      if (!scratch_.in_place && chunk != held_) {
        error_ = round_rows(rows_of(op_.entities, first, part.entities.rows), part.bias, op_.shape.format,
                            part.entities, stream_);
      }
      held_ = chunk;
      if (!error_) visit(part, first);
    }
  }

  void launch_pass(PassKernel kernel, const FusedPass& in, int64_t resident_rows, int slots) {
    const Grid grid{ceil_div(resident_rows, op_.shape.warps * kWarpRows) * slots, op_.shape.warps * kWarp};
    error_ = launch(kernel, grid, fused_shared_bytes(op_.queries.cols, op_.shape), stream_, in);
  }

  void query_pass(PassKind kind, bool sums, bool gradient) {
    const int64_t rows = op_.queries.rows, cols = scratch_.queries.cols;
    FusedPass whole =
        pass(kind, float_rows(gradient ? scratch_.partial_gradients : nullptr, scratch_.slots * rows, cols));
    if (sums) whole.partial_sums = scratch_.partial_sums;
    for_each_chunk(whole, [&](const FusedPass& part, int64_t) {
      launch_pass(pass_kernel<true>(op_.shape), part, rows, part.slots);
    });
    if (error_) return;
    error_ =
        launch(join_slots_kernel, ceil_div(rows, kWarps), 0, stream_, whole, Rows(op_.entities),
               sums ? loss_.sums : nullptr, float_rows(gradient ? op_.out.queries : nullptr, rows, op_.queries.cols));
  }

  void entity_pass(PassKind kind) {
    for_each_chunk(pass(kind, op_.out.entities), [&](FusedPass part, int64_t first) {
      part.gradient = Rows(rows_of(op_.out.entities, first, part.entities.rows));
      if (op_.out.bias) part.bias_gradient = op_.out.bias + first;
      launch_pass(pass_kernel<false>(op_.shape), part, part.entities.rows, 1);
    });
  }

  const FusedLoss& op_;
  Stream stream_;
  Scratch scratch_;
  Loss loss_;
  int64_t held_ = -1;  // the chunk that the scratch holds
  int error_ = cudaSuccess;
};

}  // namespace

int64_t fused_shared_bytes(int64_t width, const FusedShape& shape) {
  const bool fits_block = shape.warps * kWarp >= shape.step && shape.warps <= kWarps;
  const bool exists = (shape.step == kMaxStep || shape.step == kMaxStep / 2) && pass_kernel<true>(shape);
  if (!fits_block || !exists || width > kMaxFusedWidth) return 0;
  const int stride = StagedRows<Format::float16>::stride_for(parts_of(shape.format) * columns_for(width));
  return sizeof(FusedMemory) + (2 * shape.step + shape.warps * kWarpRows) * stride;
}

int64_t fused_scratch_bytes(const Matrix& entities, int64_t num_queries, const FusedShape& shape) {
  return Scratch(entities, num_queries, shape, nullptr).bytes;
}

int fused_loss(const FusedLoss& op, Stream stream) { return FusedRun(op, stream).run(); }

}  // namespace kgscore::cuda
