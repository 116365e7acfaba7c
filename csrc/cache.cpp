#include "cache.h"

#include <algorithm>

namespace headlong {

KVCache::KVCache(std::shared_ptr<Engine> engine, const Shapes& shapes, const Indices& state_floats,
                 const Indices& record_floats, const CacheOptions& options)
    : engine_(std::move(engine)),
      format_(options.rounded && options.format == RowFormat::kFloat32
                  ? engine_->kernels.rounded_rows
                  : options.format),
      rounded_(options.rounded),
      scaled_(format_ == RowFormat::kInt8 ||
              (options.rounded && engine_->kernels.rounded_rows == RowFormat::kInt16)),
      snapshots_(state_floats),
      records_(record_floats) {
  add_layers(shapes, options.sliding);
}

KVCache::KVCache(std::shared_ptr<KVCache> base, const Shapes& shapes)
    : engine_(base->engine_),
      base_(std::move(base)),
      format_(base_->format_),
      rounded_(base_->rounded_),
      scaled_(base_->scaled_),
      layers_(base_->layers_),
      snapshots_(Indices()),
      records_(Indices()) {
  add_layers(shapes, {});
}

void KVCache::add_layers(const Shapes& shapes, const Indices& sliding) {
  within(size_of(shapes), 1, 1 << 12, "the layer count");
  for (const int layer : sliding) within(layer, 0, size_of(shapes) - 1, "a sliding layer");
  for (const auto& [heads, size] : shapes) {
    within(heads, 1, 1 << 12, "the key head count");
    const RowType type{format_, within(size, 1, 1 << 12, "the head size")};
    const HeadLayout head(type, type, scaled_);
    Blocks& blocks = std::ranges::count(sliding, layers()) > 0 ? sliding_ : whole_;
    layers_.push_back({heads, head, blocks.slot_bytes * kBlockSlots, &blocks});
    blocks.slot_bytes += heads * head.slot_bytes();
  }
}

void KVCache::Blocks::grow(Arena& arena) {
  // Room comes first, so that a lack of memory leaves the two lists alike.
  if (starts.size() == starts.capacity()) starts.reserve(2 * starts.size() + 1);
  owned.push_back(arena.take(slot_bytes * kBlockSlots + kLineBytes));
  starts.push_back(owned.back().get());
}

bool KVCache::shares(const KVCache& other, int layer) const {
  return layer < std::min(layers(), other.layers()) &&
         layers_[layer].blocks == other.layers_[layer].blocks;
}

void KVCache::reserve(const Walks& walks) {
  for (const WalkStep& step : walks.steps) {
    if (step.load >= 0) snapshots_.require_written(step.load);
    if (step.row == kNone) records_.require_written(step.record);
  }
  for (const WalkStep& step : walks.steps) {
    if (step.save >= 0) snapshots_.reserve(step.save);
    if (step.record >= 0) records_.reserve(step.record);
  }
}

void KVCache::reserve(int slot_count) {  // NOLINT(misc-no-recursion)
  if (base_) {
    base_->reserve(slot_count);
    slot_count = base_->slots();
  }
  if (sliding_.slot_bytes > 0 && slot_count > slots()) {
    if (sliding_.places() == 0) add_places();
    sliding_.slot_places.resize(pad_to(slot_count, kBlockSlots));
  }
  while (slots() < slot_count) whole_.grow(engine_->arena);
}

void KVCache::add_places() {
  const int first = std::max(sliding_.places(), 1);
  sliding_.grow(engine_->arena);
  for (int place = first; place < sliding_.places(); ++place) free_places_.push(place);
}

void KVCache::place(const Indices& written) {  // NOLINT(misc-no-recursion)
  if (base_) base_->place(written);
  if (sliding_.slot_bytes == 0) return;
  for (const int slot : written) {
    if (sliding_.slot_places[slot] != 0) continue;
    if (free_places_.empty()) add_places();
    sliding_.slot_places[slot] = free_places_.top();
    free_places_.pop();
  }
}

void KVCache::forget(const Indices& unneeded) {
  for (const int slot : unneeded) {
    if (within(slot, 0, kMaxSize, "a slot") >= size_of(sliding_.slot_places)) continue;
    if (const int place = std::exchange(sliding_.slot_places[slot], 0); place != 0)
      free_places_.push(place);
  }
}

KeySource KVCache::head(int layer, int head) const {
  const auto& [heads, layout, offset, blocks] = layers_[layer];
  return layout.at(blocks->starts.data(), offset + head * layout.block_bytes(),
                   blocks->slot_places.empty() ? nullptr : blocks->slot_places.data());
}

std::vector<float> KVCache::read(int layer, const Indices& wanted) const {
  const int size = head_size(layer);
  std::vector<float> floats(wanted.size() * 2 * heads(layer) * size);
  float* to = floats.data();
  for (const int slot : wanted) {
    within(slot, 0, slots() - 1, "a slot");
    for (const auto part : {&KeySource::keys, &KeySource::values}) {
      for (int at = 0; at < heads(layer); ++at, to += size) {
        engine_->kernels.read_row(head(layer, at).*part, slot, to);
      }
    }
  }
  return floats;
}

}  // namespace headlong
