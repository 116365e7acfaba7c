// Finds the float32 weights that 16 bits hold exactly. Half the bytes give the same result in half
// the time.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace headlong {

// Each writes `count` halves, and returns whether they lost no bit.

inline bool to_bfloat16(const float* values, std::size_t count, std::uint16_t* halves) {
  std::uint32_t lost = 0;
  for (std::size_t at = 0; at < count; ++at) {
    const auto bits = std::bit_cast<std::uint32_t>(values[at]);
    lost |= bits << 16;
    halves[at] = bits >> 16;
  }
  return lost == 0;
}

inline bool to_float16(const float* values, std::size_t count, std::uint16_t* halves) {
  constexpr auto kMinNormal = std::bit_cast<std::int32_t>(0x1p-14F);
  constexpr auto kMax = std::bit_cast<std::int32_t>(65504.0F);
  std::uint32_t lost = 0;
  for (std::size_t at = 0; at < count; ++at) {
    const auto bits = std::bit_cast<std::int32_t>(values[at]);
    const std::int32_t magnitude = bits & 0x7fffffff;
    // Adding a half rounds a small number to float16's smallest step, and leaves that in the low
    // bits.
    const float sum = std::bit_cast<float>(magnitude) + 0.5F;
    const std::int32_t small = -static_cast<std::int32_t>(magnitude < kMinNormal);
    const std::int32_t subnormal = std::bit_cast<std::int32_t>(sum) & 0x7ff;
    const std::int32_t normal = (magnitude >> 13) - ((127 - 15) << 10);
    lost |= (small & (std::bit_cast<std::int32_t>(sum - 0.5F) ^ magnitude)) |
            (~small & magnitude & 0x1fff) | static_cast<std::int32_t>(magnitude > kMax);
    halves[at] = (bits >> 16 & 0x8000) | (small & subnormal) | (~small & normal);
  }
  return lost == 0;
}

}  // namespace headlong
