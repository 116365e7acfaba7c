// What the low precisions share: they take inputs in groups, and pack several into a 32-bit word.
#pragma once

#include "kernels/dots.h"
#include "kernels/tile.h"

namespace headlong::HEADLONG_TARGET {

constexpr int kGroupVectors = kGroup / kLanes;

// The low `Width` bits of several codes. A word's codes lie far apart, so that packing a row of
// them moves nothing between lanes.
template <int Width, class T>
[[gnu::always_inline]] inline T word_of(const T* codes, int word) {
  constexpr int kFields = 32 / Width;
  T packed{};
#pragma GCC unroll 4
  for (int field = 0; field < kFields; ++field) {
    packed |= (codes[word + field * (kGroup / kFields)] & ((1U << Width) - 1)) << (field * Width);
  }
  return packed;
}

// Undoes word_of for one code, which it leaves in the high bits. Words are `stride` bytes apart.
template <int Width>
inline Bits code_in(const std::byte* words, std::ptrdiff_t stride, int input) {
  constexpr int kWords = kGroup * Width / 32;
  return load<Bits>(words + input % kWords * stride) >> (input / kWords * Width) << (32 - Width);
}

template <int Width>
[[gnu::always_inline]] inline void store_words(float* to, const std::uint32_t (&codes)[kGroup]) {
  std::uint32_t words[kGroup * Width / 32];
  for (int word = 0; word < kGroup * Width / 32; ++word) words[word] = word_of<Width>(codes, word);
  std::memcpy(to, words, sizeof words);
}

inline Ints splat_word(const float* staged) { return Ints{} + load<std::int32_t>(staged); }

// The nearest bfloat16, ties to even, in the low bits.
inline Bits nearest_bfloat16(Vec value) {
  const Bits bits = bit_cast<Bits>(value);
  const Bits rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (bits & 0x7fffffffU) > 0x7f800000U ? Bits{} + 0x7fc0U : rounded;
}

// The nearest bfloat16s of two vectors, in the low and the high half of each lane.
inline Bits bfloat16_pairs(Vec low, Vec high) {
#ifdef HEADLONG_AMX
  const Bits order =
      Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001U + 0x100000U;
  const auto halves = bit_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
  return bit_cast<Bits>(_mm512_permutexvar_epi16(bit_cast<__m512i>(order), halves));
#else
  return nearest_bfloat16(low) | nearest_bfloat16(high) << 16;
#endif
}

inline Vec low_of(Bits pairs) { return bit_cast<Vec>(pairs << 16); }
inline Vec high_of(Bits pairs) { return bit_cast<Vec>(pairs & 0xffff0000U); }

// Multiplies `Rows` rows with the outputs of `Width` panels, a word at a time.
template <class V, int Rows, int Width>
struct WordSums {
  // Each row's word is `RowWords` after the last row's. See Reader::take for `Vectors` and `read`.
  template <int RowWords, auto Dot, int Vectors, class Read>
  [[gnu::always_inline]] void add(const float* word, Reader<Width>& reader, const Read& read,
                                  bool fetch = true) {
    Ints weights[2 * Width];
    reader.template take<Vectors>(weights, read, fetch);
#pragma GCC unroll 16
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      const Ints value = word_operand(word + row * RowWords);
#pragma GCC unroll 4
      for (int column = 0; column < 2 * Width; ++column) {
        sums[row][column] = Dot(sums[row][column], weights[column], value);
      }
    }
  }

  V sums[Rows][2 * Width] = {};
};

struct TwoVectors {
  [[gnu::always_inline]] void operator()(const std::byte* from, Ints& first, Ints& second) const {
    first = load<Ints>(from);
    second = load<Ints>(from + sizeof(Vec));
  }
};

}  // namespace headlong::HEADLONG_TARGET
