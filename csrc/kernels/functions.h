// Elementary functions, lane by lane. They are our own so that every lane rounds alike.
#pragma once

#include "kernels/vec.h"

namespace headlong::HEADLONG_TARGET {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kSwigluLimit = 7;

// Each step of a function takes several vectors, since one's chain of steps is longer than a
// processor looks ahead.
template <int Count, class Step>
[[gnu::always_inline]] inline void each(const Step& step) {
#pragma GCC unroll 4
  for (int at = 0; at < Count; ++at) step(at);
}

// e^x within two units in the last place; 0 below -87, and capped at e^88.
template <int Count>
[[gnu::always_inline]] inline void exponentials(Vec (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLog2E = 0x1.715476p0F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough for an exact product with the integer.
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  Vec rest[Count];
  Vec series[Count];
  each<Count>([&](int at) {
    const Vec bounded = least(most(x[at], splat(-87.0F)), splat(88.0F));
    const Vec shifted = multiply_add(bounded, splat(kLog2E), splat(kRounder));
    const Vec twos = shifted - kRounder;
    rest[at] = multiply_add(twos, splat(-kLn2Low), multiply_add(twos, splat(-kLn2High), bounded));
    series[at] = splat(1.0F / 5040);
    // From here on it is the power of two.
    x[at] = x[at] < -87.0F ? Vec{} : bit_cast<Vec>((bit_cast<Bits>(shifted) + 127U) << 23);
  });
#pragma GCC unroll 7
  for (const float term : kTaylor) {
    each<Count>([&](int at) { series[at] = multiply_add(series[at], rest[at], splat(term)); });
  }
  each<Count>([&](int at) { x[at] *= series[at]; });
}

inline Vec exponential(Vec x) {
  Vec one[] = {x};
  exponentials(one);
  return one[0];
}

// e^x for x <= 0, within 4 parts in a million.
template <int Count>
[[gnu::always_inline]] inline void rough_exponentials(Vec (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23F + 127;  // It leaves the biased exponent in the low bits.
  // A least-squares fit to 2^x on [-1/2, 1/2].
  constexpr float kTerms[] = {0.05591698F, 0.24023719F, 0.69312198F, 1.0F};
  Vec shifted[Count];
  Vec series[Count];
  each<Count>([&](int at) { x[at] = most(x[at] * 0x1.715476p0F, splat(-127.0F)); });
  each<Count>([&](int at) { shifted[at] = x[at] + kRounder, series[at] = splat(0.00960041F); });
  each<Count>([&](int at) { x[at] -= shifted[at] - kRounder; });
#pragma GCC unroll 4
  for (const float term : kTerms) {
    each<Count>([&](int at) { series[at] = multiply_add(series[at], x[at], splat(term)); });
  }
  each<Count>(
      [&](int at) { x[at] = series[at] * bit_cast<Vec>(bit_cast<Bits>(shifted[at]) << 23); });
}

// x times the normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
template <int Count>
[[gnu::always_inline]] inline void gelus(Vec (&x)[Count]) {
  constexpr float kTerms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  Vec t[Count];
  Vec bell[Count];
  Vec series[Count];
  each<Count>([&](int at) {
    const Vec z = most(x[at], -x[at]) * 0x1.6a09e6p-1F;
    t[at] = 1.0F / multiply_add(z, splat(0.3275911F), splat(1.0F));
    bell[at] = -z * z, series[at] = splat(1.061405429F);
  });
  exponentials(bell);
#pragma GCC unroll 4
  for (const float term : kTerms) {
    each<Count>([&](int at) { series[at] = multiply_add(series[at], t[at], splat(term)); });
  }
  each<Count>([&](int at) {
    const Vec tail = series[at] * t[at] * bell[at] * 0.5F;
    x[at] *= x[at] < 0.0F ? tail : 1.0F - tail;
  });
}

// Within 2e-7. Near 0 that would be a large share, so a series serves there.
inline Vec hyperbolic_tangent(Vec x) {
  const Vec square = x * x;
  const Vec series = multiply_add(square, splat(2.0F / 15), splat(-1.0F / 3));
  return square < 0.005F ? multiply_add(series * square, x, x)
                         : 1.0F - 2.0F / (1.0F + exponential(x + x));
}

inline Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return most(x, Vec{});
    case Activation::kSilu:
      return x / (1.0F + exponential(-x));
    case Activation::kGelu: {
      Vec one[] = {x};
      gelus(one);
      return one[0];
    }
    case Activation::kGeluTanh: {
      // (1 + tanh u) / 2 is the logistic function of 2u.
      const Vec twice_u = multiply_add(x * x * 0.044715F, x, x) * 1.5957691216F;
      return x / (1.0F + exponential(-twice_u));
    }
    case Activation::kSigmoid:
      return 1.0F / (1.0F + exponential(-x));
    case Activation::kTanh:
      return hyperbolic_tangent(x);
    case Activation::kClampedSwiglu: {
      const Vec gate = least(x, splat(kSwigluLimit));
      return gate / (1.0F + exponential(gate * -1.702F));
    }
    case Activation::kNone:
      break;
  }
  return x;
}

inline Vec activate_gated(Vec gate, Vec value, Activation activation) {
  if (activation == Activation::kClampedSwiglu) {
    value = least(most(value, splat(-kSwigluLimit)), splat(kSwigluLimit)) + 1.0F;
  }
  return activate(gate, activation) * value;
}

inline float activate_one(float value, Activation activation) {
  return activate(splat(value), activation)[0];
}

}  // namespace headlong::HEADLONG_TARGET
