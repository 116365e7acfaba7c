// Products whose inputs are mostly zeros, as after a ReLU: in T5, nineteen of twenty are.
//
// A tile leaves out the staged words that are zero in all its rows. Adding zero times a finite
// weight changes no sum, so a row's bits still do not depend on the other rows.
#pragma once

#include "kernels/linear.h"

namespace headlong::HEADLONG_TARGET {

// How a format that can skip zeros is staged and multiplied. Each of a row's groups of kInputs has
// kWords words, and then the rest of its kRowWords. Word w of group g meets the panel's bytes at
// g * kGroupBytes + w * kWordBytes.
template <class Format>
struct Words {};

template <Storage S>
struct Words<Widened<S>> {
  using Weight = Vec;
  static constexpr int kInputs = kLineFloats;
  static constexpr int kWords = kLineFloats;
  static constexpr int kRowWords = kWords;
  static constexpr int kWordBytes = step_bytes(S);
  static constexpr int kGroupBytes = kWords * kWordBytes;
  static constexpr Widen<S> kRead{};
  static Vec add(Vec sum, Vec weight, const float* word) {
    return multiply_add(splat(*word), weight, sum);
  }
};

template <class Format, class Sum, int WordCount, int RowWords, int Vectors, auto Dot, class Read>
struct DotWords {
  using Weight = Ints;
  static constexpr int kInputs = kGroup;
  static constexpr int kWords = WordCount;
  static constexpr int kRowWords = RowWords;
  static constexpr int kWordBytes = Vectors * sizeof(Vec);
  static constexpr int kGroupBytes = Format::kStepBytes;
  static constexpr Read kRead{};
  static Sum add(Sum sum, Ints weight, const float* word) {
    return Dot(sum, weight, word_operand(word));
  }
};

#if defined(HEADLONG_BFLOAT16_DOT) && !defined(HEADLONG_TILES)
template <>
struct Words<Paired>
    : DotWords<Paired, Vec, Paired::kWords, Paired::kWords, 2, dot_bfloat16, TwoVectors> {};
#endif

template <>
struct Words<Quantized<Int4Codes>> : DotWords<Quantized<Int4Codes>, Ints, Int4Codes::kWords,
                                              Int4Codes::kRowWords, 1, dot_quads, TwoNibbles> {
  static constexpr auto kTotal = Int4Codes::total;
};

#ifndef HEADLONG_NEON
template <>
struct Words<Quantized<Int8Codes>> : DotWords<Quantized<Int8Codes>, Ints, Int8Codes::kWords,
                                              Int8Codes::kRowWords, 1, dot_pairs, TwoBytes> {
  static constexpr auto kTotal = Int8Codes::total;
};
#endif

// A staged tile is a list: its length, then for each word that is kept its offset in the panel and
// every row's value. Integers have such a list for each group, followed by the rest of each row.
template <class Format>
class Sparse {
 public:
  static std::size_t staged_floats(int padded_inputs, int rows) {
    return offset_of(rows, padded_inputs) +
           Format::staged_floats(padded_inputs, least(rows, kTileRows));
  }

  static void stage(Strided in, int rows, int inputs, NormView norm, const Panels& weights,
                    float* staged) {
    float* dense = staged + offset_of(rows, weights.padded_inputs);
    const Tiling tiling(rows, kTileRows);
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const int first = tiling.first(tile);
      const int height = tiling.height(tile);
      stage_for_vectors<Format>({in.data + first * in.stride, in.stride}, height, inputs, norm,
                                weights, dense);
      compact(dense, height, weights.padded_inputs / W::kInputs,
              staged + offset_of(first, weights.padded_inputs));
    }
  }

  static void multiply(const Product& product, int panel, int last_panel) {
    alignas(kLineBytes) float sums[kTileRows * kPanelOutputs];
    const Tiling tiling(product.rows, kTileRows);
    for (; panel < last_panel; ++panel) {
      Panels weights = product.weights;
      weights.data += panel * weights.panel_bytes;
      for (int tile = 0; tile < tiling.count(); ++tile) {
        const int first = tiling.first(tile);
        const int height = tiling.height(tile);
        prefetch_outputs(product, panel, 1, first, height);
        const float* staged = product.staged + offset_of(first, weights.padded_inputs);
        multiply_rows<Sparse, 1>({staged, weights, 0, 0, {sums, kPanelOutputs}}, height);
        finish_panel(product, {sums, kPanelOutputs}, panel, first, height);
      }
    }
  }

  static constexpr int kVectorRows = kAnyRows;

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    Vec totals[Rows][2] = {};
    const float* next = tile.staged;
    if constexpr (kRest == 0) {
      add_list(totals, tile.weights, next);
      // A sum that has underflowed to minus zero would lose its sign only if a zero were added.
      for (auto& row : totals) row[0] += 0.0F, row[1] += 0.0F;
    } else {
      const std::byte* end = tile.weights.data + tile.weights.panel_bytes;
      for (const std::byte* group = tile.weights.data; group < end; group += W::kGroupBytes) {
        Ints sums[Rows][2] = {};
        add_list(sums, tile.weights, next);
        const std::byte* last = group + W::kGroupBytes - sizeof(Vec);
        prefetch(address_of(last) + tile.weights.panel_bytes);
        Vec scales[2];
        load_step<Storage::kBFloat16>(last, scales[0], scales[1]);
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row, next += kRest) {
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            const Vec sum = __builtin_convertvector(W::kTotal(sums[row][half], next), Vec);
            totals[row][half] =
                multiply_add(sum * splat(next[kRest - 1]), scales[half], totals[row][half]);
          }
        }
      }
    }
    store_tile(totals, tile.out);
  }

 private:
  using W = Words<Format>;
  static constexpr int kRest = W::kRowWords - W::kWords;

  // Room for a list that leaves out nothing.
  static std::size_t offset_of(int row, int padded_inputs) {
    return std::size_t{1} * row * (2 * padded_inputs + kLineFloats);
  }

  static void compact(const float* dense, int height, int groups, float* to) {
    float* length = to;
    int count = 0;
    for (int group = 0; group < groups; ++group, dense += std::ptrdiff_t{height} * W::kRowWords) {
      if (kRest > 0 || group == 0) {
        length = to++;
        count = 0;
      }
      std::uint32_t any[W::kWords] = {};
      for (std::ptrdiff_t row = 0; row < height; ++row) {
        for (int word = 0; word < W::kWords; ++word)
          any[word] |= load<std::uint32_t>(dense + row * W::kRowWords + word);
      }
      std::uint32_t kept = 0;
      for (int word = 0; word < W::kWords; ++word) kept |= (any[word] != 0 ? 1U : 0U) << word;
      for (; kept != 0; kept &= kept - 1, ++count) {
        const int word = __builtin_ctz(kept);
        store(to++, group * W::kGroupBytes + word * W::kWordBytes);
        for (std::ptrdiff_t row = 0; row < height; ++row)
          store(to++, load<std::uint32_t>(dense + row * W::kRowWords + word));
      }
      store(length, count);
      for (std::ptrdiff_t row = 0; row < height; ++row, to += kRest) {
        std::memcpy(to, dense + row * W::kRowWords + W::kWords, kRest * sizeof(float));
      }
    }
  }

  template <class Sum, int Rows>
  [[gnu::always_inline]] static void add_list(Sum (&sums)[Rows][2], const Panels& panel,
                                              const float*& next) {
    const std::byte* weights = panel.data;
    const std::uintptr_t following = address_of(weights) + panel.panel_bytes;
#pragma GCC unroll 1
    for (int left = load<int>(next++); left > 0; --left, next += 1 + Rows) {
      const std::ptrdiff_t offset = load<int>(next);
      for (int at = 0; at < W::kWordBytes; at += kLineBytes) prefetch(following + offset + at);
      typename W::Weight first;
      typename W::Weight second;
      W::kRead(weights + offset, first, second);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        sums[row][0] = W::add(sums[row][0], first, next + 1 + row);
        sums[row][1] = W::add(sums[row][1], second, next + 1 + row);
      }
    }
  }
};

// The format whose sparse kernel serves `Format`. Every kernel for integers gives the same bits.
template <class Format>
struct SparseBase {
  using Type = Format;
};

template <template <class> class Integers, class Codes>
struct SparseBase<Integers<Codes>> {
  using Type = Quantized<Codes>;
};

// Calls `use` with the sparse kernel for so many rows, and returns whether there is one.
template <class Format, class Use>
bool with_sparse(const Panels& weights, int rows, const Use& use) {
  using Base = typename SparseBase<Format>::Type;
  // Offsets in a panel are 32 bits.
  if constexpr (requires { Words<Base>::kWords; }) {
    if (weights.sparse_inputs && rows <= Format::kVectorRows && weights.panel_bytes < 1 << 30) {
      use(Sparse<Base>{});
      return true;
    }
  }
  return false;
}

}  // namespace headlong::HEADLONG_TARGET
