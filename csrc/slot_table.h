// The slots of a sequence's keys, in their logical order.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "checks.h"

namespace headlong {

class DistantKeys;

// It never changes, so branches and passes share it without a copy, and each slot is checked once.
class SlotTable {
 public:
  SlotTable(Indices slots = {})  // NOLINT(google-explicit-constructor)
      : limit_(limit_of(slots)), slots_(std::make_shared<Indices>(std::move(slots))) {}

  [[nodiscard]] const Indices& slots() const { return *slots_; }
  [[nodiscard]] int size() const { return size_of(*slots_); }
  // One more than the highest slot.
  [[nodiscard]] int limit() const { return limit_; }

  [[nodiscard]] SlotTable first(int count) const {
    const auto end = slots_->begin() + within(count, 0, size(), "the length");
    return SlotTable(Indices(slots_->begin(), end)).with_distant(distant_);
  }

  // Keys that rows see beside these, or null. The tables that are made from this one have them too.
  [[nodiscard]] const std::shared_ptr<DistantKeys>& distant() const { return distant_; }
  [[nodiscard]] SlotTable with_distant(std::shared_ptr<DistantKeys> keys) const {
    SlotTable table = *this;
    table.distant_ = std::move(keys);
    return table;
  }

  [[nodiscard]] SlotTable extended(const Indices& more) const {
    auto joined = std::make_shared<Indices>();
    joined->reserve(slots_->size() + more.size());
    joined->assign(slots_->begin(), slots_->end());
    joined->insert(joined->end(), more.begin(), more.end());
    SlotTable table = *this;
    table.limit_ = std::max(limit_, limit_of(more));
    table.slots_ = std::move(joined);
    return table;
  }

  static int limit_of(const Indices& slots) {
    int limit = 0;
    for (const int slot : slots) limit = std::max(limit, within(slot, 0, kMaxSize, "a slot") + 1);
    return limit;
  }

 private:
  int limit_;
  std::shared_ptr<const Indices> slots_;
  std::shared_ptr<DistantKeys> distant_;
};

// Where the rows of a tree stand, and what each sees: see headlong.core.batch.SequenceRows.
struct TreeLayout {
  // Every row sees the first `trunk` entries of the table. Its own entry follows those before it.
  explicit TreeLayout(int trunk) : trunk_(within(trunk, 0, kMaxSize, "the table's length")) {}

  // `parent` is an earlier row, or -1 for the end of the trunk.
  void add(int parent) {
    const int entry = trunk_ + size_of(positions);
    const bool first = within(parent, -1, size_of(positions) - 1, "a parent") < 0;
    positions.push_back(first ? trunk_ : positions[parent] + 1);
    const int prefix = first ? trunk_ : prefixes[parent];
    // A row that sees every entry before its own needs no list.
    prefixes.push_back(prefix == entry ? entry + 1 : prefix);
    Indices seen = first ? Indices() : extras[parent];
    if (prefix != entry) seen.push_back(entry);
    extras.push_back(std::move(seen));
  }

  Indices positions;
  Indices prefixes;
  std::vector<Indices> extras;

 private:
  int trunk_;
};

}  // namespace headlong
