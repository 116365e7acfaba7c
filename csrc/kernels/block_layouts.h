// GGML's block formats, as a panel holds them.
//
// A block is a few short fields, such as its scale, and then 32-bit words. A panel keeps every bit
// of it, and only transposes: each field and word of its outputs' blocks lies side by side. Four
// codes in a word belong to neighbouring inputs, so a lane is ready for a dot product of bytes.
//
// A layout gives the codes and the scales of one of a block's groups of 32 inputs. A weight is
//
//     scale * (code - kZero) + minimum
#pragma once

#include "kernels/bytes.h"

namespace headlong::HEADLONG_TARGET {

// x86 multiplies unsigned bytes with signed ones, and Arm two signed ones.
#ifdef HEADLONG_NEON
constexpr int kByteZero = 0;
#else
constexpr int kByteZero = 128;
#endif

constexpr std::uint32_t kEachByte = 0x01010101;

// The blocks of one of a panel's two vectors of outputs.
struct BlockColumn {
  const std::byte* fields;
  const std::byte* words;
  std::ptrdiff_t half;

  [[nodiscard]] Bits word(std::ptrdiff_t index) const {
    return load<Bits>(words + (2 * index + half) * sizeof(Vec));
  }
  [[nodiscard]] Vec float16(std::ptrdiff_t field) const {
    return load_float16(fields + (2 * field + half) * (sizeof(Vec) / 2));
  }
  [[nodiscard]] Bits uint16(std::ptrdiff_t field) const {
    return __builtin_convertvector(
        load<NarrowShorts>(fields + (2 * field + half) * sizeof(NarrowShorts)), Bits);
  }
  [[nodiscard]] Bits uint8() const { return widen_bytes(fields + half * kLanes); }
  // Of a group whose four words start at `first`, and hold its second half in their high nibbles.
  [[nodiscard]] Bits nibbles(int first, int quad) const {
    return word(first + quad % 4) >> (quad / 4 * 4) & 15 * kEachByte;
  }
};

inline Vec as_floats(Bits numbers) { return __builtin_convertvector(bit_cast<Ints>(numbers), Vec); }

struct BlockLayout {
  static constexpr int kFields = 1;
  static constexpr int kFieldBytes = 2;
  static constexpr bool kFieldsLast = false;  // In the file.
  static constexpr int kZero = 0;
  static constexpr bool kHasMinimum = false;
  static constexpr int kScales = 1;  // A group's runs of inputs that have a scale of their own.

  // From a word of the file to that of the panel.
  static std::uint32_t packed(std::uint32_t word, int /*index*/) { return word; }
  static Vec scale(BlockColumn block, int /*group*/, int /*run*/) { return block.float16(0); }
};

template <Storage>
struct Layout;

template <>
struct Layout<Storage::kQ8_0> : BlockLayout {
  static constexpr int kMaxCode = 255;
  static constexpr int kZero = kByteZero;

  static std::uint32_t packed(std::uint32_t word, int /*index*/) {
    return word ^ kZero * kEachByte;
  }
  static Bits codes(BlockColumn block, int /*group*/, int quad) { return block.word(quad); }
};

template <>
struct Layout<Storage::kQ4_0> : BlockLayout {
  static constexpr int kMaxCode = 15;
  static constexpr int kZero = 8;

  static Bits codes(BlockColumn block, int /*group*/, int quad) { return block.nibbles(0, quad); }
};

struct FiveBitLayout : BlockLayout {
  static constexpr int kMaxCode = 31;

  // The first word has the fifth bits. That of input 4q + b goes to bit q of byte b, which takes
  // four exchanges of two bits of its number.
  static std::uint32_t packed(std::uint32_t word, int index) {
    const auto exchange = [&](std::uint32_t mask, int distance) {
      const std::uint32_t differing = (word ^ word >> distance) & mask;
      word ^= differing | differing << distance;
    };
    if (index == 0) {
      exchange(0x22222222, 1);
      exchange(0x0a0a0a0a, 3);
      exchange(0x00cc00cc, 6);
      exchange(0x0000f0f0, 12);
    }
    return word;
  }

  static Bits codes(BlockColumn block, int /*group*/, int quad) {
    const Bits fifths = quad < 4 ? block.word(0) << (4 - quad) : block.word(0) >> (quad - 4);
    return block.nibbles(1, quad) | (fifths & 16 * kEachByte);
  }
};

template <>
struct Layout<Storage::kQ5_0> : FiveBitLayout {
  static constexpr int kZero = 16;
};

template <>
struct Layout<Storage::kQ5_1> : FiveBitLayout {
  static constexpr int kFields = 2;
  static constexpr bool kHasMinimum = true;

  static Vec minimum(BlockColumn block, int /*group*/) { return block.float16(1); }
};

// The first three words hold a scale and a minimum of 6 bits for each group.
struct SixBitScales : BlockLayout {
  static constexpr int kFields = 2;
  static constexpr bool kHasMinimum = true;

  static Vec scale(BlockColumn block, int group, int /*run*/) {
    return block.float16(0) * six_bits(block, group, 0);
  }
  static Vec minimum(BlockColumn block, int group) {
    return -block.float16(1) * six_bits(block, group, 1);
  }

 private:
  static Vec six_bits(BlockColumn block, int group, int which) {
    const int shift = group % 4 * 8;
    if (group < 4) return as_floats(block.word(which) >> shift & 63);
    return as_floats((block.word(2) >> (shift + 4 * which) & 15) |
                     (block.word(which) >> (shift + 2) & 48));
  }
};

template <>
struct Layout<Storage::kQ4_K> : SixBitScales {
  static constexpr int kMaxCode = 15;

  static Bits codes(BlockColumn block, int group, int quad) {
    return shift_right(block.word(3 + group / 2 * 8 + quad), group % 2 * 4) & 15 * kEachByte;
  }
};

template <>
struct Layout<Storage::kQ5_K> : SixBitScales {
  static constexpr int kMaxCode = 31;

  static Bits codes(BlockColumn block, int group, int quad) {
    return (shift_right(block.word(11 + group / 2 * 8 + quad), group % 2 * 4) & 15 * kEachByte) |
           (shift_either_way(block.word(3 + quad), group - 4) & 16 * kEachByte);
  }
};

template <>
struct Layout<Storage::kQ6_K> : BlockLayout {
  static constexpr bool kFieldsLast = true;
  static constexpr int kMaxCode = 63;
  static constexpr int kZero = 32;
  static constexpr int kScales = 2;

  static Bits codes(BlockColumn block, int group, int quad) {
    const Bits low = block.word(group / 4 * 16 + group % 2 * 8 + quad);
    const Bits high = block.word(32 + group / 4 * 8 + quad);
    return (shift_right(low, group & 2 ? 4 : 0) & 15 * kEachByte) |
           (shift_either_way(high, group % 4 * 2 - 4) & 48 * kEachByte);
  }
  static Vec scale(BlockColumn block, int group, int run) {
    const Bits topmost = block.word(48 + group / 2) << (24 - group % 2 * 16 - run * 8);
    return block.float16(0) * __builtin_convertvector(bit_cast<Ints>(topmost) >> 24, Vec);
  }
};

template <int Zero, int... Values>
inline Bits value_of(Bits nibbles) {
  static constexpr std::uint8_t kTable[] = {static_cast<std::uint8_t>(Values + Zero)...};
  return look_up_bytes(kTable, nibbles);
}

struct NonLinearLayout : BlockLayout {
  static constexpr int kMaxCode = 255;
  static constexpr int kZero = kByteZero;

  static Bits values(Bits nibbles) {
    return value_of<kZero, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89,
                    113>(nibbles);
  }
};

template <>
struct Layout<Storage::kIQ4_NL> : NonLinearLayout {
  static Bits codes(BlockColumn block, int /*group*/, int quad) {
    return values(block.nibbles(0, quad));
  }
};

template <>
struct Layout<Storage::kIQ4_XS> : NonLinearLayout {
  static constexpr int kFields = 2;

  static Bits codes(BlockColumn block, int group, int quad) {
    return values(block.nibbles(1 + 4 * group, quad));
  }
  static Vec scale(BlockColumn block, int group, int /*run*/) {
    const Bits low = block.word(0) >> (4 * group) & 15;
    const Bits high = block.uint16(1) >> (2 * group) & 3;
    return block.float16(0) * as_floats((low | high << 4) - 32);
  }
};

// The codes are twice the 4-bit floats, which makes them whole, and the scale is half the block's.
template <>
struct Layout<Storage::kMXFP4> : BlockLayout {
  static constexpr int kFieldBytes = 1;
  static constexpr int kMaxCode = 24;
  static constexpr int kZero = 12;

  static Bits codes(BlockColumn block, int /*group*/, int quad) {
    return value_of<kZero, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>(
        block.nibbles(0, quad));
  }
  static Vec scale(BlockColumn block, int /*group*/, int /*run*/) {
    const auto exponent = bit_cast<Ints>(block.uint8());
    // The two smallest are subnormal.
    return bit_cast<Vec>(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

}  // namespace headlong::HEADLONG_TARGET
