// The CUDA kernels' launchers. They only enqueue work: no allocation, no synchronisation.
// kgscore/kernels/cuda joins them, with torch's matrix products, into the ops.
#pragma once

#include "../views.h"

namespace kgscore::cuda {

using Stream = void*;

// What a launcher throws when the runtime returns a cudaError_t.
struct Failure {
  int error;
};

// The bindings export these, because Python sizes buffers by them.
constexpr int kSegmentScores = 512;                        // the scores of one row that a warp holds at a time
constexpr int kSegmentEdges = 128;                         // see math/adjacency.h
constexpr int kScreenTile = 128;                           // queries and entities
constexpr int kFewQueries = 4;                             // up to this many take few.cuh in place of a tile
constexpr int kBackwardRows = 128, kBackwardColumns = 32;  // the tile of a gradient for one block of distance_backward
constexpr int kPatchQueries = 32, kPatchEntities = 128;    // see NearPairs
constexpr int kMaxFusedWidth = 256;                        // the columns of sums that fit a warp's registers
constexpr int kSplitRows = 128;                            // of split_product's output, for each block

// The quantised rows that the screen reads; all null for no screening. Each row has a record of 32-bit words: a Summary
// of math/bounds.h and the row's scale, then its scaled columns as float16, padded with zeros to a multiple of
// kCodeStep.
struct Codes {
  const float *queries, *entities;
  bool* exact_tiles;  // scratch, one for each tile: whether the screen left it to the exact kernel
};
constexpr int kSummaryWords = 4, kCodeStep = 32;

// The metric's values, without the bias, for the entities from `first_id` on. They are float32, and every row starts
// on a 16-byte boundary and is padded to one.
struct ScoreChunk {
  Matrix values;
  Floats bias;
  int64_t first_id;
};

// One launch of a loss kernel, on one chunk of scores. The launch on the last chunk may also be given the Loss's
// outputs.
struct LossChunk {
  ScoreChunk chunk;
  Loss loss;
  // Scratch, or null if no sums are wanted: [B, slots] BceSums or SoftmaxSums. `slots` thread blocks share a query's
  // row, and each keeps separate running sums from one chunk to the next.
  double* partial_sums;
  int64_t slots;
  bool first, last;  // whether this is the first or last chunk summed; both false if no sums are wanted
  float weight;      // on the gradient, in place of Loss::scale
  // Optional: the gradient of the scores, laid out like the values, which it may overwrite. Cross-entropy computes it
  // from Loss::sums, or else from this launch's sums, which needs a single chunk and a single slot.
  Matrix gradient;
};

// What L2's gradient needs beside its two matrix products; distance_backward.cu explains W and near pairs. The B x N
// pairs are cut into patches of kPatchQueries x kPatchEntities, one for each warp.
struct NearPairs {
  Matrix weights;      // in: the metric's values. Out, in the flagged patches only: W for near pairs, and 0 for others
  bool* flags;         // [query patches, entity patches]: whether the patch has a near pair
  float* query_sums;   // [entity patches, B]: the sums of the other pairs' W along each row of a patch
  float* entity_sums;  // [query patches, N]: and along each column
};

// The gradient of the queries or of the entities, as `splits` float32 partial sums over the other operand's rows.
struct Partials {
  float* data;  // [splits, rows, width]; null if this side is not wanted
  int64_t splits;
  bool add;  // whether the first partial sum already holds a value to add to
};

struct DistanceBackward {
  MetricKind metric;
  Matrix queries, entities;
  Matrix weights;  // float32 [B, N]: the scores' gradient. An expanded metric has `near` instead.
  NearPairs near;
  Partials d_queries, d_entities;
};

// The number format that the tensor cores multiply. Each float16 row has a power-of-two scale, and `split` stores a
// number as the sum of two float16s.
enum class Format { bfloat16, float16, split };
constexpr const char* kFormatNames = "bfloat16 float16 split";

// Rows in a Format, on 16-byte boundaries and padded to them with zeros. A split row's low parts follow its high ones.
struct RoundedRows {
  uint16_t* data;
  int64_t rows, cols, stride;
  float* row_scales;  // what each row has been divided by; null for 1
};

struct FusedShape {
  Format format;
  int warps, step;                    // a block keeps 16 rows for each warp, and streams `step` rows at a time
  int64_t blocks = 0, workspace = 0;  // how many blocks fill a card, and the most bytes of scratch
  int64_t max_terms = 0;              // the longest sum that is accumulated on the tensor cores alone
};

// A whole loss on dot products. Both sides have at least one row.
struct FusedLoss {
  bool softmax;  // cross-entropy, or else BCE
  Matrix queries, entities;
  Floats bias;
  int64_t first_id;
  Loss loss;
  Gradients out;
  FusedShape shape;
  char* scratch;
};

// out (+)= left * right, or left * right transposed. The sum is split into `parts` (split-K), and `out` has its rows
// once for each. A transposed product has one part, and cannot be added.
struct SplitProduct {
  Matrix left;
  RoundedRows right;
  bool transposed;
  Matrix out;
  int64_t parts;
  bool add;
};

// out = (add ? out : 0) + factor * the sum of the rows of `parts`.
struct PartialsJob {
  Matrix out, parts;  // `out` has one row. They may be the same.
  bool add = false;
};

struct ReducePartials {
  float factor;
  const float* device_factors[2];  // each optional
  PartialsJob jobs[3];
};

// Top-k's state between chunks of entities. Keys are those of math/order.h.
struct Shortlists {
  int64_t k, capacity;
  uint64_t* keys;            // [B, capacity]: the best so far, then the chunk's keys that beat the threshold
  int64_t* sizes;            // [B]
  uint64_t* threshold_keys;  // [B]
  int64_t* best;             // [B, k], in no order, as signed integers that sort like the keys
};

// A batch's answers followed by its sampled negatives, as one list of candidates.
struct Candidates {
  const int64_t *answers, *drawn;
  int64_t num_answers, num_drawn;
  const float* corrections;  // one for each entity
  int64_t num_entities;
  int64_t* ids;     // the list
  int64_t* places;  // for each answer, the first place of its id in the list
  float* bias;      // each candidate's correction, or -inf if its id came earlier in the list
};

void use_device(int device);
const char* error_text(int error);

void check_ids(const IdSets& sets, int64_t rows, Stream);

void score(const Slice&, const Score&, Stream);               // for distances only
void finish_scores(const ScoreChunk&, const Score&, Stream);  // here the values need no alignment

void bce_loss(const LossChunk&, Stream);
void cross_entropy(const LossChunk&, Stream);

// The most shared memory that a block may have, or 0 if the code for this GPU has no tensor-core instructions. The
// screen and the five functions below need those instructions.
int64_t tensor_core_bytes(int device);
void round_rows(const Matrix& rows, const Floats& bias, Format, const RoundedRows& out, Stream);
void split_product(const SplitProduct&, Stream);
int64_t fused_shared_bytes(int64_t width, const FusedShape&);  // 0 if there is no such kernel
int64_t fused_scratch_bytes(const Matrix& entities, int64_t num_queries, const FusedShape&);
void fused_loss(FusedLoss, Stream);

// Turns the float32 `gradient` of the scores into W = gradient / distance, with the near pairs moved to `near`.
void split_near_pairs(const Matrix& queries, const Matrix& gradient, const NearPairs& near, Stream);
void distance_backward(const DistanceBackward&, Stream);
void reduce_partials(const ReducePartials&, Stream);

void target_scores(const Slice&, const TargetScores&, Stream);  // also checks the targets
int64_t record_words(int64_t width, MetricKind);  // the length of a row's record in Codes; 0 if it is never screened
void prepare(const Matrix& rows, float* codes, Stream);
void rank(const Slice&, const Codes&, const Rank&, Stream);  // adds to the counts

// Top-k: `topk_append` adds a chunk of entities to the shortlists, and `topk_decode` turns the final keys into scores
// and ids. `first_row` is the chunk's first row in the slice that the keys refer to.
void topk_append(const Slice&, const Codes&, const IdSets& exclude, int64_t first_row, const Shortlists&, Stream);
void topk_decode(const int64_t* sorted_best, int64_t count, int64_t first_id, float* scores, int64_t* ids, Stream);

// `partials` is [items, edges / kSegmentEdges, width rounded up to 4].
void aggregate(const Adjacency&, const Aggregate&, float* partials, Stream);
void edge_scores(const Adjacency&, const EdgeScores&, Stream);

void query_map(const QueryMap&, Stream);
void n3(const N3&, Stream);
void update_rows(const RowUpdate&, Stream);
void join_candidates(const Candidates&, Stream);

}  // namespace kgscore::cuda
