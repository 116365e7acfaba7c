// A linear layer: normalise and stage the rows, multiply, then bias, activation and residual.
#pragma once

#include "kernels/formats.h"
#include "kernels/rowwise.h"

namespace headlong::HEADLONG_TARGET {

// Covers memory's latency at one core's bandwidth several times over, and fits any L1 cache.
constexpr int kPrefetchBytes = 4096;

template <class Format>
void stage_for_vectors(Strided in, int rows, int inputs, NormView norm, const Panels& weights,
                       float* staged) {
  const Tiling tiling(rows, kTileRows);
  for (int tile = 0; tile < tiling.count(); ++tile) {
    const std::ptrdiff_t first = tiling.first(tile);
    const int height = tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      const Normalised values(in.data + (first + row) * in.stride, inputs, norm);
      Format::stage_row(staged + first * weights.padded_inputs, row, height, weights, values);
    }
  }
}

inline void finish_panel(const Product& product, Strided sums, std::ptrdiff_t panel, int first_row,
                         int rows) {
  const auto emit = [&](float* to, Vec value) {
    store(to, product.accumulate ? load(to) + value : value);
  };
  for (int row = 0; row < rows; ++row) {
    Vec first = load(sums.data + row * sums.stride);
    Vec second = load(sums.data + row * sums.stride + kLanes);
    if (product.bias != nullptr) {
      first += load(product.bias + panel * kPanelOutputs);
      second += load(product.bias + panel * kPanelOutputs + kLanes);
    }
    float* out = product.out.data + (first_row + row) * product.out.stride;
    if (product.gated) {
      emit(out + panel * kLanes, activate(first, product.activation) * second);
    } else {
      emit(out + panel * kPanelOutputs, activate(first, product.activation));
      emit(out + panel * kPanelOutputs + kLanes, activate(second, product.activation));
    }
  }
}

// Another core last read these lines. Fetching them now hides the wait behind the tile's work.
inline void prefetch_outputs(const Product& product, std::ptrdiff_t panel, int panels,
                             int first_row, int rows) {
  const int panel_floats = product.gated ? kLanes : kPanelOutputs;
  for (std::ptrdiff_t row = first_row; row < first_row + rows; ++row) {
    const float* out = product.out.data + row * product.out.stride + panel * panel_floats;
    for (int at = 0; at < panels * panel_floats; at += kLineFloats) prefetch(address_of(out + at));
  }
}

// Finishes all rows on `Width` panels, so that each weight comes from memory once.
template <class Format, int Width>
void multiply_panels(const Product& product, std::ptrdiff_t panel) {
  constexpr std::ptrdiff_t kColumns = std::ptrdiff_t{Width} * kPanelOutputs;
  alignas(kLineBytes) float sums[kTileRows * kColumns];
  const Tiling tiling(product.rows, kTileRows);
  Panels weights = product.weights;
  weights.data += panel * weights.panel_bytes;
  // The first tile reads the panel and the others find it cached. Each fetches an equal share of
  // what comes next, so that memory stays busy while they compute.
  const std::ptrdiff_t share = weights.panel_bytes / tiling.count();
  const std::uintptr_t ahead =
      address_of(weights.data) + weights.panel_bytes - share + kPrefetchBytes / Width;
  const int ahead_step = (int{sizeof(Vec)} + tiling.count() - 1) / tiling.count();
  for (int tile = 0; tile < tiling.count(); ++tile) {
    const int first = tiling.first(tile);
    const float* staged = product.staged + std::ptrdiff_t{first} * weights.padded_inputs;
    prefetch_outputs(product, panel, Width, first, tiling.height(tile));
    multiply_rows<Format, Width>(
        {staged, weights, ahead + tile * share, ahead_step, {sums, kColumns}}, tiling.height(tile));
    for (std::ptrdiff_t part = 0; part < Width; ++part) {
      finish_panel(product, {sums + part * kPanelOutputs, kColumns}, panel + part, first,
                   tiling.height(tile));
    }
  }
}

template <class Format>
void multiply_on_vectors(const Product& product, int panel, int last_panel) {
  if (product.rows <= kTwinTileRows) {
    for (; panel + 2 <= last_panel; panel += 2) multiply_panels<Format, 2>(product, panel);
  }
  for (; panel < last_panel; ++panel) multiply_panels<Format, 1>(product, panel);
}

}  // namespace headlong::HEADLONG_TARGET
