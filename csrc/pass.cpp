#include "pass.h"

#include <algorithm>

#include "checks.h"

namespace headlong {
namespace {

AttentionMask checked_mask(const Segment& segment, int row) {
  const int entries = segment.table.size();
  const Indices& extras = segment.extras[row];
  const int prefix = within(segment.prefixes[row], extras.empty() ? 1 : 0, entries, "a prefix");
  int lowest = prefix;
  for (const int extra : extras) lowest = within(extra, lowest, entries - 1, "an extra entry") + 1;
  const int position = within(segment.positions[row], 0, kMaxSize, "a position");
  return {position, prefix, extras.data(), size_of(extras)};
}

}  // namespace

Pass::Pass(const std::vector<Segment>& segments, Vectors vectors, const Walks* walks)
    : vectors_(vectors), walks_(walks) {
  for (const Segment& segment : segments) add(segment);
  if (walks != nullptr) walks->check(rows());
}

const Walks& Pass::walks() const {
  require(walks_ != nullptr, "a recurrent layer needs walks through all rows of the pass");
  return *walks_;
}

const float* Pass::vector(int index, int width) const {
  require(index < vectors_.rows, "a row needs a vector, and none is left");
  require(width == vectors_.width, "the vectors do not fit their buffer");
  return vectors_.data + std::ptrdiff_t{index} * width;
}

void Pass::add(const Segment& segment) {
  const int count = size_of(segment.tokens);
  require(size_of(segment.positions) == count && size_of(segment.slots) == count &&
              size_of(segment.prefixes) == count && size_of(segment.extras) == count,
          "every row needs a token, a position, a slot, a prefix and a list of extras");
  within(segment.outputs, 0, count, "the output count");
  within(rows() + count, 0, kMaxSize, "the row count");
  slots_written_ = std::max(slots_written_, SlotTable::limit_of(segment.slots));
  slots_read_ = std::max({slots_read_, segment.table.limit(), segment.source.limit()});
  spans_.push_back({&segment, rows(), count});
  tokens_.insert(tokens_.end(), segment.tokens.begin(), segment.tokens.end());
  slots_.insert(slots_.end(), segment.slots.begin(), segment.slots.end());
  for (int row = 0; row < count; ++row) masks_.push_back(checked_mask(segment, row));
}

Indices Pass::output_rows() const {
  Indices rows;
  for (const Span& span : spans_) {
    const int end = span.first + span.count;
    for (int row = end - span.segment->outputs; row < end; ++row) rows.push_back(row);
  }
  return rows;
}

Indices Pass::keep_outputs() {
  Indices kept = output_rows();
  int first = 0;
  for (Span& span : spans_) {
    span.first = first;
    span.count = span.segment->outputs;
    first += span.count;
  }
  const auto narrow = [&](auto& items) {
    for (std::size_t row = 0; row < kept.size(); ++row) items[row] = items[kept[row]];
    items.resize(kept.size());
  };
  narrow(tokens_);
  narrow(slots_);
  narrow(masks_);
  plans_.clear();
  walks_ = nullptr;
  return kept;
}

}  // namespace headlong
