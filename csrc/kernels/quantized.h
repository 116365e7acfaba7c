// Integer weights. Each group of a row's inputs, and of an output's weights, has its own scale. A
// group's products are summed exactly, and an output is one chain of its groups in input order.
#pragma once

#include "kernels/groups.h"

namespace headlong::HEADLONG_TARGET {

constexpr float kWholeRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

inline Bits nearest_integer(Vec value) {
  return bit_cast<Bits>(value + kWholeRounder) - bit_cast<std::uint32_t>(kWholeRounder);
}

inline Vec magnitude(Vec value) { return bit_cast<Vec>(bit_cast<Bits>(value) & 0x7fffffffU); }

// As integers, the magnitudes of an infinity and a NaN are above all others, so neither is lost.
inline Vec larger_magnitude(Vec largest, Vec value) {
  return bit_cast<Vec>(most(bit_cast<Ints>(largest), bit_cast<Ints>(magnitude(value))));
}

// Quantizes a group of a row to integers of up to `top`, and returns their scale.
inline float round_group(const Vec (&values)[kGroupVectors], float top,
                         std::uint32_t (&codes)[kGroup]) {
  Vec largest = splat(kMinMagnitude);
  for (const Vec value : values) largest = larger_magnitude(largest, value);
  std::int32_t lanes[kLanes];
  store(lanes, largest);
  std::int32_t peak = 0;
  for (const std::int32_t lane : lanes) peak = most(peak, lane);
  const float scale = bit_cast<float>(peak) * (1.0F / top);
  const float reciprocal = 1.0F / scale;
  for (std::ptrdiff_t part = 0; part < kGroupVectors; ++part) {
    store(codes + part * kLanes, nearest_integer(values[part] * reciprocal));
  }
  return scale;
}

struct TwoBytes {
  [[gnu::always_inline]] void operator()(const std::byte* from, Ints& low, Ints& high) const {
    low = bit_cast<Ints>(load<Shorts>(from) << 8 >> 8);
    high = bit_cast<Ints>(load<Shorts>(from) >> 8);
  }
};

// 8-bit weights and 16-bit inputs. With 8-bit inputs, outliers triple a small model's error.
struct Int8Codes {
  static constexpr int kBits = 8;
  static constexpr int kWords = kGroup / 2;
  static constexpr int kRowWords = kWords + 1;  // The codes, then their scale.
  static constexpr float kTop = kInt8InputTop;

  // A scale that is rounded up to bfloat16, so that no code overflows.
  static Vec scale_for(const Vec (&weights)[kGroup]) {
    Vec largest = splat(kMinMagnitude);
    for (const Vec weight : weights) largest = larger_magnitude(largest, weight);
    return largest * (1.004F / 127);
  }

  static Bits code_of(Vec scaled) { return nearest_integer(scaled); }

#ifdef HEADLONG_NEON
  // Arm multiplies only bytes, so an input goes in two parts: 256 * high + low.
  static void write(const Bits (&codes)[2][kGroup], std::byte* to) {
    for (int word = 0; word < kGroup / 4; ++word, to += 2 * sizeof(Vec)) {
      store(to, word_of<8>(codes[0], word));
      store(to + sizeof(Vec), word_of<8>(codes[1], word));
    }
  }

  static Ints read(const std::byte* codes, std::ptrdiff_t half, int input) {
    return bit_cast<Ints>(code_in<8>(codes + half * sizeof(Vec), 2 * sizeof(Vec), input)) >> 24;
  }

  static void stage(const Vec (&values)[kGroupVectors], float* to) {
    std::uint32_t codes[kGroup];
    to[kRowWords - 1] = round_group(values, kTop, codes);
    store_words<8>(to + kGroup / 4, codes);
    for (std::uint32_t& code : codes) code = (code + 128) >> 8;
    store_words<8>(to, codes);
  }

  template <int Rows, int Width>
  [[gnu::always_inline]] static void sum(WordSums<Ints, Rows, Width>& group, const float* staged,
                                         Reader<Width>& reader) {
    Reader<Width> again = reader;
#pragma GCC unroll 1
    for (int word = 0; word < kGroup / 4; ++word) {
      group.template add<kRowWords, dot_quads, 2>(staged + word, reader, TwoVectors{});
    }
#pragma GCC unroll 32
    for (int at = 0; at < Rows * 2 * Width; ++at) group.sums[at % Rows][at / Rows] *= 256;
#pragma GCC unroll 1
    for (int word = kGroup / 4; word < kGroup / 2; ++word) {
      group.template add<kRowWords, dot_quads, 2>(staged + word, again, TwoVectors{});
    }
  }
#else
  // The panel's two vectors of outputs take the low and the high byte of each 16 bits.
  static void write(const Bits (&codes)[2][kGroup], std::byte* to) {
    for (int word = 0; word < kGroup / 2; ++word, to += sizeof(Vec)) {
      store(to, (word_of<16>(codes[0], word) & 0x00ff00ffU) |
                    (word_of<16>(codes[1], word) & 0x00ff00ffU) << 8);
    }
  }

  static Ints read(const std::byte* codes, std::ptrdiff_t half, int input) {
    return bit_cast<Ints>(code_in<16>(codes, sizeof(Vec), input) << (half == 0 ? 8 : 0)) >> 24;
  }

  static void stage(const Vec (&values)[kGroupVectors], float* to) {
    std::uint32_t codes[kGroup];
    to[kRowWords - 1] = round_group(values, kTop, codes);
    store_words<16>(to, codes);
  }

  template <int Rows, int Width>
  [[gnu::always_inline]] static void sum(WordSums<Ints, Rows, Width>& group, const float* staged,
                                         Reader<Width>& reader) {
#pragma GCC unroll 1
    for (int word = 0; word < kGroup / 2; ++word) {
      group.template add<kRowWords, dot_pairs, 1>(staged + word, reader, TwoBytes{});
    }
  }
#endif

  // `rest` is what follows the codes in a staged row.
  static Ints total(Ints sums, const float* /*rest*/) { return sums; }
};

struct TwoNibbles {
  [[gnu::always_inline]] void operator()(const std::byte* from, Ints& low, Ints& high) const {
    low = load<Ints>(from) & 0x0f0f0f0f;
    high = (load<Ints>(from) >> 4) & 0x0f0f0f0f;
  }
};

// 4-bit weights, stored as code + 8, and 8-bit inputs.
struct Int4Codes {
  static constexpr int kBits = 4;
  static constexpr int kWords = kGroup / 4;
  static constexpr int kRowWords = kWords + 2;  // The codes, -8 times their sum, their scale.
  static constexpr float kTop = kInt4InputTop;

  static Vec bounded(Vec scaled) { return least(most(scaled, splat(-8.0F)), splat(7.0F)); }

  // Each grid puts the extreme weight at so many half steps.
  template <int... HalfSteps>
  [[gnu::always_inline]] static void try_grids(const Vec (&weights)[kGroup], Vec extreme,
                                               Vec& best_scale, Vec& best_fit) {
    constexpr int kGrids = sizeof...(HalfSteps);
    constexpr float kPlaces[] = {(HalfSteps / 2.0F)...};
    const Vec reciprocals[] = {(HalfSteps / 2.0F / extreme)...};
    Vec products[kGrids] = {};
    Vec squares[kGrids];
    for (Vec& square : squares) square = splat(kMinMagnitude);
#pragma GCC unroll 1
    for (const Vec weight : weights) {
#pragma GCC unroll 4
      for (int grid = 0; grid < kGrids; ++grid) {
        // No weight is larger than the extreme one, so most grids reach only one bound, or none.
        Vec code = weight * reciprocals[grid];
        if (kPlaces[grid] < -8.0F) code = most(code, splat(-8.0F));
        if (kPlaces[grid] < -7.0F) code = least(code, splat(7.0F));
        code = code + kWholeRounder - kWholeRounder;
        products[grid] = multiply_add(code, weight, products[grid]);
        squares[grid] = multiply_add(code, code, squares[grid]);
      }
    }
#pragma GCC unroll 4
    for (int grid = 0; grid < kGrids; ++grid) {
      const Vec scale = products[grid] / squares[grid];
      best_scale = scale * products[grid] > best_fit ? scale : best_scale;
      best_fit = most(best_fit, scale * products[grid]);
    }
  }

  // The largest weight goes near -8, where there is one code more. Of a few such grids, this
  // takes the one with the least squared error once its scale has been fitted.
  static Vec scale_for(const Vec (&weights)[kGroup]) {
    Vec extreme = splat(kMinMagnitude);
    Vec poison{};
    Vec largest = extreme;
    for (const Vec weight : weights) {
      extreme = magnitude(weight) > largest ? weight : extreme;
      largest = most(largest, magnitude(weight));
      poison = multiply_add(weight, Vec{}, poison);
    }
    Vec best_scale = splat(1.0F);
    Vec best_fit{};
    // As many at a time as there are registers for.
    try_grids<-14, -15, -16>(weights, extreme, best_scale, best_fit);
    try_grids<-17, -18>(weights, extreme, best_scale, best_fit);
    return best_scale + poison;
  }

  static Bits code_of(Vec scaled) { return nearest_integer(bounded(scaled) + 8.0F); }

  // The panel's two vectors of outputs take the low and the high half of each byte.
  static void write(const Bits (&codes)[2][kGroup], std::byte* to) {
    for (int word = 0; word < kGroup / 4; ++word, to += sizeof(Vec)) {
      store(to, word_of<8>(codes[0], word) | word_of<8>(codes[1], word) << 4);
    }
  }

  static Ints read(const std::byte* codes, std::ptrdiff_t half, int input) {
    return bit_cast<Ints>(code_in<8>(codes, sizeof(Vec), input) << (half == 0 ? 4 : 0) >> 28) - 8;
  }

  static void stage(const Vec (&values)[kGroupVectors], float* to) {
    std::uint32_t codes[kGroup];
    to[kRowWords - 1] = round_group(values, kTop, codes);
    std::uint32_t total = 0;
    for (const std::uint32_t code : codes) total += code;
    store(to + kRowWords - 2, 0 - 8 * total);
    store_words<8>(to, codes);
  }

  template <int Rows, int Width>
  [[gnu::always_inline]] static void sum(WordSums<Ints, Rows, Width>& group, const float* staged,
                                         Reader<Width>& reader) {
    constexpr int kWordsInLine = kLineBytes / sizeof(Vec);
    // The loop's own instructions would be a fifth of those of one or two rows.
    constexpr int kUnrolled = Rows <= 2 ? kGroup / 4 : kWordsInLine;
#pragma GCC unroll 1
    for (int first = 0; first < kGroup / 4; first += kUnrolled) {
#pragma GCC unroll 8
      for (int word = 0; word < kUnrolled; ++word) {
        group.template add<kRowWords, dot_quads, 1>(staged + first + word, reader, TwoNibbles{},
                                                    word % kWordsInLine == 0);
      }
    }
  }

  static Ints total(Ints sums, const float* rest) { return quad_totals(sums) + splat_word(rest); }
};

// A panel's group is the codes, then one vector of bfloat16 scales.
template <class Codes>
struct Quantized : VectorFormat {
  static constexpr int kStepInputs = kGroup;
  static constexpr int kStepBytes = sizeof(Vec) + kPanelOutputs * kGroup * Codes::kBits / 8;

  static void write(const WeightGroup& weights, std::byte* step) {
    Bits scales[2];
    Bits codes[2][kGroup];
    for (int half = 0; half < 2; ++half) {
      scales[half] = nearest_bfloat16(Codes::scale_for(weights[half]));
      const Vec reciprocal = 1.0F / bit_cast<Vec>(scales[half] << 16);
      for (int input = 0; input < kGroup; ++input) {
        codes[half][input] = Codes::code_of(weights[half][input] * reciprocal);
      }
    }
    Codes::write(codes, step);
    store(step + kStepBytes - sizeof(Vec), scales[0] | scales[1] << 16);
  }

  static void read(const Panels& panel, const std::byte* step, int first, WeightGroup& group) {
    Vec scales[2];
    load_step<Storage::kBFloat16>(step + kStepBytes - sizeof(Vec), scales[0], scales[1]);
    for (int half = 0; half < 2; ++half) {
      for (int input = 0; input < kGroup; ++input) {
        const Vec code = __builtin_convertvector(Codes::read(step, half, input), Vec);
        group[half][input] = code * scales[half] * panel.input_scales[first + input];
      }
    }
  }

  static float weight(const Panels& panel, std::ptrdiff_t output, int input) {
    const std::byte* step = panel.data + std::ptrdiff_t{input / kGroup} * kStepBytes;
    const std::byte* scales = step + kStepBytes - sizeof(Vec);
    const int code = Codes::read(step, output / kLanes, input % kGroup)[output % kLanes];
    const float scale = load_bfloat16(scales + output % kLanes * 4 + output / kLanes * 2);
    return static_cast<float>(code) * scale * panel.input_scales[input];
  }

  template <class Value>
  static void stage_group(int input, const Panels& weights, const Value& value, float* to) {
    Vec values[kGroupVectors];
    for (int part = 0; part < kGroupVectors; ++part) {
      const int at = input + part * kLanes;
      values[part] = value(at) * load(weights.input_scales + at);
    }
    Codes::stage(values, to);
  }

  template <class Value>
  static void stage_row(float* staged, int row, int height, const Panels& weights,
                        const Value& value) {
    staged += std::ptrdiff_t{row} * Codes::kRowWords;
    for (int input = 0; input < weights.padded_inputs; input += kGroup) {
      stage_group(input, weights, value, staged);
      staged += std::ptrdiff_t{height} * Codes::kRowWords;
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    Vec totals[Rows][2 * Width] = {};
    Reader<Width> reader(tile);
    const float* staged = tile.staged;
    for (int left = tile.weights.padded_inputs / kGroup; left > 0; --left) {
      WordSums<Ints, Rows, Width> group;
      Codes::sum(group, staged, reader);
      Vec scales[2 * Width];
      reader.template take<1>(scales, Widen<Storage::kBFloat16>{});
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row, staged += Codes::kRowWords) {
        const Vec row_scale = splat(staged[Codes::kRowWords - 1]);
#pragma GCC unroll 4
        for (int column = 0; column < 2 * Width; ++column) {
          const Ints sum = Codes::total(group.sums[row][column], staged + Codes::kWords);
          totals[row][column] = multiply_add(__builtin_convertvector(sum, Vec) * row_scale,
                                             scales[column], totals[row][column]);
        }
      }
    }
    store_tile(totals, tile.out);
  }
};

}  // namespace headlong::HEADLONG_TARGET
