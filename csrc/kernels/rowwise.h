// Operations on one row at a time.
#pragma once

#include "kernels/functions.h"

namespace headlong::HEADLONG_TARGET {

// A row's normalised values, a vector at a time. Past its end they are zeros.
class Normalised {
 public:
  Normalised(const float* row, int count, NormView norm) : row_(row), count_(count), norm_(norm) {
    if (norm.weight == nullptr) return;
    if (norm.bias != nullptr) {
      Vec sum{};
      for (int at = 0; at < count; at += kLanes) sum += load_up_to(row + at, count - at);
      mean_ = sum_lanes(sum) / static_cast<float>(count);
    }
    Vec squares{};
    for (int at = 0; at < count; at += kLanes) {
      squares = multiply_add(centred(at), centred(at), squares);
    }
    scale_ = 1.0F / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(count) + norm.epsilon);
  }

  [[gnu::always_inline]] Vec operator()(int at) const {
    if (at + kLanes > count_) return last(at);
    return value(at, [](const float* from, float /*filler*/) { return load(from); });
  }

 private:
  template <class Read>
  [[nodiscard, gnu::always_inline]] Vec value(int at, const Read& read) const {
    if (norm_.weight == nullptr) return read(row_ + at, 0.0F);
    const Vec scaled = (read(row_ + at, mean_) - mean_) * scale_ * read(norm_.weight + at, 0.0F);
    return norm_.bias == nullptr ? scaled : scaled + read(norm_.bias + at, 0.0F);
  }

  [[nodiscard, gnu::noinline]] Vec last(int at) const {
    return value(
        at, [&](const float* from, float filler) { return load_up_to(from, count_ - at, filler); });
  }

  [[nodiscard]] Vec centred(int at) const {
    return load_up_to(row_ + at, count_ - at, mean_) - mean_;
  }

  const float* row_;
  int count_;
  NormView norm_;
  float mean_ = 0.0F;
  float scale_ = 1.0F;
};

// `out` may be `in`.
inline void normalise(const float* in, int count, NormView norm, float* out, bool accumulate) {
  const Normalised normalised(in, count, norm);
  for (int at = 0; at < count; at += kLanes) {
    const Vec value = normalised(at);
    store_up_to(out + at, count - at,
                accumulate ? load_up_to(out + at, count - at) + value : value);
  }
}

inline void multiply_row(const float* in, const float* gates, int count, Activation activation,
                         float scale, float* out, bool accumulate) {
  for (int at = 0; at < count; at += kLanes) {
    const int left = count - at;
    Vec value = load_up_to(in + at, left);
    if (gates != nullptr) value *= activate(load_up_to(gates + at, left), activation);
    value *= scale;
    store_up_to(out + at, left, accumulate ? load_up_to(out + at, left) + value : value);
  }
}

// RoPE: element i of a head rotates with element i + rotated / 2.
inline void rotate(float* row, int heads, int head_size, int rotated,
                   const float* cosines_then_sines) {
  const int half = rotated / 2;
  const float* cosines = cosines_then_sines;
  const float* sines = cosines_then_sines + half;
  for (int head = 0; head < heads; ++head, row += head_size) {
    for (int at = 0; at < half; ++at) {
      const float first = row[at];
      const float second = row[at + half];
      row[at] = first * cosines[at] - second * sines[at];
      row[at + half] = second * cosines[at] + first * sines[at];
    }
  }
}

inline float maximum(const float* values, int count) {
  Vec best = splat(-kInfinity);
  for (int at = 0; at < count; at += kLanes) {
    best = most(best, load_up_to(values + at, count - at, -kInfinity));
  }
  return max_lanes(best);
}

}  // namespace headlong::HEADLONG_TARGET
