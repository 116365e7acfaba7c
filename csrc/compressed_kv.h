// A sequence's older keys and values, moved out of their slots: in fewer bits, with fewer channels,
// or so that each head can evict its own.
#pragma once

#include <vector>

#include "distant_keys.h"

namespace headlong {

class CompressedKV : public DistantKeys {
 public:
  // Bits of 0 keep the cache's format. `channels`, unless empty, lists for each layer and head the
  // channels that its keys keep. A head with none keeps no values either.
  CompressedKV(std::shared_ptr<KVCache> cache, int key_bits, int value_bits,
               const std::vector<std::vector<Indices>>& channels);

  // Copies these slots of the cache. It then stands for as many more entries of a table.
  void append(const Indices& slots);
  // Has passes note their attention, until `keep_heaviest`.
  void weigh();
  // Each head keeps so many entries: those that the last row of the last pass attended to most.
  void keep_heaviest(int count);

  [[nodiscard]] int replaced() const override { return appended_; }
  [[nodiscard]] int count() const override { return count_; }
  [[nodiscard]] KeySource source(int layer, int head) const override;
  [[nodiscard]] bool wants_weights() const override { return weighing_; }
  float* weights(int layer, int head) override { return heads_[layer][head].weights.data(); }
  // Of the entries that it holds.
  [[nodiscard]] std::size_t bytes() const;

 private:
  struct Head {
    HeadLayout layout;
    // Empty if it keeps all.
    Indices channels = {};
    bool stores = true;
    std::vector<Memory> owned = {};
    std::vector<std::byte*> blocks = {};
    // The places of its entries, oldest first, and then the free ones.
    Indices places = {};
    std::vector<float> weights = {};
  };

  std::vector<std::vector<Head>> heads_;
  int appended_ = 0;
  int count_ = 0;
  bool weighing_ = false;
};

}  // namespace headlong
