// The exact sums of a group's codes times a few rows' rounded inputs.
//
// Each way to take them lays out a group of inputs in kWords words (stage), turns four codes into
// kVectors operands (widen), and adds up a run of quads for `Rows` rows and a panel's two vectors
// of outputs (add).
#pragma once

#include "kernels/blocks.h"
#include "kernels/groups.h"

namespace headlong::HEADLONG_TARGET {

using GroupInputs = Bits[kGroupVectors];

struct PlainDots {
  static constexpr int kRows = 2;  // At a time, which makes enough independent chains.
  static constexpr bool kOvershoots = false;
};

// Dot products of bytes. An input of 16 bits goes in two planes: low + 256 * high. On some
// processors, the sums of no more than `Run` quads fit before quad_totals.
template <int Planes, int Run>
struct ByteDots : PlainDots {
  static constexpr int kWords = Planes * kQuads;
  static constexpr int kVectors = 1;

  static void stage(const GroupInputs& inputs, float* to) {
    for (int part = 0; part < kGroupVectors; ++part, to += kLanes / 4) {
      store(to, narrow_to_bytes(inputs[part]));
      if constexpr (Planes == 2) store(to + kQuads, narrow_to_bytes((inputs[part] + 128) >> 8));
    }
  }

  static void widen(Bits codes, Ints (&operands)[kVectors]) { operands[0] = bit_cast<Ints>(codes); }

  template <int Quads, int RowWords, int Rows>
  [[gnu::always_inline]] static void add(const Ints (*weights)[2][kVectors], const float* inputs,
                                         Ints (&sums)[Rows][2]) {
    constexpr int kRun = least(Run, Quads);
#pragma GCC unroll 8
    for (int first = 0; first < Quads; first += kRun) {
      Ints planes[Rows][2][Planes] = {};
      if constexpr (kWideQuadSums) {
#pragma GCC unroll 8
        for (int at = 0; at < 2 * Rows; ++at) planes[at / 2][at % 2][0] = sums[at / 2][at % 2];
      }
#pragma GCC unroll 8
      for (int quad = first; quad < first + kRun; ++quad) {
#pragma GCC unroll 8
        for (int at = 0; at < Rows * Planes; ++at) {
          const int row = at / Planes;
          const int plane = at % Planes;
          const Ints value = word_operand(inputs + (row * RowWords + plane * kQuads + quad));
          planes[row][0][plane] = dot_quads(planes[row][0][plane], weights[quad][0][0], value);
          planes[row][1][plane] = dot_quads(planes[row][1][plane], weights[quad][1][0], value);
        }
      }
#pragma GCC unroll 8
      for (int at = 0; at < 2 * Rows; ++at) {
        Ints& sum = sums[at / 2][at % 2];
        const auto& parts = planes[at / 2][at % 2];
        sum = kWideQuadSums ? parts[0] : sum + quad_totals(parts[0]);
        if constexpr (Planes == 2) sum += quad_totals(parts[1]) * 256;
      }
    }
  }
};

#ifndef HEADLONG_NEON
// Dot products of 16-bit numbers: a quad's even inputs, and then its odd ones.
struct PairDots : PlainDots {
  static constexpr int kWords = 2 * kQuads;
  static constexpr int kVectors = 2;

  static void stage(const GroupInputs& inputs, float* to) {
    using Quads = std::uint64_t __attribute__((vector_size(kLanes * 2)));
    for (int part = 0; part < kGroupVectors; ++part, to += kLanes / 2) {
      const auto quads = bit_cast<Quads>(__builtin_convertvector(inputs[part], NarrowShorts));
      const Quads differing = (quads ^ quads >> 16) & 0xffff0000;
      store(to, quads ^ differing ^ differing << 16);
    }
  }

  static void widen(Bits codes, Ints (&operands)[kVectors]) {
    operands[0] = bit_cast<Ints>(codes & 0x00ff00ff);
    operands[1] = bit_cast<Ints>(codes >> 8 & 0x00ff00ff);
  }

  template <int Quads, int RowWords, int Rows>
  [[gnu::always_inline]] static void add(const Ints (*weights)[2][kVectors], const float* inputs,
                                         Ints (&sums)[Rows][2]) {
#pragma GCC unroll 4
    for (int word = 0; word < 2 * Quads; ++word) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints value = word_operand(inputs + (row * RowWords + word));
        sums[row][0] = dot_pairs(sums[row][0], weights[word / 2][0][word % 2], value);
        sums[row][1] = dot_pairs(sums[row][1], weights[word / 2][1][word % 2], value);
      }
    }
  }
};

// Winograd's inner product, for processors whose vector units add twice as fast as they multiply:
//
//     a c + b d  =  (a + d) (b + c) - a b - c d
//
// The last two terms, by which it overshoots, serve all outputs and all rows. Taking every second
// quad this way keeps all units busy. An input plus a code fits 16 bits, and what overflows in the
// sums cancels, so they are those of the other ways.
struct WinogradDots : PairDots {
  static constexpr int kRows = kMaxDotRows;
  // With fewer rows, widening and storing the weights costs more than this way saves.
  static constexpr int kMinRows = 30;
  static constexpr bool kOvershoots = true;
  static_assert(kInt8InputTop + 255 < 1 << 15);

  // Its lanes add up to the inputs' share.
  static Bits overshoot(Bits inputs) {
    using Pairs = std::uint64_t __attribute__((vector_size(kLanes * 4)));
    Bits chosen{};
    for (int lane = 0; lane < kLanes; lane += 8) chosen[lane] = chosen[lane + 2] = ~0U;
    return inputs * bit_cast<Bits>(bit_cast<Pairs>(inputs) >> 32) & chosen;
  }

  template <int Quads>
  [[gnu::always_inline]] static Ints overshoot(const Ints (*weights)[2][kVectors], int half) {
    Ints sum{};
#pragma GCC unroll 4
    for (int quad = 0; quad < Quads; quad += 2) {
      sum = dot_pairs(sum, weights[quad][half][0], weights[quad][half][1]);
    }
    return sum;
  }

  template <int Quads, int RowWords, int Rows>
  [[gnu::always_inline]] static void add(const Ints (*weights)[2][kVectors], const float* inputs,
                                         Ints (&sums)[Rows][2]) {
    // The weights do not fit the registers. GCC would keep some there, and spill sums instead.
    asm volatile("" : "+r"(weights));
#pragma GCC unroll 4
    for (int quad = 0; quad < Quads; quad += 2) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const float* words = inputs + (row * RowWords + 2 * quad);
        const Ints x[] = {word_operand(words), word_operand(words + 1), word_operand(words + 2),
                          word_operand(words + 3)};
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const auto& crossed = weights[quad][half];
          sums[row][half] =
              dot_pairs(sums[row][half], add_pairs(x[0], crossed[1]), add_pairs(x[1], crossed[0]));
        }
#pragma GCC unroll 4
        for (int at = 0; at < 4; ++at) {
          sums[row][at % 2] =
              dot_pairs(sums[row][at % 2], weights[quad + 1][at % 2][at / 2], x[2 + at / 2]);
        }
      }
    }
  }

 private:
  static Ints add_pairs(Ints a, Ints b) {
    using Pairs = std::uint16_t __attribute__((vector_size(kLanes * 4)));
    return bit_cast<Ints>(bit_cast<Pairs>(a) + bit_cast<Pairs>(b));
  }
};
#endif

}  // namespace headlong::HEADLONG_TARGET
