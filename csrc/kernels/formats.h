// The formats of weights, and quantizing a panel into one.
//
// A format takes kStepInputs inputs in a step, for which a panel holds kStepBytes. It lays out a
// row of inputs (stage_row), and multiplies a tile of such rows with one or two panels (multiply).
// It reads one weight or a group of them as floats. It packs a checkpoint's weights if it holds
// them exactly, and writes a group if it quantizes them. GGML's blocks have a kernel of their own.
#pragma once

#include "kernels/amx_formats.h"
#include "kernels/blocks.h"
#include "kernels/mmla.h"
#include "kernels/paired.h"
#include "kernels/quantized.h"

namespace headlong::HEADLONG_TARGET {

#if defined(HEADLONG_TILES) || defined(HEADLONG_BFLOAT16_DOT)
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

template <class Codes>
#ifdef HEADLONG_TILES
using IntegerFormat = AmxQuantized<Codes>;
#elif defined(HEADLONG_NEON_I8MM)
using IntegerFormat = MmlaQuantized<Codes>;
#else
using IntegerFormat = Quantized<Codes>;
#endif

template <class Use>
inline void with_format(Storage storage, const Use& use) {
  switch (storage) {
    case Storage::kFloat32:
      return use(Widened<Storage::kFloat32>{});
    case Storage::kFloat16:
      return use(Widened<Storage::kFloat16>{});
    case Storage::kInt8:
      return use(IntegerFormat<Int8Codes>{});
    case Storage::kInt4:
      return use(IntegerFormat<Int4Codes>{});
#ifdef HEADLONG_TILES
    case Storage::kBFloat16:
      return use(AmxPaired<3>{});
    case Storage::kBFloat16Pairs:
      return use(AmxPaired<1>{});
#else
    case Storage::kBFloat16:
      return use(Widened<Storage::kBFloat16>{});
#ifdef HEADLONG_BFLOAT16_DOT
    case Storage::kBFloat16Pairs:
      return use(Paired{});
#endif
#endif
    default:
      __builtin_trap();
  }
}

template <class Use>
inline void with_any_format(Storage storage, const Use& use) {
  if (!with_blocks(storage, use)) with_format(storage, use);
}

inline Panels empty_panels(Storage storage, int inputs) {
  Panels panels{nullptr, 0, 0, storage, nullptr, kPanelOutputs};
  with_any_format(storage, [&]<class Format>(Format) {
    panels.padded_inputs = round_up(inputs, most(kLineFloats, Format::kStepInputs));
    panels.panel_bytes =
        std::ptrdiff_t{Format::kStepBytes} * (panels.padded_inputs / Format::kStepInputs);
  });
  return panels;
}

inline Blocking blocking(const Panels& weights) {
  Blocking found{};
  with_any_format(weights.storage,
                  [&](auto format) { found = format.blocking(weights.padded_inputs); });
  return found;
}

inline void pack(const std::byte* const* sources, int inputs, Storage storage, std::byte* panel) {
  with_any_format(storage, [&]<class Format>(Format) {
    if constexpr (requires { Format::pack(sources, inputs, panel); }) {
      Format::pack(sources, inputs, panel);
    } else {
      __builtin_trap();
    }
  });
}

// The weights of inputs [first, first + kGroup) in a panel, as floats.
inline void read_group(const Panels& panel, int first, WeightGroup& group) {
  with_any_format(panel.storage, [&]<class Format>(Format) {
    const std::ptrdiff_t step = first / Format::kStepInputs;
    Format::read(panel, panel.data + step * Format::kStepBytes, first, group);
  });
}

// One output's weights. An embedding table is read this way, so a tied head needs no second copy.
inline void unpack(const Panels& weights, int output, int inputs, float* out) {
  Panels panel = weights;
  panel.data += output / kPanelOutputs * weights.panel_bytes;
  const int place = output % kPanelOutputs;
  if (with_blocks(panel.storage, [&](auto blocks) { blocks.unpack(panel, place, out); })) return;
  with_format(panel.storage, [&]<class Format>(Format) {
    for (int input = 0; input < inputs; ++input) out[input] = Format::weight(panel, place, input);
  });
}

inline void copy_output(const Panels& weights, int output, std::byte* panels, int place) {
  const auto offset_of = [&](int index) {
    return index / kPanelOutputs * weights.panel_bytes + std::ptrdiff_t{index % kLanes} * 4;
  };
  const std::byte* from = weights.data + offset_of(output);
  std::byte* to = panels + offset_of(place);
  const auto copy_field = [&](std::uint32_t mask, int width) {
    const std::uint32_t field = load<std::uint32_t>(from) >> (output / kLanes % 2 * width) & mask;
    store(to, load<std::uint32_t>(to) | field << (place / kLanes % 2 * width));
    from += sizeof(Vec);
    to += sizeof(Vec);
  };
  for (int first = 0; first < weights.padded_inputs; first += kGroup) {
    for (int word = 0; word < kGroup / 4; ++word) copy_field(0x0f0f0f0f, 4);
    copy_field(0xffff, 16);
  }
}

inline void quantize_panel(const Panels& source, const float* centre, const float* factors,
                           Storage storage, std::byte* panel) {
  for (int first = 0; first < source.padded_inputs; first += kGroup) {
    WeightGroup group;
    read_group(source, first, group);
    for (auto& half : group) {
      for (int input = 0; input < kGroup; ++input) {
        if (centre != nullptr) half[input] -= centre[first + input];
        half[input] *= factors[first + input];
      }
    }
    with_format(storage, [&]<class Format>(Format) {
      if constexpr (Format::kStepInputs == kGroup) {
        Format::write(group, panel);
        panel += Format::kStepBytes;
      } else {
        for (int input = 0; input < least(kGroup, source.padded_inputs - first); ++input) {
          store(panel, nearest_bfloat16(group[0][input]) | nearest_bfloat16(group[1][input]) << 16);
          panel += step_bytes(Storage::kBFloat16);
        }
      }
    });
  }
}

}  // namespace headlong::HEADLONG_TARGET
