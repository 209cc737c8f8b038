// The CPU kernels as torch.ops.kgscore_cpu.*, on torch's stable ABI. kgscore/kernels/cpu.py is their only caller.
//
// The ops fill outputs that Python has allocated. A C++ exception would lose its type on the way to Python, so each op
// returns a Status.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>

#include "../cpu/kernels.h"
#include "arguments.h"

namespace kgscore::cpu {
namespace {

enum Status : int64_t { done, out_of_memory, bad_ids, cancelled };
constexpr const char* kStatusNames = "done out_of_memory bad_ids cancelled";

void on_torch_pool(int64_t count, const std::function<void(int64_t)>& task) {
  if (count == 1) return task(0);
  torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(index);
  });
}

// The ids that must be checked before a kernel reads them.
auto ids_to_check(const Loss& op, const Gradients&) { return std::array{op.labels.answers, op.exclude}; }
auto ids_to_check(const TargetScores& op) { return std::array{op.targets}; }
auto ids_to_check(const Rank& op) { return std::array{op.exclude}; }
auto ids_to_check(const TopK& op) { return std::array{op.exclude}; }

bool ids_fit(const int64_t* ids, int64_t count, const Matrix& table) {
  return !ids || std::all_of(ids, ids + count, [&](int64_t id) { return 0 <= id && id < table.rows; });
}
bool ids_fit(const Lookup& rows) { return ids_fit(rows.ids, rows.count, rows.table); }
bool ids_fit(const QueryMap& op) { return ids_fit(op.entities) && ids_fit(op.relations); }
bool ids_fit(const N3& op) { return ids_fit(op.rows); }
bool ids_fit(const RowUpdate& op) { return ids_fit(op.ids, op.gradient.rows, op.table); }

template <class Kernel, class First, class... Rest>
int64_t run(const Kernels& kernels, const Resources& resources, Kernel kernel, const First& first,
            const Rest&... rest) {
  try {
    if constexpr (requires { ids_to_check(rest...); }) {
      for (const IdSets& sets : ids_to_check(rest...))
        if (!kernels.ids_are_valid(sets, first.num_queries, resources)) return Status::bad_ids;
    } else if constexpr (requires { ids_fit(first); }) {
      if (!ids_fit(first)) return Status::bad_ids;
    }
    (kernels.*kernel)(first, rest..., resources);
    return Status::done;
  } catch (const std::bad_alloc&) {
    return Status::out_of_memory;
  } catch (const Cancelled&) {
    return Status::cancelled;
  }
}

const std::string kRoundableSlice = kSlice + "bool may_round, ";
Slice roundable_slice(Arguments& in) {
  Slice slice = in.slice();
  slice.may_round = in.flag();
  return slice;
}

const std::string kScreen = "int screening, Tensor? codes, ";
template <class Ranking> Ranking with_screen(Ranking op, Arguments& in) {
  op.screen = {Screening(in.integer()), in.data_or_none<float>()};
  return op;
}

template <class Op> void list_ops(Op op) {
  op("constants() -> str", [](Arguments&) {
    return shared_constants() + constant("instruction_sets", kIsaNames) + constant("statuses", kStatusNames) +
           constant("queries_in_one_pass", kQueriesInOnePass);
  });
  op("supports(int isa) -> bool", [](Arguments& in) { return kernels_for(Isa(in.integer())) != nullptr; });
  op("has_bfloat16_products(int isa) -> bool",
     [](Arguments& in) { return kernels_for(Isa(in.integer()))->has_bfloat16_products(); });
  op("screened_queries() -> int", [](Arguments&) { return screened_queries.load(); });
  op("prepared_size(int isa, Tensor entities, int metric) -> int", [](Arguments& in) {
    const Kernels* kernels = kernels_for(Isa(in.integer()));
    const Matrix entities = in.matrix();
    return kernels->prepared_size(entities.rows, entities.cols, MetricKind(in.integer()));
  });

  // Defines a kernel's op. `Read` gives a tuple of the kernel and its arguments, in braces, which fix their order.
  auto kernel = [&]<class Read>(const char* name, const std::string& arguments, Read) {
    op(schema_of(name, "int isa, int workspace, Tensor? cancel, " + arguments), [](Arguments& in) {
      const Kernels& kernels = *kernels_for(Isa(in.integer()));
      const Resources resources{torch::stable::get_num_threads(), in.integer(), on_torch_pool, in.data_or_none<bool>()};
      return std::apply([&](const auto&... call) { return run(kernels, resources, call...); }, Read()(in));
    });
  };
  using std::tuple;
  kernel("score", kRoundableSlice + kScore,
         [](Arguments& in) { return tuple{&Kernels::score, roundable_slice(in), in.score()}; });
  kernel("score_backward", kRoundableSlice + "int activation, Tensor? scores, Tensor upstream, " + kGradients,
         [](Arguments& in) {
           return tuple{&Kernels::score_backward, roundable_slice(in),
                        ScoreBackward{Activation(in.integer()), in.matrix_or_none(), in.matrix(), in.gradients()}};
         });
  kernel("bce_loss", kRoundableSlice + kLoss + kGradients,
         [](Arguments& in) { return tuple{&Kernels::bce_loss, roundable_slice(in), in.loss(), in.gradients()}; });
  kernel("cross_entropy", kRoundableSlice + kLoss + kGradients,
         [](Arguments& in) { return tuple{&Kernels::cross_entropy, roundable_slice(in), in.loss(), in.gradients()}; });
  kernel("target_scores", kSlice + kTargetScores,
         [](Arguments& in) { return tuple{&Kernels::target_scores, in.slice(), in.target_scores()}; });
  kernel("rank", kSlice + kRank + kScreen,
         [](Arguments& in) { return tuple{&Kernels::rank, in.slice(), with_screen(in.rank(), in)}; });
  kernel("topk", kSlice + kIdSets + "Tensor(s!) scores, Tensor(i!) best, " + kScreen, [](Arguments& in) {
    const auto [slice, exclude, scores] = tuple{in.slice(), in.id_sets(), in.matrix()};
    const TopK topk{scores.cols, exclude, static_cast<float*>(scores.data), in.data<int64_t>()};
    return tuple{&Kernels::topk, slice, with_screen(topk, in)};
  });
  kernel("prepare", "Tensor entities, int metric, Tensor(c!) codes", [](Arguments& in) {
    return tuple{&Kernels::prepare, in.matrix(), MetricKind(in.integer()), in.data<float>()};
  });
  kernel("aggregate", kAdjacency + kAggregate,
         [](Arguments& in) { return tuple{&Kernels::aggregate, in.adjacency(), in.aggregate()}; });
  kernel("edge_scores", kAdjacency + kEdgeScores,
         [](Arguments& in) { return tuple{&Kernels::edge_scores, in.adjacency(), in.edge_scores()}; });
  kernel("query_map", kQueryMap, [](Arguments& in) { return tuple{&Kernels::query_map, in.query_map()}; });
  kernel("n3", kN3, [](Arguments& in) { return tuple{&Kernels::n3, in.n3()}; });
  kernel("update_rows", kRowUpdate, [](Arguments& in) { return tuple{&Kernels::update_rows, in.row_update()}; });
}

}  // namespace

STABLE_TORCH_LIBRARY(kgscore_cpu, library) { list_ops(DefineOp{library}); }
STABLE_TORCH_LIBRARY_IMPL(kgscore_cpu, CompositeExplicitAutograd, library) { list_ops(ImplementOp{library}); }

}  // namespace kgscore::cpu
