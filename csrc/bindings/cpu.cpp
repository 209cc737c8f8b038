// The CPU kernels as torch.ops.kgscore_cpu.*, on torch's stable ABI. kgscore/kernels/cpu.py is their only caller.
//
// They fill outputs that Python has allocated. An exception would lose its type on the way out, so each returns a
// Status.
#include <torch/csrc/stable/ops.h>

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

// The first three arguments of every kernel: int isa, int workspace, Tensor? cancel
class Call {
 public:
  explicit Call(Arguments& in)
      : kernels_(*kernels_for(Isa(in.integer()))),
        resources_{torch::stable::get_num_threads(), in.integer(), on_torch_pool, in.data_or_none<bool>()} {}

  // Makes `run` check these ids first, and refuse them if they are out of order or out of range.
  Call& checking(const IdSets& sets, const Slice& slice) { return ids_ = sets, id_rows_ = slice.num_queries, *this; }

  template <class Kernel, class... Views> int64_t run(Kernel Kernels::* kernel, const Views&... views) const {
    try {
      if (!kernels_.ids_are_valid(ids_, id_rows_, resources_)) return Status::bad_ids;
      (kernels_.*kernel)(views..., resources_);
      return Status::done;
    } catch (const std::bad_alloc&) {
      return Status::out_of_memory;
    } catch (const Cancelled&) {
      return Status::cancelled;
    }
  }

 private:
  const Kernels& kernels_;
  Resources resources_;
  IdSets ids_;
  int64_t id_rows_ = 0;
};

// int screening, Tensor? codes
Screen screen(Arguments& in) { return {Screening(in.integer()), in.data_or_none<float>()}; }

// A slice, then: bool may_round
Slice roundable_slice(Arguments& in) {
  Slice slice = in.slice();
  slice.may_round = in.flag();
  return slice;
}

template <class Kernel> int64_t run_loss(Kernel kernel, Arguments& in) {
  Call call(in);
  const Slice slice = roundable_slice(in);
  const Loss loss = in.loss();
  const Gradients out = in.gradients();
  return call.checking(loss.labels.answers, slice).run(kernel, slice, loss, out);
}

template <class Op> void list_ops(Op op) {
  op("constants() -> str", [](Arguments&) {
    return shared_constants() + constant("instruction_sets", kIsaNames) + constant("statuses", kStatusNames);
  });

  op("supports(int isa) -> bool", [](Arguments& in) { return kernels_for(Isa(in.integer())) != nullptr; });

  op("has_bfloat16_products(int isa) -> bool",
     [](Arguments& in) { return kernels_for(Isa(in.integer()))->has_bfloat16_products(); });

  op("screened_queries() -> int", [](Arguments&) { return screened_queries.load(); });

  op("score(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, int metric, "
     "int first_id, bool may_round, int activation, Tensor(s!) scores) -> int",
     [](Arguments& in) {
       Call call(in);
       const Slice slice = roundable_slice(in);
       return call.run(&Kernels::score, slice, Score{Activation(in.integer()), in.matrix()});
     });

  op("score_backward(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, "
     "int metric, int first_id, bool may_round, int activation, Tensor? scores, Tensor upstream, Tensor(q!)? "
     "d_queries, "
     "Tensor(e!)? d_entities, Tensor(b!)? d_bias) -> int",
     [](Arguments& in) {
       Call call(in);
       const Slice slice = roundable_slice(in);
       const ScoreBackward backward{Activation(in.integer()), in.matrix_or_none(), in.matrix(), in.gradients()};
       return call.run(&Kernels::score_backward, slice, backward);
     });

  op("bce_loss(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, int metric, "
     "int first_id, bool may_round, Tensor? starts, Tensor? ends, Tensor? ids, int limit, float answer, float floor, "
     "float scale, "
     "Tensor? upstream, Tensor(s!)? sums, Tensor(v!)? value, Tensor(q!)? d_queries, Tensor(e!)? d_entities, "
     "Tensor(b!)? d_bias) -> int",
     [](Arguments& in) { return run_loss(&Kernels::bce_loss, in); });

  op("cross_entropy(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, "
     "int metric, int first_id, bool may_round, Tensor? starts, Tensor? ends, Tensor? ids, int limit, float answer, "
     "float floor, "
     "float scale, Tensor? upstream, Tensor(s!)? sums, Tensor(v!)? value, Tensor(q!)? d_queries, "
     "Tensor(e!)? d_entities, Tensor(b!)? d_bias) -> int",
     [](Arguments& in) { return run_loss(&Kernels::cross_entropy, in); });

  op("target_scores(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, "
     "int metric, int first_id, Tensor? starts, Tensor? ends, Tensor? ids, int limit, Tensor(s!) scores) -> int",
     [](Arguments& in) {
       Call call(in);
       const Slice slice = in.slice();
       const IdSets targets = in.id_sets();
       const TargetScores scores{targets.ids, in.data<float>()};
       return call.checking(targets, slice).run(&Kernels::target_scores, slice, scores);
     });

  op("rank(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, int metric, "
     "int first_id, Tensor? starts, Tensor? ends, Tensor? ids, int limit, Tensor targets, Tensor target_scores, "
     "Tensor(c!) counts, int screening, Tensor? codes) -> int",
     [](Arguments& in) {
       Call call(in);
       const Slice slice = in.slice();
       Rank rank = in.rank();
       rank.screen = screen(in);
       return call.checking(rank.exclude, slice).run(&Kernels::rank, slice, rank);
     });

  op("topk(int isa, int workspace, Tensor? cancel, Tensor queries, Tensor entities, Tensor? bias, int metric, "
     "int first_id, Tensor? starts, Tensor? ends, Tensor? ids, int limit, Tensor(s!) scores, Tensor(i!) best, "
     "int screening, Tensor? codes) -> int",
     [](Arguments& in) {
       Call call(in);
       const Slice slice = in.slice();
       const IdSets exclude = in.id_sets();
       const Matrix scores = in.matrix();
       const TopK topk{scores.cols, exclude, static_cast<float*>(scores.data), in.data<int64_t>(), screen(in)};
       return call.checking(exclude, slice).run(&Kernels::topk, slice, topk);
     });

  op("prepared_size(int isa, Tensor entities, int metric) -> int", [](Arguments& in) {
    const Kernels* kernels = kernels_for(Isa(in.integer()));
    const Matrix entities = in.matrix();
    return kernels->prepared_size(entities.rows, entities.cols, MetricKind(in.integer()));
  });

  op("prepare(int isa, int workspace, Tensor? cancel, Tensor entities, int metric, Tensor(c!) codes) -> int",
     [](Arguments& in) {
       Call call(in);
       const Matrix entities = in.matrix();
       const auto metric = MetricKind(in.integer());
       return call.run(&Kernels::prepare, entities, metric, in.data<float>());
     });

  op("aggregate(int isa, int workspace, Tensor? cancel, Tensor offsets, Tensor neighbours, Tensor? edges, Tensor? "
     "factors, Tensor x, Tensor? weights, Tensor? bias, bool relu, int metric, Tensor? own, Tensor(o!) out, int "
     "message, int combination, float empty, Tensor? seconds, Tensor? second_ids, Tensor? sources, Tensor? source_ids, "
     "Tensor? extremes, Tensor? extreme_ids) -> int",
     [](Arguments& in) {
       Call call(in);
       const Adjacency graph = in.adjacency();
       return call.run(&Kernels::aggregate, graph, in.aggregate());
     });

  op("edge_scores(int isa, int workspace, Tensor? cancel, Tensor offsets, Tensor neighbours, Tensor? edges, "
     "Tensor? factors, Tensor own, Tensor other, int metric, Tensor(o!) out) -> int",
     [](Arguments& in) {
       Call call(in);
       const Adjacency graph = in.adjacency();
       return call.run(&Kernels::edge_scores, graph, in.edge_scores());
     });
}

}  // namespace

STABLE_TORCH_LIBRARY(kgscore_cpu, library) { list_ops(DefineOp{library}); }
STABLE_TORCH_LIBRARY_IMPL(kgscore_cpu, CompositeExplicitAutograd, library) { list_ops(ImplementOp{library}); }

}  // namespace kgscore::cpu
