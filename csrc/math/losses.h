// Each pair's share of a loss or an activation, and its derivative with respect to the score.
// A score of -inf is masked: it adds nothing to a loss and has no gradient, whatever its label.
#pragma once

#include "elementary.h"

namespace kgscore::KG_TARGET {

template <class T> KG_INLINE auto is_masked(T score) { return score == -INFINITY; }

// The exponential that a loss takes unless it is given another.
struct ExactExp {
  template <class T> KG_INLINE T operator()(T x) const { return exp(x); }
};

// BCE on a logit, arranged round sigmoid(-|z|) so that a confident, correct pair keeps its tiny loss and gradient.
template <class T> struct BceTerm {
  T loss, gradient;

  template <class Exp = ExactExp> KG_INLINE BceTerm(T score, T label, Exp exp = {}) {
    const T small = exp(-abs(score));
    const T doubt = quick_divide(small, 1.0f + small);
    const auto positive = score > 0.0f;
    const T slope = is_masked(score) ? T{} : (positive ? splat<T>(1.0f) : T{}) - label;
    // A slope of 0 also silences an infinite score.
    loss = log1p_unit(small) + (slope == 0.0f ? T{} : slope * score);
    gradient = slope + (positive ? -doubt : doubt);
  }
};

// What BCE keeps of one query's scores so far.
struct BceSums {
  double sum = 0;

  KG_INLINE double loss() const { return sum; }
  KG_INLINE BceSums& operator+=(const BceSums& other) { return sum += other.sum, *this; }
};

// What cross-entropy keeps of one query's unmasked scores so far. Everything is measured from the highest score, so
// scores of any size leave the loss its digits. kgscore/distributed/losses.py merges these across processes.
struct SoftmaxSums {
  double peak = -FLT_MAX;  // finite, so that a masked score gives exp(-inf) and not NaN
  double sum = 0;          // of exp(score - peak)
  double mass = 0;         // of the labels: 1 in the end, less the shares of masked entities
  double gap = 0;          // of label * (peak - score)

  KG_INLINE double loss() const { return (mass == 0 ? 0 : mass * ::log(sum)) + gap; }

  // The exponential is taken in Real, because float64 is 64 times slower on most GPUs.
  template <class Real = double> KG_INLINE void raise_peak(double to) {
    if (!(to > peak)) return;
    if (sum != 0) sum *= std::exp(static_cast<Real>(peak - to));
    if (mass != 0) gap += mass * (to - peak);
    peak = to;
  }

  // The peak must have reached the score. A masked answer is ignored if it is one of a set. If it is the query's one
  // `required` target, the loss is infinite, as in torch.
  KG_INLINE void add_answer(double label, float score, bool required) {
    if (label != 0 && (required || !is_masked(score))) mass += label, gap += label * (peak - score);
  }

  template <class Real> KG_INLINE void add(SoftmaxSums other) {
    raise_peak<Real>(other.peak);
    other.raise_peak<Real>(peak);
    sum += other.sum, mass += other.mass, gap += other.gap;
  }

  KG_INLINE SoftmaxSums& operator+=(const SoftmaxSums& other) { return add<double>(other), *this; }
};
static_assert(sizeof(SoftmaxSums) == kSoftmaxSums * sizeof(double));

// The gradient of one query's cross-entropy, once its sums are complete: mass * probability - label.
struct SoftmaxGradient {
  float peak, scale;

  KG_INLINE explicit SoftmaxGradient(const SoftmaxSums& sums)
      : peak(sums.peak), scale(static_cast<float>(sums.mass) / static_cast<float>(sums.sum)) {}

  template <class T, class Exp = ExactExp> KG_INLINE T operator()(T score, T label, Exp exp = {}) const {
    return is_masked(score) ? T{} : fma(exp(score - peak), splat<T>(scale), -label);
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
