// Weights and inputs in bfloat16, multiplied two at a time and summed in float32.
#pragma once

#include "kernels/groups.h"

namespace headlong::HEADLONG_TARGET {

// A word holds inputs i and i + kWords of a group, and the panel's two vectors take turns.
struct PairedPanels : VectorFormat {
  static constexpr int kStepInputs = kGroup;
  static constexpr int kStepBytes = kPanelOutputs * kGroup * 2;
  static constexpr std::ptrdiff_t kWords = kGroup / 2;

  static void write(const WeightGroup& weights, std::byte* step) {
    for (std::ptrdiff_t half = 0; half < 2; ++half) {
      Bits codes[kGroup];
      for (int input = 0; input < kGroup; ++input) {
        codes[input] = nearest_bfloat16(weights[half][input]);
      }
      for (int word = 0; word < kWords; ++word) {
        store(step + (half + std::ptrdiff_t{2} * word) * sizeof(Vec), word_of<16>(codes, word));
      }
    }
  }

  static void read(const Panels& /*panel*/, const std::byte* step, int /*first*/,
                   WeightGroup& group) {
    for (std::ptrdiff_t half = 0; half < 2; ++half) {
      for (int input = 0; input < kGroup; ++input) {
        group[half][input] =
            bit_cast<Vec>(code_in<16>(step + half * sizeof(Vec), 2 * sizeof(Vec), input));
      }
    }
  }

  static float weight(const Panels& panel, std::ptrdiff_t output, std::ptrdiff_t input) {
    const std::ptrdiff_t word = input / kGroup * kWords + input % kWords;
    return load_bfloat16(panel.data + (word * kPanelOutputs + output) * 4 + input / kWords % 2 * 2);
  }
};

#ifdef HEADLONG_BFLOAT16_DOT

struct Paired : PairedPanels {
  template <class Value>
  static void stage_row(float* staged, int row, int height, const Panels& weights,
                        const Value& value) {
    staged += row * kWords;
    for (int input = 0; input < weights.padded_inputs; input += kGroup, staged += height * kWords) {
      for (int word = 0; word < kWords; word += kLanes) {
        store(staged + word, bfloat16_pairs(value(input + word), value(input + kGroup / 2 + word)));
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    WordSums<Vec, Rows, Width> total;
    Reader<Width> reader(tile);
    const float* staged = tile.staged;
    for (int left = tile.weights.padded_inputs / kGroup; left > 0; --left) {
#pragma GCC unroll 1
      for (int word = 0; word < kWords; ++word) {
        total.template add<kWords, dot_bfloat16, 2>(staged + word, reader, TwoVectors{});
      }
      staged += Rows * kWords;
    }
    store_tile(total.sums, tile.out);
  }
};

#endif

}  // namespace headlong::HEADLONG_TARGET
