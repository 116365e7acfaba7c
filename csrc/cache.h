// Keys and values, addressed by slot. Which slot holds which token is the caller's business.
#pragma once

#include <functional>
#include <memory>
#include <queue>
#include <utility>
#include <vector>

#include "engine.h"
#include "head_layout.h"
#include "states.h"
#include "walks.h"

namespace headlong {

struct CacheOptions {
  RowFormat format = RowFormat::kFloat32;
  // Whether attention on it rounds its operands to 16 bits. In place of floats, it then holds
  // those.
  bool rounded = false;
  // The layers that hold only the slots which have not been forgotten.
  Indices sliding = {};
};

class KVCache {
 public:
  using Shapes = std::vector<std::pair<int, int>>;

  // For each attention layer, its heads and their size. For each recurrent one, the floats of its
  // state and of a record.
  KVCache(std::shared_ptr<Engine> engine, const Shapes& shapes, const Indices& state_floats = {},
          const Indices& record_floats = {}, const CacheOptions& options = {});
  // Shares the attention layers of `base`, and has these after them.
  KVCache(std::shared_ptr<KVCache> base, const Shapes& shapes);
  KVCache(const KVCache&) = delete;
  KVCache& operator=(const KVCache&) = delete;

  [[nodiscard]] const std::shared_ptr<Engine>& engine() const { return engine_; }
  [[nodiscard]] int layers() const { return size_of(layers_); }
  // These two throw unless there is such a layer.
  [[nodiscard]] int heads(int layer) const { return checked(layer).heads; }
  [[nodiscard]] int head_size(int layer) const { return checked(layer).head.size(); }
  [[nodiscard]] RowFormat format() const { return format_; }
  [[nodiscard]] bool rounded() const { return rounded_; }
  [[nodiscard]] bool scaled() const { return scaled_; }
  [[nodiscard]] int slots() const { return whole_.places(); }
  [[nodiscard]] std::size_t slot_bytes() const { return whole_.slot_bytes + sliding_.slot_bytes; }
  // What it has allocated for keys and values.
  [[nodiscard]] std::size_t bytes() const { return whole_.bytes() + sliding_.bytes(); }
  [[nodiscard]] const StatePool& snapshots() const { return snapshots_; }
  [[nodiscard]] const StatePool& records() const { return records_; }
  // Whether a layer of this cache is that of `other`.
  [[nodiscard]] bool shares(const KVCache& other, int layer) const;

  // Makes room for what the walks write, and throws if they read what none has written.
  void reserve(const Walks& walks);
  // Grows by whole blocks, so nothing that is stored ever moves.
  void reserve(int slot_count);
  // Before these reserved slots are written: gives each a place in the sliding layers.
  void place(const Indices& written);
  // Frees their places. A sliding layer reads them as zeros, until they are written again.
  void forget(const Indices& unneeded);

  // Without a table.
  [[nodiscard]] KeySource head(int layer, int head) const;
  // For each slot, the keys of all heads and then their values.
  [[nodiscard]] std::vector<float> read(int layer, const Indices& wanted) const;

 private:
  // The memory of a group of layers.
  struct Blocks {
    std::ptrdiff_t slot_bytes = 0;
    std::vector<Memory> owned;
    std::vector<std::byte*> starts;
    // Of the sliding layers: each slot's place. Place 0 is never written, and stands for none.
    Indices slot_places;

    [[nodiscard]] int places() const { return static_cast<int>(owned.size()) * kBlockSlots; }
    [[nodiscard]] std::size_t bytes() const { return slot_bytes * places(); }
    void grow(Arena& arena);
  };

  struct Layer {
    int heads;
    HeadLayout head;
    std::ptrdiff_t offset;  // In a block.
    const Blocks* blocks;
  };

  void add_layers(const Shapes& shapes, const Indices& sliding);
  void add_places();
  [[nodiscard]] const Layer& checked(int layer) const {
    return layers_[within(layer, 0, size_of(layers_) - 1, "the layer")];
  }

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<KVCache> base_;
  RowFormat format_;
  bool rounded_;
  bool scaled_;
  std::vector<Layer> layers_;
  StatePool snapshots_;
  StatePool records_;
  Blocks whole_;
  Blocks sliding_;
  // The lowest go first, which keeps neighbours together.
  std::priority_queue<int, std::vector<int>, std::greater<>> free_places_;
};

}  // namespace headlong
