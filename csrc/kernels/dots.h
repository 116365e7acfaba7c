// Dot products inside each 32-bit lane: the part of the vector layer that low precisions need.
// The integer ones are exact, so every instruction set gives the same sums.
#pragma once

#include "kernels/vec.h"

namespace headlong::HEADLONG_TARGET {

using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));

// dot_pairs adds the products of two signed 16-bit numbers to each lane. dot_quads adds those of
// four weights in [0, 15] with four signed bytes, and after at most eight such steps quad_totals
// turns the sums into one 32-bit number a lane.

// Whether dot_quads sums in 32 bits. Its weights may then be any bytes: unsigned, or on Arm signed.
#if defined(HEADLONG_AVX512_VNNI) || defined(HEADLONG_NEON)
constexpr bool kWideQuadSums = true;
#else
constexpr bool kWideQuadSums = false;
#endif

// The last operand is one word for all lanes, from here. Arm's dot products take it from the first.
inline Ints word_operand(const float* staged) {
#ifdef HEADLONG_NEON
  Ints word;
  asm("ldr %s0, %1" : "=w"(word) : "m"(*staged));
  return word;
#else
  return Ints{} + load<std::int32_t>(staged);
#endif
}

// Many of these are assembly. From the intrinsics GCC copies every sum at every step, or forms all
// the products first and spills them, which halves the speed. The register type sets the width.

#ifdef HEADLONG_AVX512_VNNI

inline Ints dot_pairs(Ints sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline Ints dot_quads(Ints sums, Ints weights, Ints values) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
  return sums;
}

inline Ints quad_totals(Ints sums) { return sums; }

#ifdef HEADLONG_AVX512_BF16
inline Vec dot_bfloat16(Vec sums, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

#elif defined(HEADLONG_AVX512) || defined(HEADLONG_AVX2)

inline Ints dot_pairs(Ints sums, Ints a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

// Each half of a lane keeps a sum of its own: sixteen products of 15 and 127 fit 16 bits.
inline Ints dot_quads(Ints sums, Ints weights, Ints values) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(weights), "v"(values));
  return sums;
}

inline Ints quad_totals(Ints sums) {
  asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "v"(Ints{} + 0x00010001));
  return sums;
}

#elif defined(HEADLONG_NEON)

// There is no dot_pairs here. Instead, the weights of dot_quads may be any signed bytes.
inline Ints dot_quads(Ints sums, Ints weights, Ints values) {
  return vdotq_laneq_s32(sums, bit_cast<int8x16_t>(weights), bit_cast<int8x16_t>(values), 0);
}

inline Ints quad_totals(Ints sums) { return sums; }

#ifdef HEADLONG_NEON_I8MM
// Twice the rate of float32. bfmmla is faster on only some processors, and half idle for one row.
inline Vec dot_bfloat16(Vec sums, Ints a, Ints b) {
  return vbfdotq_laneq_f32(sums, bit_cast<bfloat16x8_t>(a), bit_cast<bfloat16x8_t>(b), 0);
}
#endif

#else

inline Ints dot_pairs(Ints sums, Ints a, Ints b) {
#ifdef HEADLONG_AMX_MODEL
  const auto products = [](auto... half) {
    return bit_cast<__m256>(_mm256_madd_epi16(bit_cast<__m256i>(half)...));
  };
  return sums + by_halves<Ints>(products, a, b);
#elif defined(__x86_64__)
  asm("pmaddwd %2, %1; paddd %1, %0" : "+x"(sums), "+x"(a) : "x"(b));
  return sums;
#else
  sums = vmlal_laneq_s16(sums, vmovn_s32(a), bit_cast<int16x8_t>(b), 0);
  return vmlal_laneq_s16(sums, vshrn_n_s32(a, 16), bit_cast<int16x8_t>(b), 1);
#endif
}

// Each half of a lane keeps a sum of its own: sixteen products of 15 and 127 fit 16 bits.
inline Ints dot_quads(Ints sums, Ints weights, Ints values) {
  const auto a = bit_cast<Shorts>(weights);
  const auto b = bit_cast<Shorts>(values);
#ifdef __x86_64__
  return bit_cast<Ints>(bit_cast<Shorts>(sums) + (a & 0xff) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
#else
  asm("mla %0.8h, %1.8h, %2.8h" : "+w"(sums) : "w"(a & 0xff), "w"(b << 8 >> 8));
  asm("mla %0.8h, %1.8h, %2.8h" : "+w"(sums) : "w"(a >> 8), "w"(b >> 8));
  return sums;
#endif
}

inline Ints quad_totals(Ints sums) { return (sums << 16 >> 16) + (sums >> 16); }

#endif

}  // namespace headlong::HEADLONG_TARGET
