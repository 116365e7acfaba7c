#include "compressed_kv.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace headlong {
namespace {

// The kernels multiply up to so many channels at a time.
constexpr int kChannelStep = 2;

RowType type_of(const KVCache& cache, int size, int bits) {
  require(bits == 0 || bits == 2 || bits == 4 || bits == 8, "keys and values have 2, 4 or 8 bits");
  return {bits == 0 ? cache.format() : RowFormat::kAffine, size, bits};
}

}  // namespace

CompressedKV::CompressedKV(std::shared_ptr<KVCache> cache, int key_bits, int value_bits,
                           const std::vector<std::vector<Indices>>& channels)
    : DistantKeys(std::move(cache)), heads_(this->cache().layers()) {
  const KVCache& from = this->cache();
  require((key_bits == 0) == (value_bits == 0), "keys and values are quantized together");
  require(channels.empty() || size_of(channels) == from.layers(), "each layer needs its channels");
  for (int layer = 0; layer < from.layers(); ++layer) {
    const int size = from.head_size(layer);
    require(channels.empty() || size_of(channels[layer]) == from.heads(layer),
            "each head needs its channels");
    for (int head = 0; head < from.heads(layer); ++head) {
      const Indices kept = channels.empty() ? Indices() : channels[layer][head];
      for (const int channel : kept) within(channel, 0, size - 1, "a channel");
      RowType keys = type_of(from, size, key_bits);
      if (!kept.empty())
        keys.size = within(size_of(kept), 1, size, "the count of channels"),
        keys.step = kChannelStep;
      const HeadLayout layout(keys, type_of(from, size, value_bits),
                              key_bits == 0 && from.scaled());
      heads_[layer].push_back({layout, kept, channels.empty() || !kept.empty()});
    }
  }
}

void CompressedKV::append(const Indices& slots) {
  const int appended = within(appended_ + size_of(slots), 0, kMaxSize, "the count of entries");
  const int count = count_ + size_of(slots);
  for (const int slot : slots) within(slot, 0, cache().slots() - 1, "a slot");
  for (int layer = 0; layer < cache().layers(); ++layer) {
    engine().reserve_floats(std::size_t{2} * cache().head_size(layer));
    for (Head& head : heads_[layer]) {
      while (head.stores && size_of(head.blocks) * kBlockSlots < count) {
        head.owned.push_back(allocate(head.layout.block_bytes() + kLineBytes));
        head.blocks.push_back(head.owned.back().get());
      }
      while (head.stores && size_of(head.places) < count)
        head.places.push_back(size_of(head.places));
    }
  }
  weighing_ = false;
  for_each_head([&](int layer, int at, int thread) {
    const Head& head = heads_[layer][at];
    const Kernels& kernels = engine().kernels;
    const KeySource from = cache().head(layer, at);
    const KeySource to = source(layer, at);
    float* row = engine().workspaces[thread].floats.data();
    float* narrow = row + from.keys.size;
    for (int entry = count_; head.stores && entry < count; ++entry) {
      kernels.read_row(from.keys, slots[entry - count_], row);
      std::ranges::transform(head.channels, narrow, [&](int channel) { return row[channel]; });
      kernels.write_row(head.channels.empty() ? row : narrow, to.keys, head.places[entry]);
      kernels.read_row(from.values, slots[entry - count_], row);
      kernels.write_row(row, to.values, head.places[entry]);
    }
  });
  count_ = count, appended_ = appended;
}

void CompressedKV::weigh() {
  for (auto& layer : heads_) {
    for (Head& head : layer) head.weights.assign(count_, 0);
  }
  weighing_ = true;
}

void CompressedKV::keep_heaviest(int count) {
  require(weighing_, "the entries have not been weighed");
  weighing_ = false;
  if (within(count, 0, kMaxSize, "the count of entries") >= count_) return;
  for (Workspace& workspace : engine().workspaces) workspace.gathered.reserve<std::int32_t>(count_);
  for_each_head([&](int layer, int at, int thread) {
    Head& head = heads_[layer][at];
    if (!head.stores) return;
    std::ranges::replace_if(head.weights, [](float weight) { return std::isnan(weight); }, 0.0F);
    auto* order = engine().workspaces[thread].gathered.data<std::int32_t>();
    std::iota(order, order + count_, 0);
    // The newer of two equals stays.
    std::nth_element(order, order + count, order + count_, [&](int one, int other) {
      return std::pair(head.weights[one], one) > std::pair(head.weights[other], other);
    });
    std::sort(order, order + count);
    for (int entry = 0; entry < count_; ++entry) order[entry] = head.places[order[entry]];
    std::copy_n(order, count_, head.places.begin());
  });
  count_ = count;
}

KeySource CompressedKV::source(int layer, int head) const {
  const Head& own = heads_[layer][head];
  KeySource held = own.layout.at(own.blocks.data(), 0);
  held.table = own.places.data();
  held.count = own.stores ? count_ : 0;
  held.channels = own.channels.empty() ? nullptr : own.channels.data();
  return held;
}

std::size_t CompressedKV::bytes() const {
  std::size_t each = 0;
  for (const auto& layer : heads_) {
    for (const Head& head : layer) each += head.stores ? head.layout.slot_bytes() : 0;
  }
  return each * count_;
}

}  // namespace headlong
