// Integer weights on Arm's smmla, which multiplies eight inputs of two rows with those of two
// outputs. The sums are exact and the chain of floats is that of Quantized, so the bits are its.
#pragma once

#include "kernels/quantized.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_NEON_I8MM

template <class Codes>
struct MmlaQuantized : Quantized<Codes> {
  using Dots = Quantized<Codes>;
  // Fewer rows do not repay the shuffling of the weights.
  static constexpr int kMinRows = 4;
  static constexpr std::ptrdiff_t kRowWords = Codes::kRowWords;
  static constexpr std::ptrdiff_t kCodeWords = kGroup / 4 * (Codes::kBits == 8 ? 2 : 1);
  static constexpr std::ptrdiff_t kOtherWords = kRowWords - kCodeWords;

  // Two rows' codes take turns, eight at a time. The other words of each row follow.
  template <class Value>
  static void stage_row(float* staged, int row, int height, const Panels& weights,
                        const Value& value) {
    if (height < kMinRows) return Dots::stage_row(staged, row, height, weights, value);
    staged += row / 2 * 2 * kRowWords;
    for (int input = 0; input < weights.padded_inputs; input += kGroup) {
      float words[kRowWords];
      Dots::stage_group(input, weights, value, words);
      for (std::ptrdiff_t word = 0; word < kCodeWords; word += 2) {
        std::memcpy(staged + 2 * (word + row % 2), words + word, 2 * sizeof(float));
      }
      std::memcpy(staged + 2 * kCodeWords + row % 2 * kOtherWords, words + kCodeWords,
                  kOtherWords * sizeof(float));
      staged += round_up(height, 2) * kRowWords;
    }
  }

  template <int Rows, int Width>
  static void multiply(Tile tile) {
    if constexpr (Rows < kMinRows) {
      Dots::template multiply<Rows, Width>(tile);
    } else {
      for (int panel = 0; panel < Width; ++panel) {
        multiply_pairs(tile, Rows);
        tile.weights.data += tile.weights.panel_bytes;
        tile.ahead += tile.weights.panel_bytes;
        tile.out.data += kPanelOutputs;
      }
    }
  }

 private:
  static constexpr int kSteps = kGroup / 8;
  static constexpr int kOutputPairs = kPanelOutputs / 2;
  using Weights = Ints[kSteps][kOutputPairs];

  [[gnu::always_inline]] static void take_group(Reader<1>& reader, Weights& weights) {
#pragma GCC unroll 4
    for (auto& step : weights) {
      Ints words[2][2];  // [word][the panel's two vectors]
#pragma GCC unroll 2
      for (auto& word : words) {
        if constexpr (Codes::kBits == 8) {
          reader.take<2>(word, TwoVectors{});
        } else {
          reader.take<1>(word, TwoNibbles{});
        }
      }
#pragma GCC unroll 2
      for (std::ptrdiff_t half = 0; half < 2; ++half) {
        step[2 * half] = vzip1q_s32(words[0][half], words[1][half]);
        step[2 * half + 1] = vzip2q_s32(words[0][half], words[1][half]);
      }
    }
  }

  [[gnu::always_inline]] static void add(Ints (&sums)[kOutputPairs], const float* codes,
                                         const Weights& weights) {
#pragma GCC unroll 4
    for (std::ptrdiff_t step = 0; step < kSteps; ++step) {
      const auto rows = load<int8x16_t>(codes + step * kLanes);
#pragma GCC unroll 4
      for (int pair = 0; pair < kOutputPairs; ++pair) {
        sums[pair] = vmmlaq_s32(sums[pair], rows, bit_cast<int8x16_t>(weights[step][pair]));
      }
    }
  }

  // A group's weights stay in registers while the rows go past. After an odd number of rows, the
  // last one's partner is whatever the memory holds, and is dropped.
  [[gnu::noinline]] static void multiply_pairs(const Tile& tile, int rows) {
    static_assert(kTileRows % 2 == 0);
    Vec totals[kTileRows][2] = {};
    Reader<1> reader(tile);
    const float* staged = tile.staged;
    for (int left = tile.weights.padded_inputs / kGroup; left > 0; --left) {
      Weights weights;
      take_group(reader, weights);
      Vec scales[2];
      reader.take<1>(scales, Widen<Storage::kBFloat16>{});
#pragma GCC unroll 1
      for (int first = 0; first < rows; first += 2, staged += 2 * kRowWords) {
        Ints sums[kOutputPairs] = {};
        add(sums, staged, weights);
        if constexpr (Codes::kBits == 8) {
#pragma GCC unroll 4
          for (Ints& sum : sums) sum <<= 8;
          add(sums, staged + kCodeWords, weights);
        }
#pragma GCC unroll 4
        for (std::ptrdiff_t at = 0; at < 4; ++at) {
          const std::ptrdiff_t row = at / 2;
          const std::ptrdiff_t half = at % 2;
          const auto low = bit_cast<int64x2_t>(sums[2 * half]);
          const auto high = bit_cast<int64x2_t>(sums[2 * half + 1]);
          // Where the row would start, if its codes lay right before its other words.
          const float* words = staged + kCodeWords + row * kOtherWords;
          const Ints sum =
              Codes::total(bit_cast<Ints>(row == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high)),
                           words + Codes::kWords);
          Vec& total = totals[first + row][half];
          total = multiply_add(__builtin_convertvector(sum, Vec) * words[kRowWords - 1],
                               scales[half], total);
        }
      }
    }
    for (int row = 0; row < rows; ++row) {
      std::memcpy(tile.out.data + row * tile.out.stride, totals[row], sizeof totals[row]);
    }
  }
};

#endif

}  // namespace headlong::HEADLONG_TARGET
