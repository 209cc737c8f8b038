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

// Whether rank and top-k first compare quantised copies of the rows, and compute exact scores only for close calls.
// docs/screening.md explains this screening.
enum class Screening { never, automatic, always };
constexpr const char* kScreeningNames = "never automatic always";

// The version of the quantised rows ("codes") that `prepare` writes. Raise it when any backend's layout or meaning
// changes, because an exported program may hold codes from an older release.
constexpr int kCodesVersion = 2;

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

// The queries, and a slice of the entity table: some consecutive rows. Ids are global, so row i of `entities` is entity
// `first_id + i`. An entity whose bias is -inf is masked: it scores -inf and has no gradient.
struct Slice {
  const float* queries;  // contiguous [num_queries, entities.cols]
  int64_t num_queries;
  Matrix entities;
  Floats bias;  // optional
  MetricKind metric;
  int64_t first_id;
  bool may_round = false;  // whether the CPU may round both sides, and the scores' gradient, to bfloat16
};

// A set of entity ids for each query, ascending and distinct: ids[starts[row]:ends[row]]. If `starts` is null, a query
// has the single id ids[row], or none if that is the ignored one. If `ids` is null, every set is empty.
struct IdSets {
  const int64_t* starts = nullptr;
  const int64_t* ends = nullptr;
  const int64_t* ids = nullptr;
  int64_t num_ids = 0, limit = 0;  // for `well_formed`: the length of `ids`, and the size of the whole table
  bool ignores = false;
  int64_t ignored_id = 0;
};

// The label of a (query, entity) pair is `answer + smoothing` if the entity answers the query, and `smoothing`
// otherwise. Cross-entropy divides `answer` by the query's number of answers, and gives a query with no answers
// all-zero labels.
struct Labels {
  IdSets answers;
  double answer, smoothing;
};

// Where the gradients go. Each is null when it is not wanted.
struct Gradients {
  float* queries = nullptr;  // contiguous, like Slice::queries
  Matrix entities;
  float* bias = nullptr;
};

// The doubles that cross-entropy keeps for each query: the SoftmaxSums of math/losses.h.
constexpr int kSoftmaxSums = 4;

// Where the loss goes: each query's weighted loss, or their sum times Loss::scale.
struct LossValue {
  float* data = nullptr;  // optional
  bool per_query = false;
  float* mean_factor = nullptr;  // optional, on CUDA: receives the factor of Loss::is_mean, which the gradients lack
};

struct Loss {
  Labels labels;
  IdSets exclude;        // for each query, entities that are masked unless they are its answers
  const float* weights;  // optional: a factor on each query's loss. An ignored query's is 0 in any case.
  double scale;          // a factor on every query's loss
  bool is_mean;          // whether there is one more factor: the number of queries over the sum of their weights
  Floats upstream;       // a factor on each query's gradient; set only in a backward pass
  // Cross-entropy's running sums, [B, kSoftmaxSums]. A forward pass fills them unless the pointer is null. A backward
  // pass reads them, and by then they may have been merged with the sums of other slices.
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
  const float* codes = nullptr;  // optional: the output of the same backend's `prepare`, for this slice and metric
};

struct Rank {
  const int64_t* targets;
  const float* target_scores;
  IdSets exclude;
  int64_t* counts;  // [3, B]: the candidates that score above the target, tie with it, or compare as NaN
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

// How a node combines its messages. The last four values compute gradients of a maximum or a minimum, and
// `weight_gradient` also serves a sum.
enum class Combination { sum, max, min, ties, source_gradient, relation_gradient, weight_gradient };
constexpr const char* kCombinationNames = "sum max min ties source_gradient relation_gradient weight_gradient";

// A matrix for each item of a batch. An item stride of 0 gives every item the same matrix.
struct BatchedMatrix : Matrix {
  int64_t items = 1, item_stride = 0;
};

// An operand with a row for each edge: rows[ids[edge]]. MessageGradient also accepts null `ids`, and then reads the row
// of the node that the edge is grouped under.
struct EdgeRows {
  BatchedMatrix rows;
  const int32_t* ids = nullptr;
};

// Matrices of the graph ops have a unit column stride.
struct Aggregate {
  BatchedMatrix x;       // an edge takes its neighbour's row
  const float* weights;  // optional, in the user's order
  const float* bias;     // optional
  bool relu;
  MetricKind metric;  // for a sum of `copy` messages, the metric whose gradient an edge sends. `dot` sends x.
  Matrix node_rows;   // a row for each node, which only the gradients of the distances read
  BatchedMatrix out;  // for the weights' gradient, one float32 row in the user's order
  MessageKind message;
  Combination combination;
  float empty;        // the maximum or minimum of no edges
  EdgeRows extra[3];  // the combiner's operands after x. If it reads any, the CPU needs them and x in float32.
};

struct EdgeScores {
  Matrix node_rows, neighbour_rows;
  MetricKind metric;
  float* out;  // in the user's order
};

// How a table stores its rows. The kernels compute on `plain` rows, in which a complex number is the pair (re, im).
// `halves` has all the real parts and then all the imaginary parts. `phases` has an angle for each complex number.
enum class Layout { plain, halves, phases };
constexpr const char* kLayoutNames = "plain halves phases";

// Some rows of a table, by id. Ids may repeat.
struct Lookup {
  Matrix table;
  Layout layout;
  const int64_t* ids;
  int64_t count;
  Matrix gradient;  // optional output of a backward pass: a row for each id, in the table's layout
};

// queries[i] = message(entities' row i, relations' row i).
struct QueryMap {
  Lookup entities, relations;
  MessageKind message;  // mul, add or complex
  bool inverts;         // negate the relation of `add`, or conjugate that of `complex`
  Layout layout;        // of `queries`
  Matrix queries;       // the output or, if either lookup has a `gradient`, the gradient of the output
};

// The sum of a row's cubed moduli.
struct N3 {
  Lookup rows;
  bool is_complex;
  float* sums;            // a forward pass's output, one for each id
  const float* upstream;  // a backward pass's one factor
};

enum class Optimizer { adagrad, adam };
constexpr const char* kOptimizerNames = "adagrad adam";

// One optimiser step on some rows. Every array is contiguous float32, and the state has the shape of the table.
struct RowUpdate {
  Matrix table;
  const int64_t* ids;    // may repeat. The CPU takes null for a dense gradient, and CUDA needs them sorted.
  const int64_t* order;  // CUDA: the row of `gradient` that each sorted id has
  Matrix gradient;       // a row for each id
  Optimizer optimizer;
  float *squares, *means;        // Adagrad's sums of squares; or Adam's two moving averages
  float sign, step, eps;         // the gradient is multiplied by `sign`, and the update by `step`
  float mean_rate, square_rate;  // Adam's 1 - beta
};

}  // namespace kgscore
