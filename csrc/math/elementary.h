// Branch-free exp, log1p, sigmoid and tanh, good to a few units in the last place. The coefficients are minimax fits
// of the relative error.
#pragma once

namespace kgscore::KG_TARGET {

template <class T> KG_INLINE T horner(T, float last) { return splat<T>(last); }

template <class T, class... Rest> KG_INLINE T horner(T x, float first, Rest... rest) {
  return fma(horner(x, rest...), x, splat<T>(first));
}

// exp(x) = power * (1 + excess), for x up to 88. Below -87 both parts are 0, because subnormals are slow on x86.
template <class T> struct Exponential {
  T power, excess;

  KG_INLINE explicit Exponential(T x) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    constexpr float kRounder = 12582912.0f + 127.0f;
    const T rounded = fma(x, splat<T>(1.44269504f), splat<T>(kRounder));
    const T n = rounded - kRounder;
    const T r = fma(n, splat<T>(2.12194440e-4f), fma(n, splat<T>(-0.693359375f), x));
    const T series = horner(r, 0.499999982f, 0.166665435f, 0.0416672005f, 0.00836653829f, 0.00138825156f);
    const auto vanishes = x < -87.0f;
    power = vanishes ? T{} : as_floats(as_bits(rounded) << 23);
    excess = vanishes ? T{} : fma(series, r * r, r);
  }
};

template <class T> KG_INLINE T exp(T x) {
  const Exponential<T> parts(x);
  return fma(parts.power, parts.excess, parts.power);
}

// log(1 + x) for x in [0, 1].
template <class T> KG_INLINE T log1p_unit(T x) {
  const T series = horner(x, -0.499996479f, 0.33321322f, -0.248571582f, 0.191536332f, -0.137537556f, 0.0792039822f,
                          -0.0300654513f, 0.00536473906f);
  return fma(series, x * x, x);
}

template <class T> KG_INLINE T sigmoid(T x) {
  const T small = exp(-abs(x));
  return quick_divide(x > 0.0f ? splat<T>(1.0f) : small, 1.0f + small);
}

template <class T> KG_INLINE T tanh(T x) {
  const Exponential<T> parts(-2.0f * abs(x));
  const T expm1 = fma(parts.power, parts.excess, parts.power - 1.0f);
  return quick_divide(x < 0.0f ? expm1 : T{} - expm1, 2.0f + expm1);
}

}  // namespace kgscore::KG_TARGET
