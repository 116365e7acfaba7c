// One row's step of a recurrent layer. Prefill, verification and replay all take this same step,
// since a chunked form would round by where its chunks begin.
#pragma once

#include "kernels/functions.h"

namespace headlong::HEADLONG_TARGET {

inline void convolve(const ConvolutionStep& step) {
  const std::ptrdiff_t count = step.count;
  for (int at = 0; at < count; at += kLanes) {
    const int left = step.count - at;
    Vec sum = step.bias == nullptr ? Vec{} : load_up_to(step.bias + at, left);
    for (int tap = 0; tap < step.taps; ++tap) {
      const float* from = tap + 1 < step.taps ? step.state + tap * count : step.in;
      const Vec input = load_up_to(from + at, left);
      sum = multiply_add(input, load_up_to(step.weights + tap * step.tap_stride + at, left), sum);
      if (tap > 0) store_up_to(step.state + (tap - 1) * count + at, left, input);
    }
    if (step.out != nullptr) store_up_to(step.out + at, left, activate(sum, step.activation));
  }
}

// A column of the state depends on no other, so its bits do not depend on `Vectors`.
template <int Vectors>
void scan_columns(const ScanStep& step, int first) {
  const int left = Vectors == 1 ? step.count - first : kLanes;
  const std::ptrdiff_t stride = step.count;
  const int size = step.key_size;
  const float* keys = step.key;
  const auto each = [](const auto& body) {
#pragma GCC unroll 4
    for (std::ptrdiff_t part = 0; part < Vectors; ++part) body(part, part * kLanes);
  };
  Vec updates[Vectors] = {};
  if (step.delta) {
    const float* row = step.state + first;
    for (int at = 0; at < size; ++at, row += stride) {
      each([&](auto part, auto lane) {
        updates[part] = multiply_add(splat(keys[at]), load_up_to(row + lane, left), updates[part]);
      });
    }
  }
  each([&](auto part, auto lane) {
    const Vec value = load_up_to(step.value + first + lane, left);
    updates[part] = (value - updates[part] * step.decay) * step.gain;
  });
  Vec sums[Vectors] = {};
  const float* queries = step.out == nullptr ? keys : step.query;
  const Vec decay = splat(step.decay);
  float* row = step.state + first;
  for (int at = 0; at < size; ++at, row += stride) {
    const Vec key = splat(keys[at]);
    const Vec query = splat(queries[at]);
    each([&](auto part, auto lane) {
      const Vec next = multiply_add(key, updates[part], load_up_to(row + lane, left) * decay);
      store_up_to(row + lane, left, next);
      sums[part] = multiply_add(query, next, sums[part]);
    });
  }
  if (step.out == nullptr) return;
  each([&](auto part, auto lane) {
    const Vec value = load_up_to(step.value + first + lane, left);
    store_up_to(step.out + first + lane, left, multiply_add(splat(step.skip), value, sums[part]));
  });
}

inline void scan(const ScanStep& step) {
  int first = 0;
  for (; first + 4 * kLanes <= step.count; first += 4 * kLanes) scan_columns<4>(step, first);
  for (; first < step.count; first += kLanes) scan_columns<1>(step, first);
}

}  // namespace headlong::HEADLONG_TARGET
