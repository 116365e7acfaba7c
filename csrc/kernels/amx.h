// The tile instructions of Intel's matrix unit, AMX, and a model of them that gives the same bits.
//
// Every tile is 16 rows of 64 bytes, and the only product is that of bfloat16 pairs. For each
// element it sums the low halves of 16 words in one chain of float32 multiply-adds and the high
// halves in another, adds the two, and adds that to the element. It flushes subnormals.
#pragma once

#include "kernels/groups.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES

constexpr int kAmxRows = 16;
constexpr std::ptrdiff_t kAmxWords = std::ptrdiff_t{kAmxRows} * kLanes;
constexpr std::ptrdiff_t kAmxBytes = kAmxWords * 4;

constexpr int amx_tiles(int rows) { return (rows + kAmxRows - 1) / kAmxRows; }

#ifdef HEADLONG_AMX

// These are assembly because GCC 12's intrinsics do not say which memory they read, so that it
// drops the stores before them.
class Amx {
 public:
  // The thread may be new, or another library may have used its tiles. Asking takes a tenth of the
  // time of configuring.
  Amx() {
    Configuration found;
    asm volatile("sttilecfg %0" : "=m"(found));
    if (_mm512_cmpneq_epi32_mask(bit_cast<__m512i>(found), bit_cast<__m512i>(kWanted)) != 0) {
      asm volatile("ldtilecfg %0" : : "m"(kWanted));
    }
  }

  template <int To>
  [[gnu::always_inline]] void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(To));
  }

  template <int To>
  [[gnu::always_inline]] void load(const void* from, std::ptrdiff_t stride_bytes = kLineBytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride_bytes), "i"(To)
                 : "memory");
  }

  template <int From>
  [[gnu::always_inline]] void store(void* to, std::ptrdiff_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(stride_bytes), "i"(From)
                 : "memory");
  }

  template <int Sums, int Rows, int Weights>
  [[gnu::always_inline]] void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Weights));
  }

 private:
  struct alignas(kLineBytes) Configuration {
    std::uint8_t palette;
    std::uint8_t start_row_and_reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Configuration kWanted = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

#else

// Subnormals are flushed by the FloatMode in which all kernels run.
class Amx {
 public:
  template <int To>
  void zero() {
    std::memset(tiles_[To], 0, kAmxBytes);
  }

  template <int To>
  void load(const void* from, std::ptrdiff_t stride_bytes = kLineBytes) {
    copy(tiles_[To], kLineBytes, from, stride_bytes);
  }

  template <int From>
  void store(void* to, std::ptrdiff_t stride_bytes) {
    copy(to, stride_bytes, tiles_[From], kLineBytes);
  }

  template <int Sums, int Rows, int Weights>
  void multiply() {
    static_assert(Sums != Rows && Sums != Weights && Rows != Weights);
    multiply(tiles_[Sums], tiles_[Rows], tiles_[Weights]);
  }

 private:
  using Register = __m256[kAmxRows][2];

  [[gnu::noinline]] static void copy(void* to, std::ptrdiff_t to_stride, const void* from,
                                     std::ptrdiff_t from_stride) {
    for (int row = 0; row < kAmxRows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * to_stride,
                  static_cast<const std::byte*>(from) + row * from_stride, kLineBytes);
    }
  }

  static void widen(const Register& pairs, Register (&halves)[2]) {
    using Words = std::uint32_t __attribute__((vector_size(32)));
    for (int at = 0; at < 2 * kAmxRows; ++at) {
      const auto words = bit_cast<Words>(pairs[at / 2][at % 2]);
      halves[0][at / 2][at % 2] = bit_cast<__m256>(words << 16);
      halves[1][at / 2][at % 2] = bit_cast<__m256>(words & 0xffff0000U);
    }
  }

  [[gnu::noinline]] static void multiply(Register& sums, const Register& row_pairs,
                                         const Register& weight_pairs) {
    Register rows[2];
    Register weights[2];
    widen(row_pairs, rows);
    widen(weight_pairs, weights);
    for (int first = 0; first < kAmxRows; first += 2) {
      __m256 chains[2][2][2] = {};  // [row][low or high][half of the lanes]
#pragma GCC unroll 16
      for (int word = 0; word < kLanes; ++word) {
#pragma GCC unroll 8
        for (int at = 0; at < 8; ++at) {
          const int chain = at / 2 % 2;
          const __m256 value = _mm256_set1_ps(rows[chain][first + at / 4][word / 8][word % 8]);
          __m256& sum = chains[at / 4][chain][at % 2];
          sum = _mm256_fmadd_ps(value, weights[chain][word][at % 2], sum);
        }
      }
#pragma GCC unroll 4
      for (int at = 0; at < 4; ++at) {
        sums[first + at / 2][at % 2] += chains[at / 2][0][at % 2] + chains[at / 2][1][at % 2];
      }
    }
  }

  Register tiles_[8];
};

#endif

// The two tiles of a panel's step take turns, row by row.
constexpr std::ptrdiff_t kPanelRowBytes = 2 * sizeof(Vec);

// The sums of one or two tiles of rows with the two tiles of a panel. Each tile that is loaded
// serves two products, and four sums take turns, which hides the latency of a product.
template <int Height>
class AmxSums {
 public:
  explicit AmxSums(Amx& amx) : amx_(amx) {
    amx_.zero<0>();
    amx_.zero<1>();
    if constexpr (Height == 2) {
      amx_.zero<2>();
      amx_.zero<3>();
    }
  }

  // One step. The second tile of rows lies `tile_words` after the first. `meanwhile` runs twice.
  template <class Work>
  [[gnu::always_inline]] void add(const float* rows, std::ptrdiff_t tile_words, const void* weights,
                                  const Work& meanwhile) {
    amx_.load<6>(weights, kPanelRowBytes);
    amx_.load<4>(rows);
    amx_.multiply<0, 4, 6>();
    meanwhile();
    amx_.load<7>(static_cast<const std::byte*>(weights) + sizeof(Vec), kPanelRowBytes);
    amx_.multiply<1, 4, 7>();
    if constexpr (Height == 2) {
      amx_.load<5>(rows + tile_words);
      amx_.multiply<2, 5, 6>();
      amx_.multiply<3, 5, 7>();
    }
    meanwhile();
  }

  [[gnu::always_inline]] void store(Strided out) {
    amx_.store<0>(out.data, out.stride * 4);
    amx_.store<1>(out.data + kLanes, out.stride * 4);
    if constexpr (Height == 2) {
      amx_.store<2>(out.data + kAmxRows * out.stride, out.stride * 4);
      amx_.store<3>(out.data + kAmxRows * out.stride + kLanes, out.stride * 4);
    }
  }

 private:
  Amx& amx_;
};

// Calls use(sums) with zeroed sums for two tiles of rows, or for one if no more is left.
template <class Use>
[[gnu::always_inline]] inline void with_amx_sums(Amx& amx, int rows_left, const Use& use) {
  if (rows_left > kAmxRows) {
    use(AmxSums<2>(amx));
  } else {
    use(AmxSums<1>(amx));
  }
}

// Where a row's first step lies among staged tiles: [tile][step][row][word].
constexpr std::ptrdiff_t amx_row_at(std::ptrdiff_t row, std::ptrdiff_t steps) {
  return row / kAmxRows * steps * kAmxWords + row % kAmxRows * kLanes;
}

#endif

}  // namespace headlong::HEADLONG_TARGET
