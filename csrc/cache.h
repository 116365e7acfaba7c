// Keys and values, addressed by slot. Which slot holds which token is the caller's business.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "engine.h"

namespace headlong {

class KVCache {
 public:
  // A layer holds one attention layer's keys and values.
  KVCache(std::shared_ptr<Engine> engine, int layers, int heads, int head_size)
      : engine_(std::move(engine)),
        layers_(within(layers, 1, 1 << 12, "the layer count")),
        heads_(within(heads, 1, 1 << 12, "the key head count")),
        head_size_(within(head_size, 1, 1 << 12, "the head size")),
        padded_(pad_to(head_size, kLineFloats)) {}

  [[nodiscard]] const std::shared_ptr<Engine>& engine() const { return engine_; }
  [[nodiscard]] int layers() const { return layers_; }
  [[nodiscard]] int heads() const { return heads_; }
  [[nodiscard]] int head_size() const { return head_size_; }
  [[nodiscard]] int slots() const { return static_cast<int>(blocks_.size()) * kBlockSlots; }
  [[nodiscard]] std::size_t slot_bytes() const {
    return 2 * padded_ * layers_ * heads_ * sizeof(float);
  }

  // Grows by whole blocks, so nothing that is stored ever moves.
  void reserve(int slot_count) {
    while (slots() < slot_count) blocks_.push_back(engine_->arena.take(slot_bytes() * kBlockSlots));
  }

  [[nodiscard]] float* key(int layer, int head, int slot) const {
    auto* block = reinterpret_cast<float*>(blocks_[slot / kBlockSlots].get());
    return block + 2 * value_offset() * (layer * heads_ + head) + slot % kBlockSlots * padded_;
  }

  // For each slot, the keys of all heads and then their values.
  [[nodiscard]] std::vector<float> read(int layer, const std::vector<int>& wanted) const {
    within(layer, 0, layers_ - 1, "the layer");
    std::vector<float> floats;
    floats.reserve(wanted.size() * 2 * heads_ * head_size_);
    for (const int slot : wanted) {
      within(slot, 0, slots() - 1, "a slot");
      for (const std::ptrdiff_t offset : {std::ptrdiff_t{0}, value_offset()}) {
        for (int head = 0; head < heads_; ++head) {
          const float* first = key(layer, head, slot) + offset;
          floats.insert(floats.end(), first, first + head_size_);
        }
      }
    }
    return floats;
  }

  [[nodiscard]] std::ptrdiff_t value_offset() const { return kBlockSlots * padded_; }

 private:
  // One head's keys in a block are several pages in a row, which hardware prefetchers follow.
  static constexpr int kBlockSlots = 64;

  std::shared_ptr<Engine> engine_;
  int layers_;
  int heads_;
  int head_size_;
  std::ptrdiff_t padded_;
  std::vector<Memory> blocks_;
};

}  // namespace headlong
