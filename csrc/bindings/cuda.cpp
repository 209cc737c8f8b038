// The CUDA launchers as torch.ops.kgscore_cuda.*, on torch's stable ABI. kgscore/kernels/cuda is their only caller.
//
// Python passes torch's current stream as an integer, so this file needs nothing from a CUDA build of torch. Each
// launcher's op returns a cudaError_t.
#include "../cuda/kernels.h"
#include "arguments.h"

namespace kgscore::cuda {
namespace {

const std::string kChunk = "Tensor values, Tensor? bias, int first_id, ";
ScoreChunk chunk(Arguments& in) { return {in.matrix(), in.floats_or_none(), in.integer()}; }

const std::string kLossChunk = kChunk + kLoss + "Tensor(p!)? partial_sums, int slots, bool first, bool last, " +
                               "float weight, Tensor(g!)? gradient, ";
LossChunk loss_chunk(Arguments& in) {
  return {chunk(in), in.loss(), in.data_or_none<double>(), in.integer(),
          in.flag(), in.flag(), float(in.real()),          in.matrix_or_none()};
}

const std::string kCodes = "Tensor? query_codes, Tensor? entity_codes, Tensor(t!)? exact_tiles, ";
Codes codes(Arguments& in) { return {in.data_or_none<float>(), in.data_or_none<float>(), in.data_or_none<bool>()}; }

const std::string kShortlists =
    "int k, int capacity, Tensor(k!) keys, Tensor(s!) sizes, Tensor(f!) thresholds, Tensor(b!) best, ";
Shortlists shortlists(Arguments& in) {
  return {in.integer(), in.integer(), in.data<uint64_t>(), in.data<int64_t>(), in.data<uint64_t>(), in.data<int64_t>()};
}

const std::string kNearPairs =
    "Tensor(w!)? near_weights, Tensor(f!)? flags, Tensor(r!)? query_sums, Tensor(c!)? entity_sums, ";
NearPairs near_pairs(Arguments& in) {
  return {in.matrix_or_none(), in.data_or_none<bool>(), in.data_or_none<float>(), in.data_or_none<float>()};
}

// Tensor? partials, bool add
Partials partials(Arguments& in) {
  const Arguments::Tensor* parts = in.tensor_or_none();
  return {in.data_of<float>(parts), parts ? parts->size(0) : 0, in.flag()};
}

// Tensor? out, Tensor? parts, bool add
PartialsJob job(Arguments& in) {
  const Arguments::Tensor *out = in.tensor_or_none(), *parts = in.tensor_or_none();
  const bool add = in.flag();
  const int64_t count = out ? out->numel() : 0;
  auto flat = [&](auto* x) { return Matrix{x->data_ptr(), in.dtype_of(x), x->numel() / count, count, count}; };
  return count ? PartialsJob{flat(out), flat(parts), add} : PartialsJob{};
}

const std::string kFusedShape = "int format, int warps, int step, int blocks, int workspace, int max_terms, ";
FusedShape fused_shape(Arguments& in) {
  return {Format(in.integer()), int(in.integer()), int(in.integer()), in.integer(), in.integer(), in.integer()};
}

// Tensor parts, Tensor row_scales
RoundedRows split_rows(Arguments& in) {
  const Matrix parts = in.matrix();
  return {static_cast<uint16_t*>(parts.data), parts.rows, parts.cols / 2, parts.cols, in.data<float>()};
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
           constant("few_queries", kFewQueries) + constant("backward_rows", kBackwardRows) +
           constant("backward_columns", kBackwardColumns) + constant("patch_queries", kPatchQueries) +
           constant("patch_entities", kPatchEntities) + constant("formats", kFormatNames) +
           constant("max_fused_width", kMaxFusedWidth) + constant("split_rows", kSplitRows);
  });
  op("error_text(int error) -> str", [](Arguments& in) { return std::string(error_text(in.integer())); });
  op("tensor_core_bytes(int device) -> int", [](Arguments& in) { return tensor_core_bytes(in.integer()); });

  using std::tuple;
  op("fused_shared_bytes(int width, int format, int warps, int step) -> int", [](Arguments& in) {
    const int64_t width = in.integer();
    return fused_shared_bytes(width, {Format(in.integer()), int(in.integer()), int(in.integer())});
  });
  op(schema_of("fused_scratch_bytes", "Tensor entities, int num_queries, " + kFusedShape),
     [](Arguments& in) { return std::apply(fused_scratch_bytes, tuple{in.matrix(), in.integer(), fused_shape(in)}); });
  op("record_words(int width, int metric) -> int",
     [](Arguments& in) { return std::apply(record_words, tuple{in.integer(), MetricKind(in.integer())}); });

  // Defines a launcher's op. `Read` gives a tuple of the launcher and its arguments, in braces, which fix their order.
  auto launcher = [&]<class Read>(const char* name, const std::string& arguments, Read) {
    op(schema_of(name, "int device, int stream, " + arguments), [](Arguments& in) -> int64_t {
      const int device = in.integer();
      const auto stream = reinterpret_cast<Stream>(in.integer());
      try {
        // The runtime is linked statically, so it must be told the device even though torch's copy knows it.
        std::apply([&](auto launch, const auto&... views) { use_device(device), launch(views..., stream); },
                   Read()(in));
        return 0;
      } catch (const Failure& failure) {
        return failure.error;
      }
    });
  };
  launcher("check_ids", kIdSets + "int rows",
           [](Arguments& in) { return tuple{&check_ids, in.id_sets(), in.integer()}; });
  launcher("score", kSlice + kScore, [](Arguments& in) { return tuple{&score, in.slice(), in.score()}; });
  launcher("finish_scores", kChunk + kScore,
           [](Arguments& in) { return tuple{&finish_scores, chunk(in), in.score()}; });
  launcher("bce_loss", kLossChunk, [](Arguments& in) { return tuple{&bce_loss, loss_chunk(in)}; });
  launcher("cross_entropy", kLossChunk, [](Arguments& in) { return tuple{&cross_entropy, loss_chunk(in)}; });
  launcher("fused_loss",
           "bool softmax, Tensor queries, Tensor entities, Tensor? bias, int first_id, " + kLoss + kGradients +
               kFusedShape + "Tensor(w!) scratch",
           [](Arguments& in) {
             return tuple{&fused_loss, FusedLoss{in.flag(), in.matrix(), in.matrix(), in.floats_or_none(), in.integer(),
                                                 in.loss(), in.gradients(), fused_shape(in), in.data<char>()}};
           });
  launcher("split_rows", "Tensor rows, Tensor(p!) parts, Tensor(u!) row_scales",
           [](Arguments& in) { return tuple{&round_rows, in.matrix(), Floats{}, Format::split, split_rows(in)}; });
  launcher("split_product",
           "Tensor left, Tensor parts, Tensor row_scales, bool transposed, Tensor(o!) out, int count, bool add",
           [](Arguments& in) {
             return tuple{&split_product,
                          SplitProduct{in.matrix(), split_rows(in), in.flag(), in.matrix(), in.integer(), in.flag()}};
           });
  launcher("split_near_pairs", "Tensor queries, Tensor(g!) gradient, " + kNearPairs,
           [](Arguments& in) { return tuple{&split_near_pairs, in.matrix(), in.matrix(), near_pairs(in)}; });
  launcher("distance_backward",
           "int metric, Tensor queries, Tensor entities, Tensor weights, " + kNearPairs +
               "Tensor(q!)? d_queries, bool add_queries, Tensor(e!)? d_entities, bool add_entities",
           [](Arguments& in) {
             return tuple{&distance_backward,
                          DistanceBackward{MetricKind(in.integer()), in.matrix(), in.matrix(), in.matrix(),
                                           near_pairs(in), partials(in), partials(in)}};
           });
  launcher("reduce_partials",
           "float factor, Tensor? device_factor, Tensor? second_factor, "
           "Tensor(a!)? out_a=None, Tensor? parts_a=None, bool add_a=False, "
           "Tensor(b!)? out_b=None, Tensor? parts_b=None, bool add_b=False, "
           "Tensor(c!)? out_c=None, Tensor? parts_c=None, bool add_c=False",
           [](Arguments& in) {
             return tuple{&reduce_partials, ReducePartials{float(in.real()),
                                                           {in.data_or_none<float>(), in.data_or_none<float>()},
                                                           {job(in), job(in), job(in)}}};
           });
  launcher("target_scores", kSlice + kTargetScores,
           [](Arguments& in) { return tuple{&target_scores, in.slice(), in.target_scores()}; });
  launcher("prepare", "Tensor rows, Tensor(c!) codes",
           [](Arguments& in) { return tuple{&prepare, in.matrix(), in.data<float>()}; });
  launcher("rank", kSlice + kCodes + kRank,
           [](Arguments& in) { return tuple{&rank, in.slice(), codes(in), in.rank()}; });
  launcher("topk_append", kSlice + kCodes + kIdSets + "int first_row, " + kShortlists, [](Arguments& in) {
    return tuple{&topk_append, in.slice(), codes(in), in.id_sets(), in.integer(), shortlists(in)};
  });
  launcher("topk_decode", "Tensor best, int first_id, Tensor(s!) scores, Tensor(i!) ids", [](Arguments& in) {
    const Arguments::Tensor* best = in.tensor();
    return tuple{&topk_decode, in.data_of<int64_t>(best), best->numel(),
                 in.integer(), in.data<float>(),          in.data<int64_t>()};
  });
  launcher("aggregate", kAdjacency + kAggregate + "Tensor(p!) partials",
           [](Arguments& in) { return tuple{&aggregate, in.adjacency(), in.aggregate(), in.data<float>()}; });
  launcher("edge_scores", kAdjacency + kEdgeScores,
           [](Arguments& in) { return tuple{&edge_scores, in.adjacency(), in.edge_scores()}; });
  launcher("query_map", kQueryMap, [](Arguments& in) { return tuple{&query_map, in.query_map()}; });
  launcher("n3", kN3, [](Arguments& in) { return tuple{&n3, in.n3()}; });
  launcher("update_rows", kRowUpdate, [](Arguments& in) { return tuple{&update_rows, in.row_update()}; });
  launcher("join_candidates",
           "Tensor answers, Tensor drawn, Tensor corrections, Tensor(i!) ids, Tensor(p!) places, Tensor(b!) bias",
           [](Arguments& in) {
             const auto [answers, drawn, corrections] = tuple{in.tensor(), in.tensor(), in.tensor()};
             return tuple{&join_candidates,
                          Candidates{in.data_of<int64_t>(answers), in.data_of<int64_t>(drawn), answers->numel(),
                                     drawn->numel(), in.data_of<float>(corrections), corrections->numel(),
                                     in.data<int64_t>(), in.data<int64_t>(), in.data<float>()}};
           });
}

}  // namespace

// The ops are registered for every device, because the tests' host build passes CPU tensors.
STABLE_TORCH_LIBRARY(kgscore_cuda, library) { list_ops(DefineOp{library}); }
STABLE_TORCH_LIBRARY_IMPL(kgscore_cuda, CompositeExplicitAutograd, library) { list_ops(ImplementOp{library}); }

}  // namespace kgscore::cuda
