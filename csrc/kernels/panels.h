// The layout of weights: how a panel is written and read.
#pragma once

#include "kernels/vec.h"

namespace headlong::HEADLONG_TARGET {

constexpr int kPanelOutputs = 2 * kLanes;

// One group of a panel's weights: [the panel's two vectors of outputs][input].
using WeightGroup = Vec[2][kGroup];

// The bytes that a panel holds for each input.
constexpr int step_bytes(Storage storage) {
  return kPanelOutputs * (storage == Storage::kFloat32 ? 4 : 2);
}

// Widening is exact, so a weight gives the same bits in whichever storage holds it.
template <Storage S>
[[gnu::always_inline]] inline void load_step(const std::byte* step, Vec& first, Vec& second) {
  if constexpr (S == Storage::kFloat32) {
    first = load(step);
    second = load(step + sizeof(Vec));
  } else if constexpr (S == Storage::kBFloat16) {
    // Outputs i and i + kLanes share a 32-bit lane, so widening is one shift and one mask.
    const Bits pairs = load<Bits>(step);
    first = bit_cast<Vec>(pairs << 16);
    second = bit_cast<Vec>(pairs & 0xffff0000U);
  } else {
    first = load_float16(step);
    second = load_float16(step + sizeof(Vec) / 2);
  }
}

inline float load_bfloat16(const std::byte* from) {
  return bit_cast<float>(std::uint32_t{load<std::uint16_t>(from)} << 16);
}

// Reads one vector from each of kLanes rows, `row_step` apart in `rows`, and transposes them.
template <class T>
[[gnu::always_inline]] inline void load_square(const T* const* rows, std::ptrdiff_t row_step,
                                               int first, int row_length, Vec (&square)[kLanes]) {
  const int bytes = (row_length - first) * static_cast<int>(sizeof(T));
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* row = rows[lane * row_step];
    if (row != nullptr && bytes >= static_cast<int>(sizeof(Vec))) {
      square[lane] = load(row + first);
    } else {
      Vec partial{};
      if (row != nullptr && bytes > 0) std::memcpy(&partial, row + first, bytes);
      square[lane] = partial;
    }
  }
  transpose(square);
}

inline void pack_wide(const std::byte* const* sources, int inputs, std::byte* panel) {
  for (int input = 0; input < round_up(inputs, kLineFloats); input += kLanes) {
    for (std::ptrdiff_t half = 0; half < 2; ++half) {
      Vec square[kLanes];
      load_square(sources + half * kLanes, 1, input * 4, inputs * 4, square);
      for (int lane = 0; lane < kLanes; ++lane) {
        store(panel + (2 * static_cast<std::size_t>(input + lane) + half) * sizeof(Vec),
              square[lane]);
      }
    }
  }
}

// Transposes 16-bit weights two inputs at a time, then pairs up the outputs that share a lane.
inline void pack_narrow(const std::byte* const* sources, int inputs, Storage storage,
                        std::byte* panel) {
  const bool in_order = storage == Storage::kFloat16;
  const int padded = round_up(inputs, kLineFloats);
  for (int input = 0; input < padded; input += 2 * kLanes) {
    Vec lows[kLanes];
    Vec highs[kLanes];
    load_square(sources, in_order ? 2 : 1, input * 2, inputs * 2, lows);
    load_square(sources + (in_order ? 1 : kLanes), in_order ? 2 : 1, input * 2, inputs * 2, highs);
    for (int pair = 0; pair < kLanes && input + 2 * pair < padded; ++pair) {
      const Bits low = bit_cast<Bits>(lows[pair]);
      const Bits high = bit_cast<Bits>(highs[pair]);
      std::byte* step = panel + (input + 2 * pair) * sizeof(Vec);
      store(step, (low & 0xffffU) | (high << 16));
      store(step + sizeof(Vec), (low >> 16) | (high & 0xffff0000U));
    }
  }
}

}  // namespace headlong::HEADLONG_TARGET
