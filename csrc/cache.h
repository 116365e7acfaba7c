// Keys and values, addressed by slot. Which slot holds which token is the caller's business.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "engine.h"
#include "states.h"
#include "walks.h"

namespace headlong {

class KVCache {
 public:
  // For each attention layer, its heads and their size. For each recurrent one, the floats of its
  // state and of a record.
  KVCache(std::shared_ptr<Engine> engine, const std::vector<std::pair<int, int>>& shapes,
          const Indices& state_floats = {}, const Indices& record_floats = {})
      : engine_(std::move(engine)), snapshots_(state_floats), records_(record_floats) {
    add_layers(shapes);
  }
  // Shares the attention layers of `base`, and has these after them.
  KVCache(std::shared_ptr<KVCache> base, const std::vector<std::pair<int, int>>& shapes)
      : engine_(base->engine_),
        base_(std::move(base)),
        layers_(base_->layers_),
        snapshots_(Indices()),
        records_(Indices()) {
    add_layers(shapes);
  }
  KVCache(const KVCache&) = delete;
  KVCache& operator=(const KVCache&) = delete;

  [[nodiscard]] const std::shared_ptr<Engine>& engine() const { return engine_; }
  // These two throw unless there is such a layer.
  [[nodiscard]] int heads(int layer) const { return checked(layer).heads; }
  [[nodiscard]] int head_size(int layer) const { return checked(layer).size; }
  [[nodiscard]] int slots() const { return static_cast<int>(blocks_.size()) * kBlockSlots; }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_floats_ * sizeof(float); }
  [[nodiscard]] const StatePool& snapshots() const { return snapshots_; }
  [[nodiscard]] const StatePool& records() const { return records_; }

  // Makes room for what the walks write, and throws if they read what none has written.
  void reserve(const Walks& walks) {
    for (const WalkStep& step : walks.steps) {
      if (step.load >= 0) snapshots_.require_written(step.load);
      if (step.row == kNone) records_.require_written(step.record);
    }
    for (const WalkStep& step : walks.steps) {
      if (step.save >= 0) snapshots_.reserve(step.save);
      if (step.record >= 0) records_.reserve(step.record);
    }
  }

  // Grows by whole blocks, so nothing that is stored ever moves.
  void reserve(int slot_count) {  // NOLINT(misc-no-recursion)
    if (base_) {
      base_->reserve(slot_count);
      slot_count = base_->slots();
    }
    while (slots() < slot_count) blocks_.push_back(engine_->arena.take(slot_bytes() * kBlockSlots));
  }

  [[nodiscard]] float* key(int layer, int head, int slot) const {
    const Layer& one = layers_[layer];
    auto* block = reinterpret_cast<float*>((*one.blocks)[slot / kBlockSlots].get());
    return block + one.offset + (2 * kBlockSlots * head + slot % kBlockSlots) * one.padded;
  }

  // For each slot, the keys of all heads and then their values.
  [[nodiscard]] std::vector<float> read(int layer, const std::vector<int>& wanted) const {
    const Layer& one = checked(layer);
    std::vector<float> floats;
    floats.reserve(wanted.size() * 2 * one.heads * one.size);
    for (const int slot : wanted) {
      within(slot, 0, slots() - 1, "a slot");
      for (const std::ptrdiff_t offset : {std::ptrdiff_t{0}, value_offset(layer)}) {
        for (int head = 0; head < one.heads; ++head) {
          const float* first = key(layer, head, slot) + offset;
          floats.insert(floats.end(), first, first + one.size);
        }
      }
    }
    return floats;
  }

  [[nodiscard]] std::ptrdiff_t value_offset(int layer) const {
    return kBlockSlots * layers_[layer].padded;
  }

 private:
  // One head's keys in a block are several pages in a row, which hardware prefetchers follow.
  static constexpr int kBlockSlots = 64;

  struct Layer {
    int heads;
    int size;
    std::ptrdiff_t padded;
    std::ptrdiff_t offset;  // In a block.
    const std::vector<Memory>* blocks;
  };

  void add_layers(const std::vector<std::pair<int, int>>& shapes) {
    within(size_of(shapes), 1, 1 << 12, "the layer count");
    for (const auto& [heads, size] : shapes) {
      within(heads, 1, 1 << 12, "the key head count");
      const int padded = pad_to(within(size, 1, 1 << 12, "the head size"), kLineFloats);
      layers_.push_back({heads, size, padded, slot_floats_ * kBlockSlots, &blocks_});
      slot_floats_ += std::ptrdiff_t{2} * padded * heads;
    }
  }

  [[nodiscard]] const Layer& checked(int layer) const {
    return layers_[within(layer, 0, size_of(layers_) - 1, "the layer")];
  }

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<KVCache> base_;
  std::vector<Layer> layers_;
  std::ptrdiff_t slot_floats_ = 0;
  StatePool snapshots_;
  StatePool records_;
  std::vector<Memory> blocks_;
};

}  // namespace headlong
