// Reads an op's arguments from torch's stable ABI as the kernels' views, and defines ops that do so.
// Python has checked every shape, dtype and device.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "../views.h"

namespace kgscore {

// Runs of arguments that several schemas share. Each has a method of Arguments that reads it.
const std::string kSlice = "Tensor queries, Tensor entities, Tensor? bias, int metric, int first_id, ";
const std::string kIdSets = "Tensor? starts, Tensor? ends, Tensor? ids, int limit, ";
const std::string kLoss =
    kIdSets + "float answer, float smoothing, Tensor? exclude_starts, Tensor? exclude_ends, Tensor? exclude_ids, " +
    "Tensor? weights, float scale, bool is_mean, Tensor? upstream, Tensor(s!)? sums, int ignore_index, " +
    "Tensor(v!)? value, Tensor(f!)? mean_factor, ";
const std::string kGradients = "Tensor(q!)? d_queries, Tensor(e!)? d_entities, Tensor(b!)? d_bias, ";
const std::string kTargetScores = kIdSets + "Tensor(s!) scores, ";
const std::string kScore = "int activation, Tensor(s!) scores, ";
const std::string kRank = kIdSets + "Tensor targets, Tensor target_scores, Tensor(c!) counts, ";
const std::string kAdjacency = "Tensor offsets, Tensor neighbours, Tensor? edges, Tensor? factors, ";
const std::string kAggregate =
    "Tensor x, Tensor? weights, Tensor? bias, bool relu, int metric, Tensor? node_rows, Tensor(o!) out, int message, "
    "int combination, float empty, Tensor? seconds, Tensor? second_ids, Tensor? sources, Tensor? source_ids, "
    "Tensor? extremes, Tensor? extreme_ids, ";
const std::string kEdgeScores = "Tensor node_rows, Tensor neighbour_rows, int metric, Tensor(o!) out, ";
const std::string kQueryMap =
    "Tensor entities, int entity_layout, Tensor anchors, Tensor(e!)? d_entities, Tensor relations, "
    "int relation_layout, Tensor relation_ids, Tensor(r!)? d_relations, int message, bool inverts, int layout, "
    "Tensor(q!) queries, ";
const std::string kN3 =
    "Tensor table, int layout, Tensor ids, Tensor(g!)? gradient, bool is_complex, Tensor(s!)? sums, Tensor? upstream, ";
const std::string kRowUpdate =
    "Tensor(t!) table, Tensor? ids, Tensor? order, Tensor gradient, int optimizer, Tensor(s!) squares, "
    "Tensor(m!)? means, float sign, float step, float eps, float mean_rate, float square_rate, ";

// The schema of an op that returns a status. A comma after the last argument is dropped.
inline std::string schema_of(const std::string& name, const std::string& arguments) {
  return name + "(" + arguments.substr(0, arguments.find_last_not_of(", ") + 1) + ") -> int";
}

// Each method reads the next arguments, in the schema's order. Call the methods in separate statements or inside
// braces, because C++ evaluates a function's arguments in no fixed order. A method that ends in `_or_none` reads a
// `Tensor?`, and gives an empty view for None.
class Arguments {
 public:
  using Tensor = torch::stable::Tensor;

  Arguments(StableIValue* stack, uint64_t count) : next_(stack), end_(stack + count) { tensors_.reserve(count); }

  bool all_taken() const { return next_ == end_; }

  int64_t integer() { return take<int64_t>(); }
  double real() { return take<double>(); }
  bool flag() { return take<bool>(); }

  // The tensors stay alive until the op returns, because the dispatcher may have made them for this call alone.
  const Tensor* tensor() { return &tensors_.emplace_back(take<Tensor>()); }
  const Tensor* tensor_or_none() {
    auto tensor = take<std::optional<Tensor>>();
    return tensor ? &tensors_.emplace_back(std::move(*tensor)) : nullptr;
  }

  template <class T> static T* data_of(const Tensor* tensor) {
    return tensor ? static_cast<T*>(tensor->data_ptr()) : nullptr;
  }
  template <class T> T* data() { return data_of<T>(tensor()); }
  template <class T> T* data_or_none() { return data_of<T>(tensor_or_none()); }

  static Dtype dtype_of(const Tensor* tensor) {
    using torch::headeronly::ScalarType;
    const ScalarType type = tensor->scalar_type();
    return type == ScalarType::Float ? Dtype::float32 : type == ScalarType::Half ? Dtype::float16 : Dtype::bfloat16;
  }

  Matrix matrix() { return matrix_of(tensor()); }
  Matrix matrix_or_none() { return matrix_of(tensor_or_none()); }

  // A tensor with no axes stands for the same value in every place.
  Floats floats_or_none() {
    const Tensor* values = tensor_or_none();
    return {data_of<float>(values), values && values->dim() ? values->stride(0) : 0};
  }

  Slice slice() {
    const Tensor* queries = tensor();
    return {data_of<float>(queries), queries->size(0), matrix(), floats_or_none(), MetricKind(integer()), integer()};
  }

  // The table's size follows the three tensors, unless it is given.
  IdSets id_sets(std::optional<int64_t> limit = {}) {
    const int64_t *starts = data_or_none<int64_t>(), *ends = data_or_none<int64_t>();
    const Tensor* ids = tensor_or_none();
    return {starts, ends, data_of<int64_t>(ids), ids ? ids->numel() : 0, limit ? *limit : integer()};
  }

  Loss loss() {
    const Labels labels{id_sets(), real(), real()};
    Loss op{labels,
            id_sets(labels.answers.limit),
            data_or_none<float>(),
            real(),
            flag(),
            floats_or_none(),
            data_or_none<double>(),
            {}};
    op.labels.answers.ignores = !labels.answers.starts, op.labels.answers.ignored_id = integer();
    const Tensor* value = tensor_or_none();
    op.value = {data_of<float>(value), value && value->dim() > 0, data_or_none<float>()};
    return op;
  }

  Score score() { return {Activation(integer()), matrix()}; }
  TargetScores target_scores() { return {id_sets(), data<float>()}; }
  Gradients gradients() { return {data_or_none<float>(), matrix_or_none(), data_or_none<float>()}; }

  Rank rank() {
    const IdSets exclude = id_sets();
    return {data<int64_t>(), data<float>(), exclude, data<int64_t>()};
  }

  Adjacency adjacency() {
    const Tensor *offsets = tensor(), *neighbours = tensor();
    return {offsets->size(0) - 1,         neighbours->size(0),     data_of<int64_t>(offsets),
            data_of<int32_t>(neighbours), data_or_none<int32_t>(), data_or_none<float>()};
  }

  Aggregate aggregate() {
    Aggregate op{stack_of(tensor()),
                 data_or_none<float>(),
                 data_or_none<float>(),
                 flag(),
                 MetricKind(integer()),
                 matrix_or_none(),
                 stack_of(tensor()),
                 MessageKind(integer()),
                 Combination(integer()),
                 float(real()),
                 {}};
    for (EdgeRows& rows : op.extra) rows = {stack_of(tensor_or_none()), data_or_none<int32_t>()};
    return op;
  }

  EdgeScores edge_scores() { return {matrix(), matrix(), MetricKind(integer()), data<float>()}; }

  Lookup lookup() {
    const auto [table, layout, ids] = std::tuple{matrix(), Layout(integer()), tensor()};
    return {table, layout, data_of<int64_t>(ids), ids->numel(), matrix_or_none()};
  }

  QueryMap query_map() { return {lookup(), lookup(), MessageKind(integer()), flag(), Layout(integer()), matrix()}; }
  N3 n3() { return {lookup(), flag(), data_or_none<float>(), data_or_none<float>()}; }

  RowUpdate row_update() {
    auto number = [&] { return static_cast<float>(real()); };
    return {matrix(),
            data_or_none<int64_t>(),
            data_or_none<int64_t>(),
            matrix(),
            Optimizer(integer()),
            data<float>(),
            data_or_none<float>(),
            number(),
            number(),
            number(),
            number(),
            number()};
  }

 private:
  template <class T> T take() {
    if (all_taken()) throw std::logic_error("a kgscore op reads more arguments than its schema has");
    return torch::stable::detail::to<T>(*next_++);
  }

  static Matrix matrix_of(const Tensor* tensor, int first_axis = 0) {
    if (!tensor) return {};
    const int64_t cols = tensor->size(first_axis + 1);
    return {tensor->data_ptr(),         dtype_of(tensor),
            tensor->size(first_axis),   cols,
            tensor->stride(first_axis), cols > 1 ? tensor->stride(first_axis + 1) : 1};
  }

  static BatchedMatrix stack_of(const Tensor* tensor) {
    if (!tensor || tensor->dim() == 2) return {matrix_of(tensor)};
    return {matrix_of(tensor, 1), tensor->size(0), tensor->stride(0)};
  }

  StableIValue *next_, *end_;
  std::vector<Tensor> tensors_;
};

// Torch registers a library's schemas and its implementations in two separate blocks. A bindings file lists its ops
// once, as calls of op(schema, lambda), and runs that list with DefineOp and then with ImplementOp.
using Library = torch::stable::detail::StableLibrary;

struct DefineOp {
  Library& library;
  template <class Body> void operator()(const std::string& schema, Body) const { library.def(schema.c_str()); }
};

struct ImplementOp {
  Library& library;
  template <class Body> void operator()(std::string schema, Body) const {
    library.impl(schema.substr(0, schema.find('(')).c_str(), [](StableIValue* stack, uint64_t count, uint64_t) {
      Arguments in(stack, count);
      const auto result = Body()(in);
      if (!in.all_taken()) throw std::logic_error("a kgscore op reads fewer arguments than its schema has");
      stack[0] = torch::stable::detail::from(result);
    });
  }
};

// `constants()` returns text with a line for each constant: its name, then its value or the names of an enum's values.
inline std::string constant(const char* name, const std::string& words) { return name + (" " + words + "\n"); }
inline std::string constant(const char* name, int64_t value) { return constant(name, std::to_string(value)); }

inline std::string shared_constants() {
  return constant("metrics", kMetricNames) + constant("activations", kActivationNames) +
         constant("screenings", kScreeningNames) + constant("codes_version", kCodesVersion) +
         constant("softmax_sums", kSoftmaxSums) + constant("messages", kMessageNames) +
         constant("combinations", kCombinationNames) + constant("layouts", kLayoutNames) +
         constant("optimizers", kOptimizerNames);
}

}  // namespace kgscore
