// Each pair's term of a loss, the activations, and their derivatives with respect to the score. A score of -inf is
// masked: it adds nothing to a loss and has no gradient, whatever its label.
#pragma once

#include "elementary.h"
#include "id_sets.h"

namespace kgscore::KG_TARGET {

template <class T> KG_INLINE auto is_masked(T score) { return score == -INFINITY; }

KG_INLINE float query_weight(const Loss& op, int64_t row) {
  return is_ignored(op.labels.answers, row) ? 0 : op.weights ? op.weights[row] : 1;
}

// The default exponential of the losses. The fused CUDA kernels substitute a faster one.
struct ExactExp {
  template <class T> KG_INLINE T operator()(T x) const { return exp(x); }
};

// Binary cross-entropy of a logit z. It is written in terms of sigmoid(-|z|), so that the tiny loss and gradient of a
// confident, correct pair are not lost to cancellation.
template <class T> struct BceTerm {
  T loss, gradient;

  template <class Exp = ExactExp> KG_INLINE BceTerm(T score, T label, Exp exp = {}) {
    const T small = exp(-abs(score));
    const T sigmoid_of_small = quick_divide(small, 1.0f + small);
    const auto positive = score > 0.0f;
    const T slope = is_masked(score) ? T{} : (positive ? splat<T>(1.0f) : T{}) - label;
    // The test avoids 0 * inf for an infinite score.
    loss = log1p_unit(small) + (slope == 0.0f ? T{} : slope * score);
    gradient = slope + (positive ? -sigmoid_of_small : sigmoid_of_small);
  }
};

// BCE's running sum for one query.
struct BceSums {
  double sum = 0;

  KG_INLINE double loss() const { return sum; }
  KG_INLINE BceSums& operator+=(const BceSums& other) { return sum += other.sum, *this; }
};

// Cross-entropy's running sums over one query's unmasked scores (an online softmax). They are relative to the highest
// score so far, so the loss stays accurate for scores of any size. The sharded losses merge them across processes.
struct SoftmaxSums {
  double max_score = -FLT_MAX;  // finite, so that a masked score gives exp(-inf) and not NaN
  double sum = 0;               // of exp(score - max_score)
  double mass = 0;              // of the labels: 1 in the end, less the shares of masked entities
  double gap = 0;               // of label * (max_score - score)

  KG_INLINE double loss() const { return (mass == 0 ? 0 : mass * ::log(sum)) + gap; }

  // Rescales the sums to a higher maximum. `Real` is the type of the exponential, because float64 is 64 times slower on
  // most GPUs.
  template <class Real = double> KG_INLINE void raise_max(double to) {
    if (!(to > max_score)) return;
    if (sum != 0) sum *= std::exp(static_cast<Real>(max_score - to));
    if (mass != 0) gap += mass * (to - max_score);
    max_score = to;
  }

  // `max_score` must already be at least `score`. A masked answer in a set of answers is ignored. A masked answer that
  // is the query's single, `required` target makes the loss infinite, as in torch.
  KG_INLINE void add_answer(double label, float score, bool required) {
    if (label != 0 && (required || !is_masked(score))) mass += label, gap += label * (max_score - score);
  }

  template <class Real> KG_INLINE void add(SoftmaxSums other) {
    raise_max<Real>(other.max_score);
    other.raise_max<Real>(max_score);
    sum += other.sum, mass += other.mass, gap += other.gap;
  }

  KG_INLINE SoftmaxSums& operator+=(const SoftmaxSums& other) { return add<double>(other), *this; }
};
static_assert(sizeof(SoftmaxSums) == kSoftmaxSums * sizeof(double));

// The gradient of one query's cross-entropy, once its sums are complete: mass * probability - label.
struct SoftmaxGradient {
  float max_score, scale;

  KG_INLINE explicit SoftmaxGradient(const SoftmaxSums& sums)
      : max_score(sums.max_score), scale(static_cast<float>(sums.mass) / static_cast<float>(sums.sum)) {}

  template <class T, class Exp = ExactExp> KG_INLINE T operator()(T score, T label, Exp exp = {}) const {
    // Computed before the test, so that nvcc selects and does not branch.
    const T gradient = fma(exp(score - max_score), splat<T>(scale), -label);
    return is_masked(score) ? T{} : gradient;
  }
};

template <class T> KG_INLINE T activate(Activation activation, T score) {
  return activation == Activation::sigmoid ? sigmoid(score) : activation == Activation::tanh ? tanh(score) : score;
}

// The derivative of sigmoid or tanh, from its output.
template <class T> KG_INLINE T activation_slope(Activation activation, T output) {
  return (1.0f - output) * (activation == Activation::sigmoid ? output : 1.0f + output);
}

}  // namespace kgscore::KG_TARGET
