// What the bindings hand to a kernel: borrowed views of tensors, with no torch types. Strides count elements.
#pragma once

#include <cstdint>

namespace kgscore {

enum class Dtype { float32, bfloat16, float16 };

// Python learns each enum's values from the list of names beside it.
enum class MetricKind { dot, l1, l2, modulus };
constexpr const char* kMetricNames = "dot l1 l2 modulus";

enum class Activation { none, sigmoid, tanh };
constexpr const char* kActivationNames = "none sigmoid tanh";

// Whether rank and top-k decide most pairs on coarse copies of the rows.
enum class Screening { never, automatic, always };
constexpr const char* kScreeningNames = "never automatic always";

// Raise this when the layout or the meaning of any backend's codes changes. An exported program may hold old ones.
constexpr int kCodesVersion = 1;

struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t rows = 0, cols = 0;
  int64_t row_stride = 0, col_stride = 1;
};

// One float per row or entity. A stride of 0 repeats a single value.
struct Floats {
  const float* data = nullptr;
  int64_t stride = 1;
};

// The queries against one slice of the entity table. Ids are global: row i of `entities` is entity `first_id + i`.
struct Slice {
  const float* queries;  // contiguous [num_queries, entities.cols]
  int64_t num_queries;
  Matrix entities;
  Floats bias;  // optional
  MetricKind metric;
  int64_t first_id;
  bool may_round = false;  // whether the CPU may round both sides, and the scores' gradient, to bfloat16
};

// Ascending, distinct ids for each query: ids[starts[row]:ends[row]]. Without `starts` a query has the one id
// ids[row], and without `ids` it has none.
struct IdSets {
  const int64_t* starts = nullptr;
  const int64_t* ends = nullptr;
  const int64_t* ids = nullptr;
  int64_t num_ids = 0, limit = 0;  // for the check: the length of `ids`, and the size of the whole table
};

// The label of a pair is `answer + floor` for an answer of its query and `floor` for any other entity. Cross-entropy
// shares `answer` out equally among a query's answers, and gives a query that has none no labels at all.
struct Labels {
  IdSets answers;
  double answer, floor;
};

// Outputs, each null when it is not wanted.
struct Gradients {
  float* queries = nullptr;  // contiguous, like Slice::queries
  Matrix entities;
  float* bias = nullptr;
};

// The doubles that cross-entropy keeps for each query: the SoftmaxSums of math/losses.h.
constexpr int kSoftmaxSums = 4;

// Where the loss goes: each query's own, or their sum times Loss::scale.
struct LossValue {
  float* data = nullptr;  // optional
  bool per_query = false;
};

struct Loss {
  Labels labels;
  double scale;     // each query's weight in the result
  Floats upstream;  // a further weight on each query's gradient. Only a backward pass has it.
  // Cross-entropy's [B, kSoftmaxSums]. A forward pass fills them if they are there. A backward pass reads them, and
  // they may then cover other slices too.
  double* sums;
  LossValue value;
};

struct Score {
  Activation activation;
  Matrix scores;  // [B, N], unit column stride
};

struct ScoreBackward {
  Activation activation;
  Matrix scores;  // the forward's output; read only under an activation
  Matrix upstream;
  Gradients gradients;
};

// Writes the score of each query whose target lies in the slice.
struct TargetScores {
  IdSets targets;  // one id for each query
  float* scores;
};

struct Screen {
  Screening when = Screening::never;
  const float* codes = nullptr;  // optional: the slice's rows, as the same backend prepared them for this metric
};

struct Rank {
  const int64_t* targets;
  const float* target_scores;
  IdSets exclude;
  int64_t* counts;  // [3, B]: the rivals that are above the target, level with it, and unordered (NaN)
  Screen screen = {};
};

struct TopK {
  int64_t k;
  IdSets exclude;
  float* scores;  // [B, k]
  int64_t* ids;   // [B, k]
  Screen screen = {};
};

// Edges grouped by node (CSR).
struct Adjacency {
  int64_t num_nodes, num_edges;
  const int64_t* offsets;
  const int32_t* neighbours;  // -1 marks a slot with no edge
  const int32_t* edges;       // optional: each edge's position in the user's order
  const float* factors;       // optional
};

// math/messages.h has a struct for each.
enum class MessageKind { copy, mul, add, complex, conjugate };
constexpr const char* kMessageNames = "copy mul add complex conjugate";

// The last four serve the backward pass of a maximum or a minimum, and the last also that of a sum.
enum class Combination { sum, max, min, ties, source_gradient, relation_gradient, weight_gradient };
constexpr const char* kCombinationNames = "sum max min ties source_gradient relation_gradient weight_gradient";

// A matrix for each item of a batch. A stride of 0 gives them all the same one.
struct Stack : Matrix {
  int64_t items = 1, item_stride = 0;
};

// A row for each edge: row ids[edge]. Selected also takes one without `ids`: that of the node whose group holds the
// edge.
struct Gathered {
  Stack rows;
  const int32_t* ids = nullptr;
};

// Matrices of the graph ops have a unit column stride.
struct Aggregate {
  Stack x;               // an edge takes its neighbour's row
  const float* weights;  // optional, in the user's order
  const float* bias;     // optional
  bool relu;
  MetricKind metric;  // a sum of copies adds this metric's gradient
  Matrix own;         // each node's own row, which only the distances need
  Stack out;          // for the weights' gradient, one float32 row in the user's order
  MessageKind message;
  Combination combination;
  float empty;          // the maximum or minimum of no edges
  Gathered further[3];  // as many as the combination reads. On the CPU they and x are then float32.
};

struct EdgeScores {
  Matrix own, other;
  MetricKind metric;
  float* out;  // in the user's order
};

}  // namespace kgscore
