// The thin vector layer. With dots.h, it is all that differs between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/api.h"

#if defined(HEADLONG_AVX512_BF16) || defined(HEADLONG_NEON_I8MM)
#define HEADLONG_BFLOAT16_DOT
#endif
#ifdef HEADLONG_NEON_I8MM
#define HEADLONG_NEON
#endif
#if defined(HEADLONG_AMX) || defined(HEADLONG_AMX_MODEL)
#define HEADLONG_TILES
#endif
#if defined(HEADLONG_AVX512_BF16) || defined(HEADLONG_AMX)
#define HEADLONG_AVX512_VNNI
#endif
#ifdef HEADLONG_AVX512_VNNI
#define HEADLONG_AVX512
#endif

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_AVX512
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(HEADLONG_AMX_MODEL)
// The lanes decide the bits, and are those of AVX-512. A vector takes two of AVX2's registers.
constexpr int kLanes = 16;
constexpr int kRegisters = 10;
#elif defined(HEADLONG_AVX2)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(HEADLONG_NEON)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));

template <class V = Vec>
inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
inline To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

inline Vec splat(float value) { return value - Vec{}; }

#ifdef HEADLONG_AVX512

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}

// Interleaves the lanes of two vectors, in place.
inline void zip(Vec& a, Vec& b) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  const Vec first = _mm512_permutex2var_ps(a, bit_cast<__m512i>(low), b);
  b = _mm512_permutex2var_ps(a, bit_cast<__m512i>(low + 8), b);
  a = first;
}

#elif defined(HEADLONG_AMX_MODEL)

struct Halves {
  __m256 low;
  __m256 high;
};

// Applies an operation of AVX2 to both halves of its operands.
template <class V, class Operation, class... Operands>
[[gnu::always_inline]] inline V by_halves(const Operation& operation, Operands... operands) {
  return bit_cast<V>(Halves{operation(bit_cast<Halves>(operands).low...),
                            operation(bit_cast<Halves>(operands).high...)});
}

inline Vec multiply_add(Vec a, Vec b, Vec c) {
  return by_halves<Vec>([](auto... half) { return _mm256_fmadd_ps(half...); }, a, b, c);
}

inline Vec load_float16(const void* from) {
  const auto* halves = static_cast<const __m128i*>(from);
  return bit_cast<Vec>(
      Halves{_mm256_cvtph_ps(load<__m128i>(halves)), _mm256_cvtph_ps(load<__m128i>(halves + 1))});
}

inline void zip(Vec& a, Vec& b) {
  const auto zipped = [](__m256 first, __m256 second) {
    const __m256 low = _mm256_unpacklo_ps(first, second);
    const __m256 high = _mm256_unpackhi_ps(first, second);
    return bit_cast<Vec>(
        Halves{_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)});
  };
  const auto first = bit_cast<Halves>(a);
  const auto second = bit_cast<Halves>(b);
  a = zipped(first.low, second.low);
  b = zipped(first.high, second.high);
}

// GCC compares vectors that are wider than a register lane by lane.
inline Vec least(Vec a, Vec b) {
  return by_halves<Vec>([](auto... half) { return _mm256_min_ps(half...); }, b, a);
}

inline Vec most(Vec a, Vec b) {
  return by_halves<Vec>([](auto... half) { return _mm256_max_ps(half...); }, b, a);
}

#elif defined(HEADLONG_AVX2)

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

inline void zip(Vec& a, Vec& b) {
  const Vec low = _mm256_unpacklo_ps(a, b);
  const Vec high = _mm256_unpackhi_ps(a, b);
  a = _mm256_permute2f128_ps(low, high, 0x20);
  b = _mm256_permute2f128_ps(low, high, 0x31);
}

#elif defined(HEADLONG_NEON)

inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

inline void zip(Vec& a, Vec& b) {
  const Vec first = vzip1q_f32(a, b);
  b = vzip2q_f32(a, b);
  a = first;
}

#else

// Two roundings, always: the build forbids the compiler to fuse them.
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load_float16(const void* from) {
  using Halves = std::uint16_t __attribute__((vector_size(kLanes * 2)));
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits magnitude = half & 0x7fffU;
  const Bits normal = (magnitude << 13) + ((127U - 15U) << 23);
  const Vec subnormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Vec) * 0x1p-24F;
  const Bits finite = magnitude < 0x0400U ? bit_cast<Bits>(subnormal) : normal;
  const Bits value = magnitude >= 0x7c00U ? normal | 0x7f800000U : finite;
  return bit_cast<Vec>(value | ((half & 0x8000U) << 16));
}

inline void zip(Vec& a, Vec& b) {
  const Vec first = {a[0], b[0], a[1], b[1]};
  b = Vec{a[2], b[2], a[3], b[3]};
  a = first;
}

#endif

// Own copies of std::min and std::max, whose instances the linker would share between targets.
template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return b > a ? b : a;
}

#ifdef HEADLONG_AVX2
// The same results. GCC would compare and blend.
inline Vec least(Vec a, Vec b) { return _mm256_min_ps(b, a); }
inline Vec most(Vec a, Vec b) { return _mm256_max_ps(b, a); }
#elif defined(HEADLONG_AVX512)
inline Vec least(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, b, a); }
inline Vec most(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, b, a); }
#endif

constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }

// Reads no further than `count` floats; the other lanes take `filler`.
inline Vec load_up_to(const float* from, int count, float filler = 0.0F) {
  if (count >= kLanes) return load(from);
  Vec value = splat(filler);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

inline void store_up_to(float* to, int count, Vec value) {
  if (count >= kLanes) {
    store(to, value);
  } else {
    for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
  }
}

// Joins the two halves of the lanes, again and again.
template <int Lanes = kLanes, class V, class Join>
[[gnu::always_inline]] inline float fold_lanes(V value, const Join& join) {
  if constexpr (Lanes == 4) {
    return join(join(value[0], value[2]), join(value[1], value[3]));
  } else {
    // GCC ignores a dependent size on an alias.
    typedef float Half __attribute__((vector_size(Lanes * 2)));  // NOLINT(modernize-use-using)
    Half halves[2];
    std::memcpy(halves, &value, sizeof halves);
    return fold_lanes<Lanes / 2>(join(halves[0], halves[1]), join);
  }
}

inline float sum_lanes(Vec value) {
  return fold_lanes(value, [](auto a, auto b) { return a + b; });
}

inline float max_lanes(Vec value) {
  return fold_lanes(value, [](auto a, auto b) { return b > a ? b : a; });
}

[[gnu::always_inline]] inline void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if ((row & distance) == 0) zip(square[row], square[row + distance]);
    }
  }
}

// Element `at + i` of each of kLanes rows goes to vector i.
[[gnu::always_inline]] inline void load_transposed(const float* const* rows, std::ptrdiff_t at,
                                                   Vec (&square)[kLanes]) {
#ifdef HEADLONG_AVX2
  // Loading in halves does the shuffles that cross them for free, which are two thirds of all.
#pragma GCC unroll 2
  for (int first = 0; first < kLanes; first += 4) {
    Vec halves[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      halves[row] = _mm256_loadu2_m128(rows[row + 4] + at + first, rows[row] + at + first);
    }
    const Vec low[2] = {_mm256_unpacklo_ps(halves[0], halves[2]),
                        _mm256_unpacklo_ps(halves[1], halves[3])};
    const Vec high[2] = {_mm256_unpackhi_ps(halves[0], halves[2]),
                         _mm256_unpackhi_ps(halves[1], halves[3])};
    square[first] = _mm256_unpacklo_ps(low[0], low[1]);
    square[first + 1] = _mm256_unpackhi_ps(low[0], low[1]);
    square[first + 2] = _mm256_unpacklo_ps(high[0], high[1]);
    square[first + 3] = _mm256_unpackhi_ps(high[0], high[1]);
  }
#else
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(rows[lane] + at);
  transpose(square);
#endif
}

// Asks for a line to be brought to the cache of that level. Any address is safe.
template <int Level = 2>
[[gnu::always_inline]] inline void prefetch(std::uintptr_t address) {
  __builtin_prefetch(bit_cast<const void*>(address), 0, 4 - Level);
  // GCC takes a function or a loop that only prefetches for one without effect, and deletes it.
  asm volatile("");
}

// Asks for a line to be taken from other cores, so that it can be written.
[[gnu::always_inline]] inline void prefetch_to_write(const void* address) {
#if defined(HEADLONG_AVX512) || defined(HEADLONG_AVX2)
  // Haswell lacks the instruction, and passes over it.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
  asm volatile("");
#endif
}

inline std::uintptr_t address_of(const void* pointer) { return bit_cast<std::uintptr_t>(pointer); }

}  // namespace headlong::HEADLONG_TARGET
