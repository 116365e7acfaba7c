// The formats that AMX multiplies. Each has a vector kernel too, which gives the same bits, and is
// the faster one for up to kVectorRows rows.
#pragma once

#include "kernels/amx.h"
#include "kernels/paired.h"
#include "kernels/quantized.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES

// Processors with AMX have 2 MB of L2 cache for a core, which two threads may share.
inline int amx_block_rows(std::size_t row_bytes, int fewest) {
  constexpr std::size_t kBlockBytes = std::size_t{768} * 1024;
  return most(static_cast<int>(kBlockBytes / row_bytes) / kAmxRows * kAmxRows, fewest);
}

// Weights in bfloat16. An input is rounded to one bfloat16, or cut into three whose sum it is. Each
// such piece is a row of the tiles, and the pieces' sums are added at the end.
template <int Pieces>
struct AmxPaired : PairedPanels {
  // Beyond this, the multiply-adds would take longer than a tile's loads.
  static constexpr int kVectorRows = Pieces == 1 ? 2 : 1;

  static std::size_t staged_floats(int padded_inputs, int rows) {
    const std::size_t tile_rows = round_up(rows * Pieces, kAmxRows);
    return tile_rows * padded_inputs / 2;
  }

  static Blocking blocking(int padded_inputs) {
    return {.block_rows =
                amx_block_rows(std::size_t{2} * Pieces * padded_inputs, Pieces == 1 ? 64 : 32),
            .row_step = kAmxRows,
            .twin_rows = kAmxRows / Pieces,
            .free_rows = Pieces == 1 ? 64 : 16};
  }

  static void pack(const std::byte* const* sources, int inputs, std::byte* panel) {
    for (int input = 0; input < inputs; input += kGroup, panel += kStepBytes) {
      for (std::ptrdiff_t half = 0; half < 2; ++half) {
        Vec neighbours[kLanes];  // Vector i has inputs 2i and 2i + 1.
        load_square(sources + half * kLanes, 1, input * 2, inputs * 2, neighbours);
        for (std::ptrdiff_t word = 0; word < kWords; word += 2) {
          const auto low = bit_cast<Bits>(neighbours[word / 2]);
          const auto high = bit_cast<Bits>(neighbours[(word + kWords) / 2]);
          std::byte* to = panel + word * kPanelRowBytes + half * sizeof(Vec);
          store(to, (low & 0xffffU) | high << 16);
          store(to + kPanelRowBytes, low >> 16 | (high & 0xffff0000U));
        }
      }
    }
  }

  // The pieces of a group of inputs, largest first. Each of three takes the next 8 of 24 bits.
  [[gnu::always_inline]] static void cut(Vec low, Vec high, Bits (&pieces)[Pieces]) {
    if constexpr (Pieces == 1) {
      pieces[0] = bfloat16_pairs(low, high);
    } else {
#pragma GCC unroll 3
      for (Bits& piece : pieces) {
        piece = bit_cast<Bits>(low) >> 16 | (bit_cast<Bits>(high) & 0xffff0000U);
        low -= high_of(bit_cast<Bits>(low));
        high -= high_of(bit_cast<Bits>(high));
      }
    }
  }

  // Adds the sums of a row's pieces, which lie `stride` apart, smallest first.
  [[gnu::always_inline]] static Vec join(const float* sums, std::ptrdiff_t stride) {
    Vec total = load(sums + (Pieces - 1) * stride);
    for (int piece = Pieces - 2; piece >= 0; --piece) total += load(sums + piece * stride);
    return total;
  }

  // For the vector kernel the pieces are floats: [group][row][piece][input].
  template <class Value>
  static void stage_row(float* staged, int row, int height, const Panels& weights,
                        const Value& value) {
    for (int input = 0; input < weights.padded_inputs; input += kGroup) {
      Bits pieces[Pieces];
      cut(value(input), value(input + kLanes), pieces);
      float* to = staged + (std::ptrdiff_t{input} * height + std::ptrdiff_t{row} * kGroup) * Pieces;
      for (const Bits piece : pieces) {
        store(to, low_of(piece));
        store(to + kLanes, high_of(piece));
        to += kGroup;
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    constexpr std::ptrdiff_t kHeight = std::ptrdiff_t{Rows} * Pieces;
    constexpr std::ptrdiff_t kColumns = std::ptrdiff_t{2} * Width;
    alignas(kLineBytes) float totals[kHeight * kColumns * kLanes] = {};
    Reader<Width> reader(tile);
    const float* staged = tile.staged;
    for (int left = tile.weights.padded_inputs / kGroup; left > 0; --left) {
      Vec chains[2][kHeight][kColumns] = {};
#pragma GCC unroll 1
      for (int word = 0; word < kWords; ++word) {
        Ints pairs[kColumns];
        reader.template take<2>(pairs, TwoVectors{});
        continue_chains<low_of>(chains[0], pairs, staged + word);
        continue_chains<high_of>(chains[1], pairs, staged + kWords + word);
      }
#pragma GCC unroll 16
      for (std::ptrdiff_t at = 0; at < kHeight * kColumns; ++at) {
        const Vec sum =
            chains[0][at / kColumns][at % kColumns] + chains[1][at / kColumns][at % kColumns];
        store(totals + at * kLanes, load(totals + at * kLanes) + sum);
      }
      staged += kHeight * kGroup;
    }
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      for (std::ptrdiff_t column = 0; column < kColumns; ++column) {
        store(tile.out.data + row * tile.out.stride + column * kLanes,
              join(totals + (row * Pieces * kColumns + column) * kLanes, kColumns * kLanes));
      }
    }
  }

 private:
  template <auto Half, std::size_t Height, std::size_t Columns>
  [[gnu::always_inline]] static void continue_chains(Vec (&chains)[Height][Columns],
                                                     const Ints (&pairs)[Columns],
                                                     const float* values) {
#pragma GCC unroll 4
    for (std::size_t column = 0; column < Columns; ++column) {
      const Vec weights = Half(bit_cast<Bits>(pairs[column]));
#pragma GCC unroll 4
      for (std::size_t row = 0; row < Height; ++row) {
        chains[row][column] =
            multiply_add(splat(values[row * kGroup]), weights, chains[row][column]);
      }
    }
  }
};

// Integer weights, multiplied as bfloat16s, which hold whole numbers up to 256 exactly.
//
// A 16-bit input is two pieces: its low byte, and the rest. The sum of either piece over a group
// has under 24 bits, so it is exact, and adding the second to the first rounds once. That leaves
// the float that the vector kernel converts its integer sum to. The unit's own integer product is
// no faster for 32 inputs, and would leave two tiles to be stored, combined and converted.
template <class Codes>
struct AmxQuantized : Quantized<Codes> {
  // Turning a group's weights into bfloat16s costs as much as about six rows do on vectors.
  static constexpr int kVectorRows = 6;
  static constexpr int kPieces = Codes::kBits == 8 ? 2 : 1;
  // A group of a tile of rows: a tile for each piece, then the rows' scales.
  static constexpr std::ptrdiff_t kStagedWords = kPieces * kAmxWords + kAmxRows;

  static std::size_t staged_floats(int padded_inputs, int rows) {
    return std::size_t{1} * amx_tiles(rows) * (padded_inputs / kGroup) * kStagedWords;
  }

  static Blocking blocking(int padded_inputs) {
    return {.block_rows = amx_block_rows(staged_floats(padded_inputs, 1) * 4 / kAmxRows, 48),
            .row_step = kAmxRows,
            .twin_rows = kVectorRows,
            .free_rows = 16};
  }

  static void stage_pieces(const Vec (&values)[kGroupVectors], std::ptrdiff_t row, float* to) {
    std::uint32_t codes[kGroup];
    to[kPieces * kAmxWords + row] = round_group(values, Codes::kTop, codes);
    Ints low = load<Ints>(codes);
    Ints high = load<Ints>(codes + kLanes);
    if constexpr (kPieces == 2) {
      store(to + kAmxWords + row * kLanes, whole_pairs(low & 0xff, high & 0xff));
      low &= ~0xff;
      high &= ~0xff;
    }
    store(to + row * kLanes, whole_pairs(low, high));
  }

  // Inputs `word` and `word + kLanes` of one of a step's two vectors of outputs.
  [[gnu::always_inline]] static Bits weight_pairs(const std::byte* step, int half, int word) {
    if constexpr (Codes::kBits == 8) {
      const Bits bytes = load<Bits>(step + word * sizeof(Vec));
      return whole_pairs(bit_cast<Ints>(bytes << (24 - 8 * half)) >> 24,
                         bit_cast<Ints>(bytes << (8 - 8 * half)) >> 24);
    } else {
      const Bits nibbles = load<Bits>(step + word % 8 * sizeof(Vec)) >> (word / 8 * 8 + half * 4);
#ifdef HEADLONG_AMX
      // The look-up reads five bits of each index, so its table comes twice.
      const Ints even = {-8, -6, -4, -2, 0, 2, 4, 6, -8, -6, -4, -2, 0, 2, 4, 6};
      const auto table = bit_cast<__m512i>(whole_pairs(even, even + 1));
      return bit_cast<Bits>(_mm512_permutexvar_epi16(bit_cast<__m512i>(nibbles), table));
#else
      return whole_pairs(bit_cast<Ints>(nibbles & 15U) - 8,
                         bit_cast<Ints>(nibbles >> 16 & 15U) - 8);
#endif
    }
  }

 private:
  // Of whole numbers that a bfloat16 holds, so that the low half of their floats is zero.
  [[gnu::always_inline]] static Bits whole_pairs(Ints low, Ints high) {
    return bit_cast<Bits>(__builtin_convertvector(low, Vec)) >> 16 |
           bit_cast<Bits>(__builtin_convertvector(high, Vec));
  }
};

#endif

}  // namespace headlong::HEADLONG_TARGET
