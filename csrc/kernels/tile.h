// The matrix kernel in float32. Every output is a single chain of multiply-adds in input order, so
// its bits depend on neither the tile's shape, nor the other rows, nor the thread that computes it.
#pragma once

#include "kernels/panels.h"

namespace headlong::HEADLONG_TARGET {

// Two accumulators a row, leaving registers for two of weights, one input and one mask.
constexpr int kTileRows = (kRegisters - 4) / 2;
// So few rows fit beside the weights of two panels. Two streams draw more from memory than one,
// and hide the latency of the multiply-add.
constexpr int kTwinTileRows = (kRegisters - 6) / 4;

constexpr int kAnyRows = 1 << 30;

// What the formats share that run on vectors alone.
struct VectorFormat {
  static constexpr int kVectorRows = kAnyRows;  // More rows than this go to AMX.

  static std::size_t staged_floats(int padded_inputs, int rows) {
    return std::size_t{1} * padded_inputs * rows;
  }

  static Blocking blocking(int padded_inputs) {
    constexpr int kBlockBytes = 384 * 1024;
    // With fewer tiles in a block, streaming the weights again would cost more than it saves.
    constexpr int kMinTiles = 3;
    const int tiles = most(kBlockBytes / 4 / padded_inputs / kTileRows, kMinTiles);
    return {
        .block_rows = tiles * kTileRows, .row_step = 1, .twin_rows = kTwinTileRows, .free_rows = 0};
  }
};

// Splits rows into the fewest tiles, of heights that differ by one at most.
class Tiling {
 public:
  Tiling(int rows, int tallest) : rows_(rows), count_((rows + tallest - 1) / tallest) {}
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int first(int tile) const { return rows_ * tile / count_; }
  [[nodiscard]] int height(int tile) const { return first(tile + 1) - first(tile); }

 private:
  int rows_;
  int count_;
};

struct Tile {
  const float* staged;  // As the format's stage_row leaves it.
  Panels weights;
  std::uintptr_t ahead;  // Where prefetching starts,
  int ahead_step;        // and how far it moves for each vector of weights.
  Strided out;
};

// Far enough ahead to cover the way from the second-level cache to the first.
constexpr int kNearBytes = 768;

// Walks through `Width` panels side by side. It prefetches a little at every step: a burst would
// fill the queue of misses, and stall the arithmetic behind it.
template <int Width>
class Reader {
 public:
  explicit Reader(const Tile& tile)
      : next_(tile.weights.data),
        panel_bytes_(tile.weights.panel_bytes),
        ahead_(tile.ahead),
        ahead_step_(tile.ahead_step) {}

  // Takes `Vectors` vectors from each panel, which read(bytes, first, second) turns into two.
  // If that is half a line, every second step can do without `fetch`.
  template <std::ptrdiff_t Vectors, class V, class Read>
  [[gnu::always_inline]] void take(V (&weights)[2 * Width], const Read& read, bool fetch = true) {
    constexpr std::ptrdiff_t kBytes = Vectors * sizeof(Vec);
#pragma GCC unroll 2
    for (std::ptrdiff_t panel = 0; panel < Width; ++panel) {
      read(next_ + panel * panel_bytes_, weights[2 * panel], weights[2 * panel + 1]);
      for (int at = 0; fetch && at < kBytes; at += kLineBytes) {
        if constexpr (Width == 1) {
          prefetch<1>(address_of(next_) + kNearBytes + at);
          prefetch<2>(ahead_ + at);
        } else {
          // With few rows the first-level cache has room, and nothing is read twice.
          prefetch<1>(ahead_ + panel * panel_bytes_ + at);
        }
      }
    }
    next_ += kBytes;
    ahead_ += Vectors * ahead_step_;
  }

 private:
  const std::byte* next_;
  std::ptrdiff_t panel_bytes_;
  std::uintptr_t ahead_;
  std::ptrdiff_t ahead_step_;
};

template <int Rows, int Columns>
[[gnu::always_inline]] inline void store_tile(const Vec (&sums)[Rows][Columns], Strided out) {
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column) {
      store(out.data + row * out.stride + std::ptrdiff_t{column} * kLanes, sums[row][column]);
    }
  }
}

template <Storage S>
struct Widen {
  [[gnu::always_inline]] void operator()(const std::byte* step, Vec& first, Vec& second) const {
    load_step<S>(step, first, second);
  }
};

// Weights as the checkpoint stores them, widened to float32 as they are read.
template <Storage S>
struct Widened : VectorFormat {
  static constexpr int kStepInputs = 1;
  static constexpr int kStepBytes = step_bytes(S);

  static void pack(const std::byte* const* sources, int inputs, std::byte* panel) {
    if constexpr (S == Storage::kFloat32) {
      pack_wide(sources, inputs, panel);
    } else {
      pack_narrow(sources, inputs, S, panel);
    }
  }

  static float weight(const Panels& panel, std::ptrdiff_t output, std::ptrdiff_t input) {
    const std::byte* step = panel.data + input * kStepBytes;
    if constexpr (S == Storage::kFloat32) {
      return load<float>(step + output * 4);
    } else if constexpr (S == Storage::kBFloat16) {
      return load_bfloat16(step + output % kLanes * 4 + output / kLanes * 2);
    } else {
      const Bits alone = {load<std::uint16_t>(step + output * 2)};
      return load_float16(&alone)[0];
    }
  }

  static void read(const Panels& panel, const std::byte* step, int first, WeightGroup& group) {
    for (int input = 0; input < kGroup; ++input, step += kStepBytes) {
      group[0][input] = group[1][input] = Vec{};
      if (first + input < panel.padded_inputs) load_step<S>(step, group[0][input], group[1][input]);
    }
  }

  // Writes one row of a tile, [line of inputs][height][kLineFloats], as value(offset) gives it.
  template <class Value>
  static void stage_row(float* staged, int row, int height, const Panels& weights,
                        const Value& value) {
    const int padded_inputs = weights.padded_inputs;
    for (int input = 0; input < padded_inputs; input += kLanes) {
      const std::ptrdiff_t line = input / kLineFloats * height + row;
      store(staged + line * kLineFloats + input % kLineFloats, value(input));
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    Vec sums[Rows][2 * Width] = {};
    Reader<Width> reader(tile);
    const float* staged = tile.staged;
    for (int line = tile.weights.padded_inputs / kLineFloats; line > 0; --line) {
#pragma GCC unroll 1
      for (int input = 0; input < kLineFloats; ++input) {
        Vec weights[2 * Width];
        reader.template take<kStepBytes / sizeof(Vec)>(weights, Widen<S>{});
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const Vec value = splat(staged[row * kLineFloats + input]);
#pragma GCC unroll 4
          for (int column = 0; column < 2 * Width; ++column) {
            sums[row][column] = multiply_add(value, weights[column], sums[row][column]);
          }
        }
      }
      staged += std::ptrdiff_t{Rows} * kLineFloats;
    }
    store_tile(sums, tile.out);
  }
};

// Picks the instance for a height known only at run time.
template <class Format, int Width,
          int Rows = least(Format::kVectorRows, Width == 1 ? kTileRows : kTwinTileRows)>
inline void multiply_rows(const Tile& tile, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      multiply_rows<Format, Width, Rows - 1>(tile, rows);
      return;
    }
  }
  Format::template multiply<Rows, Width>(tile);
}

}  // namespace headlong::HEADLONG_TARGET
