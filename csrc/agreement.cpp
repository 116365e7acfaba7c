#include "agreement.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "checks.h"
#include "head_layout.h"
#include "processor.h"

namespace headlong {
namespace {

using Floats = std::vector<float>;

// Signed, of many sizes, and with all their bits in use, so that another order of a sum shows.
Floats varied(std::size_t count, std::uint32_t seed) {
  Floats values(count);
  for (float& value : values) {
    seed = seed * 1664525U + 1013904223U;
    const std::uint32_t bits = seed ^ seed >> 15;
    value = std::bit_cast<float>((bits & 0x83ffffffU) | 0x3c000000U);
  }
  return values;
}

void add_products(const Kernels& kernels, Storage storage, Floats& results) {
  constexpr int kInputs = 75;
  constexpr int kPanels = 3;  // Two that are read together, and one alone.
  constexpr int kRows[] = {1, 2, 5, 7, 35};
  const Storage stored = storage <= Storage::kFloat16 ? storage : Storage::kFloat32;
  Panels exact = kernels.empty_panels(stored, kInputs);
  Panels weights = kernels.empty_panels(storage, kInputs);
  const int outputs = kPanels * weights.outputs;

  Floats values = varied(std::size_t{kInputs} * outputs, 1);
  // Each half of such a float is a finite number too, in either kind of 16 bits.
  for (float& value : values) {
    value = std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) & 0xffff83ffU) | 0x3c00U);
  }
  std::vector<const std::byte*> sources(outputs);
  for (std::size_t row = 0; row < sources.size(); ++row) {
    sources[row] = reinterpret_cast<const std::byte*>(&values[row * kInputs]);
  }
  const Floats scales = varied(pad_to(kInputs, kGroup), 2);
  std::vector<std::byte> packed(kPanels * weights.panel_bytes);
  std::vector<std::byte> unquantized(exact.panel_bytes);
  exact.data = unquantized.data();
  for (std::ptrdiff_t panel = 0; panel < kPanels; ++panel) {
    std::byte* to = &packed[panel * weights.panel_bytes];
    kernels.pack(&sources[panel * weights.outputs], kInputs, stored,
                 storage == stored ? to : unquantized.data());
    if (storage != stored) kernels.quantize_panel(exact, nullptr, scales.data(), storage, to);
  }
  weights.data = packed.data();
  weights.input_scales = scales.data();

  for (const int rows : kRows) {
    Floats in = varied(std::size_t{kInputs} * rows, rows);
    Floats staged(kernels.staged_floats(weights, rows));
    Floats out(std::size_t{1} * rows * outputs);
    kernels.stage({in.data(), kInputs}, rows, kInputs, {scales.data(), nullptr, 1e-5F}, weights,
                  staged.data());
    kernels.multiply({weights,
                      staged.data(),
                      rows,
                      nullptr,
                      Activation::kNone,
                      false,
                      false,
                      {out.data(), outputs}},
                     0, kPanels);
    results.insert(results.end(), out.begin(), out.end());
  }
}

// A chain of rows, then rows that see one further entry each.
void add_attention(const Kernels& kernels, bool rounded, Floats& results) {
  constexpr int kRows = 18;
  constexpr int kHeads = 2;
  constexpr int kSize = 48;
  constexpr int kKeys = 75;
  constexpr int kChainEnd = kKeys - 4;
  constexpr std::ptrdiff_t kWidth = std::ptrdiff_t{kHeads} * kSize;
  const HeadLayout layout({RowFormat::kFloat32, kSize}, {RowFormat::kFloat32, kSize}, false);
  Floats cache = varied(2 * layout.block_bytes() / sizeof(float), 3);
  auto* first = reinterpret_cast<std::byte*>(cache.data());
  std::byte* const blocks[] = {first, first + layout.block_bytes()};
  Indices table(kKeys);
  std::iota(table.begin(), table.end(), 0);
  KeySource source = layout.at(blocks, 0);
  source.table = table.data();
  source.count = kKeys;
  std::int32_t own[kRows];
  std::vector<AttentionMask> masks;
  for (int row = 0; row < kRows; ++row) {
    own[row] = kKeys - kRows + row;
    const int extras = own[row] < kChainEnd ? 0 : 1;
    masks.push_back({own[row], std::min(own[row] + 1, kChainEnd), &own[row], extras});
  }
  Floats queries = varied(kRows * kWidth, 4);
  Floats out(queries.size());
  Floats scratch(kernels.attention_scratch(kRows * kHeads, kKeys, kSize));
  kernels.attend({.queries = {queries.data(), kWidth},
                  .out = {out.data(), kWidth},
                  .masks = masks.data(),
                  .rows = kRows,
                  .heads = kHeads,
                  .source = source,
                  .spread = kKeys - kChainEnd,
                  .scale = 0.3F,
                  .window = kKeys - 10,
                  .rounded = rounded,
                  .scratch = scratch.data()});
  results.insert(results.end(), out.begin(), out.end());
}

Floats results_of(const Kernels& kernels) {
  Floats results;
  for (const Storage storage :
       {Storage::kFloat32, Storage::kBFloat16, Storage::kFloat16, Storage::kInt8, Storage::kInt4}) {
    add_products(kernels, storage, results);
  }
  if (kernels.multiplies_pairs) add_products(kernels, Storage::kBFloat16Pairs, results);
  for (const bool rounded : {false, true}) add_attention(kernels, rounded, results);
  return results;
}

}  // namespace

bool kernels_agree(const Kernels& first, const Kernels& second) {
  const FloatMode mode;
  const Floats ours = results_of(first);
  const Floats theirs = results_of(second);
  // None of these should give a NaN, so one agrees with nothing.
  return std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                    [](float a, float b) { return a == b && std::signbit(a) == std::signbit(b); });
}

}  // namespace headlong
