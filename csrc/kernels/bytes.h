// Moving bits and bytes within lanes: the part of the vector layer that block formats need.
#pragma once

#include "kernels/vec.h"

namespace headlong::HEADLONG_TARGET {

// One for each lane.
using NarrowBytes = std::uint8_t __attribute__((vector_size(kLanes)));
using NarrowShorts = std::uint16_t __attribute__((vector_size(kLanes * 2)));

// GCC 12 would convert bytes one by one.
inline Bits widen_bytes(const std::byte* from) {
#ifdef HEADLONG_AVX512
  return bit_cast<Bits>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#elif defined(HEADLONG_AVX2)
  return bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
#else
  return __builtin_convertvector(__builtin_convertvector(load<NarrowBytes>(from), NarrowShorts),
                                 Bits);
#endif
}

// The low byte of each lane.
inline NarrowBytes narrow_to_bytes(Bits lanes) {
#ifdef HEADLONG_AVX512
  return bit_cast<NarrowBytes>(_mm512_maskz_cvtepi32_epi8(0xffff, bit_cast<__m512i>(lanes)));
#elif defined(HEADLONG_AVX2)
  const auto gathered =
      bit_cast<Bits>(_mm256_shuffle_epi8(bit_cast<__m256i>(lanes), _mm256_set1_epi32(0x0c080400)));
  return bit_cast<NarrowBytes>(gathered[0] | std::uint64_t{gathered[4]} << 32);
#else
  return __builtin_convertvector(__builtin_convertvector(lanes, NarrowShorts), NarrowBytes);
#endif
}

// For a count that is known only at run time. On Intel, a count for each lane is twice as fast.
inline Bits shift_right(Bits lanes, int count) {
#ifdef HEADLONG_AVX512
  return bit_cast<Bits>(
      _mm512_maskz_srlv_epi32(0xffff, bit_cast<__m512i>(lanes), _mm512_set1_epi32(count)));
#elif defined(HEADLONG_AVX2)
  return bit_cast<Bits>(_mm256_srlv_epi32(bit_cast<__m256i>(lanes), _mm256_set1_epi32(count)));
#else
  return lanes >> count;
#endif
}

// Moves bit i + count to bit i, for each i from 4 on where there is one. The count may be -4.
inline Bits shift_either_way(Bits lanes, int count) {
#ifdef HEADLONG_AVX512
  return bit_cast<Bits>(
      _mm512_maskz_rorv_epi32(0xffff, bit_cast<__m512i>(lanes), _mm512_set1_epi32(count)));
#else
  return shift_right(lanes, count + 4) << 4;
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
inline Bits look_up_bytes(const std::uint8_t (&table)[16], Bits indices) {
#ifdef HEADLONG_AVX512
  return bit_cast<Bits>(_mm512_shuffle_epi8(
      _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), bit_cast<__m512i>(indices)));
#elif defined(HEADLONG_AVX2) || defined(HEADLONG_AMX_MODEL)
  const auto look_up = [&](auto half) {
    return bit_cast<__m256>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                                bit_cast<__m256i>(half)));
  };
#ifdef HEADLONG_AVX2
  return bit_cast<Bits>(look_up(indices));
#else
  return by_halves<Bits>(look_up, indices);
#endif
#elif defined(__aarch64__)
  return bit_cast<Bits>(vqtbl1q_u8(load<uint8x16_t>(table), bit_cast<uint8x16_t>(indices)));
#else
  std::uint8_t bytes[sizeof(Bits)];
  store(bytes, indices);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
#endif
}

}  // namespace headlong::HEADLONG_TARGET
