// Operations on a row of logits.
#pragma once

#include "kernels/formats.h"
#include "kernels/rowwise.h"

namespace headlong::HEADLONG_TARGET {

inline int argmax(const float* values, int count) {
  Vec best = splat(values[0]);
  Ints best_at{};
  Vec poison{};  // Zero times anything but an infinity or a NaN is zero.
  for (int at = 0; at < count; at += kLanes) {
    const Vec value = load_up_to(values + at, count - at, values[0]);
    poison = multiply_add(value, Vec{}, poison);
    best_at = value > best ? Ints{} + at : best_at;
    best = most(best, value);
  }
  if (sum_lanes(poison) != 0.0F) return -1;
  const float peak = max_lanes(best);
  if (peak == values[0]) return 0;
  int lowest = count;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (best[lane] == peak) lowest = least(lowest, best_at[lane] + lane);
  }
  return lowest;
}

inline int next_above(const float* values, int from, int count, float threshold) {
  constexpr int kStretch = 8 * kLanes;  // Long enough to repay looking across the lanes.
  for (; from + kStretch <= count; from += kStretch) {
    Vec best = splat(threshold);
    for (int at = from; at < from + kStretch; at += kLanes) best = most(best, load(values + at));
    if (max_lanes(best) > threshold) break;
  }
  for (; from < count; ++from) {
    if (values[from] > threshold) break;
  }
  return from;
}

inline float log_sum_exp(const float* values, int count) {
  const float peak = maximum(values, count);
  // A vocabulary is long enough for a running float sum to drop its small terms.
  constexpr int kStretch = 16 * kLanes;
  double total = 0;
  for (int first = 0; first < count; first += kStretch) {
    Vec sum{};
    for (int at = first; at < least(first + kStretch, count); at += kLanes) {
      sum += exponential(load_up_to(values + at, count - at, -kInfinity) - peak);
    }
    total += sum_lanes(sum);
  }
  return peak + static_cast<float>(__builtin_log(total));
}

constexpr LogitKernels kLogitKernels = {
    .argmax = argmax,
    .next_above = next_above,
    .log_sum_exp = log_sum_exp,
};

}  // namespace headlong::HEADLONG_TARGET
