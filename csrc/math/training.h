// The arithmetic of a training step apart from its loss: the query map's rotations, N3, and the optimisers' rules.
#pragma once

namespace kgscore::KG_TARGET {

// Doubles near 1.5 * 2^52 are 1 apart, so the addition rounds. SSE2 has no instruction for std::rint.
KG_INLINE double nearest_integer(double x) { return x + 0x1.8p52 - 0x1.8p52; }

// The cosine and sine of an angle, to about one unit in the last place of 1. The angle is reduced in double precision,
// with no table and no branch, so the CPU's loop vectorises and the GPU's needs no local memory.
KG_INLINE Pair<float> cos_and_sin(float angle) {
  constexpr double kQuarterTurn = 1.5707963267948966;
  const double quarters = angle * (1 / kQuarterTurn), whole = nearest_integer(quarters);
  const float x = static_cast<float>((quarters - whole) * kQuarterTurn), xx = x * x;
  const float sine = x + x * xx * (-1.0f / 6 + xx * (1.0f / 120 + xx * (-1.0f / 5040 + xx * (1.0f / 362880))));
  const float cosine =
      1 + xx * (-0.5f + xx * (1.0f / 24 + xx * (-1.0f / 720 + xx * (1.0f / 40320 + xx * (-1.0f / 3628800)))));
  // The whole quarter turns, from -2 to 2, as the factor cos + i sin.
  const float turn = static_cast<float>(whole - 4 * nearest_integer(whole / 4));
  const float real = 1 - abs(turn), imaginary = turn * (2 - abs(turn));
  return {cosine * real - sine * imaginary, cosine * imaginary + sine * real};
}

// The gradient of a phase, from that of its rotation cos + i sin.
KG_INLINE float phase_gradient(Pair<float> rotation, Pair<float> gradient) {
  return rotation.first * gradient.second - rotation.second * gradient.first;
}

// What QueryMap::inverts multiplies a relation's even and odd columns by.
KG_INLINE Pair<float> relation_signs(const QueryMap& op) {
  return {op.inverts && op.message == MessageKind::add ? -1.0f : 1.0f, op.inverts ? -1.0f : 1.0f};
}

// |z| for z = x + i y. N3's term is |z|^3, whose gradient is 3 |z| z.
template <class T> KG_INLINE T modulus_of(T x, T y) { return sqrt(fma(x, x, y * y)); }

// Each rule updates the state of one weight from its gradient, and returns what is subtracted from the weight. The
// operations and their order are torch's, so that the results agree to the last bits.
struct AdagradRule {
  static constexpr bool kHasMeans = false;
  template <class T> KG_INLINE static T update(const RowUpdate& op, T gradient, T& squares, T&) {
    squares = squares + gradient * gradient;
    return op.step * (gradient / (sqrt(squares) + op.eps));
  }
};

struct AdamRule {
  static constexpr bool kHasMeans = true;
  template <class T> KG_INLINE static T update(const RowUpdate& op, T gradient, T& squares, T& mean) {
    mean = mean + (gradient - mean) * op.mean_rate;
    squares = squares + (gradient * gradient - squares) * op.square_rate;
    return op.step * (mean / (sqrt(squares) + op.eps));
  }
};

template <class Visit> auto with_rule(Optimizer optimizer, Visit visit) {
  return optimizer == Optimizer::adagrad ? visit(AdagradRule()) : visit(AdamRule());
}

}  // namespace kgscore::KG_TARGET
