// The formats of the KV cache. A row is the key or the value of one head and one token.
#pragma once

#include "kernels/quantized.h"

namespace headlong::HEADLONG_TARGET {

// Integer attention takes a row as numbers of up to this size.
constexpr int kRowTop = 1 << 14;

template <class T>
struct Narrow {
  // GCC ignores a dependent size on an alias.
  typedef T Lanes __attribute__((vector_size(kLanes * sizeof(T))));  // NOLINT(modernize-use-using)
};

// GCC would widen these in halves, or lane by lane.
#ifdef HEADLONG_AVX512
inline Bits load_halves(const void* from) {
  return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
}
inline Ints load_bytes(const void* from) {
  return bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
}
inline Bits load_byte_pairs(const void* from) {
  return bit_cast<Bits>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}
#elif defined(HEADLONG_AVX2)
inline Bits load_halves(const void* from) {
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
inline Ints load_bytes(const void* from) {
  return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}
inline Bits load_byte_pairs(const void* from) {
  return bit_cast<Bits>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
#else
inline Bits load_halves(const void* from) {
  return __builtin_convertvector(load<Narrow<std::uint16_t>::Lanes>(from), Bits);
}
inline Ints load_bytes(const void* from) {
  using Halves = Narrow<std::int16_t>::Lanes;
  return __builtin_convertvector(
      __builtin_convertvector(load<Narrow<std::int8_t>::Lanes>(from), Halves), Ints);
}
inline Bits load_byte_pairs(const void* from) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes * 2)));
  return bit_cast<Bits>(__builtin_convertvector(load<Bytes>(from), Shorts));
}
#endif

template <class T, class V>
inline typename Narrow<T>::Lanes narrowed(V lanes) {
  return __builtin_convertvector(lanes, typename Narrow<T>::Lanes);
}

inline Bits low_halves(Bits low, Bits high) { return (low & 0xffffU) | high << 16; }

struct Row {
  std::byte* data;
  std::byte* scale_at;  // Meaningless in rows without scales.

  [[nodiscard]] float scale() const { return load<float>(scale_at); }
  [[nodiscard]] Row after(std::ptrdiff_t rows, std::ptrdiff_t row_bytes) const {
    return {data + rows * row_bytes, scale_at + rows * 4};
  }
};

[[gnu::always_inline]] inline Row row_at(const HeadRows& rows, int slot) {
  const std::size_t place = rows.places == nullptr ? slot : rows.places[slot];
  std::byte* block = rows.blocks[place / kBlockSlots];
  const auto within = static_cast<std::ptrdiff_t>(place % kBlockSlots);
  return {block + rows.offset + within * rows.row_bytes,
          block + most<std::ptrdiff_t>(rows.scales, 0) + within * 4};
}

// A group of kAffine is 8 * bits bytes, and then its scale and its zero point in bfloat16. Number i
// is in byte i % (8 * bits), so that a vector's numbers have one shift.
constexpr std::ptrdiff_t affine_group_bytes(int bits) { return 8 * bits + 4; }

template <RowFormat F>
struct RowReader {
  static constexpr RowFormat kFormat = F;
  static constexpr bool kHasPairs = F != RowFormat::kFloat32 && F != RowFormat::kAffine;
  int bits;

  [[nodiscard, gnu::always_inline]] Vec floats(Row row, std::ptrdiff_t at) const {
    if constexpr (F == RowFormat::kFloat32) {
      return load(row.data + 4 * at);
    } else if constexpr (F == RowFormat::kBFloat16) {
      return bit_cast<Vec>(load_halves(row.data + 2 * at) << 16);
    } else if constexpr (F == RowFormat::kInt16) {
      return __builtin_convertvector(bit_cast<Ints>(load_halves(row.data + 2 * at) << 16) >> 16,
                                     Vec) *
             row.scale();
    } else if constexpr (F == RowFormat::kInt8) {
      return __builtin_convertvector(load_bytes(row.data + at), Vec) * row.scale();
    } else {
      const std::byte* group = row.data + at / kAffineGroup * affine_group_bytes(bits);
      const int bytes = 8 * bits;
      const int within = static_cast<int>(at % kAffineGroup);
      const int byte = within & (bytes - 1);
      const Ints codes = load_bytes(group + byte) >> ((within - byte) / 8) & ((1 << bits) - 1);
      const Bits both = Bits{} + load<std::uint32_t>(group + bytes);
      return multiply_add(__builtin_convertvector(codes, Vec), low_of(both), high_of(both));
    }
  }

  // Two vectors' worth of 16-bit integers, in units of the row's scale.
  [[nodiscard, gnu::always_inline]] Bits pairs(Row row, std::ptrdiff_t at) const {
    if constexpr (F == RowFormat::kInt8) return load_byte_pairs(row.data + at);
    const Bits both = load<Bits>(row.data + 2 * at);
    if constexpr (F == RowFormat::kInt16) return both;
    const Vec scale = splat(row.scale());
    return low_halves(bit_cast<Bits>(multiply_add(scale, splat(kWholeRounder), low_of(both))),
                      bit_cast<Bits>(multiply_add(scale, splat(kWholeRounder), high_of(both))));
  }
};

template <class Use>
[[gnu::always_inline]] inline void with_reader(const HeadRows& rows, const Use& use) {
  switch (rows.format) {
    case RowFormat::kFloat32:
      return use(RowReader<RowFormat::kFloat32>{});
    case RowFormat::kBFloat16:
      return use(RowReader<RowFormat::kBFloat16>{});
    case RowFormat::kInt16:
      return use(RowReader<RowFormat::kInt16>{});
    case RowFormat::kInt8:
      return use(RowReader<RowFormat::kInt8>{});
    case RowFormat::kAffine:
      return use(RowReader<RowFormat::kAffine>{rows.bits});
  }
}

inline void read_row(const HeadRows& rows, int slot, float* to) {
  const Row row = row_at(rows, slot);
  with_reader(rows, [&](auto reader) {
    for (int at = 0; at < rows.size; at += kLanes) {
      store_up_to(to + at, rows.size - at, reader.floats(row, at));
    }
  });
}

// NaN if any is not finite.
inline float largest_magnitude(const float* from, int count) {
  Vec largest = splat(kMinMagnitude);
  Vec poison{};
  for (int at = 0; at < count; at += kLanes) {
    const Vec value = load_up_to(from + at, count - at);
    largest = most(largest, magnitude(value));
    poison = multiply_add(value, Vec{}, poison);
  }
  return max_lanes(largest) + sum_lanes(poison);
}

inline void write_affine(const float* from, int count, int bits, std::byte* group) {
  float low = from[0];
  float high = from[0];
  for (int at = 0; at < count; ++at) low = least(low, from[at]), high = most(high, from[at]);
  const auto top = static_cast<float>((1 << bits) - 1);
  const float poison = 0.0F * largest_magnitude(from, count);
  const Bits both =
      bfloat16_pairs(splat(most((high - low) / top, kMinMagnitude) + poison), splat(low));
  const int bytes = 8 * bits;
  std::memset(group, 0, bytes);
  store(group + bytes, both[0]);
  for (int at = 0; at < count; at += kLanes) {
    const Vec steps = (load_up_to(from + at, count - at) - high_of(both)) / low_of(both);
    const Bits codes = nearest_integer(least(most(steps, Vec{}), splat(top)));
    std::byte* to = group + at % bytes;
    store(to, load<Narrow<std::uint8_t>::Lanes>(to) |
                  narrowed<std::uint8_t>(codes << (at / bytes * bits)));
  }
}

inline void write_row(const float* from, const HeadRows& rows, int slot) {
  const Row row = row_at(rows, slot);
  const int size = rows.size;
  const auto write = [&](const auto& convert) {
    for (std::ptrdiff_t at = 0; at < size; at += kLanes) {
      const int left = size - static_cast<int>(at);
      const auto lanes = convert(load_up_to(from + at, left));
      constexpr std::ptrdiff_t kBytes = sizeof lanes / kLanes;
      if (left >= kLanes) {
        store(row.data + at * kBytes, lanes);
      } else {
        std::memcpy(row.data + at * kBytes, &lanes, left * kBytes);
      }
    }
  };
  if (rows.format == RowFormat::kAffine) {
    for (int at = 0; at < size; at += kAffineGroup) {
      write_affine(from + at, least(size - at, kAffineGroup), rows.bits,
                   row.data + at / kAffineGroup * affine_group_bytes(rows.bits));
    }
    return;
  }
  if (rows.format == RowFormat::kFloat32) return write([](Vec value) { return value; });
  if (rows.format != RowFormat::kBFloat16) {
    const bool bytes = rows.format == RowFormat::kInt8;
    const float scale = largest_magnitude(from, size) / static_cast<float>(bytes ? 127 : kRowTop);
    store(row.scale_at, scale);
    const auto codes = [reciprocal = 1 / scale](Vec value) {
      return nearest_integer(value * reciprocal);
    };
    if (bytes) return write([&](Vec value) { return narrowed<std::int8_t>(codes(value)); });
    return write([&](Vec value) { return narrowed<std::int16_t>(codes(value)); });
  }
  if (rows.scales >= 0) {
    const float largest = largest_magnitude(from, size);
    const auto power = bit_cast<float>(bit_cast<std::uint32_t>(largest) & 0x7f800000U);
    store(row.scale_at, power * (2.0F / kRowTop) + 0.0F * largest);
  }
  write([](Vec value) { return narrowed<std::uint16_t>(nearest_bfloat16(value)); });
}

}  // namespace headlong::HEADLONG_TARGET
