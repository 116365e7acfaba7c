// A linear layer: normalise and stage the rows, multiply, then bias, activation and residual.
#pragma once

#include "kernels/formats.h"
#include "kernels/rowwise.h"

namespace headlong::HEADLONG_TARGET {

// Covers memory's latency at one core's bandwidth several times over, and fits any L1 cache.
constexpr int kPrefetchBytes = 4096;
// Panels up to this size are fetched whole, one step before their turn. With a fixed distance, the
// start of every second one would be missed, and that is much of a short panel.
constexpr int kShortPanelBytes = 24 * 1024;

// The order in which a thread reads weights: its panels, then the product's `following`.
class ReadingOrder {
 public:
  ReadingOrder(const Product& product, std::ptrdiff_t last_panel)
      : end_(address_of(product.weights.data + last_panel * product.weights.panel_bytes)),
        jump_(product.following != nullptr ? address_of(product.following) - end_ : 0) {}

  // What is read in the turn that `address` would have, if the panels went on.
  [[nodiscard]] std::uintptr_t at(std::uintptr_t address) const {
    return address < end_ ? address : address + jump_;
  }

 private:
  std::uintptr_t end_;
  std::uintptr_t jump_;
};

template <class Format>
void stage_for_vectors(Strided in, int rows, int inputs, NormView norm, const Panels& weights,
                       float* staged) {
  const Tiling tiling(rows, kTileRows);
  for (int tile = 0; tile < tiling.count(); ++tile) {
    const std::ptrdiff_t first = tiling.first(tile);
    const int height = tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      const float* floats = in.data + (first + row) * in.stride;
      // Other cores wrote much of the next row.
      for (int at = 0; first + row + 1 < rows && at < inputs; at += kLineFloats) {
        prefetch(address_of(floats + in.stride + at));
      }
      const Normalised values(floats, inputs, norm);
      Format::stage_row(staged + first * weights.padded_inputs, row, height, weights, values);
    }
  }
}

template <int Rows>
[[gnu::always_inline]] inline void finish_rows(const Product& product, Strided sums,
                                               std::ptrdiff_t panel, std::ptrdiff_t first_row) {
  const auto emit = [&](std::ptrdiff_t row, std::ptrdiff_t column, Vec value) {
    float* to = product.out.data + (first_row + row) * product.out.stride + column;
    value *= product.scale;
    store(to, product.accumulate ? load(to) + value : value);
  };
  Vec values[2 * Rows];
  each<2 * Rows>([&](std::ptrdiff_t at) {
    values[at] = load(sums.data + at / 2 * sums.stride + at % 2 * kLanes);
    if (product.bias != nullptr)
      values[at] += load(product.bias + panel * kPanelOutputs + at % 2 * kLanes);
  });
  if (product.gated) {
    return each<Rows>([&](std::ptrdiff_t row) {
      emit(row, panel * kLanes,
           activate_gated(values[2 * row], values[2 * row + 1], product.activation));
    });
  }
  if (product.activation == Activation::kGelu) {
    gelus(values);
  } else if (product.activation != Activation::kNone) {
    each<2 * Rows>([&](int at) { values[at] = activate(values[at], product.activation); });
  }
  each<2 * Rows>([&](std::ptrdiff_t at) {
    emit(at / 2, panel * kPanelOutputs + at % 2 * kLanes, values[at]);
  });
}

inline void finish_panel(const Product& product, Strided sums, std::ptrdiff_t panel, int first_row,
                         int rows) {
  for (; rows >= 2; rows -= 2, first_row += 2, sums.data += 2 * sums.stride) {
    finish_rows<2>(product, sums, panel, first_row);
  }
  if (rows == 1) finish_rows<1>(product, sums, panel, first_row);
}

// Another core last read these lines. Fetching them now hides the wait behind the tile's work.
inline void prefetch_outputs(const Product& product, std::ptrdiff_t panel, int panels,
                             int first_row, int rows) {
  const int panel_floats = product.gated ? kLanes : kPanelOutputs;
  for (std::ptrdiff_t row = first_row; row < first_row + rows; ++row) {
    const float* out = product.out.data + row * product.out.stride + panel * panel_floats;
    for (int at = 0; at < panels * panel_floats; at += kLineFloats) prefetch_to_write(out + at);
  }
}

// Finishes all rows on `Width` panels at a time, so that each weight comes from memory once.
// Returns the first panel that is left over.
template <class Format, int Width>
int multiply_panels(const Product& product, int panel, int last_panel) {
  constexpr std::ptrdiff_t kColumns = std::ptrdiff_t{Width} * kPanelOutputs;
  alignas(kLineBytes) float sums[kTileRows * kColumns];
  const Tiling tiling(product.rows, kTileRows);
  Panels weights = product.weights;
  // The first tile reads the panel and the others find it cached. Each fetches an equal share of
  // what comes next, so that memory stays busy while they compute.
  const std::ptrdiff_t share = weights.panel_bytes / tiling.count();
  const int ahead_step = (int{sizeof(Vec)} + tiling.count() - 1) / tiling.count();
  const bool in_step = weights.panel_bytes <= kShortPanelBytes;
  const std::ptrdiff_t lead =
      in_step ? Width * weights.panel_bytes : weights.panel_bytes - share + kPrefetchBytes / Width;
  for (; panel + Width <= last_panel; panel += Width) {
    weights.data = product.weights.data + panel * weights.panel_bytes;
    const bool leaves = in_step && panel + Width == last_panel && product.following != nullptr;
    const std::uintptr_t ahead =
        leaves ? address_of(product.following) : address_of(weights.data) + lead;
    for (int tile = 0, first = 0; first < product.rows; ++tile) {
      const int height =
          (tile + 1 == tiling.count() ? product.rows : tiling.first(tile + 1)) - first;
      const float* staged = product.staged + std::ptrdiff_t{first} * weights.padded_inputs;
      prefetch_outputs(product, panel, Width, first, height);
      multiply_rows<Format, Width>(
          {staged, weights, ahead + tile * share, ahead_step, {sums, kColumns}}, height);
      for (std::ptrdiff_t part = 0; part < Width; ++part) {
        finish_panel(product, {sums + part * kPanelOutputs, kColumns}, panel + part, first, height);
      }
      first += height;
    }
  }
  return panel;
}

template <class Format>
void multiply_on_vectors(const Product& product, int panel, int last_panel) {
  if (product.rows <= kTwinTileRows) panel = multiply_panels<Format, 2>(product, panel, last_panel);
  multiply_panels<Format, 1>(product, panel, last_panel);
}

}  // namespace headlong::HEADLONG_TARGET
