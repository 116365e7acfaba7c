// A linear layer with weights in blocks.
//
// Each group of a row's inputs is rounded to integers with a scale of its own, and its products are
// summed exactly. An output is one chain of its groups in input order.
//
// A group's weights are decoded once, and stay in registers while all rows go past. So one kernel
// serves any number of rows, and its totals live in the first-level cache.
#pragma once

#include <bit>
#include <type_traits>

#include "kernels/block_dots.h"
#include "kernels/linear.h"

namespace headlong::HEADLONG_TARGET {

// Their totals take 8 KB for a panel on AVX-512.
constexpr int kBlockTileRows = 64;
// Requests go out in a burst for each group, and so must lead by more than those of other formats.
constexpr int kBlockPrefetchBytes = 6144;

inline std::size_t staged_block_floats(const Panels& weights, int rows) {
  return std::size_t{kMaxRecordWords} * rows * (weights.padded_inputs / kGroup);
}

// Lane i gets all lanes of vector i, combined.
template <class Combine>
[[gnu::always_inline]] inline Vec combine_lanes(Vec (&vectors)[kLanes], const Combine& combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#pragma GCC unroll 8
    for (int at = 0; at < distance; ++at) {
      zip(vectors[at], vectors[at + distance]);
      vectors[at] = combine(vectors[at], vectors[at + distance]);
    }
  }
  return vectors[0];
}

// What a format needs of each group of inputs, beside the integers and their scale.
struct InputSums {
  int count;  // Of equal runs, which each have a sum.
  // If a weight has a minimum, the sum is a float. Otherwise it is an integer, times this.
  bool floats;
  int factor;
};

// Takes kLanes groups at a time, so that no step works on a single number.
template <class Dots>
[[gnu::noinline]] void stage_block_row(const Normalised& values, int groups, float top,
                                       InputSums wanted, float* to, std::ptrdiff_t stride) {
  for (int first = 0; first < groups; first += kLanes, to += kLanes * stride) {
    const int count = least(kLanes, groups - first);
    Vec inputs[kLanes][kGroupVectors];
    Vec peaks[kLanes];
    for (int group = 0; group < kLanes; ++group) {
      Vec peak = splat(kMinMagnitude);
      for (int part = 0; group < count && part < kGroupVectors; ++part) {
        inputs[group][part] = values((first + group) * kGroup + part * kLanes);
        peak = larger_magnitude(peak, inputs[group][part]);
      }
      peaks[group] = peak;
    }
    const Vec scales = combine_lanes(peaks, larger_magnitude) * (1.0F / top);
    const Vec reciprocals = 1.0F / scales;
    Vec sums[2][kLanes];
    for (int group = 0; group < kLanes; ++group) {
      Bits halves[2] = {};
      if (group < count) {
        GroupInputs rounded;
        for (int part = 0; part < kGroupVectors; ++part) {
          rounded[part] = nearest_integer(inputs[group][part] * reciprocals[group]);
          halves[2 * part / kGroupVectors] += rounded[part];
        }
        Dots::stage(rounded, to + group * stride);
        to[group * stride + Dots::kWords] = scales[group];
      }
      sums[0][group] = bit_cast<Vec>(wanted.count == 1 ? halves[0] + halves[1] : halves[0]);
      sums[1][group] = bit_cast<Vec>(halves[1]);
    }
    for (int run = 0; run < wanted.count; ++run) {
      const auto sum = bit_cast<Bits>(combine_lanes(sums[run], [](Vec a, Vec b) {
        return bit_cast<Vec>(bit_cast<Bits>(a) + bit_cast<Bits>(b));
      }));
      const Bits words = wanted.floats ? bit_cast<Bits>(as_floats(sum))
                                       : sum * static_cast<std::uint32_t>(wanted.factor);
      for (int group = 0; group < count; ++group) {
        store(to + group * stride + Dots::kWords + 1 + run, words[group]);
      }
    }
  }
}

template <class Format, class Dots>
class BlockKernel {
 public:
  // A tile is [group][row][kRowWords].
  static void stage(Strided in, int rows, int inputs, NormView norm, const Panels& weights,
                    float* staged) {
    const Tiling tiling(rows, kBlockTileRows);
    const int groups = inputs / kGroup;
    const float top = weights.byte_inputs ? kInt4InputTop : kInt8InputTop;
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const std::ptrdiff_t first = tiling.first(tile);
      const std::ptrdiff_t height = tiling.height(tile);
      for (std::ptrdiff_t row = 0; row < height; ++row) {
        const float* floats = in.data + (first + row) * in.stride;
        // Other cores wrote much of the next row.
        for (int at = 0; first + row + 1 < rows && at < inputs; at += kLineFloats) {
          prefetch(address_of(floats + in.stride + at));
        }
        stage_block_row<Dots>(Normalised(floats, inputs, norm), groups, top,
                              {Format::kScales, Format::kHasMinimum, -Format::kZero},
                              staged + (first * groups + row) * kRowWords, height * kRowWords);
      }
    }
  }

  static void multiply(const Product& product, int panel, int last_panel) {
    const Tiling tiling(product.rows, kBlockTileRows);
    const std::ptrdiff_t row_words = product.weights.padded_inputs / kGroup * kRowWords;
    const ReadingOrder order(product, last_panel);
    Panels weights = product.weights;
    for (; panel < last_panel; ++panel) {
      weights.data = product.weights.data + panel * weights.panel_bytes;
      for (int tile = 0; tile < tiling.count(); ++tile) {
        const int first = tiling.first(tile);
        const int rows = tiling.height(tile);
        alignas(kLineBytes) float totals[kBlockTileRows * kPanelOutputs];
        std::memset(totals, 0, sizeof(float) * kPanelOutputs * rows);
        prefetch_outputs(product, panel, 1, first, rows);
        multiply_tile(weights, order, product.staged + first * row_words, rows, totals);
        finish_panel(product, {totals, kPanelOutputs}, panel, first, rows);
      }
    }
  }

 private:
  static constexpr int kRowWords = Dots::kWords + 1 + Format::kScales;
  static constexpr int kRunQuads = kQuads / Format::kScales;

  // One group of a panel, decoded.
  struct Weights {
    Ints codes[kQuads][2][Dots::kVectors];
    Vec scales[Format::kScales][2];
    Vec minimums[2];
  };

  [[gnu::always_inline]] static void decode(const std::byte* step, int group, Weights& weights) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const BlockColumn block = Format::column(step, half);
#pragma GCC unroll 2
      for (int run = 0; run < Format::kScales; ++run) {
        weights.scales[run][half] = Format::scale(block, group, run);
      }
      if constexpr (Format::kHasMinimum) weights.minimums[half] = Format::minimum(block, group);
    }
#pragma GCC unroll 16
    for (int at = 0; at < 2 * kQuads; ++at) {
      Dots::widen(Format::codes(Format::column(step, at % 2), group, at / 2),
                  weights.codes[at / 2][at % 2]);
    }
  }

  template <int Rows>
  [[gnu::always_inline]] static void add_rows(const Weights& weights, const float* staged,
                                              float* totals) {
    Vec scaled[Rows][2];
#pragma GCC unroll 2
    for (int run = 0; run < Format::kScales; ++run) {
      const float* input_sums = staged + Dots::kWords + 1 + run;
      Ints sums[Rows][2] = {};
      if constexpr (Format::kZero != 0) {
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          sums[row][0] = sums[row][1] = splat_word(input_sums + row * kRowWords);
        }
      }
      Dots::template add<kRunQuads, kRowWords>(weights.codes + run * kRunQuads,
                                               staged + run * kRunQuads * Dots::kVectors, sums);
#pragma GCC unroll 8
      for (int at = 0; at < 2 * Rows; ++at) {
        Vec& value = scaled[at / 2][at % 2];
        const Vec sum = __builtin_convertvector(sums[at / 2][at % 2], Vec);
        const Vec scale = weights.scales[run][at % 2];
        value = run == 0 ? sum * scale : multiply_add(sum, scale, value);
        if constexpr (Format::kHasMinimum) {
          value =
              multiply_add(splat(input_sums[at / 2 * kRowWords]), weights.minimums[at % 2], value);
        }
      }
    }
#pragma GCC unroll 8
    for (int at = 0; at < 2 * Rows; ++at) {
      const Vec input_scale = splat(staged[at / 2 * kRowWords + Dots::kWords]);
      float* total = totals + at * kLanes;
      store(total, multiply_add(scaled[at / 2][at % 2], input_scale, load(total)));
    }
  }

  [[gnu::noinline]] static void multiply_tile(const Panels& panel, ReadingOrder order,
                                              const float* staged, std::ptrdiff_t rows,
                                              float* totals) {
    constexpr int kGroupBytes = Format::kStepBytes / Format::kGroups;
    // A block's first group may already need its last bytes.
    std::uintptr_t ahead = address_of(panel.data) + Format::kStepBytes + kBlockPrefetchBytes;
    const std::byte* const end = panel.data + panel.panel_bytes;
    for (const std::byte* step = panel.data; step < end; step += Format::kStepBytes) {
#pragma GCC unroll 1
      for (int group = 0; group < Format::kGroups; ++group, ahead += kGroupBytes) {
#pragma GCC unroll 32
        for (int at = 0; at < kGroupBytes; at += kLineBytes) prefetch(order.at(ahead) + at);
        Weights weights;
        decode(step, group, weights);
        float* total = totals;
#pragma GCC unroll 1
        for (std::ptrdiff_t left = rows / 2; left > 0; --left) {
          add_rows<2>(weights, staged, total);
          staged += 2 * kRowWords;
          total += 2 * kPanelOutputs;
        }
        if (rows % 2 != 0) {
          add_rows<1>(weights, staged, total);
          staged += kRowWords;
        }
      }
    }
  }
};

// Calls `use` with the kernel for these weights, and returns whether they are in blocks.
template <class Use>
bool with_block_kernel(const Panels& weights, const Use& use) {
  return with_blocks(weights.storage, [&]<class Format>(Format) {
#if defined(HEADLONG_AVX512_VNNI) || defined(HEADLONG_NEON)
    using Narrow = ByteDots<1, kQuads>;
    using Wide = ByteDots<2, kQuads>;
#elif defined(HEADLONG_AVX512) || defined(HEADLONG_AVX2)
    // Sums of byte products have 16 bits here. Widening them often would cost more than it saves.
    constexpr int kRun = 256 / std::bit_ceil(Format::kMaxCode + 1U) / 2;
    using Narrow = std::conditional_t<kRun >= 2, ByteDots<1, kRun>, PairDots>;
    using Wide = std::conditional_t<kRun >= kQuads, ByteDots<2, kRun>, PairDots>;
#else
    using Narrow = PairDots;
    using Wide = PairDots;
#endif
    weights.byte_inputs ? use(BlockKernel<Format, Narrow>{}) : use(BlockKernel<Format, Wide>{});
  });
}

}  // namespace headlong::HEADLONG_TARGET
