// A linear layer on AMX.
//
// A product of tiles starts every 16 cycles and ends after 52. Tiles are not renamed, and a load
// from a stored tile waits until the store has reached the cache. So the vector unit works on
// earlier sums while the next ones are being multiplied.
#pragma once

#include "kernels/amx_formats.h"
#include "kernels/linear.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES

// Weights are asked for this far ahead, into the L2 cache, which can await more lines than the L1.
constexpr std::ptrdiff_t kAmxPrefetchBytes = 8192;

template <int Pieces>
void stage_for_amx(AmxPaired<Pieces> format, Strided in, int rows, int inputs, NormView norm,
                   const Panels& weights, float* staged) {
  const int steps = weights.padded_inputs / kGroup;
  for (std::ptrdiff_t row = 0; row < rows; ++row) {
    const Normalised values(in.data + row * in.stride, inputs, norm);
    for (int step = 0; step < steps; ++step) {
      Bits pieces[Pieces];
      format.cut(values(step * kGroup), values(step * kGroup + kLanes), pieces);
#pragma GCC unroll 3
      for (int piece = 0; piece < Pieces; ++piece) {
        store(staged + amx_row_at(row * Pieces + piece, steps) + step * kAmxWords, pieces[piece]);
      }
    }
  }
}

// Finishes one row of a panel, from its pieces' sums, which lie `stride` apart.
template <int Pieces>
inline void finish_pieces(const Product& product, const float* sums, std::ptrdiff_t stride,
                          std::ptrdiff_t panel, int row) {
  alignas(kLineBytes) float joined[kPanelOutputs];
  store(joined, AmxPaired<Pieces>::join(sums, stride));
  store(joined + kLanes, AmxPaired<Pieces>::join(sums + kLanes, stride));
  finish_panel(product, {joined, 0}, panel, row, 1);
}

// One tile of rows with two panels. Memory sets the pace, and two streams draw more than one.
template <int Pieces>
void multiply_twin_panels(Amx& amx, const Product& product, std::ptrdiff_t panel,
                          ReadingOrder order) {
  constexpr std::ptrdiff_t kColumns = std::ptrdiff_t{2} * kPanelOutputs;
  const std::ptrdiff_t bytes = product.weights.panel_bytes;
  const std::byte* weights = product.weights.data + panel * bytes;
  const float* rows = product.staged;
  prefetch_outputs(product, panel, 2, 0, product.rows);
  amx.zero<0>();
  amx.zero<1>();
  amx.zero<2>();
  amx.zero<3>();
  for (std::ptrdiff_t at = 0; at < bytes; at += PairedPanels::kStepBytes, rows += kAmxWords) {
    // At the end of its panel, each stream goes on with the next but one.
    const std::ptrdiff_t later = at + kAmxPrefetchBytes / 2;
    std::uintptr_t ahead = order.at(address_of(weights) + later + (later < bytes ? 0 : bytes));
    const auto add = [&]<int Sums>() {
#pragma GCC unroll 8
      for (int line = 0; line < kAmxRows / 2; ++line, ahead += kLineBytes) {
        prefetch(ahead);
        prefetch(ahead + bytes);
      }
      amx.load<6 + Sums % 2>(weights + Sums / 2 * bytes + at + Sums % 2 * sizeof(Vec),
                             kPanelRowBytes);
      amx.multiply<Sums, 4, 6 + Sums % 2>();
    };
    amx.load<4>(rows);
    add.template operator()<0>();
    add.template operator()<1>();
    add.template operator()<2>();
    add.template operator()<3>();
  }
  alignas(kLineBytes) float sums[kAmxRows][kColumns];
  amx.store<0>(&sums[0][0], sizeof sums[0]);
  amx.store<1>(&sums[0][kLanes], sizeof sums[0]);
  amx.store<2>(&sums[0][kPanelOutputs], sizeof sums[0]);
  amx.store<3>(&sums[0][kPanelOutputs + kLanes], sizeof sums[0]);
  for (int row = 0; row < product.rows; ++row) {
    const float* pieces = sums[std::ptrdiff_t{row} * Pieces];
    finish_pieces<Pieces>(product, pieces, kColumns, panel, row);
    finish_pieces<Pieces>(product, pieces + kPanelOutputs, kColumns, panel + 1, row);
  }
}

// All rows with one panel, in rounds of two tiles. Each step of a round finishes a row of the last.
template <int Pieces>
void multiply_paired_panel(Amx& amx, const Product& product, std::ptrdiff_t panel,
                           ReadingOrder order) {
  constexpr int kRoundRows = 2 * kAmxRows;
  // A ring, long enough that the pieces of a row lie together, even if two rounds share them.
  constexpr int kRingRows = Pieces * kRoundRows;
  alignas(kLineBytes) float ring[kRingRows][kPanelOutputs];
  const int height = product.rows * Pieces;
  const int rounds = (height + kRoundRows - 1) / kRoundRows;
  const int steps = product.weights.padded_inputs / kGroup;
  const std::ptrdiff_t bytes = product.weights.panel_bytes;
  const std::byte* weights = product.weights.data + panel * bytes;

  // Each round fetches an equal share of what comes next, a little after every other product.
  const std::ptrdiff_t share = (kAmxBytes + rounds - 1) / rounds;
  std::uintptr_t ahead = address_of(weights) + bytes - bytes / rounds + kAmxPrefetchBytes;
  const auto fetch = [&] {
    const std::uintptr_t first = order.at(ahead);
    for (std::ptrdiff_t at = 0; at < share; at += kLineBytes) prefetch(first + at);
    ahead += share;
  };
  int finished = 0;
  const auto finish_up_to = [&](int row) {
    for (; finished < row; ++finished) {
      finish_pieces<Pieces>(product, ring[finished * Pieces % kRingRows], kPanelOutputs, panel,
                            finished);
    }
  };

  for (int first = 0; first < height; first += kRoundRows) {
    const int summed = first / Pieces;
    prefetch_outputs(product, panel, 1, summed,
                     least(first + kRoundRows, height) / Pieces - summed);
    with_amx_sums(amx, height - first, [&](auto sums) {
      const float* rows = product.staged + amx_row_at(first, steps);
      for (std::ptrdiff_t step = 0; step < steps; ++step) {
        sums.add(rows + step * kAmxWords, steps * kAmxWords,
                 weights + step * PairedPanels::kStepBytes, fetch);
        // The first step leaves the last round's stores time to land.
        if (step > 0) finish_up_to(least(finished + 1, summed));
      }
      finish_up_to(summed);
      sums.store({ring[first % kRingRows], kPanelOutputs});
    });
  }
  finish_up_to(product.rows);
}

template <int Pieces>
void multiply_on_amx(AmxPaired<Pieces> /*format*/, const Product& product, int panel,
                     int last_panel) {
  Amx amx;
  const ReadingOrder order(product, last_panel);
  if (product.rows * Pieces <= kAmxRows) {
    for (; panel + 2 <= last_panel; panel += 2) {
      multiply_twin_panels<Pieces>(amx, product, panel, order);
    }
  }
  for (; panel < last_panel; ++panel) multiply_paired_panel<Pieces>(amx, product, panel, order);
}

// The tiles of rows in a band share one conversion of the weights. Their totals stay in L1.
constexpr int kBandTiles = 6;

// Staged integers are [band][group][tile], the order in which they are multiplied.
template <class Codes>
void stage_for_amx(AmxQuantized<Codes> format, Strided in, int rows, int inputs, NormView norm,
                   const Panels& weights, float* staged) {
  const Tiling bands(amx_tiles(rows), kBandTiles);
  for (int band = 0; band < bands.count(); ++band) {
    const int first = bands.first(band) * kAmxRows;
    const int tiles = bands.height(band);
    for (int row = first; row < least(first + tiles * kAmxRows, rows); ++row) {
      const Normalised values(in.data + row * in.stride, inputs, norm);
      const auto scaled = [&](int at) { return values(at) * load(weights.input_scales + at); };
      float* to = staged + format.staged_floats(weights.padded_inputs, first) +
                  (row - first) / kAmxRows * format.kStagedWords;
      for (int input = 0; input < weights.padded_inputs; input += kGroup) {
        format.stage_pieces({scaled(input), scaled(input + kLanes)}, row % kAmxRows, to);
        to += tiles * format.kStagedWords;
      }
    }
  }
}

// A band of rows with one panel of integers. A turn is one group of one tile of rows. While it is
// multiplied, the sums of the turn before are stored, and those of the turn before that are scaled.
template <class Format>
class QuantizedBand {
 public:
  QuantizedBand(const std::byte* weights, ReadingOrder order, int groups, const float* staged,
                int rows)
      : weights_(weights),
        order_(order),
        staged_(staged),
        groups_(groups),
        rows_(rows),
        tiles_(amx_tiles(rows)) {
    std::memset(totals_, 0, rows * sizeof totals_[0]);
  }

  Strided multiply(Amx& amx) {
    convert(0, 0, kLanes);
    convert(1, 0, kLanes);
    const int words = (kLanes + tiles_ - 1) / tiles_;
    int turn = 0;
    for (int group = 0; group < groups_; ++group) {
      amx.load<6>(&pairs_[group % 2][0][0], kPanelRowBytes);
      amx.load<7>(&pairs_[group % 2][0][1], kPanelRowBytes);
      for (int tile = 0; tile < tiles_; ++tile, ++turn) {
        turn % 2 == 0 ? start<0>(amx, turn) : start<1>(amx, turn);
        convert(group + 2, tile * words, least((tile + 1) * words, kLanes));
        if (turn >= 2) scale(turn - 2);
      }
    }
    turn % 2 == 0 ? store_sums<1>(amx) : store_sums<0>(amx);
    if (turn >= 2) scale(turn - 2);
    scale(turn - 1);
    return {totals_[0], kPanelOutputs};
  }

 private:
  [[nodiscard]] const std::byte* step_of(std::ptrdiff_t group) const {
    return weights_ + group * Format::kStepBytes;
  }

  [[gnu::always_inline]] void convert(int group, int first_word, int last_word) {
    if (group >= groups_) return;
    constexpr int kCodeLines = Format::kStepBytes / kLineBytes - 1;
    const std::byte* step = step_of(group);
    const std::uintptr_t ahead = order_.at(address_of(step) + kAmxPrefetchBytes);
    if (first_word == 0) prefetch(ahead + Format::kStepBytes - kLineBytes);
    for (int word = first_word; word < last_word; ++word) {
      prefetch(ahead + std::ptrdiff_t{word} * (kCodeLines * kLineBytes / kLanes));
      pairs_[group % 2][word][0] = Format::weight_pairs(step, 0, word);
      pairs_[group % 2][word][1] = Format::weight_pairs(step, 1, word);
    }
  }

  template <int Parity>
  [[gnu::always_inline]] void start(Amx& amx, int turn) {
    constexpr int kRows = Format::kPieces == 2 ? 4 : 4 + Parity;
    const float* rows = staged_ + turn * Format::kStagedWords;
    amx.zero<2 * Parity>();
    amx.zero<2 * Parity + 1>();
    amx.load<kRows>(rows);
    amx.multiply<2 * Parity, kRows, 6>();
    amx.multiply<2 * Parity + 1, kRows, 7>();
    if constexpr (Format::kPieces == 2) amx.load<5>(rows + kAmxWords);
    if (turn > 0) store_sums<1 - Parity>(amx);
    if constexpr (Format::kPieces == 2) {
      amx.multiply<2 * Parity, 5, 6>();
      amx.multiply<2 * Parity + 1, 5, 7>();
    }
  }

  template <int Parity>
  [[gnu::always_inline]] void store_sums(Amx& amx) {
    amx.store<2 * Parity>(&sums_[Parity][0][0], kPanelRowBytes);
    amx.store<2 * Parity + 1>(&sums_[Parity][0][1], kPanelRowBytes);
  }

  // The chain of Quantized::multiply. Turns come in order.
  [[gnu::always_inline]] void scale(int turn) {
    Vec scales[2];
    load_step<Storage::kBFloat16>(step_of(scaled_groups_ + 1) - sizeof(Vec), scales[0], scales[1]);
    const float* row_scales = staged_ + (turn + 1) * Format::kStagedWords - kAmxRows;
    const int count = least(kAmxRows, rows_ - scaled_rows_);
    const auto* sums = sums_[turn % 2];
    auto* totals = totals_ + scaled_rows_;
#pragma GCC unroll 4
    for (int row = 0; row < count; ++row) {
      const Vec row_scale = splat(row_scales[row]);
#pragma GCC unroll 2
      for (std::ptrdiff_t half = 0; half < 2; ++half) {
        float* total = totals[row] + half * kLanes;
        store(total, multiply_add(sums[row][half] * row_scale, scales[half], load(total)));
      }
    }
    scaled_rows_ += count;
    if (scaled_rows_ == rows_) {
      scaled_rows_ = 0;
      ++scaled_groups_;
    }
  }

  alignas(kLineBytes) Bits pairs_[2][kLanes][2];  // The weights of the next two groups.
  Vec sums_[2][kAmxRows][2];
  float totals_[kBandTiles * kAmxRows][kPanelOutputs];
  const std::byte* weights_;
  ReadingOrder order_;
  const float* staged_;
  int groups_;
  int rows_;
  int tiles_;
  int scaled_groups_ = 0;
  int scaled_rows_ = 0;
};

template <class Codes>
void multiply_on_amx(AmxQuantized<Codes> format, const Product& product, int panel,
                     int last_panel) {
  Amx amx;
  const Panels& weights = product.weights;
  const ReadingOrder order(product, last_panel);
  const Tiling bands(amx_tiles(product.rows), kBandTiles);
  for (; panel < last_panel; ++panel) {
    for (int at = 0; at < bands.count(); ++at) {
      const int first = bands.first(at) * kAmxRows;
      const int rows = least(bands.height(at) * kAmxRows, product.rows - first);
      prefetch_outputs(product, panel, 1, first, rows);
      QuantizedBand<AmxQuantized<Codes>> band(
          weights.data + panel * weights.panel_bytes, order, weights.padded_inputs / kGroup,
          product.staged + format.staged_floats(weights.padded_inputs, first), rows);
      finish_panel(product, band.multiply(amx), panel, first, rows);
    }
  }
}

#endif

}  // namespace headlong::HEADLONG_TARGET
