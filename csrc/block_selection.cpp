#include "block_selection.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace headlong {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

}  // namespace

BlockSelection::BlockSelection(std::shared_ptr<KVCache> cache, int blocks, int sinks,
                               bool upper_bound)
    : DistantKeys(std::move(cache)),
      blocks_(within(blocks, 1, kMaxSize / kSummaryKeys, "the count of blocks")),
      sinks_(within(sinks, 0, blocks, "the count of first blocks")),
      upper_bound_(upper_bound) {
  for (int layer = 0; layer < this->cache().layers(); ++layer)
    heads_.emplace_back(this->cache().heads(layer));
}

void BlockSelection::cover(const SlotTable& table, int entries) {
  const int first = covered();
  const int last = within(entries, 0, table.size(), "the count of entries") / kSummaryKeys;
  require(table.limit() <= cache().slots(), "a slot was never written");
  if (last <= first) return;
  for (int layer = 0; layer < cache().layers(); ++layer) {
    for (Head& head : heads_[layer]) {
      head.summaries.resize(std::size_t{1} * pad_to(last, kLineFloats) * cache().head_size(layer));
      // Until a pass has chosen, any slot that exists will do.
      if (last > blocks_)
        head.chosen.resize(std::size_t{1} * blocks_ * kSummaryKeys, table.slots()[0]);
    }
  }
  slots_.insert(slots_.end(), table.slots().begin() + std::ssize(slots_),
                table.slots().begin() + std::ptrdiff_t{last} * kSummaryKeys);
  for_each_head([&](int layer, int head, int /*thread*/) {
    const HeadRows keys = cache().head(layer, head).keys;
    for (int block = first; block < last; ++block) {
      engine().kernels.summarise(keys, &slots_[std::size_t{1} * block * kSummaryKeys], block,
                                 heads_[layer][head].summaries.data());
    }
  });
}

void BlockSelection::set_mode(bool chooses, bool sparse) { chooses_ = chooses, sparse_ = sparse; }

KeySource BlockSelection::source(int layer, int head) const {
  KeySource chosen = cache().head(layer, head);
  chosen.table = heads_[layer][head].chosen.data();
  chosen.count = count();
  return chosen;
}

std::size_t BlockSelection::choosing_floats() const {
  return chooses_ && covered() > blocks_ ? std::size_t{2} * pad_to(covered(), kLineFloats) : 0;
}

void BlockSelection::choose(int layer, int head, HeadQueries queries, float* scratch) {
  Head& own = heads_[layer][head];
  const int blocks = covered();
  const int size = cache().head_size(layer);
  float* scores = scratch + pad_to(blocks, kLineFloats);
  std::fill_n(scores, blocks, upper_bound_ ? kLowest : 0.0F);
  for (std::ptrdiff_t query = 0; query < std::ptrdiff_t{queries.rows} * queries.heads; ++query) {
    const float* values = queries.first.data + query / queries.heads * queries.first.stride +
                          query % queries.heads * size;
    engine().kernels.score_blocks(
        {own.summaries.data(), blocks, values, size, upper_bound_, scratch});
    if (upper_bound_) {
      // A softmax ignores what all of a query's scores share.
      const float best = *std::max_element(scratch + sinks_, scratch + blocks);
      for (int at = 0; at < blocks; ++at) scores[at] = std::max(scores[at], scratch[at] - best);
    } else {
      for (int at = 0; at < blocks; ++at) scores[at] += scratch[at];
    }
  }
  std::replace_if(
      scores, scores + blocks, [](float score) { return !std::isfinite(score); }, kLowest);
  std::fill_n(scores, sinks_, std::numeric_limits<float>::infinity());
  std::copy_n(scores, blocks, scratch);
  std::nth_element(scratch, scratch + blocks_ - 1, scratch + blocks, std::greater());
  const float least = scratch[blocks_ - 1];
  auto ties = std::count(scratch, scratch + blocks_, least);
  auto to = own.chosen.begin();
  for (std::ptrdiff_t block = 0; block < blocks; ++block) {
    if (scores[block] > least || (scores[block] == least && ties-- > 0)) {
      to = std::copy_n(slots_.begin() + block * kSummaryKeys, kSummaryKeys, to);
    }
  }
}

std::size_t BlockSelection::bytes() const {
  std::size_t words = 0;
  for (const auto& layer : heads_) {
    for (const Head& head : layer) words += head.summaries.size() + head.chosen.size();
  }
  return words * sizeof(std::uint32_t);
}

}  // namespace headlong
