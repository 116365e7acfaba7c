// Where one head's keys, values and their scales lie in a block of slots.
#pragma once

#include "checks.h"
#include "kernels/api.h"

namespace headlong {

struct RowType {
  RowFormat format;
  int size;
  int bits = 0;
  // Rows are padded to a multiple of so many numbers. The kernels read the narrow ones in pairs.
  int step = format == RowFormat::kFloat32 ? kLineFloats : kGroup;

  [[nodiscard]] std::ptrdiff_t bytes() const {
    if (format == RowFormat::kAffine)
      return std::ptrdiff_t{divide_up(size, kAffineGroup)} * (8 * bits + 4);
    const std::ptrdiff_t each = format == RowFormat::kFloat32 ? 4
                                : format == RowFormat::kInt8  ? 1
                                                              : 2;
    return each * pad_to(size, step);
  }
};

class HeadLayout {
 public:
  HeadLayout(RowType keys, RowType values, bool scaled)
      : keys_(keys), values_(values), scaled_(scaled) {}

  [[nodiscard]] int size() const { return values_.size; }
  [[nodiscard]] std::ptrdiff_t slot_bytes() const {
    return keys_.bytes() + values_.bytes() + (scaled_ ? 2 * kScaleBytes : 0);
  }
  [[nodiscard]] std::ptrdiff_t block_bytes() const { return slot_bytes() * kBlockSlots; }

  // Without a table. The head starts at `offset` in each block.
  [[nodiscard]] KeySource at(std::byte* const* blocks, std::ptrdiff_t offset,
                             const std::int32_t* places = nullptr) const {
    const std::ptrdiff_t values = offset + keys_.bytes() * kBlockSlots;
    const std::ptrdiff_t scales = values + values_.bytes() * kBlockSlots;
    const auto rows = [&](RowType type, std::ptrdiff_t first, std::ptrdiff_t first_scale) {
      return HeadRows{blocks,    first,       type.bytes(),
                      type.size, type.format, scaled_ ? first_scale : -1,
                      type.bits, places};
    };
    return {rows(keys_, offset, scales), rows(values_, values, scales + kScaleBytes * kBlockSlots),
            nullptr, 0};
  }

 private:
  static constexpr std::ptrdiff_t kScaleBytes = sizeof(float);

  RowType keys_;
  RowType values_;
  bool scaled_;
};

}  // namespace headlong
