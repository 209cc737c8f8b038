// The CUDA launchers as torch.ops.kgscore_cuda.*, on torch's stable ABI. kgscore/kernels/cuda is their only caller.
//
// Python passes torch's current stream as an integer, so this file needs nothing from a CUDA build of torch. Each
// launcher returns a cudaError_t.
#include "../cuda/kernels.h"
#include "arguments.h"

namespace kgscore::cuda {
namespace {

// The first two arguments of every launcher: int device, int stream
class Call {
 public:
  explicit Call(Arguments& in) : device_(in.integer()), stream_(reinterpret_cast<Stream>(in.integer())) {}

  // The runtime is linked statically, so it is told the device even though torch's own copy knows it.
  template <class Launcher, class... Views> int64_t run(Launcher launcher, const Views&... views) const {
    const int error = use_device(device_);
    return error ? error : launcher(views..., stream_);
  }

 private:
  int device_;
  Stream stream_;
};

// Tensor values, Tensor? bias, int first_id
Chunk chunk(Arguments& in) { return {in.matrix(), in.floats_or_none(), in.integer()}; }

// Tensor? query_codes, Tensor? entity_codes, Tensor? exact_tiles
Codes codes(Arguments& in) { return {in.data_or_none<float>(), in.data_or_none<float>(), in.data_or_none<bool>()}; }

// Tensor? near_weights, Tensor? flags, Tensor? query_sums, Tensor? entity_sums
NearPairs near_pairs(Arguments& in) {
  return {in.matrix_or_none(), in.data_or_none<bool>(), in.data_or_none<float>(), in.data_or_none<float>()};
}

// Tensor? partials, bool add
Partials partials(Arguments& in) {
  const Arguments::Tensor* parts = in.tensor_or_none();
  return {in.data_of<float>(parts), parts ? parts->size(0) : 0, in.flag()};
}

// Tensor? out, Tensor? parts, bool add
Deposit job(Arguments& in) {
  const Arguments::Tensor *out = in.tensor_or_none(), *parts = in.tensor_or_none();
  const bool add = in.flag();
  if (!out || out->numel() == 0) return {};
  return {out->data_ptr(),
          parts->data_ptr(),
          in.dtype_of(out),
          in.dtype_of(parts),
          out->numel(),
          parts->numel() / out->numel(),
          add};
}

// int format, int warps, int step; and for a `whole` one: int blocks, int workspace, int most_terms
FusedShape fused_shape(Arguments& in, bool whole = true) {
  return {Format(in.integer()),     static_cast<int>(in.integer()), static_cast<int>(in.integer()),
          whole ? in.integer() : 0, whole ? in.integer() : 0,       whole ? in.integer() : 0};
}

// Tensor parts, Tensor units
RoundedRows split_rows(Arguments& in) {
  const Matrix parts = in.matrix();
  return {static_cast<uint16_t*>(parts.data), parts.rows, parts.cols / 2, parts.cols, in.data<float>()};
}

int64_t run_loss(int (*launcher)(const LossChunk&, Stream), Arguments& in) {
  const Call call(in);
  return call.run(launcher, LossChunk{chunk(in), in.loss(), in.data_or_none<double>(), in.integer(), in.flag(),
                                      in.flag(), static_cast<float>(in.real()), in.matrix_or_none()});
}

#if defined(KG_CUDA_ON_HOST)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

template <class Op> void list_ops(Op op) {
  op("constants() -> str", [](Arguments&) {
    return shared_constants() + constant("emulated", kEmulated) + constant("segment_scores", kSegmentScores) +
           constant("segment_edges", kSegmentEdges) + constant("screen_tile", kScreenTile) +
           constant("few_queries", kFewQueries) + constant("pull_rows", kPullRows) +
           constant("pull_columns", kPullColumns) + constant("patch_queries", kPatchQueries) +
           constant("patch_entities", kPatchEntities) + constant("formats", kFormatNames) +
           constant("most_fused_width", kMostFusedWidth) + constant("split_rows", kSplitRows);
  });

  op("describe(int error) -> str", [](Arguments& in) { return std::string(error_text(in.integer())); });

  op("check_ids(int device, int stream, Tensor? starts, Tensor? ends, Tensor? ids, int limit, int rows) -> int",
     [](Arguments& in) {
       const Call call(in);
       const IdSets sets = in.id_sets();
       return call.run(check_ids, sets, in.integer());
     });

  op("score(int device, int stream, Tensor queries, Tensor entities, Tensor? bias, int metric, int first_id, "
     "int activation, Tensor(s!) scores) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Slice slice = in.slice();
       return call.run(score, slice, Score{Activation(in.integer()), in.matrix()});
     });

  op("finish_scores(int device, int stream, Tensor values, Tensor? bias, int first_id, int activation, "
     "Tensor(s!) scores) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Chunk values = chunk(in);
       return call.run(finish_scores, values, Score{Activation(in.integer()), in.matrix()});
     });

  op("bce_loss(int device, int stream, Tensor values, Tensor? bias, int first_id, Tensor? starts, Tensor? ends, "
     "Tensor? ids, int limit, float answer, float floor, float scale, Tensor? upstream, Tensor(s!)? sums, "
     "Tensor(v!)? value, Tensor(p!)? partial_sums, int slots, bool first, bool last, float weight, "
     "Tensor(g!)? gradient) -> int",
     [](Arguments& in) { return run_loss(bce_loss, in); });

  op("cross_entropy(int device, int stream, Tensor values, Tensor? bias, int first_id, Tensor? starts, Tensor? ends, "
     "Tensor? ids, int limit, float answer, float floor, float scale, Tensor? upstream, Tensor(s!)? sums, "
     "Tensor(v!)? value, Tensor(p!)? partial_sums, int slots, bool first, bool last, float weight, "
     "Tensor(g!)? gradient) -> int",
     [](Arguments& in) { return run_loss(cross_entropy, in); });

  op("tensor_core_bytes(int device) -> int", [](Arguments& in) { return tensor_core_bytes(in.integer()); });

  op("fused_shared_bytes(int width, int format, int warps, int step) -> int", [](Arguments& in) {
    const int64_t width = in.integer();
    return fused_shared_bytes(width, fused_shape(in, false));
  });

  op("fused_scratch_bytes(Tensor entities, int num_queries, int format, int warps, int step, int blocks, "
     "int workspace, int most_terms) -> int",
     [](Arguments& in) {
       const Matrix entities = in.matrix();
       const int64_t num_queries = in.integer();
       return fused_scratch_bytes(entities, num_queries, fused_shape(in));
     });

  op("fused_loss(int device, int stream, bool softmax, Tensor queries, Tensor entities, Tensor? bias, int first_id, "
     "Tensor? starts, Tensor? ends, Tensor? ids, int limit, float answer, float floor, float scale, Tensor? upstream, "
     "Tensor(s!)? sums, Tensor(v!)? value, Tensor(q!)? d_queries, Tensor(e!)? d_entities, Tensor(b!)? d_bias, "
     "int format, int warps, int step, int blocks, int workspace, int most_terms, Tensor(w!) scratch) -> int",
     [](Arguments& in) {
       const Call call(in);
       return call.run(fused_loss, FusedLoss{in.flag(), in.matrix(), in.matrix(), in.floats_or_none(), in.integer(),
                                             in.loss(), in.gradients(), fused_shape(in), in.data<char>()});
     });

  op("split_rows(int device, int stream, Tensor rows, Tensor(p!) parts, Tensor(u!) units) -> int", [](Arguments& in) {
    const Call call(in);
    const Matrix rows = in.matrix();
    return call.run(round_rows, rows, Floats{}, Format::split, split_rows(in));
  });

  op("split_product(int device, int stream, Tensor left, Tensor parts, Tensor units, bool transposed, Tensor(o!) out, "
     "int count, bool add) -> int",
     [](Arguments& in) {
       const Call call(in);
       return call.run(split_product,
                       SplitProduct{in.matrix(), split_rows(in), in.flag(), in.matrix(), in.integer(), in.flag()});
     });

  op("split_near_pairs(int device, int stream, Tensor queries, Tensor(g!) gradient, Tensor(w!)? near_weights, "
     "Tensor(f!)? flags, Tensor(q!)? query_sums, Tensor(e!)? entity_sums) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Matrix queries = in.matrix(), gradient = in.matrix();
       return call.run(split_near_pairs, queries, gradient, near_pairs(in));
     });

  op("pull_back(int device, int stream, int metric, Tensor queries, Tensor entities, Tensor weights, "
     "Tensor? near_weights, Tensor? flags, Tensor? query_sums, Tensor? entity_sums, Tensor(q!)? d_queries, "
     "bool add_queries, Tensor(e!)? d_entities, bool add_entities) -> int",
     [](Arguments& in) {
       const Call call(in);
       return call.run(pull_back, Pullback{MetricKind(in.integer()), in.matrix(), in.matrix(), in.matrix(),
                                           near_pairs(in), partials(in), partials(in)});
     });

  op("deposit(int device, int stream, float factor, Tensor? device_factor, Tensor(a!)? out_a=None, "
     "Tensor? parts_a=None, bool add_a=False, Tensor(b!)? out_b=None, Tensor? parts_b=None, bool add_b=False, "
     "Tensor(c!)? out_c=None, Tensor? parts_c=None, bool add_c=False) -> int",
     [](Arguments& in) {
       const Call call(in);
       return call.run(deposit,
                       Deposits{static_cast<float>(in.real()), in.data_or_none<float>(), {job(in), job(in), job(in)}});
     });

  op("target_scores(int device, int stream, Tensor queries, Tensor entities, Tensor? bias, int metric, int first_id, "
     "Tensor? starts, Tensor? ends, Tensor? ids, int limit, Tensor(s!) scores) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Slice slice = in.slice();
       const IdSets targets = in.id_sets();
       return call.run(target_scores, slice, targets, in.data<float>());
     });

  op("record_words(int width, int metric) -> int", [](Arguments& in) {
    const int64_t width = in.integer();
    return record_words(width, MetricKind(in.integer()));
  });

  op("prepare(int device, int stream, Tensor rows, Tensor(c!) codes) -> int", [](Arguments& in) {
    const Call call(in);
    const Matrix rows = in.matrix();
    return call.run(prepare, rows, in.data<float>());
  });

  op("rank(int device, int stream, Tensor queries, Tensor entities, Tensor? bias, int metric, int first_id, "
     "Tensor? query_codes, Tensor? entity_codes, Tensor(t!)? exact_tiles, Tensor? starts, Tensor? ends, Tensor? ids, "
     "int limit, Tensor targets, Tensor target_scores, Tensor(c!) counts) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Slice slice = in.slice();
       const Codes screen = codes(in);
       return call.run(rank, slice, screen, in.rank());
     });

  op("offer(int device, int stream, Tensor queries, Tensor entities, Tensor? bias, int metric, int first_id, "
     "Tensor? query_codes, Tensor? entity_codes, Tensor(t!)? exact_tiles, Tensor? starts, Tensor? ends, Tensor? ids, "
     "int limit, int first_row, int k, int capacity, Tensor(k!) keys, Tensor(s!) sizes, Tensor(f!) floors, "
     "Tensor(b!) best) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Slice slice = in.slice();
       const Codes screen = codes(in);
       const IdSets exclude = in.id_sets();
       const int64_t first_row = in.integer();
       const Shortlists lists{slice.num_queries,  in.integer(),        in.integer(),      in.data<uint64_t>(),
                              in.data<int64_t>(), in.data<uint64_t>(), in.data<int64_t>()};
       return call.run(offer, slice, screen, exclude, first_row, lists);
     });

  op("decode(int device, int stream, Tensor best, int first_id, Tensor(s!) scores, Tensor(i!) ids) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Arguments::Tensor* best = in.tensor();
       const int64_t first_id = in.integer();
       float* scores = in.data<float>();
       return call.run(decode, in.data_of<int64_t>(best), best->numel(), first_id, scores, in.data<int64_t>());
     });

  op("aggregate(int device, int stream, Tensor offsets, Tensor neighbours, Tensor? edges, Tensor? factors, Tensor x, "
     "Tensor? weights, Tensor? bias, bool relu, int metric, Tensor? own, Tensor(o!) out, int message, int combination, "
     "float empty, Tensor? seconds, Tensor? second_ids, Tensor? sources, Tensor? source_ids, Tensor? extremes, Tensor? "
     "extreme_ids, Tensor(p!) partials) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Adjacency graph = in.adjacency();
       const Aggregate messages = in.aggregate();
       return call.run(aggregate, graph, messages, in.data<float>());
     });

  op("edge_scores(int device, int stream, Tensor offsets, Tensor neighbours, Tensor? edges, Tensor? factors, "
     "Tensor own, Tensor other, int metric, Tensor(o!) out) -> int",
     [](Arguments& in) {
       const Call call(in);
       const Adjacency graph = in.adjacency();
       return call.run(edge_scores, graph, in.edge_scores());
     });
}

}  // namespace

// For any device, because the host build of the tests passes CPU tensors.
STABLE_TORCH_LIBRARY(kgscore_cuda, library) { list_ops(DefineOp{library}); }
STABLE_TORCH_LIBRARY_IMPL(kgscore_cuda, CompositeExplicitAutograd, library) { list_ops(ImplementOp{library}); }

}  // namespace kgscore::cuda
