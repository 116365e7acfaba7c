// Weights in GGML's blocks: packing them into panels, and reading them as floats.
#pragma once

#include "kernels/block_layouts.h"
#include "kernels/tile.h"

namespace headlong::HEADLONG_TARGET {

// The words of a group's codes, for each output, once they are bytes.
constexpr int kQuads = kGroup / 4;

// What a staged row holds for each group: its rounded inputs, their scale, and two sums.
constexpr int kMaxRecordWords = 2 * kQuads + 3;
// So many rows share one decoding of the weights. Their totals take 12 KB on AVX-512.
constexpr int kBlockTileRows = 96;
// So many are multiplied at a time, or a part of that.
constexpr int kMaxDotRows = 6;

template <Storage S>
struct Blocks : Layout<S> {
  using Codes = Layout<S>;
  static constexpr BlockFormat kFormat =
      kBlockFormats[static_cast<int>(S) - static_cast<int>(kFirstBlockStorage)];
  static constexpr int kStepInputs = kFormat.weights;
  static constexpr int kStepBytes = kFormat.bytes * kPanelOutputs;
  static constexpr int kGroups = kStepInputs / kGroup;

  static Blocking blocking(int padded_inputs) {
    // Staged rows are read so slowly that some of them may come from the last-level cache.
    constexpr int kBlockBytes = 1024 * 1024;
    const int row_bytes = padded_inputs / kGroup * kMaxRecordWords * 4;
    const int rows = most(least(kBlockBytes / row_bytes, kBlockTileRows), kBlockTileRows / 2);
    return {.block_rows = rows - rows % kMaxDotRows,
            .row_step = kMaxDotRows,
            .twin_rows = 0,
            .free_rows = 0};
  }

  static BlockColumn column(const std::byte* step, int half) {
    return {step, step + kAllFieldBytes * kPanelOutputs, half};
  }

  static void pack(const std::byte* const* sources, int inputs, std::byte* panel) {
    constexpr std::byte kZeros[kFormat.bytes] = {};
    for (std::ptrdiff_t block = 0; block < inputs / kStepInputs; ++block, panel += kStepBytes) {
      for (std::ptrdiff_t output = 0; output < kPanelOutputs; ++output) {
        const std::byte* row = sources[output];
        pack_block(row == nullptr ? kZeros : row + block * kFormat.bytes, output, panel);
      }
    }
  }

  static void read(const Panels& /*panel*/, const std::byte* step, int first, WeightGroup& group) {
    for (int half = 0; half < 2; ++half) read_half(column(step, half), first, group[half]);
  }

  static void unpack(const Panels& panel, int output, float* out) {
    for (int first = 0; first < panel.padded_inputs; first += kGroup) {
      const std::byte* step = panel.data + std::ptrdiff_t{first / kStepInputs} * kStepBytes;
      Vec weights[kGroup];
      read_half(column(step, output / kLanes), first, weights);
      for (int input = 0; input < kGroup; ++input) {
        out[first + input] = weights[input][output % kLanes];
      }
    }
  }

 private:
  static constexpr std::ptrdiff_t kAllFieldBytes = Codes::kFields * Codes::kFieldBytes;
  static constexpr std::ptrdiff_t kWords = (kFormat.bytes - kAllFieldBytes) / 4;

  static void pack_block(const std::byte* block, std::ptrdiff_t output, std::byte* step) {
    const std::byte* fields = block + (Codes::kFieldsLast ? kWords * 4 : 0);
    const std::byte* words = block + (Codes::kFieldsLast ? 0 : kAllFieldBytes);
    for (std::ptrdiff_t field = 0; field < Codes::kFields; ++field) {
      std::memcpy(step + (field * kPanelOutputs + output) * Codes::kFieldBytes,
                  fields + field * Codes::kFieldBytes, Codes::kFieldBytes);
    }
    step += kAllFieldBytes * kPanelOutputs + output * 4;
#pragma GCC unroll 8
    for (std::ptrdiff_t word = 0; word < kWords; ++word) {
      store(step + word * kPanelOutputs * 4,
            Codes::packed(load<std::uint32_t>(words + word * 4), static_cast<int>(word)));
    }
  }

  // It rounds as GGML does, which is only in the last step.
  [[gnu::noinline]] static void read_half(BlockColumn block, int first, Vec (&weights)[kGroup]) {
    const int group = first / kGroup % kGroups;
#pragma GCC unroll 1
    for (int quad = 0; quad < kQuads; ++quad) {
      const Bits codes = Codes::codes(block, group, quad);
      const Vec scale = Codes::scale(block, group, quad * Codes::kScales / kQuads);
      for (int byte = 0; byte < 4; ++byte) {
        const Bits code = kByteZero == 0
                              ? bit_cast<Bits>(bit_cast<Ints>(codes << (24 - 8 * byte)) >> 24)
                              : codes >> (8 * byte) & 255;
        Vec& weight = weights[4 * quad + byte] = scale * as_floats(code - Codes::kZero);
        if constexpr (Codes::kHasMinimum) weight += Codes::minimum(block, group);
      }
    }
  }
};

// Returns whether the storage is one of blocks.
template <int Index = 0, class Use>
inline bool with_blocks(Storage storage, const Use& use) {
  if constexpr (Index < sizeof kBlockFormats / sizeof(BlockFormat)) {
    constexpr auto kStorage = static_cast<Storage>(static_cast<int>(kFirstBlockStorage) + Index);
    if (storage != kStorage) return with_blocks<Index + 1>(storage, use);
    use(Blocks<kStorage>{});
    return true;
  }
  return false;
}

}  // namespace headlong::HEADLONG_TARGET
