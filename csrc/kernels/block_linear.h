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

// A group's integers are followed by their scale and by what the sum of their products starts from,
// which makes up for the codes' `zero`. Last comes that start for the second half, if the group is
// `halved`, or else the integers' own sum, as a float.
constexpr int kGroupExtraWords = 3;

// Takes kLanes groups at a time, so that no step works on a single number.
template <class Dots>
[[gnu::noinline]] void stage_block_row(const Normalised& values, int groups, float top,
                                       std::uint32_t zero, bool halved, float* to,
                                       std::ptrdiff_t stride) {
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
      Bits starts[2] = {};
      Bits total{};
      if (group < count) {
        GroupInputs rounded;
        for (int part = 0; part < kGroupVectors; ++part) {
          // A NaN spoils the scale. Its integer must only be too small to overflow a sum.
          const Bits nearest = nearest_integer(inputs[group][part] * reciprocals[group]);
          rounded[part] = bit_cast<Bits>(bit_cast<Ints>(nearest << 16) >> 16);
          total += rounded[part];
          Bits& start = starts[2 * part / kGroupVectors] -= zero * rounded[part];
          if constexpr (Dots::kOvershoots) start -= Dots::overshoot(rounded[part]);
        }
        Dots::stage(rounded, to + group * stride);
        to[group * stride + Dots::kWords] = scales[group];
      }
      sums[0][group] = bit_cast<Vec>(halved ? starts[0] : starts[0] + starts[1]);
      sums[1][group] = bit_cast<Vec>(halved ? starts[1] : total);
    }
    const auto add = [](Vec a, Vec b) {
      return bit_cast<Vec>(bit_cast<Bits>(a) + bit_cast<Bits>(b));
    };
    const auto start = bit_cast<Bits>(combine_lanes(sums[0], add));
    auto last = bit_cast<Bits>(combine_lanes(sums[1], add));
    if (!halved) last = bit_cast<Bits>(as_floats(last));
    for (int group = 0; group < count; ++group) {
      store(to + group * stride + Dots::kWords + 1, start[group]);
      store(to + group * stride + Dots::kWords + 2, last[group]);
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
        stage_block_row<Dots>(Normalised(floats, inputs, norm), groups, top, Format::kZero,
                              Format::kScales == 2, staged + (first * groups + row) * kRowWords,
                              height * kRowWords);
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
  static constexpr std::ptrdiff_t kRowWords = Dots::kWords + kGroupExtraWords;
  static constexpr std::ptrdiff_t kRunQuads = kQuads / Format::kScales;

  // One group of a panel, decoded.
  struct Weights {
    Ints codes[kQuads][2][Dots::kVectors];
    Vec scales[Format::kScales][2];
    Vec minimums[2];
    Ints overshoots[Format::kScales][2];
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
    if constexpr (Dots::kOvershoots) {
#pragma GCC unroll 4
      for (int at = 0; at < 2 * Format::kScales; ++at) {
        weights.overshoots[at / 2][at % 2] =
            Dots::template overshoot<kRunQuads>(weights.codes + at / 2 * kRunQuads, at % 2);
      }
    }
  }

  template <int Rows>
  [[gnu::always_inline]] static void add_rows(const Weights& weights, const float* staged,
                                              float* totals) {
    const float* extras = staged + Dots::kWords;
    Vec scaled[Rows][2];
#pragma GCC unroll 2
    for (int run = 0; run < Format::kScales; ++run) {
      Ints sums[Rows][2] = {};
#pragma GCC unroll 16
      for (int at = 0; at < 2 * Rows; ++at) {
        auto start = bit_cast<Bits>(splat_word(extras + at / 2 * kRowWords + 1 + run));
        if (Dots::kOvershoots) start -= bit_cast<Bits>(weights.overshoots[run][at % 2]);
        if (Dots::kOvershoots || Format::kZero != 0) sums[at / 2][at % 2] = bit_cast<Ints>(start);
      }
      Dots::template add<kRunQuads, kRowWords>(weights.codes + run * kRunQuads,
                                               staged + run * kRunQuads * Dots::kVectors, sums);
#pragma GCC unroll 16
      for (int at = 0; at < 2 * Rows; ++at) {
        Vec& value = scaled[at / 2][at % 2];
        const Vec sum = __builtin_convertvector(sums[at / 2][at % 2], Vec);
        const Vec scale = weights.scales[run][at % 2];
        value = run == 0 ? sum * scale : multiply_add(sum, scale, value);
        if constexpr (Format::kHasMinimum) {
          value =
              multiply_add(splat(extras[at / 2 * kRowWords + 2]), weights.minimums[at % 2], value);
        }
      }
    }
#pragma GCC unroll 16
    for (int at = 0; at < 2 * Rows; ++at) {
      const Vec input_scale = splat(extras[at / 2 * kRowWords]);
      float* total = totals + std::ptrdiff_t{at} * kLanes;
      store(total, multiply_add(scaled[at / 2][at % 2], input_scale, load(total)));
    }
  }

  template <int Rows>
  [[gnu::always_inline]] static void add_all_rows(const Weights& weights, const float* staged,
                                                  float* totals, std::ptrdiff_t rows) {
#pragma GCC unroll 1
    for (; rows >= Rows; rows -= Rows) {
      add_rows<Rows>(weights, staged, totals);
      staged += Rows * kRowWords;
      totals += std::ptrdiff_t{Rows} * kPanelOutputs;
    }
    if constexpr (Rows > 1) add_all_rows<Rows / 2>(weights, staged, totals, rows);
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
        add_all_rows<Dots::kRows>(weights, staged, totals, rows);
        staged += rows * kRowWords;
      }
    }
  }
};

// Calls `use` with the kernel for so many rows and these weights, and returns whether they are in
// blocks.
template <class Use>
bool with_block_kernel(const Panels& weights, [[maybe_unused]] int rows, const Use& use) {
  return with_blocks(weights.storage, [&]<class Format>(Format) {
#ifdef HEADLONG_AVX512_BF16
    // This set is AMD's alone.
    if (rows >= WinogradDots::kMinRows && !weights.byte_inputs) {
      return use(BlockKernel<Format, WinogradDots>{});
    }
#endif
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
