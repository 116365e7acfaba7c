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
    const int end = least(first + kStretch, count);
    int at = first;
    for (Vec weights[4]; at + 4 * kLanes <= end; at += 4 * kLanes) {
      each<4>([&](std::ptrdiff_t i) { weights[i] = load(values + at + i * kLanes) - peak; });
      exponentials(weights);
      each<4>([&](int i) { sum += weights[i]; });
    }
    for (; at < end; at += kLanes) {
      sum += exponential(load_up_to(values + at, count - at, -kInfinity) - peak);
    }
    total += sum_lanes(sum);
  }
  return peak + static_cast<float>(__builtin_log(total));
}

inline void measure_panel(const Panels& head, const Panels& screen, int panel, const float* centre,
                          const float* factors, float* errors, float* norms) {
  Panels exact = head;
  Panels rough = screen;
  exact.data += panel * exact.panel_bytes;
  rough.data += panel * rough.panel_bytes;
  Vec error_squares[2] = {};
  Vec exact_squares[2] = {};
  Vec rough_squares[2] = {};
  for (int first = 0; first < head.padded_inputs; first += kGroup) {
    WeightGroup weights;
    WeightGroup rounded;
    read_group(exact, first, weights);
    read_group(rough, first, rounded);
    for (int input = 0; input < kGroup; ++input) {
      const float factor = factors[first + input];
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Vec weight = weights[half][input] * factor;
        const Vec code = rounded[half][input] * factor;
        const Vec error = weight - centre[first + input] * factor - code;
        error_squares[half] = multiply_add(error, error, error_squares[half]);
        exact_squares[half] = multiply_add(weight, weight, exact_squares[half]);
        rough_squares[half] = multiply_add(code, code, rough_squares[half]);
      }
    }
  }
  for (int half = 0; half < 2; ++half) {
    const std::ptrdiff_t first =
        std::ptrdiff_t{panel} * kPanelOutputs + std::ptrdiff_t{half} * kLanes;
    store(errors + first, error_squares[half]);
    store(norms + first, most(exact_squares[half], rough_squares[half]));
  }
}

inline void add_margins(const float* estimates, int count, float constant, const float* errors,
                        float per_error, const float* norms, float per_norm, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    const Vec margin =
        multiply_add(load(errors + at), splat(per_error),
                     multiply_add(load(norms + at), splat(per_norm), splat(constant)));
    store(out + at, load(estimates + at) + margin);
  }
}

constexpr LogitKernels kLogitKernels = {
    .argmax = argmax,
    .next_above = next_above,
    .log_sum_exp = log_sum_exp,
    .measure_panel = measure_panel,
    .add_margins = add_margins,
};

}  // namespace headlong::HEADLONG_TARGET
